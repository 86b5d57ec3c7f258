"""This module turns a trainer's rows into the problems of a job.

Every column is sent, and the server picks out those of the problem's format, as it does for a file.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ._code_prompt import (
    prompt_text,
    python_prompt_by_stub,
    python_prompt_for,
    undefined_names,
    verbatim_prompt,
)
from ._http import without_none
from ._job_body import json_default
from .errors import InvalidArgumentException

# By default a sample's cases get this many times the timeout of one case, within these bounds.
_TIMEOUTS_IN_TOTAL = 10
_MIN_TOTAL_SECONDS = 120
_MAX_TOTAL_SECONDS = 86_400

# Where one column holds the whole problem, these other columns still apply to it.
_SETTINGS = ("timeout", "memory_mib", "files", "judge", "language")
# By these the server knows a row of APPS or TACO, and whether its outputs are wrapped in lists.
_APPS_COLUMNS = ("input_output", "solutions", "starter_code", "url", "source")
_EVALPLUS_INPUTS = ("base_input", "plus_input")
_NAME_FIELDS = ("task_id", "question_id", "problem_id", "name", "id")
# Rows with more values than this are compared as JSON, which is then the faster way.
_MAX_COMPARED_VALUES = 1000

# This returns the fields of the problem in a row or a ground truth, or raises if that holds no problem.
ReadFields = Callable[[Any], Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class Problem:
    """A `Problem` is a row for a job. The completions of a batch that have equal problems share one."""

    fields: dict[str, Any]
    task_id: Any
    name: str
    """Names the problem in an error, as its owner knows it."""
    columns_without_json: list[str]

    @property
    def server_id(self) -> str:
        """Returns the id as the server compares it. A job has only one problem with each."""
        return str(self.task_id).removeprefix("Mbpp/").removesuffix(".0")

    @property
    def has_one_evalplus_set(self) -> bool:
        """Returns whether only one of EvalPlus's two sets has inputs. Any sample passes the other."""
        return _count_evalplus_sets(self.fields) == 1


def _count_evalplus_sets(fields: Mapping[str, Any]) -> int:
    """Returns how many of EvalPlus's sets have inputs. A table may hold a set as JSON."""
    return sum(fields.get(name) not in (None, [], (), {}, "[]", "{}") for name in _EVALPLUS_INPUTS)


def _as_dict(value: Any) -> dict[str, Any] | None:
    """Returns the fields of a dict, or of one in JSON. Anything else is None."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
    return _present_fields(value) if isinstance(value, Mapping) else None


def _present_fields(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a row's fields without the missing ones, which Arrow gives as None and pandas as NaN."""
    fields = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()}
    return {
        name: value
        for name, value in without_none(fields).items()
        if not (isinstance(value, float) and math.isnan(value))
    }


def _parse_ground_truth(truth: Any) -> dict[str, Any]:
    fields = _as_dict(truth)
    # Text is not taken for tests, since an answer such as "42" would pass every sample.
    if fields is None:
        raise InvalidArgumentException(
            "a problem must be a dict, or one in JSON, with `inputs` and `outputs`, `assert_case`, `cases` "
            "or `tests`"
        )
    return fields


def _with_verl_nesting(truth: dict[str, Any]) -> dict[str, Any]:
    """Returns a ground truth's fields, with a function's tests also nested as in verl's own rows.

    The server looks there for the tests of APPS and TACO, whose outputs may be wrapped in lists.
    """
    if "fn_name" not in truth or truth.keys() & {"reward_model", "question_id"}:
        return truth
    return {**truth, "reward_model": {"ground_truth": truth}}


def fields_from_columns(row: Mapping[str, Any], column: str | None) -> dict[str, Any]:
    """Returns the fields of the problem in one row of a dataset: those in `column`, or else the row's own."""
    fields = _present_fields(row)
    prompt = fields.pop("prompts", None)
    prompt = fields.pop("prompt", prompt)
    texts = [value for value in fields.values() if isinstance(value, str)]
    if column:
        problem = _parse_ground_truth(row[column])
        kept = _SETTINGS + (_APPS_COLUMNS if column == "input_output" and "inputs" in problem else ())
        fields = {name: fields[name] for name in kept if name in fields} | _with_verl_nesting(problem)
    elif truth := _as_dict((_as_dict(fields.get("reward_model")) or {}).get("ground_truth")):
        del fields["reward_model"]
        fields |= _with_verl_nesting(truth)
    elif truth := _as_dict(fields.get("ground_truth")):
        del fields["ground_truth"]
        fields |= _with_verl_nesting(truth)
    return _with_code_prompt(fields, prompt, texts)


def fields_from_ground_truth(truth: Any) -> dict[str, Any]:
    """Returns the fields of a problem that is a dict, or one in JSON."""
    fields = _parse_ground_truth(truth)
    texts = [value for value in fields.values() if isinstance(value, str)]
    return _with_code_prompt(_with_verl_nesting(fields), None, texts)


def _is_multipl_e(fields: Mapping[str, Any]) -> bool:
    """Returns whether a problem has MultiPL-E's fields, by which the server knows that format."""
    return {"name", "language", "tests"} <= fields.keys() and "task_id" not in fields


