"""How the Python zygote forks an orphan, on the host's own interpreter."""

import subprocess
import sys

import pytest

from support.host import REPO

pytestmark = pytest.mark.native

# The zygote is a subreaper's child, as it is an agent's or a launcher's.
PROGRAM = """
import ctypes, os
import flashpan_orphan as orphan
PR_SET_CHILD_SUBREAPER = 36
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
reaper = os.getpid()
if zygote := os.fork():
    print("zygote", os.waitstatus_to_exitcode(os.waitpid(zygote, 0)[1]))
    while True:
        try:
            print("orphan", os.waitstatus_to_exitcode(os.wait()[1]))
        except ChildProcessError:
            raise SystemExit
{setup}
for _ in range(3):
    if fork():
        os._exit(7 if (os.getppid(), os.getsid(0)) == (reaper, os.getpid()) else 8)
"""


def run(setup):
    command = [sys.executable, "-BS", "-c", PROGRAM.format(setup=setup)]
    return subprocess.check_output(command, cwd=REPO / "guest-agent/src/python", text=True, timeout=60)


@pytest.mark.parametrize("fork", ["fork_twice", "SharedMemoryFork()"])
def test_each_orphan_is_adopted_and_leads_a_session(fork):
    assert run(f"fork = orphan.{fork}") == "zygote 0\n" + 3 * "orphan 7\n"


@pytest.mark.parametrize(
    "call", ["orphan.libc.getpid, 0", "orphan.libc._exit, 1, 9"], ids=["its fork fails", "it dies"]
)
def test_the_zygote_exits_if_the_process_that_shared_its_memory_went_wrong(call):
    setup = f"fork = orphan.SharedMemoryFork()\nfork.detach_call = (fork.detach_call[0], {call})"
    assert run(setup).splitlines()[0] == "zygote 1"
