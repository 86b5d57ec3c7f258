"""What only the `process` and `none` tiers have."""

import os
import subprocess
from pathlib import Path

import pytest

from support.host import IS_ROOT, status_of, wait_until
from support.server import Server
from support.targets import NOBODY

pytestmark = pytest.mark.only("process", "process-bare")

ATTEMPTS = """
import ctypes, fcntl, os, resource, socket, sys
def attempt(action):
    try:
        exec(action)
        return True
    except OSError:
        return False
print(*(action for action in sys.argv[1:] if attempt(action)), sep='\\n')
"""


def as_the_servers_user(server, *command):
    return [
        *(
            ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
            * server.account.target.rootless
        ),
        *command,
    ]


def assert_stopped(server, *actions):
    """Each works for the server's own user, and none for a program."""
    outside = subprocess.check_output(
        as_the_servers_user(server, "/usr/bin/python3", "-c", ATTEMPTS, *actions), text=True, cwd="/"
    )
    assert outside.splitlines() == list(actions)
    assert server.output(ATTEMPTS, args=actions) == "\n"


def test_the_users_home_and_flashpans_keys_are_out_of_reach(target, account):
    home = account.make_dir("user")
    diary = home / "diary"
    diary.write_text("dear")
    diary.chmod(0o666)
    if target.rootless:
        os.chown(diary, NOBODY, NOBODY)
    with Server(target, "--pool", "0", account=account, HOME=str(home)) as server:
        assert_stopped(
            server,
            *(
                f"open('{path}').read()"
                for path in (diary, account.home / "api-key", account.home / "audit-key")
            ),
            f"open('/proc/{server.process.pid}/cmdline').read()",
            f"os.listdir('{home}')",
            f"open('{home}/new', 'w')",
            f"os.chmod('{diary}', 0o666)",
            f"os.utime('{diary}')",
            f"os.truncate('{diary}', 4)",
            f"os.open('{diary}', os.O_TRUNC)",
        )


def test_the_flags_of_a_file_that_may_only_be_read_stay_as_they_are(server, share):
    subprocess.run(as_the_servers_user(server, "touch", share / "file"), check=True)
    code = f"""import fcntl
GET_FLAGS, SET_FLAGS, file = 0x80086601, 0x40086602, open('{share}/file')
fcntl.ioctl(file, SET_FLAGS, fcntl.ioctl(file, GET_FLAGS, bytes(8)))"""
    subprocess.run(as_the_servers_user(server, "/usr/bin/python3", "-c", code), check=True, cwd="/")
    assert (
        "Inappropriate ioctl"
        in server.execute(code, policy={"filesystem": {"read_only": [str(share)]}})["stderr"]
    )


