"""This module has rewards for reinforcement learning, in the shapes that TRL and verl call.

A completion that cannot be graded, through no fault of its own, is never scored 0, which would teach the
model that good code is bad. In a batch its reward is None, and by itself it raises.
"""

# verl can load this file by its path, so its imports are absolute.
from __future__ import annotations

import asyncio
import contextlib
import difflib
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from flashpan._code_prompt import message_text
from flashpan._display import escape_controls
from flashpan._http import check_keys, without_none
from flashpan._io import AWAITING, BLOCKING, IO, run_blocking
from flashpan._reward_grader import Attempt, Grader, logger
from flashpan._reward_problems import Problems, ReadFields, fields_from_columns, fields_from_ground_truth
from flashpan._sync_async import sync_and_async
from flashpan.errors import InvalidArgumentException, SandboxException
from flashpan.jobs import JobOptions
from flashpan.runs import Judge

if TYPE_CHECKING:
    from typing_extensions import Unpack

Completion = str | Sequence[Mapping[str, Any]]

# TRL passes these beside the dataset's columns, with an item for each completion.
_TRAINER_LISTS = ("completion_ids", "environments")
# verl awaits every rollout's reward at once, and a server runs 256 jobs for all of its callers.
_MAX_CALLS_PER_LOOP = 32
# Other workers keep the server busy for as long as their samples' time budgets.
_VERL_MAX_WAIT_SECONDS = 600
_loop_semaphores: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}


class RewardOptions(JobOptions, total=False):
    """`RewardOptions` are the keyword arguments of every reward function."""

    partial: bool
    """Gives the share of cases or assertions passed, in place of 1 or 0."""
    allow_shared: bool
    """Accepts problems whose tests must run in the sample's process, where a pass can be forged."""


def _check_options(options: Mapping[str, Any]) -> None:
    check_keys("a reward", options, RewardOptions)
    # From a configuration file, the text "false" would count as true.
    if isinstance(options.get("allow_shared"), str) or isinstance(options.get("partial"), str):
        raise InvalidArgumentException("`allow_shared` and `partial` must be True or False, and not text")


def _completion_text(completion: Completion | None) -> str:
    """Returns a completion's text. Of a conversation, that is the last thing that the model said."""
    if isinstance(completion, str):
        return completion
    turns = [] if completion is None else completion
    replies = [turn.get("content") for turn in turns if turn.get("role", "assistant") == "assistant"]
    return next(filter(None, map(message_text, reversed(replies))), "")


def _naming(name: str, error: SandboxException, columns_without_json: Sequence[str] = ()) -> SandboxException:
    """Returns an error of the same kind that says which problem could not be graded."""
    message = f"{name} could not be graded: {error}"
    if columns_without_json and isinstance(error, InvalidArgumentException):
        message += f" (these columns could not be sent as JSON: {', '.join(columns_without_json)})"
    return type(error)(message, error.status_code, error.error_code)


def _report(outcomes: Sequence[float | SandboxException]) -> list[float | None]:
    """Returns the rewards, and logs why any is None. Raises if they all would be."""
    errors = [each for each in outcomes if isinstance(each, SandboxException)]
    if errors and len(errors) == len(outcomes):
        first = errors[0]
        message = f"no completion of the batch has a reward: {first}" if errors[1:] else str(first)
        raise type(first)(message, first.status_code, first.error_code)
    rows_by_message: dict[str, list[str]] = {}
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, SandboxException):
            rows_by_message.setdefault(str(outcome), []).append(str(index))
    for message, rows in rows_by_message.items():
        logger.warning("flashpan: no reward for completion %s: %s", ", ".join(rows), escape_controls(message))
    return [None if isinstance(each, SandboxException) else each for each in outcomes]


async def _rewards(
    io: IO,
    completions: Sequence[Completion],
    sources: Sequence[Any],
    read_fields: ReadFields,
    options: Mapping[str, Any],
    names: Sequence[str] | None = None,
) -> list[float | None]:
    """Grades each completion against the problem in its source. `names` name the problems that have no id."""
    _check_options(options)
    if len(completions) != len(sources):
        raise InvalidArgumentException(f"{len(completions)} completions have {len(sources)} problems")
    job: Any = {"extract": True, **without_none(options)}
    partial = bool(job.pop("partial", False))
    allow_shared = bool(job.pop("allow_shared", False))
    # A share needs every case to run, and a reward of 1 or 0 needs none after the first that fails.
    job["judge"] = {"stop_at_failure": not partial, **without_none(job.get("judge", {}))}

    def read_rows() -> list[Attempt | SandboxException]:
        problems = Problems(read_fields, job.get("timeout"))
        rows: list[Attempt | SandboxException] = []
        for index, (completion, source) in enumerate(zip(completions, sources, strict=True)):
            name = names[index] if names else f"the problem of completion {index}"
            try:
                rows.append(Attempt(problems.add(source, name), _completion_text(completion)))
            except InvalidArgumentException as error:
                rows.append(_naming(name, error))
        return rows

    def outcome(row: Attempt | SandboxException) -> float | SandboxException:
        if isinstance(row, SandboxException):
            return row
        reward = row.reward(partial)
        if isinstance(reward, SandboxException):
            return _naming(row.problem.name, reward, row.problem.columns_without_json)
        return reward

    rows = await io.run_off_loop(read_rows)
    await Grader(io, job, allow_shared=allow_shared).grade([row for row in rows if isinstance(row, Attempt)])
    return _report([outcome(row) for row in rows])


