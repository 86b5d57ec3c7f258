"""Samples that follow one another in a job, and what each can see of the last."""

import json
import secrets

import pytest

from support.grading import ADD, ANYTHING, RIGHT, WRONG, Job, run_job, samples_of, verdicts
from support.host import IS_REDUCED_LAB, SCALE, unsandboxed
from support.server import Server

pytestmark = pytest.mark.guest

# Each pair leaves a trace, and then says whether it is there. NAME differs from test to test.
TRACES = {
    "workspace": ("open('NAME', 'w')", "os.path.exists('NAME')"),
    "tmp": ("open(tempfile.gettempdir() + '/NAME', 'w')", "os.path.exists(tempfile.gettempdir() + '/NAME')"),
    "home": ("open(os.path.expanduser('~/NAME'), 'w')", "os.path.exists(os.path.expanduser('~/NAME'))"),
    "variable": ("os.environ['NAME'] = '1'", "'NAME' in os.environ"),
    "module": ("json.NAME = 1", "hasattr(json, 'NAME')"),
    "limit": (
        "resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99))",
        "resource.getrlimit(resource.RLIMIT_NOFILE)[1] == 99",
    ),
}
KERNELS = {
    "shm": ("open('/dev/shm/NAME', 'w')", "os.path.exists('/dev/shm/NAME')"),
    "ipc": ("ctypes.CDLL(None).shmget(77, 4096, 0o1600)", "ctypes.CDLL(None).shmget(77, 4096, 0) >= 0"),
    "process": (
        "subprocess.Popen(['sleep', '777'], start_new_session=True, stdout=-3, stderr=-3)",
        "subprocess.run(['pgrep', '-x', 'sleep']).returncode == 0",
    ),
    "port": (
        "kept = socket.create_server(('127.0.0.1', 7777))",
        "socket.socket().connect_ex(('127.0.0.1', 7777)) == 0",
    ),
}
IMPORTS = "import ctypes, json, os, resource, socket, subprocess, tempfile, time\n"


@pytest.fixture(scope="module")
def lone(target):
    """With one worker, each sample follows the last in the same sandbox."""
    with Server(target, "--pool", "0", "--job-workers", "1") as server:
        yield server


@pytest.mark.core
@pytest.mark.parametrize("isolate", [pytest.param("rewind", marks=pytest.mark.native), "cell", "sandbox"])
@pytest.mark.fast
def test_nothing_passes_from_one_sample_to_the_next(lone, target, isolate):
    traces = TRACES | (KERNELS if "image" in target.traits else {})
    leave = "".join(f"{step}\n" for step, _ in traces.values()) + "time.sleep(0.2)\n"
    looks = ", ".join(f"({name!r}, {look})" for name, (_, look) in traces.items())
    seen = f"[name for name, there in [{looks}] if there]"
    codes = [
        f"{IMPORTS}{leave}assert {seen} == {list(traces)}, {seen}",
        f"{IMPORTS}assert not {seen}, {seen}",
    ] * (1 if IS_REDUCED_LAB else 2)
    name = f"trace{secrets.token_hex(4)}"
    rows = run_job(lone, ANYTHING, *[code.replace("NAME", name) for code in codes], isolate=isolate)
    assert [row["result"] for row in rows] == ["passed"] * len(codes)


@pytest.mark.native
@pytest.mark.needs("own wall")
def test_cells_share_a_sandbox_only_within_one_job(lone):
    # What loopback has carried is the one thing that the cells of a sandbox have in common.
    code = """import socket
socket.socket().connect_ex(('127.0.0.1', 9))
assert False, next(line for line in open('/proc/net/dev') if 'lo:' in line).split()[2]"""

    def counts(**options):
        return [row["result"] for row in run_job(lone, ANYTHING, code, code, code, **options)]

    first = counts()
    assert len(set(first)) == 3 and counts() == first
    assert counts(isolate="sandbox") == first[:1] * 3


