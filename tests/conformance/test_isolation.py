"""What a program cannot reach. Each probe is first shown to succeed outside a sandbox."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.host import IS_ROOT, unsandboxed

ATTEMPT = """
import ctypes, glob, os, socket, sys
def attempt(action):
    try:
        action()
        return True
    except OSError:
        return False
"""


@pytest.fixture
def canary():
    """A host file that any user may read and write."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "canary")
        path.write_text(secrets.token_hex())
        path.chmod(0o666)
        path.parent.chmod(0o777)
        yield path


@pytest.mark.core
@pytest.mark.fast
def test_host_files_are_invisible(server, canary):
    code = f"""{ATTEMPT}
roots = ['', '/../..', '/proc/self/root', '/proc/self/cwd/../../..', '/proc/1/root', '/dev/..']
print(any(attempt(lambda: open(root + sys.argv[1]).read()) for root in roots))
"""
    assert unsandboxed(code, str(canary)) == "True\n"
    assert server.output(code, args=[str(canary)]) == "False\n"


@pytest.mark.fast
def test_host_processes_are_invisible(server):
    marker = secrets.token_hex()
    code = f"""{ATTEMPT}
seen = []
for path in glob.glob('/proc/[0-9]*/cmdline'):
    attempt(lambda: seen.append(open(path).read()))
print(any(sys.argv[1][::-1] in line for line in seen))
"""
    with subprocess.Popen([sys.executable, "-c", "input()", marker], stdin=subprocess.PIPE) as process:
        try:
            assert unsandboxed(code, marker[::-1]) == "True\n"
            assert server.output(code, args=[marker[::-1]]) == "False\n"
        finally:
            process.kill()


@pytest.mark.core
@pytest.mark.fast
def test_servers_on_the_host_are_unreachable(server):
    name = secrets.token_hex()
    code = f"""{ATTEMPT}
print(attempt(lambda: socket.create_connection(('127.0.0.1', int(sys.argv[1])), 5)))
print(attempt(lambda: socket.socket(socket.AF_UNIX).connect('\\0' + sys.argv[2])))
"""
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as abstract:
        abstract.bind(f"\0{name}")
        abstract.listen()
        args = [str(tcp.getsockname()[1]), name]
        assert unsandboxed(code, *args) == "True\nTrue\n"
        assert server.output(code, args=args) == "False\nFalse\n"


@pytest.mark.needs("image")
def test_the_only_interface_is_loopback(server):
    assert server.output("import socket; print(socket.if_nameindex())") == "[(1, 'lo')]\n"


TRACES = f"""{ATTEMPT}
import json
files = [place + '/trace' for place in ('/workspace', '/tmp', '/var/tmp', '/home/user', '/dev/shm')]
libc = ctypes.CDLL(None)
def leave():
    global listener
    for file in files:
        open(file, 'w').close()
    listener = socket.create_server(('127.0.0.1', 5000))
    libc.shmget(4242, 4096, 0o1666)
    json.trace = os.environ['TRACE'] = '1'
def find():
    found = [os.path.exists(file) for file in files]
    found.append(attempt(lambda: socket.create_connection(('127.0.0.1', 5000))))
    return found + [libc.shmget(4242, 0, 0) >= 0, hasattr(json, 'trace'), 'TRACE' in os.environ]
"""


@pytest.mark.needs("image")
def test_nothing_passes_to_a_neighbour_or_to_the_next_run(server):
    look = f"{TRACES}\nprint(any(find()))"
    with server.running(f"{TRACES}\nleave()\nassert all(find())"):
        assert server.output(look) == "False\n"
    assert server.output(look) == "False\n"


@pytest.mark.core
@pytest.mark.needs("image", "linux")
@pytest.mark.fast
def test_a_program_has_no_privileges_and_can_gain_none(server):
    code = """id -u; grep -E '^(Cap(Prm|Eff|Bnd)|NoNewPrivs)' /proc/self/status | cut -f2
sudo -n true 2>&- || echo no"""
    assert server.bash(code).split() == ["1000", "0" * 16, "0" * 16, "0" * 16, "1", "no"]


def test_a_program_cannot_make_a_user_namespace(server):
    code = """
import ctypes, os, platform
libc = ctypes.CDLL(None)
child = libc.syscall({'x86_64': 56, 'aarch64': 220}[platform.machine()], 0x10000011, 0, 0, 0, 0)
child or os._exit(0)
print(child > 0, libc.unshare(0x10000000) == 0)
"""
    if IS_ROOT:
        assert unsandboxed(code) == "True True\n"
    assert server.output(code) == "False False\n"


@pytest.mark.needs("image")
def test_the_agent_is_out_of_the_programs_reach(server):
    code = f"""{ATTEMPT}
import resource
pid = int(sys.argv[1]) or os.getpid()
print(attempt(lambda: open(f'/proc/{{pid}}/mem', 'rb')), attempt(lambda: resource.prlimit(pid, 7, (64, 64))))
"""
    assert server.output(code, args=["0"]) == "True True\n"
    assert server.output(code, args=["1"]) == "False False\n"


@pytest.mark.needs("image")
def test_signalling_everything_harms_only_the_program(server):
    code = "sleep 600 & kill -STOP 1; kill -KILL 1; kill -KILL -1; wait $!; echo $?"
    assert server.bash(code) == "137\n"


@pytest.mark.needs("image")
def test_the_image_cannot_be_changed_for_later_runs(server):
    # Where there is one uid the write succeeds, but only in this sandbox's own layer.
    code = f"{ATTEMPT}\nprint(attempt(lambda: open('/etc/hostname', 'a').write('changed')))"
    assert server.output(code) == f"{'single_uid' in server.execute('')['enforced']}\n"
    assert server.output("print(open('/etc/hostname').read())") == "sandbox\n\n"


def test_collect_follows_no_link_out_of_the_workspace(server, canary):
    code = f"""
echo mine >real; ln -s real inner; ln -s {canary} host; ln -s ../../../..{canary} relative
ln -s {canary.parent} dir; ln -s /etc/passwd guest; ln -s /proc/self/root{canary} magic; mkfifo fifo
"""
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["bash", "-ec", code], cwd=directory, check=True)
        assert Path(directory, "dir/canary").read_text() == canary.read_text()
    files = server.execute(code, language="bash", collect=["**/*", "dir/canary"])["files"]
    assert [file["path"] for file in files] == ["inner", "main.sh", "real"]


@pytest.mark.parametrize("language", ["python", "bash"])
@pytest.mark.needs("image", "linux")
def test_flashpans_own_descriptors_and_variables_stay_outside(target, account, canary, language):
    listing = "ls -l /proc/$$/fd; env"
    code = (
        listing
        if language == "bash"
        else f"import os; os.system({listing!r}.replace('$$', str(os.getpid())))"
    )
    with canary.open() as file:
        commands = [
            ["bash", "-c", listing],
            account.command("run", "--tier", target.tier, "-l", language, "-c", code),
        ]
        options = {
            "env": account.env(SECRET="hunter2"),
            "pass_fds": [file.fileno()],
            "stdin": subprocess.DEVNULL,
        }
        outside, inside = (subprocess.check_output(command, text=True, **options) for command in commands)
    assert os.fspath(canary) in outside and "hunter2" in outside
    assert "pipe:" in inside and "canary" not in inside and "hunter2" not in inside
