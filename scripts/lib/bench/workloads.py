"""This module makes the problems and the samples that are graded, and checks the verdicts that they get."""

import contextlib
import gzip
import itertools
import json
import random
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .contest_problems import CPP_SOLUTIONS, EXERCISES
from .server import REPO

# This environment has the baselines' packages, and with `human-eval` its problems.
VENV = REPO / "target/bench-tools"
Row = dict[str, Any]


class Files(NamedTuple):
    """`Files` are a workload's problems and samples, as JSON Lines."""

    problems: Path
    samples: Path

    @property
    def results(self) -> Path:
        """Returns where a grader writes its rows, each with `passed`."""
        return Path(f"{self.samples}_results.jsonl")


@dataclass
class Workload:
    """A `Workload` is problems and distinct samples, with whether each sample should pass."""

    problems: list[Row] = field(default_factory=list)
    samples: list[Row] = field(default_factory=list)
    should_pass: list[bool] = field(default_factory=list)

    @contextlib.contextmanager
    def files(self) -> Iterator[Files]:
        """Yields the files to grade, and afterwards exits unless every sample got its right verdict."""
        with tempfile.TemporaryDirectory() as folder:
            files = Files(Path(folder, "problems.jsonl"), Path(folder, "samples.jsonl"))
            write_rows(files.problems, self.problems)
            write_rows(files.samples, self.samples)
            yield files
            with files.results.open() as results:
                for line, should_pass in itertools.zip_longest(results, self.should_pass):
                    if line is None or json.loads(line)["passed"] is not should_pass:
                        raise SystemExit(f"`passed` should be {should_pass} in this result: {line}")


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Writes a file of JSON Lines."""
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def humaneval_problems() -> list[Row]:
    """Returns HumanEval's problems."""
    path = next(VENV.glob("lib/*/site-packages/human_eval/data/HumanEval.jsonl.gz"))
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def reference_samples(count: int) -> Iterator[dict[str, str]]:
    """Yields HumanEval's reference solutions in turn as `count` samples, each made unlike all others."""
    for index, row in zip(range(count), itertools.cycle(humaneval_problems())):
        yield {"task_id": row["task_id"], "completion": f"{row['canonical_solution']}\nSAMPLE = {index}\n"}


def humaneval(count: int) -> Workload:
    """Returns HumanEval, with its reference solutions in turn as `count` samples."""
    return Workload(humaneval_problems(), list(reference_samples(count)), [True] * count)


def humaneval_groups(problems: int, group: int) -> Workload:
    """Returns HumanEval's first problems, each with `group` adjacent samples that repeat the prompt."""
    workload = Workload(humaneval_problems()[:problems], should_pass=[True] * problems * group)
    for row in workload.problems:
        for _ in range(group):
            code = f"SAMPLE = {len(workload.samples)}\n{row['prompt']}{row['canonical_solution']}"
            workload.samples.append({"task_id": row["task_id"], "completion": code})
    return workload


def _cases(number: int, name: str, count: int) -> tuple[list[dict[str, str]], bool]:
    """Returns the cases of the problem with this number, and whether a right solution passes them.

    One problem in seven expects a wrong answer, which catches a grader that passes everything. That answer
    is in its last case, so every sample still runs all of its cases.
    """
    cases = EXERCISES[name].cases(random.Random(number), count)
    is_sound = number % 7 != 3
    if not is_sound:
        cases[-1]["output"] = "-12345"
    return cases, is_sound


def python_cases(problems: int, group: int, cases: int) -> Workload:
    """Returns problems in LiveCodeBench's format, each with its own cases and `group` samples in Python."""
    workload = Workload()
    for number, (name, exercise) in zip(range(problems), itertools.cycle(EXERCISES.items())):
        tests, is_sound = _cases(number, name, cases)
        kind = "functional" if exercise.is_function else "stdin"
        tests = [{**test, "testtype": kind} for test in tests]
        workload.problems.append(
            {
                "question_id": f"{name}-{number}",
                "public_test_cases": json.dumps(tests[:3]),
                "private_test_cases": json.dumps(tests[3:]),
                "metadata": json.dumps({"func_name": name} if exercise.is_function else {}),
            }
        )
        for _ in range(group):
            code = f"SAMPLE = {len(workload.samples)}\n{exercise.solution}"
            workload.samples.append({"question_id": f"{name}-{number}", "completion": code})
            workload.should_pass.append(is_sound)
    return workload


def cpp_cases(problems: int, cases: int) -> Workload:
    """Returns problems in the `plain` format, each with cases of its own and one sample in C++."""
    workload = Workload()
    for number, (name, solution) in zip(range(problems), itertools.cycle(CPP_SOLUTIONS.items())):
        tests, is_sound = _cases(number, name, cases)
        plain = [{"stdin": test["input"], "expected_stdout": test["output"]} for test in tests]
        workload.problems.append({"task_id": number, "language": "cpp", "cases": plain})
        workload.samples.append({"task_id": number, "completion": f"{solution}int sample = {number};\n"})
        workload.should_pass.append(is_sound)
    return workload


def as_replies(samples: Sequence[Row]) -> list[Row]:
    """Returns Python samples as a chat model would write them."""
    reply = "Here is my solution.\n\n```python\n{}```\n\nIt handles each case in one pass."
    return [{**sample, "completion": reply.format(sample["completion"])} for sample in samples]
