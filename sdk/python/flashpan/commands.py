"""This module implements `sandbox.commands` and `sandbox.pty`."""

from __future__ import annotations

import builtins
import os
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from . import _process
from ._display import html_text
from ._http import check_keys
from ._io import Awaiting, Blocking
from ._process import SERVICE, OutputChunk, Process
from ._sandbox_client import SandboxComponent
from ._sync_async import Callback, Coro, IOMode, SyncOrAsyncIterable, sync_or_async
from .errors import CommandExitException, InvalidArgumentException, SandboxException, TimeoutException
from .models import ProcessInfo, PtySize, from_json

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Iterating over a command gives `(stdout, stderr, pty)`, as in E2B.
Output = tuple[str | None, str | None, bytes | None]

# This is roughly what Python spends on keeping a chunk of output, however short.
_CHUNK_OVERHEAD_BYTES = 128
_TERMINAL_ENV = {"TERM": "xterm-256color", "LANG": "C.UTF-8", "LC_ALL": "C.UTF-8"}


@dataclass(frozen=True)
class CommandResult:
    """A `CommandResult` is the output and the exit code of a command that has ended."""

    stdout: str
    stderr: str
    exit_code: int
    error: str | None = None
    truncated: bool = False
    """Is true if the output was over `max_bytes`, so that only its end was kept."""

    def _repr_html_(self) -> str:
        return html_text(self.stdout) + html_text(self.stderr, is_error=True)