async def _score(
    io: IO, completions: Sequence[Completion], problems: Sequence[Any], **options: Unpack[RewardOptions]
) -> list[float | None]:
    """Grades each completion against its own problem: 1 or 0, or with `partial` the share of cases passed.

    A completion whose problem is broken gets None, and the reason is logged. If all would, this raises.
    """
    return await _rewards(io, completions, list(problems), fields_from_ground_truth, options)


score, score_async = sync_and_async(_score)


class CodeReward:
    """A `CodeReward` is a reward for `reward_funcs` of TRL's trainers. It can be pickled.

    Each problem is in the dataset's `column`, or else in columns that are named as a benchmark's fields.
    """

    def __init__(self, column: str | None = None, **options: Unpack[RewardOptions]) -> None:
        _check_options(options)
        self._column = column
        self._options = options
        # TRL logs a reward under this name.
        self.__name__ = "code_reward"

    def __call__(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        """Returns each completion's reward, as `score` does. `columns` are as TRL passes them."""
        return run_blocking(self._rewards(BLOCKING, completions, columns))

    async def call_async(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        """Returns each completion's reward, as calling the object does, without blocking the loop."""
        return await self._rewards(AWAITING, completions, columns)

    async def _rewards(
        self, io: IO, completions: Sequence[Completion], arguments: Mapping[str, Any]
    ) -> list[float | None]:
        count = len(completions)
        lists = {name: each.tolist() if hasattr(each, "tolist") else each for name, each in arguments.items()}
        # What has no item for each completion is the trainer's own state.
        columns = {
            name: each
            for name, each in lists.items()
            if isinstance(each, list | tuple) and len(each) == count and name not in _TRAINER_LISTS
        }
        if self._column and self._column not in columns:
            raise InvalidArgumentException(
                f"there is no column {self._column!r}, but only {', '.join(columns)}"
            )
        rows = [{name: each[index] for name, each in columns.items()} for index in range(count)]
        read_fields = functools.partial(fields_from_columns, column=self._column)
        return await _rewards(io, completions, rows, read_fields, self._options)


code_reward = CodeReward()


def _verl_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options among a call's keyword arguments, to which verl adds some of its own."""
    names = RewardOptions.__annotations__.keys()
    for name in arguments.keys() - names:
        if name in Judge.__annotations__:
            raise InvalidArgumentException(f"there is no option {name!r}; write 'judge.{name}'")
        if similar := difflib.get_close_matches(name, names, n=1, cutoff=0.85):
            raise InvalidArgumentException(f"there is no option {name!r}; write {similar[0]!r}")
    given = {name: value for name, value in without_none(arguments).items() if name in names}
    return {"partial": True, "max_wait": _VERL_MAX_WAIT_SECONDS, **given}


def _verl_name(data_source: object, extra_info: object) -> str:
    """Names a problem by its dataset and by `extra_info.index`, which is verl's id for a row."""
    index = extra_info.get("index") if isinstance(extra_info, Mapping) else None
    return f"a problem of {data_source}" if index is None else f"the problem {index} of {data_source}"


def _turn_in_loop(io: IO) -> contextlib.AbstractAsyncContextManager[None]:
    """Returns what limits the jobs of one event loop. Blocking callers are limited by their threads."""
    if io is BLOCKING:
        return contextlib.nullcontext()
    for loop in list(_loop_semaphores):
        if loop.is_closed():
            _loop_semaphores.pop(loop, None)
    return _loop_semaphores.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_MAX_CALLS_PER_LOOP))


async def _compute_score(
    io: IO,
    /,
    data_source: object,
    solution_str: str,
    ground_truth: Any,
    extra_info: object = None,
    **options: Any,
) -> float:
    """Scores one sample for verl: the share of cases passed, or with `partial=False` 1 or 0.

    It raises if the sample cannot be graded, and verl then trains without that rollout. verl has no value for
    "unscored": NaN would spread to the whole group's advantages.
    """
    names = [_verl_name(data_source, extra_info)]
    async with _turn_in_loop(io):
        [reward] = await _rewards(
            io, [solution_str], [ground_truth], fields_from_ground_truth, _verl_options(options), names
        )
    assert reward is not None
    return reward


async def _compute_score_batch(
    io: IO,
    /,
    data_sources: object,
    solution_strs: Sequence[str],
    ground_truths: Sequence[Any],
    extra_infos: object = None,
    **options: Any,
) -> list[float | None]:
    """Scores a whole batch as one job, as `score` does, with the arguments and the defaults for verl."""
    return await _rewards(
        io, solution_strs, list(ground_truths), fields_from_ground_truth, _verl_options(options)
    )


compute_score, compute_score_async = sync_and_async(_compute_score)
compute_score_batch, compute_score_batch_async = sync_and_async(_compute_score_batch)
