"""This module implements `run_code` and its results. A cell here is a notebook's: one piece of code."""

from __future__ import annotations

import dataclasses
import json as _json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from . import _display
from ._http import output_limit_error, parse_json, path_segment, without_none
from ._sandbox_client import INTERPRETER_PORT, SandboxComponent
from ._sync_async import Callback, IOMode, sync_or_async
from .errors import ConnectionException, InvalidArgumentException
from .models import from_json

_DEFAULT_TIMEOUT = 300


@dataclass(frozen=True)
class Context:
    """A `Context` is an interpreter in a sandbox, with its own variables."""

    id: str
    language: str
    cwd: str


@dataclass(frozen=True)
class OutputMessage:
    """An `OutputMessage` is text that a cell wrote. `error` is true for standard error."""

    line: str
    timestamp: str
    error: bool = False

    def __str__(self) -> str:
        return _display.escape_controls(self.line)


@dataclass(frozen=True)
class ExecutionError:
    """An `ExecutionError` is an exception that a cell raised."""

    name: str = ""
    value: str = ""
    traceback: str = ""

    def __str__(self) -> str:
        return _display.escape_controls(f"{self.name}: {self.value}")

    def _repr_html_(self) -> str:
        return _display.html_text(self.traceback or str(self), is_error=True)


@dataclass(frozen=True, repr=False)
class Result:
    """A `Result` is one thing that a cell showed, in each of its forms.

    `png`, `jpeg` and `pdf` are in base64.
    """

    text: str | None = None
    html: str | None = None
    markdown: str | None = None
    svg: str | None = None
    png: str | None = None
    jpeg: str | None = None
    pdf: str | None = None
    latex: str | None = None
    json: Any = None
    javascript: str | None = None
    data: Any = None
    chart: Any = None
    extra: Any = None
    is_main_result: bool = False

    def formats(self) -> list[str]:
        """Returns the names of the forms that this result has."""
        return [name for name in without_none(vars(self)) if name != "is_main_result"]

    def __repr__(self) -> str:
        return f"Result(text={self.text!r}, formats={self.formats()})"

    def __str__(self) -> str:
        return _display.escape_controls(self.text or "")

    def _repr_html_(self) -> str:
        # A notebook gets no other form, since it would run the JavaScript and trust the rest.
        if self.png or self.jpeg:
            return _display.html_image("png" if self.png else "jpeg", str(self.png or self.jpeg))
        if self.svg:
            return _display.html_svg(str(self.svg))
        if self.html:
            return _display.html_frame(str(self.html))
        return _display.html_text(str(self.markdown or self.text or self.latex or ""))


@dataclass
class Logs:
    """`Logs` are the pieces of text that a cell wrote to each stream."""

    stdout: list[str] = field(default_factory=list)
    stderr: list[str] = field(default_factory=list)


@dataclass
class Execution:
    """An `Execution` is what a cell did. An exception in the cell is `error`, and is not raised."""

    results: list[Result] = field(default_factory=list)
    logs: Logs = field(default_factory=Logs)
    error: ExecutionError | None = None
    execution_count: int | None = None

    @property
    def text(self) -> str | None:
        """Returns the value of the cell's last expression, as text."""
        return next((result.text for result in self.results if result.is_main_result), None)

    @property
    def stdout(self) -> str:
        """Returns all that the cell wrote to standard output."""
        return "".join(self.logs.stdout)

    @property
    def stderr(self) -> str:
        """Returns all that the cell wrote to standard error."""
        return "".join(self.logs.stderr)

    def to_json(self) -> str:
        """Returns the whole execution as JSON."""
        return _json.dumps(dataclasses.asdict(self))

    def _repr_html_(self) -> str:
        shown: list[Result | ExecutionError] = [*self.results, *filter(None, [self.error])]
        logs = _display.html_text(self.stdout) + _display.html_text(self.stderr, is_error=True)
        return logs + "".join(each._repr_html_() for each in shown)

    def _record(self, event: Mapping[str, Any]) -> object:
        """Records an event of the cell's stream. Returns the argument for its callback, if it has one."""
        match event.get("type"):
            case "stdout" | "stderr" as stream:
                text = str(event.get("text", ""))
                getattr(self.logs, stream).append(text)
                return OutputMessage(text, event.get("timestamp", ""), error=stream == "stderr")
            case "result":
                self.results.append(from_json(Result, event))
                return self.results[-1]
            case "error":
                self.error = from_json(ExecutionError, event)
                return self.error
            case "number_of_executions":
                self.execution_count = event.get("execution_count")
        return None


