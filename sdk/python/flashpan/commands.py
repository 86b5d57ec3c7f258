"""`sandbox.commands` and `sandbox.pty`."""

from __future__ import annotations

import builtins
import os
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from . import _process
from ._display import block
from ._dual import Callback, Coro, Feed, M, dual
from ._http import check_keys
from ._io import Awaiting, Blocking
from ._link import Part
from ._process import SERVICE, Process
from .errors import CommandExitException, InvalidArgumentException, SandboxException
from .models import ProcessInfo, PtySize, build

if TYPE_CHECKING:
    from typing_extensions import Unpack

Output = tuple[str | None, str | None, bytes | None]

# Roughly what Python spends on keeping a piece, however short.
_OVERHEAD = 128
_TERMINAL = {"TERM": "xterm-256color", "LANG": "C.UTF-8", "LC_ALL": "C.UTF-8"}


@dataclass(frozen=True)
class CommandResult:
    stdout: str
    stderr: str
    exit_code: int
    error: str | None = None
    truncated: bool = False
    """The output was over `max_bytes`, and only its end was kept."""

    def _repr_html_(self) -> str:
        return block(self.stdout) + block(self.stderr, is_error=True)


class CommandHandle(Part[M], Feed[M, Output]):
    """A running command. Iterating gives `(stdout, stderr, pty)`, of which one is not None."""

    def __init__(self, process: Process, **callbacks: Callback[Any]) -> None:
        super().__init__(process.link)
        self.pid = process.pid
        self._process, self._callbacks, self._owner = process, callbacks, os.getpid()
        # Output waits in `_unseen` until it is iterated over, so that none is missed or shown twice.
        self._kept: deque[tuple[str, Any]] = deque()
        self._unseen: deque[tuple[str, Any]] = deque()
        self._size, self._is_truncated, self._is_over = 0, False, False
        self._failure: BaseException | None = None
        self._wake, self._woken = self._io.event()

    def __repr__(self) -> str:
        return f"CommandHandle(pid={self.pid})"

    async def _pump(self) -> None:
        while piece := await self._process.read():
            self._keep(piece)
            await self._io.notify(self._callbacks.get(piece[0]), piece[1])
            self._announce()

    def _keep(self, piece: tuple[str, Any]) -> None:
        self._kept.append(piece)
        self._unseen.append(piece)
        self._size += len(piece[1]) + _OVERHEAD
        while self._size > self._link.connection.max_bytes:
            self._size -= len(self._kept.popleft()[1]) + _OVERHEAD
            self._is_truncated = True
            if len(self._unseen) > len(self._kept):
                self._take()

    def _take(self) -> tuple[str, Any] | None:
        try:
            return self._unseen.popleft()
        except IndexError:
            return None

    def _announce(self) -> None:
        wake = self._wake
        self._wake, self._woken = self._io.event()
        wake()

    def _follow(self) -> CommandHandle[M]:
        """Reads in the background, so that the command never waits for its caller."""

        async def follow() -> None:
            try:
                async with self._link.reading(self._process.reply):
                    await self._pump()
            except Exception as error:
                self._failure = error
            finally:
                self._is_over = True
                self._announce()

        self._io.spawn(follow())
        return self

    async def _piece(self) -> tuple[str, Any] | None:
        while True:
            # Taken first, so that what happens after the look still ends the wait.
            woken, was_over = self._woken, self._is_over
            if piece := self._take():
                return piece
            if self._failure:
                raise self._failure
            if was_over:
                return None
            if self._owner != os.getpid():
                raise SandboxException("a handle does not survive a fork; use `commands.connect(pid)`")
            await woken()

    async def _next(self) -> Output | None:
        if not (piece := await self._piece()):
            return None
        stdout, stderr, pty = (piece[1] if piece[0] == name else None for name in ("stdout", "stderr", "pty"))
        return stdout, stderr, pty

    def _text(self, name: str) -> str:
        return "".join(data for stream, data in self._kept.copy() if stream == name)

    @property
    def stdout(self) -> str:
        """So far."""
        return self._text("stdout")

    @property
    def stderr(self) -> str:
        return self._text("stderr")

    @property
    def exit_code(self) -> int | None:
        """None until it has ended, and -1 if a signal ended it."""
        end = self._process.end
        return None if end is None else int(end.get("exitCode", 0))

    def _result(self) -> CommandResult:
        if (end := self._process.end) is None:
            raise SandboxException("the command is no longer followed; use `commands.connect(pid)`")
        code = end.get("exitCode", 0)
        result = CommandResult(self.stdout, self.stderr, code, end.get("error"), self._is_truncated)
        if code:
            error = CommandExitException(
                f"the command failed: {result.error or code}\n{result.stderr[-2000:]}"
            )
            vars(error).update(asdict(result))
            raise error
        return result

    @dual
    async def wait(
        self, on_pty: Callback[bytes] = None, on_stdout: Callback[str] = None, on_stderr: Callback[str] = None
    ) -> CommandResult:
        """Raises `CommandExitException` unless it exits with 0. The callbacks get earlier output too."""
        callbacks: dict[str, Callback[Any]] = {"pty": on_pty, "stdout": on_stdout, "stderr": on_stderr}
        while piece := await self._piece():
            await self._io.notify(callbacks[piece[0]], piece[1])
        return self._result()

    @dual
    async def kill(self) -> bool:
        """Ends it and all that it started. False if it had ended."""
        return await _process.kill(self._link, self.pid)

    @dual
    async def disconnect(self) -> None:
        """Stops following it, and leaves it running."""
        self._process.reply.abandon(SandboxException("disconnected; use `commands.connect(pid)`"))

    @dual
    async def send_stdin(self, data: str | bytes, request_timeout: float | None = None) -> None:
        stream = "pty" if "pty" in self._callbacks else "stdin"
        await _process.send(self._link, self.pid, stream, data, request_timeout)

    @dual
    async def close_stdin(self, request_timeout: float | None = None) -> None:
        await _process.tell(self._link, "CloseStdin", self.pid, request_timeout)


