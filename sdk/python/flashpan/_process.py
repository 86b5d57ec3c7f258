"""This module speaks envd's process service. Commands, terminals and `call` are built on it."""

from __future__ import annotations

import base64
import codecs
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, NamedTuple

from ._http import Reply, without_none
from ._sandbox_client import SandboxClient
from .errors import ConnectionException, NotFoundException, SandboxException

SERVICE = "/process.Process"
DEFAULT_TIMEOUT = 60
_INPUT_CHUNK_BYTES = 256 << 10
_KILL_SECONDS = 5


class OutputChunk(NamedTuple):
    """An `OutputChunk` is text from `stdout` or `stderr`, or bytes from `pty`."""

    stream: str
    data: Any


async def rpc(client: SandboxClient, method: str, pid: int, timeout: float | None, **fields: Any) -> None:
    """Calls a method of the process service on the process `pid`."""
    await client.call("POST", f"{SERVICE}/{method}", {"process": {"pid": pid}, **fields}, timeout=timeout)


async def kill(client: SandboxClient, pid: int, timeout: float | None = None) -> bool:
    """Kills a process. Returns False if there is no such process."""
    try:
        await rpc(client, "SendSignal", pid, timeout, signal="SIGNAL_SIGKILL")
    except NotFoundException:
        return False
    return True


async def send_input(
    client: SandboxClient, pid: int, stream: str, data: str | bytes, timeout: float | None = None
) -> None:
    """Writes to a process's `stdin` or `pty`, in as many requests as the data needs."""
    data = data.encode() if isinstance(data, str) else data
    for start in range(0, len(data), _INPUT_CHUNK_BYTES):
        encoded = base64.b64encode(data[start : start + _INPUT_CHUNK_BYTES]).decode()
        await rpc(client, "SendInput", pid, timeout, input={stream: encoded})


class Process:
    """A `Process` is the stream of events from one process in a sandbox."""

    def __init__(self, client: SandboxClient, reply: Reply) -> None:
        self.client = client
        self.reply = reply
        self.pid = 0
        # This holds the `end` event, with the exit code, once the process has ended.
        self.end: dict[str, Any] | None = None
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {stream: decoder(errors="replace") for stream in ("stdout", "stderr")}

    @classmethod
    async def start(
        cls,
        client: SandboxClient,
        argv: Sequence[str],
        *,
        envs: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout: float | None = None,
        request_timeout: float | None = None,
        **fields: Any,
    ) -> Process:
        """Starts a process. `fields` are further fields of the request, such as `stdin` and `pty`."""
        config = without_none({"cmd": argv[0], "args": argv[1:], "envs": dict(envs or {}), "cwd": cwd})
        lifetime = client.time_limit(timeout, DEFAULT_TIMEOUT)
        body = {"process": config, **fields}
        reply = await client.open_stream(
            f"{SERVICE}/Start", body, lifetime, user=user, timeout=request_timeout
        )
        return await cls(client, reply)._wait_for_start()

    @classmethod
    async def attach(
        cls, client: SandboxClient, pid: int, timeout: float | None, request_timeout: float | None
    ) -> Process:
        """Follows a process that is already running."""
        body = {"process": {"pid": pid}}
        lifetime = client.time_limit(timeout, DEFAULT_TIMEOUT)
        reply = await client.open_stream(
            f"{SERVICE}/Connect", body, lifetime, timeout=request_timeout, idempotent=True
        )
        return await cls(client, reply)._wait_for_start()

    async def _wait_for_start(self) -> Process:
        async with self.client.reading(self.reply, keep_open=True):
            while "start" not in (event := await self._next_event()):
                pass
        self.pid = event["start"]["pid"]
        return self

    async def _next_event(self) -> dict[str, Any]:
        if (frame := await self.client.read_frame(self.reply)) is None:
            raise ConnectionException("the command's stream ended before the command did")
        return dict(frame.get("event", {}))

    async def read(self) -> OutputChunk | None:
        """Returns the next chunk of output, or None once the process has ended."""
        while self.end is None:
            event = await self._next_event()
            for stream, encoded in event.get("data", {}).items():
                data = base64.b64decode(encoded)
                decoded = data if stream == "pty" else self._decoders[stream].decode(data)
                if decoded:
                    return OutputChunk(stream, decoded)
            if "end" in event:
                # A timeout is reported in the last frame.
                while await self.client.read_frame(self.reply) is not None:
                    pass
                self.end = event["end"]
        while self._decoders:
            stream, decoder = self._decoders.popitem()
            if rest := decoder.decode(b"", final=True):
                return OutputChunk(stream, rest)
        return None

    @contextlib.asynccontextmanager
    async def kill_on_error(self) -> AsyncIterator[None]:
        """Kills the process if the block is interrupted or fails, since hanging up would leave it running."""
        try:
            async with self.client.reading(self.reply):
                yield
        except BaseException:
            with contextlib.suppress(SandboxException):
                await kill(self.client, self.pid, _KILL_SECONDS)
            raise
