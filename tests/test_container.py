"""What only the `container` tier has."""

import platform
import re

import pytest

from support.host import (
    IS_ROOT,
    SCALE,
    descendants,
    read,
    sandbox_processes,
    status_of,
    unsandboxed,
    wait_until,
)
from support.server import Server

pytestmark = pytest.mark.only("container", "container-rootless", "container-bare")

NAMESPACES = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")


def test_every_container_has_namespaces_of_its_own(server):
    code = f"import os; print(*(os.readlink('/proc/self/ns/' + name) for name in {NAMESPACES}), flush=True)"
    with server.stream(f"{code}\nimport time; time.sleep(600)") as events:
        first = next(events)["data"]
        seen = (first + server.output(code) + unsandboxed(code)).split()
    assert len(set(seen)) == 3 * len(NAMESPACES)


@pytest.fixture(scope="module")
def narrow(target):
    """This server starts each container only once the one before has gone."""
    with Server(target, "--pool", "0", "--max-running", "1") as server:
        server.output("")
        yield server


def cgroup_of_run(server, setup="", **fields):
    """Runs `setup`, and returns the name of the cgroup that it ran in. The run is then cancelled."""
    code = f"{setup}\nprint('ready')\nimport time\ntime.sleep(600)"
    with server.stream(code, **fields) as events:
        assert next(events)["data"] == "ready\n"
        memberships = "".join(read(f"/proc/{pid}/cgroup") for pid in sandbox_processes(server))
    [name] = set(re.findall(r"container-\w+", memberships))
    return name


@pytest.mark.only("container", "container-rootless")
@pytest.mark.cgroup
def test_a_cgroup_that_is_used_again_has_neither_the_limits_nor_the_usage_of_its_last_run(narrow):
    spin = f"import time\nwhile time.process_time() < {0.3 * SCALE}: pass"
    # This fails under the first run's limits, or is stopped if it is charged with that run's CPU time.
    second = "import os, time\nos.fork() or os._exit(0)\nblock = b'x' * (20 << 20)\ntime.sleep(0.05)"

    def is_used_again():
        first = cgroup_of_run(narrow, spin, limits={"memory_mib": 16, "processes": 1})
        return cgroup_of_run(narrow, second, limits={"cpu_time": 0.25 * SCALE}) == first

    wait_until(is_used_again)


LEFTOVERS = {
    "a refused fork": "import os\ntry: os.fork()\nexcept OSError: pass",
    # The kernel remembers that the image lacks these names, in memory that it charges to the cgroup.
    "charged memory": "import os\nfor n in range(10_000): os.access(f'/usr/{os.urandom(8).hex()}', 0)",
}


@pytest.mark.only("container")
@pytest.mark.cgroup
@pytest.mark.parametrize("leftover", LEFTOVERS)
def test_a_cgroup_that_would_carry_something_over_is_not_used_again(narrow, leftover):
    def is_used_again(setup):
        return cgroup_of_run(narrow, setup, limits={"processes": 1}) == cgroup_of_run(narrow)

    wait_until(lambda: is_used_again(""))
    assert not is_used_again(LEFTOVERS[leftover])


def test_no_process_of_a_container_is_the_hosts_root(server):
    with server.running():
        uids = [status_of(pid).get("Uid", "gone").split() for pid in descendants(server.process.pid)]
    assert len(uids) >= 5 and not any("0" in each for each in uids)


def test_the_filter_closes_kernel_interfaces_that_programs_do_not_need(server):
    keyctl = {"x86_64": 250, "aarch64": 219}[platform.machine()]
    code = f"""
import ctypes
libc = ctypes.CDLL(None)
print(libc.syscall({keyctl}, 0, -2, 1) > 0, libc.socket(16, 3, 15) >= 0)
"""
    if IS_ROOT:
        assert unsandboxed(code) == "True True\n"
    assert server.output(code) == "False False\n"


@pytest.mark.only("container")
@pytest.mark.native
def test_a_request_for_a_stronger_tier_that_does_not_work_gets_the_cure(target):
    with Server(target, "--pool", "0", FLASHPAN_FIRECRACKER="/missing") as server:
        answer = server.request({"code": "", "tier": "vm"})
    assert (answer.status, answer.json["error_code"]) == (400, "tier_unavailable")
    assert "To fix it" in answer.json["message"]
