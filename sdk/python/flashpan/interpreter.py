"""`run_code` and its results."""

from __future__ import annotations

import dataclasses
import json as _json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from . import _display
from ._dual import Callback, M, dual
from ._http import parse, present, segment, too_much
from ._link import INTERPRETER, Part
from .errors import ConnectionException, InvalidArgumentException
from .models import build

_DEFAULT_TIMEOUT = 300


@dataclass(frozen=True)
class Context:
    """An interpreter, with its own variables."""

    id: str
    language: str
    cwd: str


@dataclass(frozen=True)
class OutputMessage:
    line: str
    timestamp: str
    error: bool = False

    def __str__(self) -> str:
        return _display.inert(self.line)


@dataclass(frozen=True)
class ExecutionError:
    name: str = ""
    value: str = ""
    traceback: str = ""

    def __str__(self) -> str:
        return _display.inert(f"{self.name}: {self.value}")

    def _repr_html_(self) -> str:
        return _display.block(self.traceback or str(self), is_error=True)


@dataclass(frozen=True, repr=False)
class Result:
    """One thing that a cell showed, in each of its forms. `png`, `jpeg` and `pdf` are in base64."""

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
        return [name for name in present(vars(self)) if name != "is_main_result"]

    def __repr__(self) -> str:
        return f"Result(text={self.text!r}, formats={self.formats()})"

    def __str__(self) -> str:
        return _display.inert(self.text or "")

    def _repr_html_(self) -> str:
        # A notebook gets no other form, since it would run the JavaScript and trust the rest.
        if self.png or self.jpeg:
            return _display.picture("png" if self.png else "jpeg", str(self.png or self.jpeg))
        if self.svg:
            return _display.drawing(str(self.svg))
        if self.html:
            return _display.page(str(self.html))
        return _display.block(str(self.markdown or self.text or self.latex or ""))


@dataclass
class Logs:
    stdout: list[str] = field(default_factory=list)
    stderr: list[str] = field(default_factory=list)


@dataclass
class Execution:
    """What a cell did. An exception in it is `error`, and is not raised."""

    results: list[Result] = field(default_factory=list)
    logs: Logs = field(default_factory=Logs)
    error: ExecutionError | None = None
    execution_count: int | None = None

    @property
    def text(self) -> str | None:
        """The value of its last expression."""
        return next((result.text for result in self.results if result.is_main_result), None)

    @property
    def stdout(self) -> str:
        return "".join(self.logs.stdout)

    @property
    def stderr(self) -> str:
        return "".join(self.logs.stderr)

    def to_json(self) -> str:
        return _json.dumps(dataclasses.asdict(self))

    def _repr_html_(self) -> str:
        shown: list[Result | ExecutionError] = [*self.results, *filter(None, [self.error])]
        logs = _display.block(self.stdout) + _display.block(self.stderr, is_error=True)
        return logs + "".join(each._repr_html_() for each in shown)

    def _add(self, event: Mapping[str, Any]) -> object:
        """Returns what a callback is to be given."""
        match event.get("type"):
            case "stdout" | "stderr" as stream:
                getattr(self.logs, stream).append(text := str(event.get("text", "")))
                return OutputMessage(text, event.get("timestamp", ""), stream == "stderr")
            case "result":
                self.results.append(build(Result, event))
                return self.results[-1]
            case "error":
                self.error = build(ExecutionError, event)
                return self.error
            case "number_of_executions":
                self.execution_count = event.get("execution_count")
        return None


def _id_of(context: Context | str) -> str:
    return context if isinstance(context, str) else context.id


class Interpreter(Part[M]):
    @dual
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
        link, execution = self._link, Execution()
        callbacks: dict[str, Callback[Any]]
        callbacks = {"stdout": on_stdout, "stderr": on_stderr, "result": on_result, "error": on_error}
        body = {"code": code, "language": language, "context_id": context and _id_of(context)}
        body = present({**body, "env_vars": dict(envs) if envs else None})
        reply = await link.open("POST", "/execute", body, port=INTERPRETER, timeout=request_timeout)
        async with link.reading(reply):
            reply.allow(link.time_limit(timeout, _DEFAULT_TIMEOUT))
            room = link.connection.max_bytes
            while line := await reply.line():
                event = parse(line)
                if event.get("type") == "end_of_execution":
                    await reply.body()
                    return execution
                if (room := room - len(line)) < 0:
                    raise too_much(link.connection.max_bytes)
                if news := execution._add(event):
                    await self._io.notify(callbacks[event["type"]], news)
            raise ConnectionException("the answer ended before the cell did")

    @dual
    async def create_code_context(
        self, cwd: str | None = None, language: str | None = None, request_timeout: float | None = None
    ) -> Context:
        body = present({"cwd": cwd, "language": language})
        return build(Context, await self._contexts("POST", "", body, timeout=request_timeout))

    @dual
    async def list_code_contexts(self) -> list[Context]:
        return [build(Context, each) for each in await self._contexts("GET", "")]

    @dual
    async def restart_code_context(self, context: Context | str) -> None:
        """Clears its variables."""
        await self._contexts("POST", f"/{segment(_id_of(context))}/restart")

    @dual
    async def remove_code_context(self, context: Context | str) -> None:
        await self._contexts("DELETE", f"/{segment(_id_of(context))}")

    async def _contexts(self, method: str, path: str, body: object = None, **how: Any) -> Any:
        return await self._link.call(method, f"/contexts{path}", body, port=INTERPRETER, **how)
