"""This module measures `flashpan eval` against the human-eval harness, and at ten times the size."""

import contextlib
import gzip
import itertools
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .figures import EMULATED, Figure, Times, timed
from .server import FLASHPAN, REPO, anonymous_mib, descendants

# This environment has the `human-eval` package, and so the problems too.
VENV = REPO / "target/bench-tools"
# Emulation would otherwise time the slowest references out.
TIMEOUT = "60" if EMULATED else "3"
HARNESS = """import sys
from human_eval.evaluation import evaluate_functional_correctness as evaluate
evaluate(sys.argv[1], n_workers=int(sys.argv[2]), timeout=float(sys.argv[3]))"""


def problems_path() -> Path:
    """Returns the path of HumanEval's problems."""
    return next(VENV.glob("lib/*/site-packages/human_eval/data/HumanEval.jsonl.gz"))


def humaneval_problems() -> list[dict[str, Any]]:
    """Returns HumanEval's problems."""
    return [json.loads(line) for line in gzip.decompress(problems_path().read_bytes()).splitlines()]


def reference_samples(count: int) -> Iterator[dict[str, str]]:
    """Yields the reference solutions in turn as `count` samples, each made unlike all others."""
    for index, row in zip(range(count), itertools.cycle(humaneval_problems())):
        yield {"task_id": row["task_id"], "completion": f"{row['canonical_solution']}\nSAMPLE = {index}\n"}


@contextlib.contextmanager
def samples_file(count: int) -> Iterator[Path]:
    """Yields a file of reference samples to grade, and afterwards checks that all of them passed."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "samples.jsonl")
        with path.open("w") as file:
            for sample in reference_samples(count):
                print(json.dumps(sample), file=file)
        yield path
        with open(f"{path}_results.jsonl") as results:
            if (passed := sum(json.loads(line)["passed"] is True for line in results)) != count:
                raise SystemExit(f"only {passed} of {count} references passed")


def start_eval(path: Path, tier: str) -> subprocess.Popen[bytes]:
    """Starts `flashpan eval` on a file of samples, with a private server."""
    command = [
        FLASHPAN,
        "eval",
        str(path),
        "--problems",
        str(problems_path()),
        "--tier",
        tier,
        "--timeout",
        TIMEOUT,
    ]
    env = {**os.environ, "FLASHPAN_HOME": str(path.parent / "home"), "FLASHPAN_URL": ""}
    return subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def compare_with_human_eval(tier: str, count: int, workers: set[int], target: float) -> Figure:
    """Compares Flashpan's rate with human-eval's at the best of these numbers of workers."""
    subprocess.run([FLASHPAN, "setup", "--tier", tier], check=True)
    times: Times = {}
    for _ in range(3):
        with samples_file(count) as path:
            times.setdefault("Flashpan", []).append(timed(lambda: start_eval(path, tier).wait()))
        for worker_count in sorted(workers):
            with samples_file(count) as path:
                command = [str(VENV / "bin/python"), "-c", HARNESS, str(path), str(worker_count), TIMEOUT]
                taken = timed(lambda: subprocess.run(command, capture_output=True, check=True))  # noqa: B023
                times.setdefault(f"human-eval, {worker_count} at once", []).append(taken)
    ours = times.pop("Flashpan")
    best, theirs = min(times.items(), key=lambda side: statistics.median(side[1]))
    rates = {
        "Flashpan": count * 1000 / statistics.median(ours),
        "human-eval": count * 1000 / statistics.median(theirs),
    }
    return Figure(
        f"{tier}, eval of HumanEval",
        rates["Flashpan"] / rates["human-eval"],
        "times human-eval's best rate",
        at_least=target,
        amounts={} if EMULATED else rates,
        amount_unit="samples/s",
        note=f"{count} samples, from start to exit",
    ).with_times({"Flashpan": ours, best: theirs})


def speed() -> Iterator[Figure]:
    """Measures grading on the `container` tier against human-eval."""
    cpus = len(os.sched_getaffinity(0))
    yield compare_with_human_eval("container", 1640, {cpus, 2 * cpus, 4}, 5)


def cells() -> Iterator[Figure]:
    """Measures grading on the `vm` tier, where samples run in cells, against human-eval."""
    cpus = len(os.sched_getaffinity(0))
    yield compare_with_human_eval("vm", 164 if EMULATED else 1640, {cpus, 2 * cpus}, 1.5)


def tree_anonymous_mib(pid: int) -> float:
    """Returns the anonymous memory of a process and of all processes below it."""
    total = 0.0
    for process in pid, *descendants(pid):
        with contextlib.suppress(OSError):
            total += anonymous_mib(process)
    return total


class Cost(NamedTuple):
    """A `Cost` is what one evaluation took."""

    seconds: float
    # This is the most memory that two readings in a row both reached, which leaves out brief spikes.
    peak_mib: float


def measure_cost(count: int) -> Cost:
    """Grades `count` samples, and returns the cost."""
    with samples_file(count) as path:
        started = time.perf_counter()
        sizes = []
        with start_eval(path, "container") as process:
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    sizes.append(tree_anonymous_mib(process.pid))
                time.sleep(0.2)
        return Cost(time.perf_counter() - started, max(map(min, itertools.pairwise(sizes))))


def scale() -> Iterator[Figure]:
    """Measures the memory and the time for 100,000 samples against those for 10,000."""
    # The baseline runs before and after, since a shared host's speed drifts over the minutes between.
    before = measure_cost(10_000)
    large = measure_cost(100_000)
    after = measure_cost(10_000)
    small = Cost(*map(statistics.mean, zip(before, after, strict=True)))
    for what, few, many, unit, target in (
        ("memory", small.peak_mib, large.peak_mib, "MiB", 1.25),
        ("time", small.seconds, large.seconds, "s", 11),
    ):
        amounts = {"100,000": many, "10,000": few}
        name = f"container, {what} to grade 100,000 samples"
        yield Figure(name, many / few, "times that of 10,000", target, amounts=amounts, amount_unit=unit)
