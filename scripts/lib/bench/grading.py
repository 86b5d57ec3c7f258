"""`flashpan eval` against the human-eval harness, and against itself at ten times the size."""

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

from .figures import EMULATED, Figure, Times, timed
from .server import FLASHPAN, REPO, descendants, mib

# It has the `human-eval` package, and so the problems too.
VENV = REPO / "target/bench-tools"
# Emulation would otherwise time the slowest references out.
TIMEOUT = "60" if EMULATED else "3"
HARNESS = """import sys
from human_eval.evaluation import evaluate_functional_correctness as evaluate
evaluate(sys.argv[1], n_workers=int(sys.argv[2]), timeout=float(sys.argv[3]))"""


def problems() -> Path:
    return next(VENV.glob("lib/*/site-packages/human_eval/data/HumanEval.jsonl.gz"))


@contextlib.contextmanager
def samples(count: int) -> Iterator[Path]:
    """The references in turn, each made unlike all others. Afterwards every one must have passed."""
    rows = [json.loads(line) for line in gzip.decompress(problems().read_bytes()).splitlines()]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "samples.jsonl")
        with path.open("w") as file:
            for index, row in zip(range(count), itertools.cycle(rows)):
                completion = f"{row['canonical_solution']}\nSAMPLE = {index}\n"
                print(json.dumps({"task_id": row["task_id"], "completion": completion}), file=file)
        yield path
        with open(f"{path}_results.jsonl") as results:
            if (passed := sum(json.loads(line)["passed"] is True for line in results)) != count:
                raise SystemExit(f"only {passed} of {count} references passed")


def start(path: Path, tier: str) -> subprocess.Popen[bytes]:
    command = [
        FLASHPAN,
        "eval",
        str(path),
        "--problems",
        str(problems()),
        "--tier",
        tier,
        "--timeout",
        TIMEOUT,
    ]
    env = {**os.environ, "FLASHPAN_HOME": str(path.parent / "home"), "FLASHPAN_URL": ""}
    return subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def race(tier: str, count: int, workers: set[int], target: float) -> Figure:
    subprocess.run([FLASHPAN, "setup", "--tier", tier], check=True)
    times: Times = {}
    for _ in range(3):
        with samples(count) as path:
            times.setdefault("Flashpan", []).append(timed(lambda: start(path, tier).wait()))
        for many in sorted(workers):
            with samples(count) as path:
                command = [str(VENV / "bin/python"), "-c", HARNESS, str(path), str(many), TIMEOUT]
                taken = timed(lambda: subprocess.run(command, capture_output=True, check=True))  # noqa: B023
                times.setdefault(f"human-eval, {many} at once", []).append(taken)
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
    cpus = len(os.sched_getaffinity(0))
    yield race("container", 1640, {cpus, 2 * cpus, 4}, 5)


def cells() -> Iterator[Figure]:
    cpus = len(os.sched_getaffinity(0))
    yield race("vm", 164 if EMULATED else 1640, {cpus, 2 * cpus}, 1.5)


def resident_mib(pid: int) -> float:
    """Of the process and all below it, without the pages of files."""
    total = 0.0
    for one in pid, *descendants(pid):
        with contextlib.suppress(OSError):
            total += mib(Path(f"/proc/{one}/status").read_text(), "RssAnon")
    return total


def measure(count: int) -> tuple[float, float]:
    """Seconds, and the most memory that was held for as long as a sample of it and the next."""
    with samples(count) as path:
        started, sizes = time.perf_counter(), []
        with start(path, "container") as process:
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    sizes.append(resident_mib(process.pid))
                time.sleep(0.2)
        return time.perf_counter() - started, max(map(min, itertools.pairwise(sizes)))


def scale() -> Iterator[Figure]:
    # The baseline runs before and after, since a shared host's speed drifts over the minutes between.
    before, (long, large), after = measure(10_000), measure(100_000), measure(10_000)
    short, small = map(statistics.mean, zip(before, after, strict=True))
    for what, few, many, unit, target in (
        ("memory", small, large, "MiB", 1.25),
        ("time", short, long, "s", 11),
    ):
        amounts = {"100,000": many, "10,000": few}
        name = f"container, {what} to grade 100,000 samples"
        yield Figure(name, many / few, "times that of 10,000", target, amounts=amounts, amount_unit=unit)
