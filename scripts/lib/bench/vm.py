"""Starts, forks and memory on the `vm` tier."""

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

from . import bare
from .figures import EMULATED, Figure, Times, compare, in_turns, settle, timed
from .server import CACHE, FLASHPAN, Server, descendants, mib, serve

SNAPSHOTS = "v1/snapshots/1cpu-256mib-1024disk-*/state"
ALIVE = 50


def snapshot() -> Path:
    """The one that was last used."""
    return max((state.parent for state in CACHE.glob(SNAPSHOTS)), key=os.path.getmtime)


@functools.cache
def firecracker() -> Path:
    return Path(subprocess.check_output([FLASHPAN, "setup", "--firecracker-only"], text=True).strip())


def machines(server: Server) -> list[int]:
    return [pid for pid in descendants(server.pid) if "/memory\n" in Path(f"/proc/{pid}/maps").read_text()]


def pages(pid: int) -> tuple[int, int]:
    """Of the guest's memory: those that it has written, and all that the host has mapped for it."""
    mappings = re.split(r"^(?=[0-9a-f]+-)", Path(f"/proc/{pid}/smaps").read_text(), flags=re.MULTILINE)
    guest = "".join(mapping for mapping in mappings if "/memory\n" in mapping)
    return round(mib(guest, "Anonymous") * 256), round(mib(guest, "Rss") * 256)


def empty() -> Iterator[Figure]:
    times: Times = {"Flashpan": [], "bare": []}
    burst: list[float] = []
    with serve("vm", 0) as server:
        call = server.caller()
        # Even a pool of none keeps the sandbox that proved the tier.
        call()
        for _ in range(15):
            settle()
            times["Flashpan"].append(timed(call))
            burst += timed(call), timed(call)
            with bare.machine(firecracker(), snapshot()) as machine:
                settle()
                times["bare"].append(timed(functools.partial(machine.restore, snapshot())))
                least = pages(machine.process.pid if machine.process else 0)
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
        settle()
        calls = server.log.read_text().count("calling Firecracker")
        server.caller()()
        settle()
        calls = server.log.read_text().count("calling Firecracker") - calls
        [(written, mapped)] = map(pages, machines(server))
    amounts = {"written": written, "mapped": mapped, "bare, written": least[0], "bare, mapped": least[1]}
    yield Figure(
        "vm, pages written by a start and a run", written, "pages", amounts={**amounts}, amount_unit="pages"
    )
    yield Figure("vm, calls to Firecracker for a start", calls, "calls")


def pooled() -> Iterator[Figure]:
    times: Times = {"Flashpan": [], "cold boot": []}
    subprocess.run([FLASHPAN, "setup", "--tier", "vm"], check=True)
    for _ in range(3):
        # Without its snapshot the server boots a VM, and records the time to its agent's first answer.
        lock = os.open(snapshot(), os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(snapshot())
        os.close(lock)
        with serve("vm", 4) as server:
            times["cold boot"].append(json.loads((snapshot() / "boot.json").read_text())["boot_ms"])
            times["Flashpan"] += in_turns({"run": server.caller()}, 7, settle)["run"]
    yield compare("vm, pooled print(1)", times, "times a cold boot", 1 / 25)


def has_reflinks() -> bool:
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        Path(folder, "a").write_text("a")
        return not subprocess.run(["cp", "--reflink", "a", "b"], cwd=folder, capture_output=True).returncode


def fork() -> Iterator[Figure]:
    times: Times = {"Flashpan": [], "with a first command": [], "full snapshot and restore": []}
    with serve("vm", 0) as server:
        for _ in range(11):
            box = server.create()
            box.run("cd /dev/shm; head -c 10M /dev/urandom >changed; md5sum changed >sum")
            # The server jails its spare Firecracker a moment after a start.
            time.sleep(5.5 if EMULATED else 0.6)
            settle()
            started = time.perf_counter()
            copy = box.fork()
            times["Flashpan"].append((time.perf_counter() - started) * 1000)
            copy.run("true")
            times["with a first command"].append((time.perf_counter() - started) * 1000)
            copy.run("cd /dev/shm; md5sum -c sum")
            copy.kill()
            box.kill()
            new = functools.partial(bare.machine, firecracker(), snapshot())
            with new() as original, new() as clone:
                original.restore(snapshot())
                settle()
                times["full snapshot and restore"].append(timed(functools.partial(original.fork_to, clone)))
    figure = compare("vm, a fork with 10 MiB changed", times, "times a full snapshot and restore", 0.5)
    figure.note = (
        "" if has_reflinks() else "the target is for a FLASHPAN_CACHE with reflinks, and this has none"
    )
    yield figure


def private_mib(pid: int) -> tuple[float, float]:
    """Its anonymous pages and page tables, and what is cached of the jailer's copy of Firecracker."""
    command = ["fincore", "--bytes", "--noheadings", "--output=RES", f"/proc/{pid}/exe"]
    status = Path(f"/proc/{pid}/status").read_text()
    return mib(status, "RssAnon", "VmPTE"), int(subprocess.check_output(command)) / 2**20


def available_mib() -> float:
    settle()
    return mib(Path("/proc/meminfo").read_text(), "MemAvailable")


def memory() -> Iterator[Figure]:
    with serve("vm", 2) as server:
        before = available_mib()
        for _ in range(ALIVE):
            # So that each comes from the pool, where it has touched more pages.
            settle()
            server.create().run("true")
        taken = (before - available_mib()) / ALIVE
        # The two that still wait in the pool are the smallest.
        sizes = sorted(map(private_mib, machines(server)), key=sum)[-ALIVE:]
    own, copy = map(statistics.mean, zip(*sizes, strict=True))
    amounts = {"anonymous": own, "the jailer's copy of Firecracker": copy, "both, at most": sum(sizes[-1])}
    name = f"vm, private host memory of an idle sandbox, with {len(sizes)} alive"
    yield Figure(name, own + copy, "MiB", 8, amounts=amounts, amount_unit="MiB")
    note = "this counts the host kernel's memory and the orchestrator's, and not what can be reclaimed"
    yield Figure("vm, fall in the host's available memory for each of them", taken, "MiB", note=note)
