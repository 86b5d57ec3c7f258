"""This module times work, and has the record of one figure."""

import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

EMULATED = "FLASHPAN_LAB" in os.environ

# A side is one of the things that are compared. `Times` holds each side's times in milliseconds.
Times = dict[str, list[float]]


@dataclass
class Figure:
    """A `Figure` is one published number, with its target and the measurements behind it."""

    name: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    # This holds the p50, p99 and n of each side's times.
    times: dict[str, dict[str, float]] = field(default_factory=dict)
    time_unit: str = "ms"
    # This holds another quantity of each side, in `amount_unit`.
    amounts: dict[str, float] = field(default_factory=dict)
    amount_unit: str = ""
    note: str = ""
    emulated: bool = EMULATED

    def met(self) -> bool | None:
        """Returns whether the figure meets its target, or None if it has no target."""
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least

    def with_times(self, times: Times) -> "Figure":
        """Adds each side's percentiles, and returns the figure.

        Emulated times say nothing about real hardware, so they are scaled to the last side's.
        """
        scale = 1.0
        if self.emulated:
            scale = statistics.median([*times.values()][-1])
            self.time_unit = "times the baseline's p50"
        for side, taken in times.items():
            p99 = sorted(taken)[math.ceil(len(taken) * 0.99) - 1]
            self.times[side] = {"p50": statistics.median(taken) / scale, "p99": p99 / scale, "n": len(taken)}
        return self


def compare(name: str, times: Times, unit: str, at_most: float | None) -> Figure:
    """Returns the figure whose value is the first side's median over the last side's."""
    ours, *_, theirs = map(statistics.median, times.values())
    return Figure(name, ours / theirs, unit, at_most).with_times(times)


def timed(work: Callable[[], object]) -> float:
    """Runs `work`, and returns the milliseconds that it took."""
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def time_in_turns(
    sides: Mapping[str, Callable[[], object]], rounds: int, pause: Callable[[], object]
) -> Times:
    """Times each side in turn, `rounds` times over.

    The pause before each lets teardown and refill end, so that no side pays for another's.
    """
    times: Times = {side: [] for side in sides}
    for _ in range(rounds):
        for side, work in sides.items():
            pause()
            times[side].append(timed(work))
    return times


def short_pause() -> None:
    """Sleeps for long enough that one container is torn down and replaced."""
    time.sleep(0.03)


def wait_until_idle() -> None:
    """Waits until the machine is idle, which it is once the pool has refilled."""

    def ticks() -> list[int]:
        # The fields stop before the time that a hypervisor stole, which is not this machine's work.
        return [int(count) for count in Path("/proc/stat").read_text().split()[1:8]]

    for _ in range(40):
        before = ticks()
        time.sleep(0.5)
        after = ticks()
        # Field 3 is idle time. Ticks are hundredths of a second, so 10 is a fifth of one CPU.
        if sum(after) - after[3] - (sum(before) - before[3]) <= 10:
            return
    print("bench: the machine stays busy, so this figure may be off", file=sys.stderr)
