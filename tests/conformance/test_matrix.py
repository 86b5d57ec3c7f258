"""The table of tier against control in docs/security.md, cell by cell.

Each row has a probe, which is first shown to succeed with nothing in its way. Under the control it must fail
where the cell says `yes`, succeed where it says `no`, and not be run at all where it says `refused`.
"""

import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass, field

import pytest

from support.host import IS_ROOT, REPO, SCALE
from support.server import Server


def read_table():
    text = (
        (REPO / "docs/security.md").read_text().partition("## Tier against control")[2].partition("\n## ")[0]
    )
    head, _, *rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")
    ]
    return {row[0]: dict(zip(head[1:], row[1:], strict=True)) for row in rows}


@dataclass
class Probe:
    """`code` raises an OSError if it is stopped. With no `policy`, the isolation itself is the control."""

    code: str
    policy: dict = field(default_factory=dict)
    # The same request without the control.
    baseline: dict = field(default_factory=dict)
    name: str = ""


KEYCTL = """
import ctypes, platform
if ctypes.CDLL(None).syscall(250 if platform.machine() == 'x86_64' else 219, 0, -2, 1) < 0: raise OSError
"""
ATTEMPT = "try: exec({!r})\nexcept OSError: print('stopped')\nelse: print('done')"
SHARE = {"filesystem": {"read_write": ["{share}:data"]}}
PROBES = {
    "Host files out of reach": Probe("open('{share}/file').read()"),
    "Host processes out of reach": Probe("import os; os.kill({pid}, 0)"),
    "No network by default": Probe("import socket; socket.create_connection(('127.0.0.1', {port}))"),
    "Default syscall filter": Probe(KEYCTL),
    "`read_only` shares": Probe(
        "open('data/file', 'a')", {"filesystem": {"read_only": ["{share}:data"]}}, SHARE, "read_only_shares"
    ),
    "`blocked`": Probe(
        "open('/etc/passwd').read()", {"filesystem": {"blocked": ["/etc/passwd"]}}, name="blocked_paths"
    ),
    "`read_only_root`": Probe(
        "import os; open(os.environ['HOME'] + '/new', 'w')",
        {"filesystem": {"read_only_root": True}},
        name="read_only_root",
    ),
    "`commands.allow`": Probe(
        "import subprocess; subprocess.run('true')",
        {"commands": {"allow": ["false"]}},
        name="command_allowlist",
    ),
    "`spawn: false`": Probe("import os; os.fork() or os._exit(0)", {"spawn": False}, name="no_spawn"),
    "`syscalls: strict`": Probe(
        "import os; os.memfd_create('a')", {"syscalls": "strict"}, name="seccomp_strict"
    ),
}
# These have tests of their own below.
OTHERS = ["`read_write` shares", "`network.allow`", "`trace`", "`scrub` and `validate`", "Receipts"]
TABLE = read_table()

pytestmark = pytest.mark.harmless


@pytest.fixture
def cell(target):
    column = {"runc": "runc", "runsc": "gVisor"}.get(target.runtime, f"`{target.tier}`")
    return lambda row: TABLE[row][column]


def assert_refused(server, **fields):
    status, code, message = server.refusal(**fields)
    assert (status, code) == (400, "unenforceable") and "tier vm" in message.replace("container or ", "")


def test_every_row_has_a_test():
    assert sorted(TABLE) == sorted([*PROBES, *OTHERS])
    assert {cell for row in TABLE.values() for cell in row.values()} == {"yes", "no", "refused"}


@pytest.mark.parametrize("row", PROBES)
def test_a_control_holds_as_the_table_says(server, share, cell, row):
    if row == "Default syscall filter" and not IS_ROOT:
        pytest.skip("only root is sure to have the call outside")
    (share / "file").write_text("canary")
    (share / "file").chmod(0o666)
    probe = PROBES[row]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        places = {"share": share, "pid": os.getpid(), "port": listener.getsockname()[1]}
        code = ATTEMPT.format(probe.code.format(**places))

        def filled(policy):
            return json.loads(json.dumps(policy).replace("{share}", str(share)))

        if cell(row) == "refused":
            return assert_refused(server, code=code, policy=filled(probe.policy))
        if probe.policy:
            assert server.output(code, policy=filled(probe.baseline)) == "done\n"
        else:
            assert subprocess.check_output([sys.executable, "-c", code], timeout=60 * SCALE) == b"done\n"
        result = server.execute(code, policy=filled(probe.policy))
    assert result["stdout"] == {"yes": "stopped\n", "no": "done\n"}[cell(row)], result
    assert not probe.name or probe.name in result["enforced"]


def test_writes_to_a_share_come_back(server, share, cell):
    server.output(
        "open('data/new', 'w').write('kept')", policy={"filesystem": {"read_write": [f"{share}:data"]}}
    )
    assert (cell("`read_write` shares"), (share / "new").read_text()) == ("yes", "kept")


@pytest.mark.native
def test_a_network_is_given_or_refused(target, cell):
    """Nothing is dialled here; test_network.py does that."""
    policy = {"network": {"allow": ["listed.test"]}}
    with Server(target, "--pool", "0", "--allow-internet") as server:
        if cell("`network.allow`") == "refused":
            return assert_refused(server, policy=policy)
        result = server.execute("import socket; socket.gethostbyname('unlisted.test')", policy=policy)
    assert [denial["target"] for denial in result["denials"]] == ["unlisted.test"]


def test_a_trace_is_given_or_refused(server, cell):
    if cell("`trace`") == "refused":
        return assert_refused(server, policy={"trace": True})
    events = server.execute(": >new", language="bash", policy={"trace": True})["trace"]["events"]
    assert events[-1]["target"].endswith("/workspace/new")


def test_output_is_scrubbed_and_input_validated(server, cell):
    assert cell("`scrub` and `validate`") == "yes"
    code = "print('a\x1b[2Jb\u202e card-1234')"
    assert server.output(code) == "a\x1b[2Jb\u202e card-1234\n"
    assert server.output(code, policy={"scrub": True}) == "ab [redacted]\n"
    assert server.refusal(code, policy={"validate": True})[:2] == (400, "invalid_input")


@pytest.mark.core
def test_a_receipt_names_the_control_that_held(server, target, cell):
    result = server.execute("")
    receipt = server.get(f"/receipts/{result['id']}").json
    assert (cell("Receipts"), receipt["tier"]) == ("yes", target.tier)
    assert receipt["enforced"]["host"] + receipt["enforced"]["guest"] == result["enforced"]
    assert bool(receipt["enforced"]["guest"]) == ("digest" in receipt["kernel"]) == (target.tier == "vm")
    assert len(receipt["image"]["digest"]) == 71 if "image" in target.traits else receipt["image"] is None