def test_other_processes_are_out_of_reach(server):
    with subprocess.Popen(
        as_the_servers_user(server, "sh", "-c", "echo; exec cat"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as other:
        other.stdout.readline()
        pid = other.pid
        assert_stopped(
            server,
            f"os.kill({pid}, 0)",
            f"os.killpg({pid}, 0)",
            "os.kill(os.getppid(), 0)" if not server.account.target.rootless else f"os.pidfd_open({pid})",
            f"os.setpriority(os.PRIO_PROCESS, {pid}, 5)",
            f"os.sched_setaffinity({pid}, os.sched_getaffinity(0))",
            f"resource.prlimit({pid}, resource.RLIMIT_CORE, (0, 0))",
            f"fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {pid})",
        )


def test_no_socket_can_be_opened(server):
    kinds = ["socket.AF_INET", "socket.AF_INET6", "socket.AF_UNIX", "socket.AF_NETLINK, socket.SOCK_RAW"]
    assert_stopped(
        server, *(f"socket.socket({kind})" for kind in kinds), "socket.socketpair(type=socket.SOCK_DGRAM)"
    )
    assert [denial["kind"] for denial in server.execute("import socket; socket.socket()")["denials"]] == [
        "connect"
    ]


def test_a_neighbours_workspace_is_out_of_reach(server):
    with server.stream(
        "import os, time; print(os.getcwd(), os.getpid(), flush=True); time.sleep(600)"
    ) as events:
        workspace, pid = next(events)["data"].split()
        assert (Path(workspace) / "main.py").read_text()
        assert server.output(ATTEMPTS, args=[f"open('{workspace}/main.py')", f"os.kill({pid}, 0)"]) == "\n"
    wait_until(lambda: not Path(workspace).parent.exists())


def test_a_program_has_no_privileges_and_none_of_the_servers_environment(server):
    with server.stream(
        "import os, time; print(os.getpid(), *sorted(os.environ), flush=True); time.sleep(600)"
    ) as events:
        pid, *names = next(events)["data"].split()
        status = status_of(pid)
    assert [name for name in names if not name.endswith(("_THREADS", "_CPU_COUNT"))] == [
        "HOME",
        "LANG",
        "PATH",
        "PYTHONUNBUFFERED",
        "TMPDIR",
    ]
    assert ("0" in status["Uid"].split(), int(status["CapEff"], 16), status["NoNewPrivs"]) == (False, 0, "1")


def test_a_program_can_manage_what_is_its_own(server):
    code = """
import multiprocessing, os, shutil, signal, subprocess, tempfile
with tempfile.TemporaryFile() as file: os.fchmod(file.fileno(), 0o400)
print(multiprocessing.Pool(2).map(abs, [-1, -2]))
os.chmod(shutil.copy2('/bin/true', 'tool'), 0o4755)
tool = os.stat('tool')
print(oct(tool.st_mode), subprocess.call('./tool'), tool.st_mtime == os.stat('/bin/true').st_mtime)
child = subprocess.Popen(['sleep', '600'], start_new_session=True)
os.killpg(child.pid, signal.SIGTERM)
print(child.wait())
os.makedirs('locked/in'); os.chmod('locked', 0); print(os.getcwd())
"""
    *said, workspace = server.output(code).splitlines()
    assert said == ["[1, 2]", "0o100755 0 True", "-15"]
    wait_until(lambda: not Path(workspace).parent.exists())


def test_a_share_at_its_own_path_is_written_in_place_without_setuid(server, share):
    code = f"""import os
open('{share}/new', 'w').write('x')
os.open('{share}/sly', os.O_CREAT | os.O_WRONLY, 0o4755)"""
    assert (
        "PermissionError"
        in server.execute(code, policy={"filesystem": {"read_write": [str(share)]}})["stderr"]
    )
    assert [path.name for path in share.iterdir()] == ["new"]


def test_what_needs_a_mount_is_refused(server, share):
    for filesystem in [{"read_only": [f"{share}:/data"]}, {"blocked": ["secret"]}]:
        status, code, message = server.refusal(policy={"filesystem": filesystem})
        assert (status, code) == (400, "unenforceable") and "container or vm" in message


@pytest.mark.only("process")
@pytest.mark.skipif(not IS_ROOT, reason="only root runs programs under another uid")
def test_a_share_that_the_programs_uid_cannot_use_is_refused(server, share):
    share.chmod(0o700)
    assert server.refusal(policy={"filesystem": {"read_only": [str(share)]}})[:2] == (400, "unenforceable")


def test_the_tier_needs_no_image(flashpan, account):
    ran = flashpan("run", "--tier", "process", "-c", "print(6*7)", FLASHPAN_CACHE=str(account.home / "cache"))
    assert (ran.returncode, ran.stdout) == (0, "42\n")
    assert [path.name for path in (account.home / "cache/v1").iterdir()] == ["running"]


@pytest.mark.only("process")
def test_no_isolation_is_only_for_an_operator_who_names_it(server, target):
    assert server.refusal(tier="none")[:2] == (403, "tier_forbidden")
    with Server(target, "--pool", "0", "--allow-tier", "none") as lenient:
        assert [lenient.execute("", tier=tier)["enforced"] == [] for tier in (None, "none")] == [False, True]
        assert lenient.refusal(tier="none", policy={"network": {"allow": []}})[:2] == (400, "unenforceable")
