"""One process in a sandbox, as the wire has it. Commands, terminals and `call` are built on this."""

from __future__ import annotations

import base64
import codecs
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from ._http import Reply, present
from ._link import Link
from .errors import ConnectionException, NotFoundException, SandboxException

SERVICE = "/process.Process"
DEFAULT_TIMEOUT = 60
_INPUT_CHUNK = 256 << 10
_KILL_SECONDS = 5


async def tell(link: Link, method: str, pid: int, timeout: float | None, **fields: Any) -> None:
    await link.call("POST", f"{SERVICE}/{method}", {"process": {"pid": pid}, **fields}, timeout=timeout)


async def kill(link: Link, pid: int, timeout: float | None = None) -> bool:
    try:
        await tell(link, "SendSignal", pid, timeout, signal="SIGNAL_SIGKILL")
    except NotFoundException:
        return False
    return True


async def send(link: Link, pid: int, stream: str, data: str | bytes, timeout: float | None = None) -> None:
    data = data.encode() if isinstance(data, str) else data
    for start in range(0, len(data), _INPUT_CHUNK):
        encoded = base64.b64encode(data[start : start + _INPUT_CHUNK]).decode()
        await tell(link, "SendInput", pid, timeout, input={stream: encoded})


class Process:
    def __init__(self, link: Link, reply: Reply) -> None:
        self.link, self.reply, self.pid = link, reply, 0
        self.end: dict[str, Any] | None = None
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {stream: decoder(errors="replace") for stream in ("stdout", "stderr")}

    @classmethod
    async def start(
        cls,
        link: Link,
        argv: Sequence[str],
        *,
        envs: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout: float | None = None,
        request_timeout: float | None = None,
        **fields: Any,
    ) -> Process:
        config = present({"cmd": argv[0], "args": argv[1:], "envs": dict(envs or {}), "cwd": cwd})
        lifetime = link.time_limit(timeout, DEFAULT_TIMEOUT)
        body = {"process": config, **fields}
        reply = await link.stream(f"{SERVICE}/Start", body, lifetime, user=user, timeout=request_timeout)
        return await cls(link, reply)._begin()

    @classmethod
    async def attach(
        cls, link: Link, pid: int, timeout: float | None, request_timeout: float | None
    ) -> Process:
        body, lifetime = {"process": {"pid": pid}}, link.time_limit(timeout, DEFAULT_TIMEOUT)
        reply = await link.stream(
            f"{SERVICE}/Connect", body, lifetime, timeout=request_timeout, harmless=True
        )
        return await cls(link, reply)._begin()

    async def _begin(self) -> Process:
        async with self.link.reading(self.reply, is_last=False):
            while "start" not in (event := await self._event()):
                pass
        self.pid = event["start"]["pid"]
        return self

    async def _event(self) -> dict[str, Any]:
        if (frame := await self.link.frame(self.reply)) is None:
            raise ConnectionException("the command's stream ended before the command did")
        return dict(frame.get("event", {}))

    async def read(self) -> tuple[str, Any] | None:
        """A stream's name with text (bytes for `pty`), or None once it has ended."""
        while self.end is None:
            event = await self._event()
            for stream, encoded in event.get("data", {}).items():
                data = base64.b64decode(encoded)
                if piece := data if stream == "pty" else self._decoders[stream].decode(data):
                    return stream, piece
            if "end" in event:
                # A timeout is told in the last frame.
                while await self.link.frame(self.reply) is not None:
                    pass
                self.end = event["end"]
        while self._decoders:
            stream, decoder = self._decoders.popitem()
            if rest := decoder.decode(b"", final=True):
                return stream, rest
        return None

    @contextlib.asynccontextmanager
    async def owned(self) -> AsyncIterator[None]:
        """Kills it if the caller is interrupted or gives up, since hanging up would leave it running."""
        try:
            async with self.link.reading(self.reply):
                yield
        except BaseException:
            with contextlib.suppress(SandboxException):
                await kill(self.link, self.pid, _KILL_SECONDS)
            raise
