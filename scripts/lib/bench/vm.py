"""This module measures starts, forks and memory on the `vm` tier."""

import dataclasses
import fcntl
import functools
import json
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from . import bare
from .figures import EMULATED, Figure, Times, compare, time_in_turns, timed, wait_until_idle
from .server import CACHE, FLASHPAN, Server, descendants, serve, sum_mib

SNAPSHOTS = "v1/snapshots/1cpu-256mib-1024disk-*-operator/state"
ALIVE = 50
# A sandbox counts as idle this long after its last command.
IDLE_SECONDS = 30


def latest_snapshot() -> Path:
    """Returns the directory of the operator's snapshot that was last used."""
    return max((state.parent for state in CACHE.glob(SNAPSHOTS)), key=os.path.getmtime)


@functools.cache
def firecracker() -> Path:
    """Returns the path of the Firecracker that Flashpan uses."""
    return Path(subprocess.check_output([FLASHPAN, "setup", "--firecracker-only"], text=True).strip())


def firecracker_pids(server: Server) -> list[int]:
    """Returns the ids of the server's Firecracker processes that have a guest's memory mapped."""
    return [pid for pid in descendants(server.pid) if "/memory\n" in Path(f"/proc/{pid}/maps").read_text()]


class GuestPages(NamedTuple):
    """`GuestPages` counts the pages that a guest has written, and all that the host has mapped for it."""

    written: int
    mapped: int


def guest_pages(pid: int) -> GuestPages:
    """Counts the pages of guest memory in a Firecracker process."""
    mappings = re.split(r"^(?=[0-9a-f]+-)", Path(f"/proc/{pid}/smaps").read_text(), flags=re.MULTILINE)
    guest = "".join(mapping for mapping in mappings if "/memory\n" in mapping)
    return GuestPages(round(sum_mib(guest, "Anonymous") * 256), round(sum_mib(guest, "Rss") * 256))


def empty() -> Iterator[Figure]:
    """Measures a run with an empty pool against a bare restore, and counts a start's pages and calls."""
    times: Times = {"Flashpan": [], "bare": []}
    burst: list[float] = []
    with serve("vm", 0) as server:
        call = server.make_runner()
        # Even a pool of none keeps the sandbox that proved the tier.
        call()
        for _ in range(15):
            wait_until_idle()
            times["Flashpan"].append(timed(call))
            burst.append(timed(call))
            burst.append(timed(call))
            with bare.prepare_vm(firecracker(), latest_snapshot()) as vm:
                wait_until_idle()
                times["bare"].append(timed(functools.partial(vm.restore, latest_snapshot())))
                bare_pages = guest_pages(vm.process.pid if vm.process else 0)
    figure = compare("vm, print(1) with an empty pool", times, "times a bare restore", 1.25)
    yield dataclasses.replace(
        figure, note="after a pause, in which the server has jailed a spare Firecracker"
    )
    figure = compare("vm, sustained", {**times, "Flashpan": burst}, "times a bare restore", None)
    yield dataclasses.replace(
        figure, note="with no pool and no pause, so the jailer and teardown are included"
    )

    # A pooled VM has been restored, and has run one short program.
    with serve("vm", 1, FLASHPAN_LOG="debug") as server:
        wait_until_idle()
        calls = server.log.read_text().count("calling Firecracker")
        server.make_runner()()
        wait_until_idle()
        calls = server.log.read_text().count("calling Firecracker") - calls
        [(written, mapped)] = map(guest_pages, firecracker_pids(server))
    amounts = {
        "written": written,
        "mapped": mapped,
        "bare, written": bare_pages.written,
        "bare, mapped": bare_pages.mapped,
    }
    yield Figure(
        "vm, pages written by a start and a run", written, "pages", amounts={**amounts}, amount_unit="pages"
    )
    yield Figure("vm, calls to Firecracker for a start", calls, "calls")