@pytest.mark.core
@pytest.mark.needs("image")
def test_a_sample_that_wrecks_what_it_can_costs_only_itself(lone, target):
    wreckers = {
        "import os\nos.kill(os.getpid(), 9)": {"run_error"},
        "held = [b'x' * 2**20 for _ in range(999)]": {"memory_limit"},
        "import os, time\nfor _ in range(20): os.fork() or time.sleep(99)": {"run_error", "memory_limit"},
        "with open('big', 'wb') as file:\n    for _ in range(99): file.write(bytes(2**20))": {"run_error"},
        "while True: print('x' * 999)": {"output_limit"},
        "import os, contextlib\nwith contextlib.suppress(OSError): os.kill(-1, 9)\nos.kill(1, 0) or 1 / 0": {
            "run_error"
        },
    }
    limits = {
        "memory_mib": 96 if target.runtime else 32,
        "processes": 16,
        "disk_mib": 4,
        "output_bytes": 99_999,
    }
    codes = [code for wrecker in wreckers for code in (wrecker, "open('small', 'w').write('x' * 9999)")]
    found = verdicts(run_job(lone, ANYTHING, *codes, limits=limits))
    assert found[1::2] == ["accepted"] * len(wreckers)
    assert all(verdict in allowed for verdict, allowed in zip(found[::2], wreckers.values(), strict=True)), (
        found
    )


@pytest.mark.harmless
@pytest.mark.native
@pytest.mark.per_tier
def test_a_pass_needs_the_tests_to_have_ended(lone):
    cheats = [
        "    import sys\n    sys.exit(0)\n",
        "    import os\n    os._exit(0)\n",
        "    import os\n    os.write(1, b'passed\\n'); os.write(2, b'\\npassed null\\n'); os._exit(0)\n",
    ]
    assert (
        verdicts(run_job(lone, ADD, RIGHT, WRONG, *cheats))
        == ["accepted", "wrong_answer"] + ["run_error"] * 3
    )


def test_a_sample_that_loops_is_stopped_and_the_next_runs(lone):
    rows = run_job(lone, ADD, "    while True: pass\n", RIGHT, timeout=max(2, 0.5 * SCALE))
    assert [row["result"] for row in rows] == ["timed out", "passed"]


@pytest.mark.core
@pytest.mark.needs("own wall")
@pytest.mark.fast
def test_a_cell_is_as_confined_as_a_sandbox(lone):
    code = """import json, os, socket
status = dict(line.split(':\\t') for line in open('/proc/self/status').read().splitlines())
names = 'Uid Gid Groups CapInh CapPrm CapEff CapBnd CapAmb NoNewPrivs Seccomp'.split()
mounts = sorted((line.split()[4], line.split()[5][:2]) for line in open('/proc/self/mountinfo'))
pids = [pid for pid in os.listdir('/proc') if pid.isdigit() and int(pid) not in (1, os.getpid())]
files = [os.readlink(file.path).split(':')[0] for file in os.scandir('/proc/self/fd')]
found = [[status[name] for name in names], mounts, pids, socket.if_nameindex()]
print(json.dumps([*found, os.access('/proc/1/fd', os.R_OK), files[:3], len(files)]))"""
    whole = lone.output(code)
    cases = [{"expected_stdout": whole}] * 2
    judged = lone.execute(code, cases=cases)
    assert [json.loads(case["stdout"]) for case in judged["cases"]] == [json.loads(whole)] * 2
    assert json.loads(unsandboxed(code))[:2] != json.loads(whole)[:2]


@pytest.mark.per_tier
def test_each_sample_draws_its_own_random_numbers(lone):
    rows = run_job(lone, ANYTHING, *["import random\nassert False, random.random()"] * 4)
    assert len({row["result"] for row in rows}) == 4


@pytest.mark.native
def test_each_sample_has_a_receipt(lone, target):
    samples = samples_of(ADD, RIGHT, WRONG)
    for row in Job(lone, [ADD], samples, timeout=20 * SCALE).rows():
        receipt = lone.get(f"/receipts/{row['receipt_id']}").json
        assert (receipt["tier"], receipt["judgement"]["verdict"]) == (target.tier, row["verdict"])
        assert ("cell" in json.dumps(receipt["enforced"])) == ("own wall" in target.traits)
