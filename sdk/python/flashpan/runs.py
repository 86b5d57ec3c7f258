"""`execute`: one program in a fresh sandbox."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from . import _display
from ._dual import Callback, both
from ._http import MAX_RESULT, Connection, ConnectionOptions, Reply, check_keys, parse, present
from ._io import IO
from .errors import ConnectionException, refusal
from .models import Denial, build

if TYPE_CHECKING:
    from typing_extensions import Unpack


class GradingOptions(ConnectionOptions, total=False):
    """Fields of the HTTP API that a run and a job share."""

    timeout: float | None
    tier: str | None
    image: str | None
    limits: Mapping[str, float] | None
    compile: Mapping[str, float] | None
    policy: Mapping[str, Any] | None
    judge: Mapping[str, Any] | None


class ExecuteOptions(GradingOptions, total=False):
    stdin: str | None
    args: Sequence[str] | None
    env: Mapping[str, str] | None
    collect: Sequence[str] | None
    """Globs of the files to bring back."""
    cases: Sequence[Mapping[str, str]] | None
    """Each has `stdin` and `expected_stdout`."""


def for_server(options: Mapping[str, Any]) -> dict[str, Any]:
    return present(
        {key: value for key, value in options.items() if key not in ConnectionOptions.__annotations__}
    )


@dataclass(frozen=True)
class ExecuteResult:
    """How a program ended. Whatever it did, nothing is raised."""

    id: str
    status: str
    """`ok`, `error`, `compile_error`, `timeout`, or the limit that it met."""
    exit_code: int | None = None
    signal: int | None = None
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False
    denials: list[Denial] = field(default_factory=list)
    tier: str = ""
    verdict: str | None = None
    passed: bool | None = None
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    cases: list[dict[str, Any]] = field(default_factory=list, repr=False)
    compile: dict[str, Any] | None = field(default=None, repr=False)
    trace: dict[str, Any] | None = field(default=None, repr=False)
    enforced: list[str] = field(default_factory=list, repr=False)
    usage: dict[str, float] = field(default_factory=dict, repr=False)
    stdout_base64: str | None = field(default=None, repr=False)
    """The exact bytes, if they are not UTF-8."""
    stderr_base64: str | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        """It exited with 0, and passed any cases."""
        return self.status == "ok" and self.passed is not False

    def _repr_html_(self) -> str:
        notes = [(self.compile or {}).get("output", ""), self.stderr]
        notes += [f"denied {denial.target}: {denial.message}" for denial in self.denials]
        notes += [] if self.ok else [f"[{self.verdict or self.status}]"]
        pictures = [base64.b64encode(data).decode() for data in self.files.values() if data[:4] == b"\x89PNG"]
        shown = [_display.block(self.stdout), *(_display.block(note, is_error=True) for note in notes)]
        return "".join(shown + [_display.picture("png", picture) for picture in pictures])


def _file(path: str, data: str | bytes) -> dict[str, str]:
    if isinstance(data, str):
        return {"path": path, "content": data}
    return {"path": path, "content": base64.b64encode(data).decode(), "encoding": "base64"}


def _content(file: Mapping[str, str]) -> bytes:
    return base64.b64decode(file["content"]) if file.get("encoding") == "base64" else file["content"].encode()


async def _streamed(io: IO, reply: Reply, callbacks: Mapping[str, Callback[str]]) -> Any:
    async with reply:
        while line := await reply.line():
            event = parse(line)
            if event["type"] == "result":
                return event
            if event["type"] == "error":
                raise refusal(event["code"], event)
            await io.notify(callbacks.get(event["type"]), event.get("data", ""))
    raise ConnectionException("the server hung up before the result")


async def _execute(
    io: IO,
    code: str,
    language: str | None = None,
    *,
    files: Mapping[str, str | bytes] | None = None,
    on_stdout: Callback[str] = None,
    on_stderr: Callback[str] = None,
    **options: Unpack[ExecuteOptions],
) -> ExecuteResult:
    """Runs one program in a fresh sandbox. The options are the fields of `POST /execute`."""
    check_keys("`execute`", options, ExecuteOptions)
    sent = [_file(path, data) for path, data in (files or {}).items()]
    is_streamed = bool(on_stdout or on_stderr)
    reply = await Connection(io, options).open(
        "POST",
        "/execute",
        for_server({"code": code, "language": language, "files": sent, **options}),
        headers={"Accept": "application/x-ndjson"} if is_streamed else None,
        # The server limits both its queue and the run.
        timeout=options.get("request_timeout") or 0,
        limit=MAX_RESULT,
    )
    result = await (
        _streamed(io, reply, {"stdout": on_stdout, "stderr": on_stderr}) if is_streamed else reply.json()
    )
    collected = {file["path"]: _content(file) for file in result["files"]}
    return build(
        ExecuteResult, result, files=collected, denials=[build(Denial, each) for each in result["denials"]]
    )


execute, execute_async = both(_execute)