class _Processes(Part[M]):
    @dual
    async def kill(self, pid: int, request_timeout: float | None = None) -> bool:
        """Ends it and all that it started. False if there is no such process."""
        return await _process.kill(self._link, pid, request_timeout)

    async def _shell(self) -> list[str]:
        """A login shell's profile starts programs, which a sandbox may forbid."""
        enforced = (await self._link.start()).get("enforced", [])
        return ["/bin/bash"] if {"no_spawn", "command_allowlist"} & set(enforced) else ["/bin/bash", "-l"]


class RunOptions(TypedDict, total=False):
    envs: Mapping[str, str] | None
    user: str | None
    cwd: str | None
    on_stdout: Callback[str]
    on_stderr: Callback[str]
    stdin: bool | None
    """Keep its input open for `send_stdin`."""
    timeout: float | None
    """Seconds until it is killed, in the background too (60); 0 for no limit."""
    request_timeout: float | None


class Commands(_Processes[M]):
    if TYPE_CHECKING:

        @overload
        def run(
            self: Commands[Blocking],
            cmd: str | Sequence[str],
            background: Literal[False] | None = None,
            **options: Unpack[RunOptions],
        ) -> CommandResult: ...
        @overload
        def run(
            self: Commands[Blocking],
            cmd: str | Sequence[str],
            background: Literal[True],
            **options: Unpack[RunOptions],
        ) -> CommandHandle[Blocking]: ...
        @overload
        def run(
            self: Commands[Awaiting],
            cmd: str | Sequence[str],
            background: Literal[False] | None = None,
            **options: Unpack[RunOptions],
        ) -> Coro[CommandResult]: ...
        @overload
        def run(
            self: Commands[Awaiting],
            cmd: str | Sequence[str],
            background: Literal[True],
            **options: Unpack[RunOptions],
        ) -> Coro[CommandHandle[Awaiting]]: ...
        def run(self, cmd: str | Sequence[str], background: bool | None = None, **options: Any) -> Any:
            """Runs a line in Bash, or a list of arguments with no shell."""

    else:

        @dual
        async def run(self, cmd, background=None, **options):
            """Runs a line in Bash, or a list of arguments with no shell.

            Returns its result, or raises `CommandExitException`; with `background`, returns a handle at once.
            """
            return await self._run(cmd, bool(background), options)

    async def _run(
        self, cmd: str | Sequence[str], background: bool, options: dict[str, Any]
    ) -> CommandResult | CommandHandle[M]:
        check_keys("`run`", options, RunOptions)
        if not (argv := [*await self._shell(), "-c", cmd] if isinstance(cmd, str) else [*cmd]):
            raise InvalidArgumentException("the list of arguments is empty")
        callbacks = {stream: options.pop(f"on_{stream}", None) for stream in ("stdout", "stderr")}
        process = await Process.start(self._link, argv, stdin=bool(options.pop("stdin", None)), **options)
        handle = CommandHandle[M](process, **callbacks)
        if background:
            return handle._follow()
        async with process.owned():
            await handle._pump()
        return handle._result()

    @dual
    async def connect(
        self,
        pid: int,
        timeout: float | None = None,
        request_timeout: float | None = None,
        on_stdout: Callback[str] = None,
        on_stderr: Callback[str] = None,
    ) -> CommandHandle[M]:
        """Follows a running command's output from now on, for `timeout` seconds."""
        process = await Process.attach(self._link, pid, timeout, request_timeout)
        return CommandHandle[M](process, stdout=on_stdout, stderr=on_stderr)._follow()

    @dual
    async def list(self, request_timeout: float | None = None) -> builtins.list[ProcessInfo]:
        """The commands and terminals that are running."""
        reply = await self._link.call("POST", f"{SERVICE}/List", {}, timeout=request_timeout, harmless=True)
        return [build(ProcessInfo, {**each.get("config", {}), **each}) for each in reply.get("processes", [])]

    @dual
    async def send_stdin(self, pid: int, data: str | bytes, request_timeout: float | None = None) -> None:
        """For a command that was run with `stdin=True`."""
        await _process.send(self._link, pid, "stdin", data, request_timeout)

    @dual
    async def close_stdin(self, pid: int, request_timeout: float | None = None) -> None:
        await _process.tell(self._link, "CloseStdin", pid, request_timeout)


