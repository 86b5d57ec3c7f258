"""This module implements `sandbox.call`, which sends a function in and takes nothing back but JSON."""

from __future__ import annotations

import contextlib
import functools
import io
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from . import _process
from ._display import escape_controls, write_stderr
from ._http import output_limit_error
from ._sandbox_client import SandboxClient
from ._serialize import serialize_function
from .errors import CallException, InvalidArgumentException, NotFoundException

_MAX_MESSAGE_CHARS = 20_000


@functools.cache
def _runner_source() -> str:
    """Returns the text of the program that rebuilds and runs the function in the sandbox."""
    return resources.files(__package__).joinpath("_call_runner.py").read_text()


def _call_exception(name: object, value: object, traceback: object = "") -> CallException:
    """Builds the exception for a function that failed in the sandbox."""
    fields = {"name": str(name), "value": str(value), "traceback": str(traceback)}
    summary = f"{name}: {value}"[:_MAX_MESSAGE_CHARS]
    details = fields["traceback"][-_MAX_MESSAGE_CHARS:]
    error = CallException(f"{summary}\n\nIn the sandbox:\n{details}" if details else summary)
    vars(error).update(fields)
    return error


async def call(
    client: SandboxClient, function: object, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Runs `function` in a new Python process in the sandbox, and returns its value."""
    steps = serialize_function(function)
    try:
        request = json.dumps({"steps": steps, "args": args, "kwargs": kwargs})
    except (TypeError, ValueError) as error:
        raise InvalidArgumentException(f"the arguments of `call` must be JSON: {error}") from None
    process = await _process.Process.start(client, ["python3", "-c", _runner_source()], stdin=True)
    answer = io.StringIO()
    bytes_left = client.connection.max_bytes
    async with process.kill_on_error():
        # If the process has died already, its stream says why.
        with contextlib.suppress(NotFoundException):
            await _process.send_input(client, process.pid, "stdin", request + "\n")
        while output := await process.read():
            stream, text = output
            bytes_left -= len(text)
            if bytes_left < 0:
                raise output_limit_error(client.connection.max_bytes)
            if stream == "stdout":
                answer.write(text)
            else:
                write_stderr(escape_controls(text))
    try:
        outcome = json.loads(answer.getvalue())
        value = outcome["value"]
    except (ValueError, RecursionError, LookupError, TypeError):
        status = (process.end or {}).get("error") or "exit status 0"
        raise _call_exception(
            "ProcessEnded", f"the function's process ended with no value ({status})"
        ) from None
    if "name" in outcome:
        raise _call_exception(outcome["name"], value, outcome.get("traceback", ""))
    return value
