"""This module has rewards for reinforcement learning, in the shapes that TRL and verl call.

When Flashpan or a checker fails, a reward raises. A score of 0 would teach the model that good code is bad.
"""

# verl can load this file by its path, so its imports are absolute.
from __future__ import annotations

import ast
import difflib
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from flashpan._http import check_keys, without_none
from flashpan._io import AWAITING, BLOCKING, IO, run_blocking
from flashpan._job_body import json_default
from flashpan._sync_async import sync_and_async
from flashpan.errors import GradingException, InvalidArgumentException
from flashpan.jobs import JobOptions, _evaluate

if TYPE_CHECKING:
    from typing_extensions import Unpack

Completion = str | Sequence[Mapping[str, Any]]

# These columns can make up a problem. Others, such as a reference solution, are not sent.
_TEST_COLUMNS = (
    "tests cases test test_list inputs input_output public_test_cases private_test_cases reward_model".split()
)
_DETAIL_COLUMNS = (
    "judge files entry_point test_imports test_setup_code outputs fn_name assert_case language".split()
)


def _completion_text(completion: Completion) -> str:
    """Returns a completion's text. Of a conversation, that is the last thing that the model said."""
    if isinstance(completion, str):
        return completion
    replies = [turn.get("content") for turn in completion if turn.get("role", "assistant") == "assistant"]
    content = next(filter(None, reversed(replies)), "")
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def _parse_problem(truth: Any) -> dict[str, Any]:
    """Returns a ground truth, which is a dict or one in JSON, as a problem."""
    try:
        truth = json.loads(truth) if isinstance(truth, str) else truth
    except ValueError:
        truth = None
    # Text is not taken for tests, since an answer such as "42" would pass every sample.
    if not isinstance(truth, Mapping):
        raise InvalidArgumentException(
            "a problem must be a dict, or one in JSON, with `inputs` and `outputs`, `cases` or `tests`"
        )
    return without_none(truth)


def _is_code_prompt(prompt: object) -> bool:
    """Returns whether a prompt is Python that defines a function, as opposed to an instruction."""
    try:
        return isinstance(prompt, str) and "def " in prompt and bool(ast.parse(prompt))
    except (SyntaxError, ValueError):
        return False


def _problem_from_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the problem that one row of a dataset holds."""
    if not row.keys() & _TEST_COLUMNS:
        if "ground_truth" in row:
            return _parse_problem(row["ground_truth"])
        raise InvalidArgumentException(
            "the dataset has no tests; give it a column such as `tests` or `cases`, or pass `column`. "
            f"It has: {', '.join(row)}"
        )
    problem = {name: row[name] for name in _TEST_COLUMNS + _DETAIL_COLUMNS if name in row}
    if row.keys() & {"public_test_cases", "private_test_cases"}:
        # LiveCodeBench names the function there.
        problem["metadata"] = row.get("metadata")
    if "entry_point" in row:
        # HumanEval's prompt is the start of the program, unless it was reworded as an instruction.
        problem["prompt"] = row["prompts"] if _is_code_prompt(row.get("prompts")) else ""
    return problem


async def _score(
    io: IO,
    completions: Sequence[Completion],
    problems: Sequence[Any],
    *,
    partial: bool = False,
    **options: Unpack[JobOptions],
) -> list[float]:
    """Grades each completion against its own problem: 1 or 0, or with `partial` the share of cases passed."""
    if len(completions) != len(problems):
        raise InvalidArgumentException(f"{len(completions)} completions have {len(problems)} problems")
    # Completions come in groups for one problem, which is sent once.
    distinct: dict[str, dict[str, Any]] = {}
    samples = []
    for completion, problem in zip(completions, map(_parse_problem, problems), strict=True):
        known = distinct.setdefault(
            json.dumps(problem, default=json_default), {**problem, "task_id": len(distinct)}
        )
        samples.append({"task_id": known["task_id"], "completion": _completion_text(completion)})
    if not samples:
        return []
    options.setdefault("extract", True)
    if partial:
        # Some formats would stop at the first failure.
        options["judge"] = {"stop_at_failure": False, **(options.get("judge") or {})}
    rewards = []
    for row in (await _evaluate(io, samples, distinct.values(), 1, progress=False, **options)).rows:
        if row["passed"] is None:
            raise GradingException(f"completion {row['sample_index']} was {row['result']}")
        cases = row.get("case_results")
        rewards.append(cases["passed"] / cases["total"] if partial and cases else float(row["passed"]))
    return rewards


score, score_async = sync_and_async(_score)


class CodeReward:
    """A `CodeReward` is a reward for `reward_funcs` of TRL's trainers. It can be pickled.

    Each problem is in the dataset's `column`, or else in columns that are named as a benchmark's fields.
    """

    def __init__(
        self, column: str | None = None, *, partial: bool = False, **options: Unpack[JobOptions]
    ) -> None:
        check_keys("a reward", options, JobOptions)
        self._column = column
        self._partial = partial
        self._options = options
        # TRL logs a reward under this name.
        self.__name__ = "code_reward"

    def __call__(self, completions: Sequence[Completion], **columns: Any) -> list[float]:
        """Returns each completion's reward. `columns` are the dataset's columns, as TRL passes them."""
        return run_blocking(self._rewards(BLOCKING, completions, columns))

    async def call_async(self, completions: Sequence[Completion], **columns: Any) -> list[float]:
        """Returns each completion's reward, as calling the object does, without blocking the loop."""
        return await self._rewards(AWAITING, completions, columns)

    async def _rewards(
        self, io: IO, completions: Sequence[Completion], columns: Mapping[str, Any]
    ) -> list[float]:
        count = len(completions)
        # A trainer passes its own state beside the columns.
        columns = {
            name: each for name, each in columns.items() if isinstance(each, list) and len(each) == count
        }
        if self._column and self._column not in columns:
            raise InvalidArgumentException(
                f"there is no column {self._column!r}, but only {', '.join(columns)}"
            )
        rows = [without_none({name: each[index] for name, each in columns.items()}) for index in range(count)]
        problems = columns[self._column] if self._column else [_problem_from_columns(row) for row in rows]
        return await _score(io, completions, problems, partial=self._partial, **self._options)


code_reward = CodeReward()


async def _compute_score_batch(
    io: IO,
    /,
    data_sources: object,
    solution_strs: Sequence[str],
    ground_truths: Sequence[Any],
    extra_infos: object = None,
    *,
    partial: bool = True,
    **options: Any,
) -> list[float]:
    """Scores a whole batch as one job, for verl's `batch` reward manager."""
    # verl passes further arguments of its own.
    names = {*JobOptions.__annotations__, "partial"}
    known: Any = {name: value for name, value in options.items() if name in names}
    for name in options.keys() - names:
        if similar := difflib.get_close_matches(name, names, n=1, cutoff=0.85):
            raise InvalidArgumentException(f"there is no option {name!r}; write {similar[0]!r}")
    return await _score(io, solution_strs, ground_truths, partial=partial, **known)


async def _compute_score(
    io: IO,
    /,
    data_source: object,
    solution_str: str,
    ground_truth: Any,
    extra_info: object = None,
    **options: Any,
) -> float:
    """Scores one sample for verl: the share of cases passed, or with `partial=False` 1 or 0."""
    return (await _compute_score_batch(io, None, [solution_str], [ground_truth], **options))[0]


compute_score_batch, compute_score_batch_async = sync_and_async(_compute_score_batch)
compute_score, compute_score_async = sync_and_async(_compute_score)