class Pty(_Processes[M]):
    @dual
    async def create(
        self,
        size: PtySize,
        on_data: Callback[bytes] = None,
        *,
        user: str | None = None,
        cwd: str | None = None,
        envs: Mapping[str, str] | None = None,
        timeout: float | None = None,
        request_timeout: float | None = None,
    ) -> CommandHandle[M]:
        """Starts Bash on a terminal. It is killed after `timeout` seconds (60); 0 is no limit."""
        process = await Process.start(
            self._link,
            [*await self._shell(), "-i"],
            envs={**_TERMINAL, **(envs or {})},
            cwd=cwd,
            user=user,
            timeout=timeout,
            request_timeout=request_timeout,
            pty={"size": asdict(size)},
        )
        return CommandHandle[M](process, pty=on_data)._follow()

    @dual
    async def connect(
        self,
        pid: int,
        on_data: Callback[bytes] = None,
        *,
        timeout: float | None = None,
        request_timeout: float | None = None,
    ) -> CommandHandle[M]:
        process = await Process.attach(self._link, pid, timeout, request_timeout)
        return CommandHandle[M](process, pty=on_data)._follow()

    @dual
    async def send_stdin(self, pid: int, data: str | bytes, request_timeout: float | None = None) -> None:
        await _process.send(self._link, pid, "pty", data, request_timeout)

    @dual
    async def resize(self, pid: int, size: PtySize, request_timeout: float | None = None) -> None:
        await _process.tell(self._link, "Update", pid, request_timeout, pty={"size": asdict(size)})
