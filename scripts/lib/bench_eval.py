"""`flashpan eval` against the human-eval harness, and against itself at ten times the size.

Usage: bench_eval.py FLASHPAN VENV, where VENV has the `human-eval` package, and so the problems too.
"""

import contextlib
import gzip
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from figures import report, timed

HARNESS = """import sys
from human_eval.evaluation import evaluate_functional_correctness as evaluate
evaluate(sys.argv[1], n_workers=int(sys.argv[2]))"""

flashpan, venv = sys.argv[1], Path(sys.argv[2])
[problems] = venv.glob("lib/*/site-packages/human_eval/data/HumanEval.jsonl.gz")


@contextlib.contextmanager
def samples(count: int) -> Iterator[Path]:
    """The references in turn, each made unlike all others. Afterwards every one must have passed."""
    rows = [json.loads(line) for line in gzip.decompress(problems.read_bytes()).splitlines()]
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


def start(path: Path) -> subprocess.Popen[bytes]:
    command = [flashpan, "eval", str(path), "--problems", str(problems), "--tier", "container"]
    env = {**os.environ, "FLASHPAN_HOME": str(path.parent / "home"), "FLASHPAN_URL": ""}
    return subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def rate(count: int, harness_workers: int | None) -> float:
    with samples(count) as path:
        if harness_workers is None:
            return count * 1000 / timed(lambda: start(path).wait())
        command = [str(venv / "bin/python"), "-c", HARNESS, str(path), str(harness_workers)]
        return count * 1000 / timed(lambda: subprocess.run(command, capture_output=True, check=True))


def bench_speed() -> None:
    count, cpus = 1640, len(os.sched_getaffinity(0))
    sides = [None, *sorted({cpus, 2 * cpus, 4})]
    rounds = [[rate(count, side) for side in sides] for _ in range(3)]
    ours, *theirs = (statistics.median(side) for side in zip(*rounds, strict=True))
    details = [f"flashpan eval: {ours:.0f} samples/s, the median of 3 runs of {count}, from start to exit"]
    details += [f"human-eval, {n} workers: {speed:.1f}" for n, speed in zip(sides[1:], theirs, strict=True)]
    report("eval on container", ours / max(theirs), "times human-eval's best rate", 4, details, "least")


def resident_mib(pid: int | str) -> float:
    """Of the process and all below it, without the pages of files."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        below = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    except OSError:
        return 0
    own = sum(map(int, re.findall(r"^RssAnon:\s+(\d+)", status, re.MULTILINE))) / 1024
    return own + sum(map(resident_mib, below.split()))


def measure(count: int) -> tuple[float, float]:
    """Seconds, and the most memory that was held for as long as a sample of it and the next."""
    with samples(count) as path:
        started, sizes = time.perf_counter(), []
        with start(path) as process:
            while process.poll() is None:
                sizes.append(resident_mib(process.pid))
                time.sleep(0.2)
        return time.perf_counter() - started, max(map(min, itertools.pairwise(sizes)))


def bench_scale() -> None:
    (short, small), (long, large) = measure(10_000), measure(100_000)
    name = "eval of 100,000 samples"
    report(
        f"{name}, memory", large / small, "times that of 10,000", 1.25, [f"{large:.0f} and {small:.0f} MiB"]
    )
    report(f"{name}, time", long / short, "times that of 10,000", 11, [f"{long:.0f} and {short:.1f} s"])


if __name__ == "__main__":
    subprocess.run([flashpan, "setup", "--tier", "container"], check=True)
    bench_speed()
    bench_scale()
