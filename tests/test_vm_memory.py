"""A long-lived microVM gives the host back the memory that it does not use."""

import contextlib
import re
import subprocess
from pathlib import Path

import pytest

from support.host import IN_LAB, IS_ROOT, descendants, read, status_of, wait_until
from support.sandboxes import Box
from support.server import Server
from support.targets import Account

pytestmark = pytest.mark.only("vm")


@pytest.fixture(scope="module")
def server(target):
    with contextlib.closing(Account(target)) as account:
        if IN_LAB:
            # With reflinks, a fork writes only the changed pages.
            account.cache = Path("/xfs")
        with Server(target, "--pool", "0", account=account) as server:
            # The sandbox that proved the tier serves this run, so that each test sees only its own.
            server.bash("")
            yield server


def guests(server):
    """Returns the ids of the Firecrackers that have loaded a snapshot."""
    return {pid for pid in descendants(server.process.pid) if "/memory" in read(f"/proc/{pid}/maps")}


@contextlib.contextmanager
def box_and_pid(server):
    before = guests(server)
    with Box(server) as box:
        [pid] = guests(server) - before
        yield box, pid


@pytest.fixture(scope="module", autouse=True)
def idle_box(server):
    """A sandbox that has had no command. It is made first, so that it sits idle while other tests run."""
    with box_and_pid(server) as box_with_pid:
        yield box_with_pid


def anonymous_mib(pid):
    return int(status_of(pid)["RssAnon"].split()[0]) / 1024


def test_freed_memory_goes_back_to_the_host_and_its_next_content_reaches_a_fork(server):
    def text(word, mib):
        return f"yes {word} | head -c {mib}M"

    with box_and_pid(server) as (box, pid):
        idle = anonymous_mib(pid)
        box.sh(f"cd /dev/shm; {text('old', 12)} >old & {text('kept', 1)} >kept; wait")
        # The next snapshot is laid over this one, which has the old content where pages will be given back.
        with box.fork()[0] as first:
            held = anonymous_mib(pid)
            assert held > idle + 10
            box.sh("rm /dev/shm/old")
            wait_until(lambda: anonymous_mib(pid) < held - 10, seconds=60)
            # The host would fill the freed pages in again to make huge ones.
            assert status_of(pid)["THP_enabled"].strip() == "0"
            box.sh(f"{text('new', 12)} >/dev/shm/new")
            with box.fork()[0] as second:
                sums = [each.sh("cd /dev/shm; cksum *") for each in (first, box, second)]

    def checksum(word, mib):
        return subprocess.check_output(f"{text(word, mib)} | cksum", shell=True, text=True).strip()

    kept, old, new = (f"{checksum(*file)} {file[0]}\n" for file in [("kept", 1), ("old", 12), ("new", 12)])
    assert sums == [kept + old, kept + new, kept + new]


@pytest.mark.skipif(not IS_ROOT, reason="only the jailer copies Firecracker")
def test_an_idle_sandbox_drops_most_of_its_copy_of_firecracker_and_still_works(idle_box):
    def resident_share():
        mappings = re.split(r"^(?=[0-9a-f]+-)", read(f"/proc/{pid}/smaps"), flags=re.MULTILINE)
        [code] = [each for each in mappings if re.match(r"\S+ r-xp .*/firecracker", each)]
        size, resident = (
            int(re.search(rf"^{name}: +(\d+)", code, re.MULTILINE)[1]) for name in ("Size", "Rss")
        )
        return resident / size

    box, pid = idle_box
    # Starting a guest leaves nearly all of the code resident.
    wait_until(lambda: resident_share() < 0.6, seconds=60)
    assert box.sh("echo 1 >file; sync file; cat file") == "1\n"