class CommandHandle(SandboxComponent[IOMode], SyncOrAsyncIterable[IOMode, Output]):
    """A `CommandHandle` follows a running command.

    Iterating over it gives `(stdout, stderr, pty)`, of which exactly one is not None.
    """

    def __init__(self, process: Process, **callbacks: Callback[Any]) -> None:
        super().__init__(process.client)
        self.pid = process.pid
        self._process = process
        self._callbacks = callbacks
        self._owner_pid = os.getpid()
        self._kept: deque[OutputChunk] = deque()
        self._kept_bytes = 0
        # Output waits in `_unread` until it is iterated over, so that none is missed or shown twice.
        self._unread: deque[OutputChunk] = deque()
        self._is_truncated = False
        self._is_finished = False
        self._failure: BaseException | None = None
        self._changed = self._io.new_event()

    def __repr__(self) -> str:
        return f"CommandHandle(pid={self.pid})"

    async def _read_output(self) -> None:
        """Reads the command's output to its end, keeping it and passing it to the callbacks."""
        try:
            while chunk := await self._process.read():
                self._keep(chunk)
                await self._io.invoke_callback(self._callbacks.get(chunk.stream), chunk.data)
                self._wake_readers()
        except TimeoutException as error:
            error.stdout = self.stdout
            error.stderr = self.stderr
            raise

    def _keep(self, chunk: OutputChunk) -> None:
        """Stores a chunk, and drops the oldest chunks while the total is over `max_bytes`."""
        self._kept.append(chunk)
        self._unread.append(chunk)
        self._kept_bytes += len(chunk.data) + _CHUNK_OVERHEAD_BYTES
        while self._kept_bytes > self._client.connection.max_bytes:
            self._kept_bytes -= len(self._kept.popleft().data) + _CHUNK_OVERHEAD_BYTES
            self._is_truncated = True
            if len(self._unread) > len(self._kept):
                self._pop_unread()

    def _pop_unread(self) -> OutputChunk | None:
        try:
            return self._unread.popleft()
        except IndexError:
            return None

    def _wake_readers(self) -> None:
        changed = self._changed
        self._changed = self._io.new_event()
        changed.set()

    def _follow_in_background(self) -> CommandHandle[IOMode]:
        """Reads in the background, so that the command never waits for its caller."""

        async def follow() -> None:
            try:
                async with self._client.reading(self._process.reply):
                    await self._read_output()
            except Exception as error:
                self._failure = error
            finally:
                self._is_finished = True
                self._wake_readers()

        self._io.spawn(follow())
        return self

    async def _next_chunk(self) -> OutputChunk | None:
        """Waits for the next unread chunk. Returns None once the command's stream has ended."""
        while True:
            # These are read before the queue, so that a change after the check still ends the wait.
            changed = self._changed
            was_finished = self._is_finished
            if chunk := self._pop_unread():
                return chunk
            if self._failure:
                raise self._failure
            if was_finished:
                return None
            if self._owner_pid != os.getpid():
                raise SandboxException("a handle does not survive a fork; use `commands.connect(pid)`")
            await changed.wait()

    async def _next(self) -> Output | None:
        if not (chunk := await self._next_chunk()):
            return None
        return (
            chunk.data if chunk.stream == "stdout" else None,
            chunk.data if chunk.stream == "stderr" else None,
            chunk.data if chunk.stream == "pty" else None,
        )

    def _text(self, name: str) -> str:
        return "".join(data for stream, data in self._kept.copy() if stream == name)

    @property
    def stdout(self) -> str:
        """Returns the standard output so far."""
        return self._text("stdout")

    @property
    def stderr(self) -> str:
        """Returns the standard error so far."""
        return self._text("stderr")

    @property
    def exit_code(self) -> int | None:
        """Returns the exit code, which is None until the command has ended and -1 after a signal."""
        end = self._process.end
        return None if end is None else int(end.get("exitCode", 0))

    def _result(self) -> CommandResult:
        """Returns the result of the ended command, or raises `CommandExitException`."""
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

    @sync_or_async
    async def wait(
        self, on_pty: Callback[bytes] = None, on_stdout: Callback[str] = None, on_stderr: Callback[str] = None
    ) -> CommandResult:
        """Waits for the command, and raises `CommandExitException` unless it exits with 0.

        The callbacks get earlier output too.
        """
        callbacks: dict[str, Callback[Any]] = {"pty": on_pty, "stdout": on_stdout, "stderr": on_stderr}
        while chunk := await self._next_chunk():
            await self._io.invoke_callback(callbacks[chunk.stream], chunk.data)
        return self._result()

    @sync_or_async
    async def kill(self) -> bool:
        """Ends the command and all that it started. Returns False if it had ended already."""
        return await _process.kill(self._client, self.pid)

    @sync_or_async
    async def disconnect(self) -> None:
        """Stops following the command, and leaves it running."""
        self._process.reply.abort(SandboxException("disconnected; use `commands.connect(pid)`"))

    @sync_or_async
    async def send_stdin(self, data: str | bytes, request_timeout: float | None = None) -> None:
        """Writes to the command's standard input, or to its terminal."""
        stream = "pty" if "pty" in self._callbacks else "stdin"
        await _process.send_input(self._client, self.pid, stream, data, request_timeout)

    @sync_or_async
    async def close_stdin(self, request_timeout: float | None = None) -> None:
        """Closes the command's standard input."""
        await _process.rpc(self._client, "CloseStdin", self.pid, request_timeout)


class _ProcessApi(SandboxComponent[IOMode]):
    """A `_ProcessApi` has what `Commands` and `Pty` share."""

    @sync_or_async
    async def kill(self, pid: int, request_timeout: float | None = None) -> bool:
        """Ends a process and all that it started. Returns False if there is no such process."""
        return await _process.kill(self._client, pid, request_timeout)

    async def _shell_argv(self) -> list[str]:
        """Returns the command line of Bash.

        It is a login shell unless the sandbox restricts spawning, since a login shell's profile starts
        programs.
        """
        enforced = (await self._client.start()).get("enforced", [])
        return ["/bin/bash"] if {"no_spawn", "command_allowlist"} & set(enforced) else ["/bin/bash", "-l"]


class RunOptions(TypedDict, total=False):
    """`RunOptions` are the keyword arguments of `commands.run`."""

    envs: Mapping[str, str] | None
    user: str | None
    cwd: str | None
    on_stdout: Callback[str]
    on_stderr: Callback[str]
    stdin: bool | None
    """Keeps the command's standard input open for `send_stdin`."""
    timeout: float | None
    """Kills the command after this many seconds (60), in the background too. 0 is no limit."""
    request_timeout: float | None