def _context_id(context: Context | str) -> str:
    return context if isinstance(context, str) else context.id


class Interpreter(SandboxComponent[IOMode]):
    """An `Interpreter` has a sandbox's calls for running cells and managing their contexts."""

    @sync_or_async
    async def run_code(
        self,
        code: str,
        language: str | None = None,
        context: Context | str | None = None,
        on_stdout: Callback[OutputMessage] = None,
        on_stderr: Callback[OutputMessage] = None,
        on_result: Callback[Result] = None,
        on_error: Callback[ExecutionError] = None,
        envs: Mapping[str, str] | None = None,
        timeout: float | None = None,
        request_timeout: float | None = None,
    ) -> Execution:
        """Runs a cell of `python`, `javascript` or `bash`. Variables last from one cell to the next.

        After `timeout` seconds (300; 0 for no limit) or Ctrl-C, the cell is interrupted and its state kept.
        """
        if language and context:
            raise InvalidArgumentException("a context has its own language; give `language` or `context`")
        client = self._client
        execution = Execution()
        callbacks: dict[str, Callback[Any]]
        callbacks = {"stdout": on_stdout, "stderr": on_stderr, "result": on_result, "error": on_error}
        body = {"code": code, "language": language, "context_id": context and _context_id(context)}
        body = without_none({**body, "env_vars": dict(envs) if envs else None})
        reply = await client.open("POST", "/execute", body, port=INTERPRETER_PORT, timeout=request_timeout)
        async with client.reading(reply):
            reply.set_body_timeout(client.time_limit(timeout, _DEFAULT_TIMEOUT))
            bytes_left = client.connection.max_bytes
            while line := await reply.read_line():
                event = parse_json(line)
                if event.get("type") == "end_of_execution":
                    await reply.read_body()
                    return execution
                bytes_left -= len(line)
                if bytes_left < 0:
                    raise output_limit_error(client.connection.max_bytes)
                if argument := execution._record(event):
                    await self._io.invoke_callback(callbacks[event["type"]], argument)
            raise ConnectionException("the answer ended before the cell did")

    @sync_or_async
    async def create_code_context(
        self, cwd: str | None = None, language: str | None = None, request_timeout: float | None = None
    ) -> Context:
        """Starts another interpreter, with its own variables."""
        body = without_none({"cwd": cwd, "language": language})
        return from_json(Context, await self._call_contexts("POST", "", body, timeout=request_timeout))

    @sync_or_async
    async def list_code_contexts(self) -> list[Context]:
        """Returns the sandbox's contexts."""
        return [from_json(Context, each) for each in await self._call_contexts("GET", "")]

    @sync_or_async
    async def restart_code_context(self, context: Context | str) -> None:
        """Restarts a context, which clears its variables."""
        await self._call_contexts("POST", f"/{path_segment(_context_id(context))}/restart")

    @sync_or_async
    async def remove_code_context(self, context: Context | str) -> None:
        """Ends a context's interpreter, and forgets the context."""
        await self._call_contexts("DELETE", f"/{path_segment(_context_id(context))}")

    async def _call_contexts(
        self, method: str, path: str, body: object = None, **request_options: Any
    ) -> Any:
        return await self._client.call(
            method, f"/contexts{path}", body, port=INTERPRETER_PORT, **request_options
        )
