"""The way to one sandbox: creating it when it is first needed, and the calls that go inside it."""

from __future__ import annotations

import base64
import contextlib
import json
import secrets
import struct
import threading
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from ._dual import Dual, M
from ._http import Connection, ConnectionOptions, Reply, parse, present, segment, too_much
from ._io import BLOCKING, finish
from .errors import (
    ConnectionException,
    NotFoundException,
    SandboxException,
    SandboxNotRunningException,
    refusal,
)

ENVD, INTERPRETER = 49983, 49999
_FRAME = struct.Struct(">BI")
_LAST_FRAME = 2


@dataclass
class State:
    """Shared by the sync and async views of a sandbox."""

    request: dict[str, Any]
    idempotency_key: str | None = None
    call_timeout: float | None = None
    is_locked: bool = False
    # The server's description, once there is one.
    reply: dict[str, Any] = field(default_factory=dict)
    starting: threading.Lock = field(default_factory=threading.Lock)


class Link:
    def __init__(self, connection: Connection, state: State) -> None:
        self.connection, self.state, self.io = connection, state, connection.io

    async def start(self) -> dict[str, Any]:
        state = self.state
        while not state.reply:
            # Polled, since a task must not block its loop on a lock.
            if not state.starting.acquire(blocking=False):
                await self.io.sleep(0.01)
                continue
            try:
                state.reply = state.reply or await self._create()
            finally:
                state.starting.release()
        return state.reply

    async def _create(self) -> Any:
        # With a key, a request that is sent again makes no second sandbox.
        headers = {"Idempotency-Key": self.state.idempotency_key or secrets.token_hex(16)}
        body = self.state.request
        return await self.connection.call("POST", "/v2/sandboxes", body, headers=headers, harmless=True)

    def described(self) -> dict[str, Any]:
        """For what cannot be awaited."""
        if not self.state.reply and self.io is not BLOCKING:
            raise SandboxException("it has not started; use `async with`, or `await AsyncSandbox.create()`")
        return finish(self.start())

    def time_limit(self, timeout: float | None, default: float) -> float:
        """Zero is none."""
        return next(limit for limit in (timeout, self.state.call_timeout, default) if limit is not None)

    async def control(
        self, method: str, action: str, body: object, options: ConnectionOptions, **how: Any
    ) -> Any:
        """A call about the sandbox, as opposed to one that goes inside it."""
        path = f"/sandboxes/{segment((await self.start())['sandboxID'])}{action}"
        return await self.connection.using(options).call(method, path, body, **how)

    async def kill(self, options: ConnectionOptions) -> bool:
        if not self.state.reply:
            return False
        try:
            await self.control("DELETE", "", None, options, harmless=True)
        except NotFoundException:
            return False
        return True

    async def open(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        port: int = ENVD,
        user: str | None = None,
        headers: Mapping[str, str] | None = None,
        **how: Any,
    ) -> Reply:
        sandbox = {"E2b-Sandbox-Id": (await self.start())["sandboxID"], "E2b-Sandbox-Port": str(port)}
        if user:
            sandbox["Authorization"] = "Basic " + base64.b64encode(f"{user}:".encode()).decode()
        return await self.connection.open(method, path, body, headers={**sandbox, **(headers or {})}, **how)

    async def call(self, method: str, path: str, body: object = None, **how: Any) -> Any:
        return await (await self.open(method, path, body, **how)).json()

    async def stream(self, path: str, body: Mapping[str, Any], lifetime: float = 0, **how: Any) -> Reply:
        """Starts a stream of the Connect protocol, which the server ends after `lifetime`."""
        message = json.dumps(present(body)).encode()
        headers = {"Content-Type": "application/connect+json"}
        if lifetime:
            headers["Connect-Timeout-Ms"] = str(max(round(lifetime * 1000), 1))
        reply = await self.open(
            "POST", path, content=_FRAME.pack(0, len(message)) + message, headers=headers, **how
        )
        grace = self.connection.request_timeout
        reply.allow(lifetime + grace if lifetime and grace else None)
        return reply

    async def frame(self, reply: Reply) -> dict[str, Any] | None:
        """The next message of a stream, or None at its end."""
        flags, size = _FRAME.unpack(await reply.exactly(_FRAME.size))
        if size > self.connection.max_bytes:
            raise too_much(self.connection.max_bytes)
        message: dict[str, Any] = parse(await reply.exactly(size))
        if not flags & _LAST_FRAME:
            return message
        # Read to its end, the connection can be used again.
        await reply.body()
        if message.get("error"):
            raise refusal(reply.status, message["error"])
        return None

    async def is_running(self, request_timeout: float | None = None) -> bool:
        try:
            await self.call("GET", "/health", timeout=request_timeout)
        except SandboxNotRunningException:
            return False
        return True

    @contextlib.asynccontextmanager
    async def reading(self, reply: Reply, *, is_last: bool = True) -> AsyncIterator[None]:
        """Closes a stream that fails or is done with, and tells a dead sandbox from a broken network."""
        try:
            yield
        except BaseException as error:
            await reply.close()
            if isinstance(error, ConnectionException) and not await self.is_running():
                raise SandboxNotRunningException("the sandbox was paused or ended during the call") from None
            raise
        if is_last:
            await reply.close()


class Part(Dual[M]):
    """Something that acts on one sandbox."""

    def __init__(self, link: Link) -> None:
        self._link, self._io = link, cast(M, link.io)
