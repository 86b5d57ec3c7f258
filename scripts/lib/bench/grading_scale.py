"""This module measures whether the time and the memory of `flashpan eval` stay flat as its work grows."""

import contextlib
import itertools
import statistics
import subprocess
import time
from collections.abc import Iterator
from typing import NamedTuple

from . import workloads
from .figures import Figure
from .grading import CASES, environment, eval_command, warm_up
from .server import anonymous_mib, descendants
from .workloads import Workload


class Cost(NamedTuple):
    """A `Cost` is what one evaluation took."""

    seconds: float
    # This is the most memory that two readings in a row both reached, which leaves out brief spikes.
    peak_mib: float


def tree_anonymous_mib(pid: int) -> float:
    """Returns the anonymous memory of a process and of all processes below it."""
    total = 0.0
    for process in pid, *descendants(pid):
        with contextlib.suppress(OSError):
            total += anonymous_mib(process)
    return total


def measure_cost(workload: Workload) -> Cost:
    """Grades a workload on `container`, and returns the cost."""
    with workload.files() as files:
        command = eval_command(files, "--tier", "container")
        quiet = subprocess.DEVNULL
        started = time.perf_counter()
        sizes = []
        with subprocess.Popen(command, env=environment(files), stdout=quiet, stderr=quiet) as process:
            while process.poll() is None:
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    sizes.append(tree_anonymous_mib(process.pid))
                    process.wait(0.2)
        return Cost(time.perf_counter() - started, max(map(min, itertools.pairwise(sizes))))


def compare_with_tenth(small: Workload, large: dict[str, Workload], tenth: str) -> Iterator[Figure]:
    """Compares each of the `large` workloads, by its name, with one that is a tenth of its size."""
    warm_up(small, "--tier", "container")
    # The baseline runs before and after, since a shared host's speed drifts over the minutes between.
    before = measure_cost(small)
    costs = {name: measure_cost(workload) for name, workload in large.items()}
    base = Cost(*map(statistics.mean, zip(before, measure_cost(small), strict=True)))
    for name, cost in costs.items():
        for what, few, many, unit, target in (
            ("memory", base.peak_mib, cost.peak_mib, "MiB", 1.25),
            ("time", base.seconds, cost.seconds, "s", 11),
        ):
            title = f"container, {what} to grade {name}"
            amounts = {name: many, tenth: few}
            yield Figure(
                title, many / few, f"times that of {tenth}", target, amounts=amounts, amount_unit=unit
            )


def tenfold() -> Iterator[Figure]:
    """Measures Python's short cases at ten times the cases, and at ten times the samples."""
    large = {
        f"100 samples of {10 * CASES} cases": workloads.python_cases(20, 5, 10 * CASES),
        f"1,000 samples of {CASES} cases": workloads.python_cases(200, 5, CASES),
    }
    yield from compare_with_tenth(
        workloads.python_cases(20, 5, CASES), large, f"100 samples of {CASES} cases"
    )


def scale() -> Iterator[Figure]:
    """Measures 100,000 samples of HumanEval against 10,000."""
    large = {"100,000 samples": workloads.humaneval(100_000)}
    yield from compare_with_tenth(workloads.humaneval(10_000), large, "10,000 samples")
