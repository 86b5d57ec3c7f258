"""The shipped AppArmor profile."""

import subprocess

import pytest

from support.host import IN_LAB, REPO
from support.server import Server
from support.tools import UNPACKED

pytestmark = [
    pytest.mark.only("container", "container-rootless", "process"),
    pytest.mark.skipif(not IN_LAB, reason="it loads a profile, so it runs only on the lab's throw-away host"),
]

CONFIG = "confinement.apparmor_profile = 'flashpan-program'"
PROBE = """
import multiprocessing, subprocess, tempfile
tempfile.TemporaryFile().write(b'x')
print(multiprocessing.Pool(1).map(abs, [-1]), subprocess.call(['ls', '/usr'], stdout=subprocess.DEVNULL))
try:
    print(bool(open('/proc/meminfo').read()), bool(open('/proc/cpuinfo').read()), flush=True)
    open('/proc/interrupts').read()
    print('read')
except PermissionError:
    print('denied')
"""


def load(*flags):
    # The profile names an ABI, which is a file in the parser's package.
    if (unpacked := UNPACKED / "apparmor/etc/apparmor.d").exists():
        flags += ("--Include", unpacked)
    subprocess.run(
        ["apparmor_parser", "--replace", "--skip-cache", *flags, REPO / "confine/apparmor/flashpan-program"],
        check=True,
    )


def test_programs_run_under_the_profile_that_is_named(target, server):
    load()
    with Server(target, "--pool", "0", config=CONFIG) as confined:
        result = confined.execute(PROBE)
        assert result["stdout"] == "[1] 0\nTrue True\ndenied\n" and "apparmor" in result["enforced"], result
        with confined.stream("echo ready; sleep 600", language="bash") as events:
            next(events)
            labels = {open(f"/proc/{pid}/attr/current").read() for pid in confined.footprint().processes}
        assert "flashpan-program (enforce)\n" in labels
    if target.tier == "container":
        assert server.output(PROBE).endswith("read\n")


@pytest.mark.only("container")
def test_a_profile_that_only_complains_is_refused(flashpan):
    load("--complain")
    ran = flashpan("run", "--tier", "container", "-c", "print(1)", config=CONFIG)
    assert ran.returncode == 125 and "enforce mode" in ran.stderr
