"""Timing work, and the record of one figure."""

import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

EMULATED = "FLASHPAN_LAB" in os.environ

Times = dict[str, list[float]]


@dataclass
class Figure:
    name: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    # The p50, p99 and n of each side's times.
    times: dict[str, dict[str, float]] = field(default_factory=dict)
    time_unit: str = "ms"
    # Other quantities of each side, all in one unit.
    amounts: dict[str, float] = field(default_factory=dict)
    amount_unit: str = ""
    note: str = ""
    emulated: bool = EMULATED

    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least

    def with_times(self, times: Times) -> "Figure":
        """Emulated times say nothing about real hardware, so they are scaled to the last side's."""
        scale = 1.0
        if self.emulated:
            scale, self.time_unit = statistics.median([*times.values()][-1]), "times the baseline's p50"
        for side, taken in times.items():
            p99 = sorted(taken)[math.ceil(len(taken) * 0.99) - 1]
            self.times[side] = {"p50": statistics.median(taken) / scale, "p99": p99 / scale, "n": len(taken)}
        return self


def compare(name: str, times: Times, unit: str, at_most: float | None) -> Figure:
    """The first side's median over the last's."""
    ours, *_, theirs = map(statistics.median, times.values())
    return Figure(name, ours / theirs, unit, at_most).with_times(times)


def timed(work: Callable[[], object]) -> float:
    """In milliseconds."""
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def in_turns(sides: Mapping[str, Callable[[], object]], rounds: int, pause: Callable[[], object]) -> Times:
    """The pause lets teardown and refill end, so that no side pays for another's."""
    times: Times = {side: [] for side in sides}
    for _ in range(rounds):
        for side, work in sides.items():
            pause()
            times[side].append(timed(work))
    return times


def breathe() -> None:
    time.sleep(0.03)


def settle() -> None:
    """Waits until the machine is idle, which it is once the pool has refilled."""

    def ticks() -> list[int]:
        # Up to the time that a hypervisor took, which is not ours.
        return [int(count) for count in Path("/proc/stat").read_text().split()[1:8]]

    for _ in range(40):
        before = ticks()
        time.sleep(0.5)
        after = ticks()
        # In hundredths of a second, so that this is a fifth of one CPU however many there are.
        if sum(after) - after[3] - (sum(before) - before[3]) <= 10:
            return
    print("bench: the machine stays busy, so this figure may be off", file=sys.stderr)
