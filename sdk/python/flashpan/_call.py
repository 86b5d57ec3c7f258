"""`sandbox.call`: sends a function in, and takes nothing back but JSON."""

from __future__ import annotations

import contextlib
import functools
import io
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from . import _process
from ._display import inert, tell
from ._http import too_much
from ._link import Link
from ._ship import ship
from .errors import CallException, InvalidArgumentException, NotFoundException

_MAX_MESSAGE = 20_000


@functools.cache
def _runner() -> str:
    return resources.files(__package__).joinpath("_runner.py").read_text()


def _failure(name: object, value: object, traceback: object = "") -> CallException:
    fields = {"name": str(name), "value": str(value), "traceback": str(traceback)}
    summary, details = f"{name}: {value}"[:_MAX_MESSAGE], fields["traceback"][-_MAX_MESSAGE:]
    error = CallException(f"{summary}\n\nIn the sandbox:\n{details}" if details else summary)
    vars(error).update(fields)
    return error


async def call(link: Link, function: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    steps = ship(function)
    try:
        request = json.dumps({"steps": steps, "args": args, "kwargs": kwargs})
    except (TypeError, ValueError) as error:
        raise InvalidArgumentException(f"the arguments of `call` must be JSON: {error}") from None
    process = await _process.Process.start(link, ["python3", "-c", _runner()], stdin=True)
    answer, room = io.StringIO(), link.connection.max_bytes
    async with process.owned():
        # If it has died already, its stream says why.
        with contextlib.suppress(NotFoundException):
            await _process.send(link, process.pid, "stdin", request + "\n")
        while piece := await process.read():
            stream, text = piece
            if (room := room - len(text)) < 0:
                raise too_much(link.connection.max_bytes)
            if stream == "stdout":
                answer.write(text)
            else:
                tell(inert(text))
    try:
        outcome = json.loads(answer.getvalue())
        value = outcome["value"]
    except (ValueError, RecursionError, LookupError, TypeError):
        status = (process.end or {}).get("error") or "exit status 0"
        raise _failure("ProcessEnded", f"the function's process ended with no value ({status})") from None
    if "name" in outcome:
        raise _failure(outcome["name"], value, outcome.get("traceback", ""))
    return value
