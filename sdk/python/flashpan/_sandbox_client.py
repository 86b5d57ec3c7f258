"""This module has the client of one sandbox, which creates the sandbox and sends requests into it."""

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

from ._http import (
    Connection,
    ConnectionOptions,
    Reply,
    output_limit_error,
    parse_json,
    path_segment,
    without_none,
)
from ._io import BLOCKING, run_blocking
from ._sync_async import IOMode, SyncOrAsync
from .errors import (
    ConnectionException,
    NotFoundException,
    SandboxException,
    SandboxNotRunningException,
    exception_from_response,
)

# These ports name the services in a sandbox, as in E2B: envd has the processes and the files.
ENVD_PORT = 49983
INTERPRETER_PORT = 49999
# A frame of the Connect protocol starts with its flags and the length of its message.
_FRAME_HEADER = struct.Struct(">BI")
_END_OF_STREAM_FLAG = 2


@dataclass
class SharedState:
    """A `SharedState` is what the sync and async clients of one sandbox have in common."""

    create_request: dict[str, Any]
    idempotency_key: str | None = None
    call_timeout: float | None = None
    """Replaces the default time limit of each call, in seconds."""
    is_locked: bool = False
    """Is true if the sandbox was locked down with `mode`."""
    description: dict[str, Any] = field(default_factory=dict)
    """Holds the server's description of the sandbox, and is empty until the sandbox exists."""
    start_lock: threading.Lock = field(default_factory=threading.Lock)


class SandboxClient:
    """A `SandboxClient` sends the requests for one sandbox, and creates the sandbox at the first of them."""

    def __init__(self, connection: Connection, state: SharedState) -> None:
        self.connection = connection
        self.state = state
        self.io = connection.io

    async def start(self) -> dict[str, Any]:
        """Creates the sandbox unless it exists, and returns its description."""
        state = self.state
        while not state.description:
            # The lock is polled, since a task must not block its loop on a lock.
            if not state.start_lock.acquire(blocking=False):
                await self.io.sleep(0.01)
                continue
            try:
                if not state.description:
                    state.description = await self._create()
            finally:
                state.start_lock.release()
        return state.description

    async def _create(self) -> Any:
        # With a key, a request that is sent again makes no second sandbox.
        headers = {"Idempotency-Key": self.state.idempotency_key or secrets.token_hex(16)}
        body = self.state.create_request
        return await self.connection.call("POST", "/v2/sandboxes", body, headers=headers, idempotent=True)

    def description(self) -> dict[str, Any]:
        """Returns the description to code that cannot await. Only the sync API starts the sandbox here."""
        if not self.state.description and self.io is not BLOCKING:
            raise SandboxException("it has not started; use `async with`, or `await AsyncSandbox.create()`")
        return run_blocking(self.start())

    def time_limit(self, timeout: float | None, default: float) -> float:
        """Returns a call's time limit: its own, else the sandbox's, else `default`. Zero is no limit."""
        return next(limit for limit in (timeout, self.state.call_timeout, default) if limit is not None)

    async def control(
        self, method: str, action: str, body: object, options: ConnectionOptions, **request_options: Any
    ) -> Any:
        """Calls a route about the sandbox, under `/sandboxes/ID`, as opposed to a service inside it."""
        path = f"/sandboxes/{path_segment((await self.start())['sandboxID'])}{action}"
        return await self.connection.with_options(options).call(method, path, body, **request_options)

    async def kill(self, options: ConnectionOptions) -> bool:
        """Ends the sandbox. Returns False if it never started or has ended already."""
        if not self.state.description:
            return False
        try:
            await self.control("DELETE", "", None, options, idempotent=True)
        except NotFoundException:
            return False
        return True

    async def open(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        port: int = ENVD_PORT,
        user: str | None = None,
        headers: Mapping[str, str] | None = None,
        **request_options: Any,
    ) -> Reply:
        """Sends a request to the service on `port` in the sandbox, and returns the unread reply."""
        sandbox_headers = {"E2b-Sandbox-Id": (await self.start())["sandboxID"], "E2b-Sandbox-Port": str(port)}
        if user:
            sandbox_headers["Authorization"] = "Basic " + base64.b64encode(f"{user}:".encode()).decode()
        return await self.connection.open(
            method, path, body, headers={**sandbox_headers, **(headers or {})}, **request_options
        )

    async def call(self, method: str, path: str, body: object = None, **request_options: Any) -> Any:
        """Sends JSON to a service in the sandbox, and returns its JSON."""
        return await (await self.open(method, path, body, **request_options)).read_json()

    async def open_stream(
        self, path: str, body: Mapping[str, Any], lifetime: float = 0, **request_options: Any
    ) -> Reply:
        """Starts a stream of the Connect protocol, which the server ends after `lifetime`."""
        message = json.dumps(without_none(body)).encode()
        headers = {"Content-Type": "application/connect+json"}
        if lifetime:
            headers["Connect-Timeout-Ms"] = str(max(round(lifetime * 1000), 1))
        reply = await self.open(
            "POST",
            path,
            content=_FRAME_HEADER.pack(0, len(message)) + message,
            headers=headers,
            **request_options,
        )
        grace = self.connection.request_timeout
        reply.set_body_timeout(lifetime + grace if lifetime and grace else None)
        return reply

    async def read_frame(self, reply: Reply) -> dict[str, Any] | None:
        """Returns the next message of a Connect stream, or None at its end."""
        flags, size = _FRAME_HEADER.unpack(await reply.read_exactly(_FRAME_HEADER.size))
        if size > self.connection.max_bytes:
            raise output_limit_error(self.connection.max_bytes)
        message: dict[str, Any] = parse_json(await reply.read_exactly(size))
        if not flags & _END_OF_STREAM_FLAG:
            return message
        # Reading the body to its end lets the connection be used again.
        await reply.read_body()
        if message.get("error"):
            raise exception_from_response(reply.status, message["error"])
        return None

    async def is_running(self, request_timeout: float | None = None) -> bool:
        """Returns False if the sandbox is paused or has ended."""
        try:
            await self.call("GET", "/health", timeout=request_timeout)
        except SandboxNotRunningException:
            return False
        return True

    @contextlib.asynccontextmanager
    async def reading(self, reply: Reply, *, keep_open: bool = False) -> AsyncIterator[None]:
        """Guards a block that reads `reply`, and tells a dead sandbox from a broken network.

        The reply is closed if the block fails, and otherwise at the block's end unless `keep_open` is set.
        """
        try:
            yield
        except BaseException as error:
            await reply.close()
            if isinstance(error, ConnectionException) and not await self.is_running():
                raise SandboxNotRunningException("the sandbox was paused or ended during the call") from None
            raise
        if not keep_open:
            await reply.close()


class SandboxComponent(SyncOrAsync[IOMode]):
    """A `SandboxComponent` is a part of the API that acts on one sandbox, such as `sandbox.files`."""

    def __init__(self, client: SandboxClient) -> None:
        self._client = client
        self._io = cast(IOMode, client.io)
