"""One server with 50 long-lived containers, and with 500."""

import random
from collections.abc import Iterator
from pathlib import Path

from .figures import Figure, Times, breathe, compare, in_turns, settle
from .server import Box, descendants, mib, serve

FEW, MANY = 50, 500


def containers() -> Iterator[Figure]:
    boxes: list[Box] = []
    pick = random.Random(0).choice
    own: dict[str, float] = {}
    whole: dict[str, float] = {}
    runs: Times = {f"{MANY} alive": [], f"{FEW} alive": []}
    commands: Times = {side: [] for side in runs}
    with serve("container", 4, f"sandboxes.max_running = {MANY}") as server:
        for count in (FEW, MANY) * 2:
            while len(boxes) < count:
                boxes.append(server.create())
                boxes[-1].run("sleep 3600 >/dev/null 2>&1 &")
            while len(boxes) > count:
                boxes.pop().kill()
            settle()
            side = f"{count} alive"
            if side not in own:
                own[side] = mib(Path(f"/proc/{server.pid}/status").read_text(), "RssAnon")
                rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in descendants(server.pid))
                whole[side] = own[side] + sum(mib(rollup, "Pss") for rollup in rollups)
            times = in_turns(
                {"run": server.caller(), "command": lambda: pick(boxes).run("true")}, 100, breathe
            )
            runs[side] += times["run"]
            commands[side] += times["command"]
    baseline = f"times that with {FEW}"
    for name, sizes in ("the orchestrator's memory", own), ("the memory of all processes", whole):
        few, many = sizes.values()
        yield Figure(
            f"{MANY} containers, {name}", many / few, baseline, MANY / FEW, amounts=sizes, amount_unit="MiB"
        )
    yield compare(f"{MANY} containers, pooled print(1)", runs, baseline, 1.5)
    yield compare(f"{MANY} containers, a command in one", commands, baseline, 1.5)