def _with_code_prompt(fields: dict[str, Any], prompt: Any, columns: list[str]) -> dict[str, Any]:
    """Returns the fields with the `prompt` that a completion continues, unless they have that already."""
    if isinstance(fields.get("prompt"), str):
        return fields
    fields = dict(fields)
    prompt = fields.pop("prompt", prompt)
    tests = str(fields.get("test", fields.get("tests", "")))
    verbatim = verbatim_prompt(prompt).lstrip("\n")
    # A plain problem may have MultiPL-E's fields too, with an instruction for a prompt.
    opens_function = "stop_tokens" in fields or verbatim.rstrip().endswith("{")
    if "declaration" in fields or (_is_multipl_e(fields) and opens_function):
        fields["prompt"] = verbatim or fields.get("declaration", "")
    elif "entry_point" in fields:
        fields["prompt"] = python_prompt_for(str(fields["entry_point"]), tests, prompt, columns)
        _check_reference_is_whole(fields)
    elif "tests" in fields and (code := python_prompt_by_stub(tests, prompt)):
        fields["prompt"] = code
    elif fields.keys() & {"fn_name", "input_output"} and (text := prompt_text(prompt)):
        # This is never run. It tells the server if the problem is LeetCode's, whose outputs are not wrapped.
        fields["prompt"] = text
    return fields


def _check_reference_is_whole(fields: Mapping[str, Any]) -> None:
    """Raises if EvalPlus's reference needs code that the prompt has lost, since every sample would fail."""
    reference = fields.get("canonical_solution")
    if not (isinstance(reference, str) and _count_evalplus_sets(fields)):
        return
    if names := undefined_names(fields["prompt"] + reference, str(fields["entry_point"])):
        raise InvalidArgumentException(
            f"its `canonical_solution` needs {', '.join(names)}, which the prompt does not define; keep the "
            "benchmark's own prompt in the problem, in any text column"
        )


def _with_settings(fields: Mapping[str, Any], job_timeout: float | None) -> dict[str, Any]:
    """Returns the fields with their settings as the server reads them, and with a total time budget."""
    fields = dict(fields)
    # In a table, a column of whole numbers with gaps becomes floats, and dicts get each other's keys.
    if isinstance(memory := fields.get("memory_mib"), float) and memory.is_integer():
        fields["memory_mib"] = int(memory)
    if (files := _as_dict(fields.get("files"))) is not None:
        fields["files"] = files
    judge = _as_dict(fields.get("judge", {}))
    if judge is None and "cases" in fields:
        raise InvalidArgumentException("`judge` must be a dict, or one in JSON; correct or rename the column")
    # In other formats, a `judge` that is no dict is a dataset's own column.
    judge = judge or {}
    if (checker := _as_dict(judge.get("checker"))) is not None:
        if (files := _as_dict(checker.get("files"))) is not None:
            checker["files"] = files
        judge["checker"] = checker
    timeout = job_timeout or fields.get("timeout")
    total = _TIMEOUTS_IN_TOTAL * timeout if isinstance(timeout, int | float) else 0
    judge.setdefault("total_timeout", min(max(total, _MIN_TOTAL_SECONDS), _MAX_TOTAL_SECONDS))
    return fields | {"judge": judge}


def _is_plainly_same(first: object, second: object) -> bool:
    """Returns True only if two values are the same data. `==` takes 1 for True, and fails on arrays."""
    pairs: list[tuple[Any, Any]] = [(first, second)]
    for one, other in pairs:
        if one is other:
            continue
        kind = type(one)
        if kind is not type(other):
            return False
        if kind in (list, dict):
            if len(one) != len(other) or len(pairs) + len(one) > _MAX_COMPARED_VALUES:
                return False
            pairs += zip(one, other, strict=True)
            if kind is dict:
                pairs += zip(one.values(), other.values(), strict=True)
        elif not ((kind in (str, int) and one == other) or (kind is float and repr(one) == repr(other))):
            return False
    return True


class Problems:
    """`Problems` holds the distinct problems of one batch, so that each is sent once."""

    def __init__(self, read_fields: ReadFields, job_timeout: float | None) -> None:
        self._read_fields = read_fields
        self._job_timeout = job_timeout
        self._by_json: dict[tuple[tuple[str, str], ...], Problem] = {}
        self._latest: tuple[object, Problem] | None = None

    def add(self, source: object, fallback_name: str) -> Problem:
        """Returns the problem in a row or a ground truth. `fallback_name` names it if it has no id."""
        # A trainer repeats each row for a group of completions, and no sample runs until all have been read.
        if not (self._latest and _is_plainly_same(source, self._latest[0])):
            self._latest = source, self._add_fields(self._read_fields(source), fallback_name)
        return self._latest[1]

    def _add_fields(self, fields: Mapping[str, Any], fallback_name: str) -> Problem:
        fields = _with_settings(fields, self._job_timeout)
        columns_without_json = []
        encoded = {}
        for name, value in fields.items():
            try:
                encoded[name] = json.dumps(value, default=json_default)
            except (TypeError, ValueError, RecursionError):
                # A picture does not matter, but tests must not vanish. The server ignores this stand-in in
                # a field that it does not use, and refuses it in any other.
                fields[name] = {"not JSON": []}
                columns_without_json.append(name)
        key = (*encoded.items(), *((name, "") for name in columns_without_json))
        if key not in self._by_json:
            own_id = next((fields[name] for name in _NAME_FIELDS if name in fields), None)
            name = fallback_name if own_id is None else f"the problem {own_id!r:.100}"
            # A problem keeps its own id, from which some formats take the language or special rules.
            if _is_multipl_e(fields) and "prompt" in fields and not fields.keys() & _NAME_FIELDS[1:3]:
                task_id = fields["name"]
            else:
                task_id = fields.setdefault("task_id", f"unnamed {len(self._by_json)}")
            self._by_json[key] = Problem(fields, task_id, name, columns_without_json)
        return self._by_json[key]