class Commands(_ProcessApi[IOMode]):
    """`Commands` runs and controls the commands of one sandbox."""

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

        @sync_or_async
        async def run(self, cmd, background=None, **options):
            """Runs a line in Bash, or a list of arguments with no shell.

            Returns its result, or raises `CommandExitException`; with `background`, returns a handle at once.
            """
            return await self._run(cmd, bool(background), options)

    async def _run(
        self, cmd: str | Sequence[str], background: bool, options: dict[str, Any]
    ) -> CommandResult | CommandHandle[IOMode]:
        check_keys("`run`", options, RunOptions)
        argv = [*await self._shell_argv(), "-c", cmd] if isinstance(cmd, str) else [*cmd]
        if not argv:
            raise InvalidArgumentException("the list of arguments is empty")
        callbacks = {stream: options.pop(f"on_{stream}", None) for stream in ("stdout", "stderr")}
        process = await Process.start(self._client, argv, stdin=bool(options.pop("stdin", None)), **options)
        handle = CommandHandle[IOMode](process, **callbacks)
        if background:
            return handle._follow_in_background()
        async with process.kill_on_error():
            await handle._read_output()
        return handle._result()

    @sync_or_async
    async def connect(
        self,
        pid: int,
        timeout: float | None = None,
        request_timeout: float | None = None,
        on_stdout: Callback[str] = None,
        on_stderr: Callback[str] = None,
    ) -> CommandHandle[IOMode]:
        """Follows a running command's output from now on, for `timeout` seconds."""
        process = await Process.attach(self._client, pid, timeout, request_timeout)
        return CommandHandle[IOMode](process, stdout=on_stdout, stderr=on_stderr)._follow_in_background()

    @sync_or_async
    async def list(self, request_timeout: float | None = None) -> builtins.list[ProcessInfo]:
        """Returns the commands and terminals that are running."""
        reply = await self._client.call(
            "POST", f"{SERVICE}/List", {}, timeout=request_timeout, idempotent=True
        )
        return [
            from_json(ProcessInfo, {**each.get("config", {}), **each}) for each in reply.get("processes", [])
        ]

    @sync_or_async
    async def send_stdin(self, pid: int, data: str | bytes, request_timeout: float | None = None) -> None:
        """Writes to the standard input of a command that was run with `stdin=True`."""
        await _process.send_input(self._client, pid, "stdin", data, request_timeout)

    @sync_or_async
    async def close_stdin(self, pid: int, request_timeout: float | None = None) -> None:
        """Closes a command's standard input."""
        await _process.rpc(self._client, "CloseStdin", pid, request_timeout)


class Pty(_ProcessApi[IOMode]):
    """`Pty` runs and controls the terminals of one sandbox."""

    @sync_or_async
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
    ) -> CommandHandle[IOMode]:
        """Starts Bash on a terminal. It is killed after `timeout` seconds (60); 0 is no limit."""
        process = await Process.start(
            self._client,
            [*await self._shell_argv(), "-i"],
            envs={**_TERMINAL_ENV, **(envs or {})},
            cwd=cwd,
            user=user,
            timeout=timeout,
            request_timeout=request_timeout,
            pty={"size": asdict(size)},
        )
        return CommandHandle[IOMode](process, pty=on_data)._follow_in_background()

    @sync_or_async
    async def connect(
        self,
        pid: int,
        on_data: Callback[bytes] = None,
        *,
        timeout: float | None = None,
        request_timeout: float | None = None,
    ) -> CommandHandle[IOMode]:
        """Follows a running terminal's output from now on, for `timeout` seconds."""
        process = await Process.attach(self._client, pid, timeout, request_timeout)
        return CommandHandle[IOMode](process, pty=on_data)._follow_in_background()

    @sync_or_async
    async def send_stdin(self, pid: int, data: str | bytes, request_timeout: float | None = None) -> None:
        """Types into a terminal."""
        await _process.send_input(self._client, pid, "pty", data, request_timeout)

    @sync_or_async
    async def resize(self, pid: int, size: PtySize, request_timeout: float | None = None) -> None:
        """Changes a terminal's size."""
        await _process.rpc(self._client, "Update", pid, request_timeout, pty={"size": asdict(size)})