def pooled() -> Iterator[Figure]:
    """Measures a run from a full pool against a cold boot."""
    times: Times = {"Flashpan": [], "cold boot": []}
    subprocess.run([FLASHPAN, "setup", "--tier", "vm"], check=True)
    for _ in range(3):
        # Without its snapshot the server boots a VM, and records the time to its agent's first answer.
        lock = os.open(latest_snapshot(), os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(latest_snapshot())
        os.close(lock)
        with serve("vm", 4) as server:
            times["cold boot"].append(json.loads((latest_snapshot() / "boot.json").read_text())["boot_ms"])
            times["Flashpan"] += time_in_turns({"run": server.make_runner()}, 7, wait_until_idle)["run"]
    yield compare("vm, pooled print(1)", times, "times a cold boot", 1 / 25)


def has_reflinks() -> bool:
    """Returns whether the cache's filesystem can copy a file by reference."""
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        Path(folder, "a").write_text("a")
        return not subprocess.run(["cp", "--reflink", "a", "b"], cwd=folder, capture_output=True).returncode


def fork() -> Iterator[Figure]:
    """Measures a fork against a full snapshot and restore by Firecracker alone."""
    times: Times = {"Flashpan": [], "with a first command": [], "full snapshot and restore": []}
    with serve("vm", 0) as server:
        for _ in range(11):
            sandbox = server.create_sandbox()
            sandbox.run("cd /dev/shm; head -c 10M /dev/urandom >changed; md5sum changed >sum")
            # The server jails its spare Firecracker a moment after a start.
            time.sleep(5.5 if EMULATED else 0.6)
            wait_until_idle()
            started = time.perf_counter()
            copy = sandbox.fork()
            times["Flashpan"].append((time.perf_counter() - started) * 1000)
            copy.run("true")
            times["with a first command"].append((time.perf_counter() - started) * 1000)
            copy.run("cd /dev/shm; md5sum -c sum")
            copy.kill()
            sandbox.kill()
            prepare = functools.partial(bare.prepare_vm, firecracker(), latest_snapshot())
            with prepare() as original, prepare() as clone:
                original.restore(latest_snapshot())
                wait_until_idle()
                times["full snapshot and restore"].append(timed(functools.partial(original.fork_to, clone)))
    figure = compare("vm, a fork with 10 MiB changed", times, "times a full snapshot and restore", 0.5)
    if not has_reflinks():
        figure.note = "the target is for a FLASHPAN_CACHE with reflinks, and this has none"
    yield figure


class PrivateMemory(NamedTuple):
    """A `PrivateMemory` is the MiB that one Firecracker process shares with no other."""

    # This counts anonymous pages and page tables.
    anonymous: float
    # This counts what is cached of the jailer's copy of Firecracker.
    executable: float


def private_memory(pid: int) -> PrivateMemory:
    """Measures the private memory of a Firecracker process."""
    command = ["fincore", "--bytes", "--noheadings", "--output=RES", f"/proc/{pid}/exe"]
    status = Path(f"/proc/{pid}/status").read_text()
    return PrivateMemory(sum_mib(status, "RssAnon", "VmPTE"), int(subprocess.check_output(command)) / 2**20)


def start_time(pid: int) -> int:
    """Returns when a process started, in ticks since the boot."""
    return int(Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1].split()[19])


def available_mib() -> float:
    """Returns the host's available memory once the machine is idle."""
    wait_until_idle()
    return sum_mib(Path("/proc/meminfo").read_text(), "MemAvailable")


def memory() -> Iterator[Figure]:
    """Measures the host memory that an idle long-lived sandbox takes."""
    with serve("vm", 2) as server:
        before = available_mib()
        for _ in range(ALIVE):
            # The wait makes each sandbox come from the pool, where it has touched more pages.
            wait_until_idle()
            server.create_sandbox().run("true")
        time.sleep(IDLE_SECONDS)
        taken = (before - available_mib()) / ALIVE
        # The two that still wait in the pool are the newest.
        pids = sorted(firecracker_pids(server), key=start_time)[:ALIVE]
        sizes = sorted(map(private_memory, pids), key=sum)
    anonymous = statistics.mean(size.anonymous for size in sizes)
    executable = statistics.mean(size.executable for size in sizes)
    amounts = {
        "anonymous": anonymous,
        "the jailer's copy of Firecracker": executable,
        "both, at most": sum(sizes[-1]),
    }
    name = f"vm, private host memory of an idle sandbox, with {len(sizes)} alive"
    yield Figure(name, anonymous + executable, "MiB", 6, amounts=amounts, amount_unit="MiB")
    note = "this counts the host kernel's memory and the orchestrator's, and not what can be reclaimed"
    yield Figure("vm, fall in the host's available memory for each of them", taken, "MiB", note=note)


def freed() -> Iterator[Figure]:
    """Measures how much of the memory that a sandbox has used and freed it still holds a little later."""
    with serve("vm", 0) as server:
        sandbox = server.create_sandbox()
        sandbox.run("true")
        time.sleep(IDLE_SECONDS)
        [pid] = firecracker_pids(server)
        idle = sum(private_memory(pid))
        sandbox.run("python3 -c 'used = b\"x\" * (150 << 20)'")
        ended = time.monotonic()
        at_exit = sum(private_memory(pid))
        time.sleep(ended + IDLE_SECONDS - time.monotonic())
        later = sum(private_memory(pid))
    name = f"vm, memory above idle, {IDLE_SECONDS} s after using 150 MiB"
    amounts = {"idle": idle, "as the program ended": at_exit, "later": later}
    yield Figure(name, later - idle, "MiB", 30, amounts=amounts, amount_unit="MiB")
