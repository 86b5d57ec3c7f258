"""One server with 50 long-lived containers, and with 500."""

import random
import time
from collections.abc import Iterator
from pathlib import Path

from .figures import Figure, Times, breathe, compare, in_turns, settle
from .server import Box, Server, descendants, mib, serve

FEW, MANY = 50, 500


def sizes(server: Server) -> tuple[float, float]:
    """In MiB: the orchestrator's anonymous pages, and those with the share of every process below it."""
    own = mib(Path(f"/proc/{server.pid}/status").read_text(), "RssAnon")
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in descendants(server.pid))
    return own, own + sum(mib(rollup, "Pss") for rollup in rollups)


def containers() -> Iterator[Figure]:
    boxes: list[Box] = []
    pick = random.Random(0).choice
    own: dict[str, float] = {}
    whole: dict[str, float] = {}
    runs: Times = {f"{MANY} alive": [], f"{FEW} alive": []}
    commands: Times = {side: [] for side in runs}
    with serve("container", 4, f"sandboxes.max_running = {MANY}") as server:
        # The first of each kind starts what all others share.
        server.caller()()
        server.create().kill()
        settle()
        empty = sizes(server)
        for count in (FEW, MANY) * 2:
            while len(boxes) < count:
                boxes.append(server.create())
                boxes[-1].run("sleep 3600 >/dev/null 2>&1 &")
            while len(boxes) > count:
                boxes.pop().kill()
            # Idle containers take some CPU time, so the machine never quite settles.
            time.sleep(3)
            side = f"{count} alive"
            if side not in own:
                own[side], whole[side] = (
                    (now - then) * 1024 / count for now, then in zip(sizes(server), empty, strict=True)
                )
            times = in_turns(
                {"run": server.caller(), "command": lambda: pick(boxes).run("true")}, 100, breathe
            )
            runs[side] += times["run"]
            commands[side] += times["command"]
    baseline = f"times that with {FEW}"
    for name, each in ("the orchestrator's memory", own), ("all processes' memory", whole):
        few, many = each.values()
        yield Figure(
            f"{MANY} containers, {name} for each", many / few, baseline, 1.25, amounts=each, amount_unit="KiB"
        )
    yield compare(f"{MANY} containers, pooled print(1)", runs, baseline, 1.5)
    yield compare(f"{MANY} containers, a command in one", commands, baseline, 1.5)
