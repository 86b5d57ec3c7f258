"""This module measures one server with 50 long-lived containers, and with 500."""

import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .figures import Figure, Times, compare, short_pause, time_in_turns, wait_until_idle
from .server import LongLivedSandbox, Server, anonymous_mib, descendants, serve, sum_mib

FEW = 50
MANY = 500


class MemoryUse(NamedTuple):
    """A `MemoryUse` is a server's memory in MiB."""

    # This counts the orchestrator's anonymous pages.
    orchestrator: float
    # This adds the proportional share of every process below the orchestrator.
    total: float


def memory_use(server: Server) -> MemoryUse:
    """Returns what a server and its sandboxes use now."""
    orchestrator = anonymous_mib(server.pid)
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in descendants(server.pid))
    return MemoryUse(orchestrator, orchestrator + sum(sum_mib(rollup, "Pss") for rollup in rollups))


def containers() -> Iterator[Figure]:
    """Measures how memory for each sandbox, runs and commands change from few sandboxes to many."""
    sandboxes: list[LongLivedSandbox] = []
    pick = random.Random(0).choice
    orchestrator_kib: dict[str, float] = {}
    total_kib: dict[str, float] = {}
    runs: Times = {f"{MANY} alive": [], f"{FEW} alive": []}
    commands: Times = {side: [] for side in runs}
    with serve("container", 4, f"sandboxes.max_running = {MANY}") as server:
        # The first of each kind starts what all others share.
        server.make_runner()()
        server.create_sandbox().kill()
        wait_until_idle()
        empty = memory_use(server)
        for count in (FEW, MANY) * 2:
            while len(sandboxes) < count:
                sandboxes.append(server.create_sandbox())
                sandboxes[-1].run("sleep 3600 >/dev/null 2>&1 &")
            while len(sandboxes) > count:
                sandboxes.pop().kill()
            # Idle containers take some CPU time, so the machine is never quite idle.
            time.sleep(3)
            side = f"{count} alive"
            if side not in orchestrator_kib:
                now = memory_use(server)
                orchestrator_kib[side] = (now.orchestrator - empty.orchestrator) * 1024 / count
                total_kib[side] = (now.total - empty.total) * 1024 / count
            times = time_in_turns(
                {"run": server.make_runner(), "command": lambda: pick(sandboxes).run("true")},
                100,
                short_pause,
            )
            runs[side] += times["run"]
            commands[side] += times["command"]
    baseline = f"times that with {FEW}"
    for name, each in ("the orchestrator's memory", orchestrator_kib), ("all processes' memory", total_kib):
        few, many = each.values()
        yield Figure(
            f"{MANY} containers, {name} for each", many / few, baseline, 1.25, amounts=each, amount_unit="KiB"
        )
    yield compare(f"{MANY} containers, pooled print(1)", runs, baseline, 1.5)
    yield compare(f"{MANY} containers, a command in one", commands, baseline, 1.5)
