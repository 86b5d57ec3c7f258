"""Requests to the server: where it is, what may be sent again, and reading bounded answers."""

from __future__ import annotations

import contextlib
import copy
import ipaddress
import json
import os
import random
import socket
import time
from collections.abc import AsyncIterable, Iterator, Mapping
from typing import Any, TypedDict
from urllib.parse import quote

import httpx

from . import _local
from ._display import inert, tell
from ._io import AWAITING, IO, Content, Timer
from .errors import (
    AuthenticationException,
    ConnectionException,
    InvalidArgumentException,
    OutputLimitException,
    SandboxException,
    SandboxNotRunningException,
    ServerException,
    TimeoutException,
    refusal,
)

# The most that the server's own limits let a run's result or a job's row come to.
MAX_RESULT = 2 << 30
_RETRIES = 3
# Not the shared generator, whose sequence a training run may have seeded.
_jitter = random.SystemRandom().uniform
_BUSY_SECONDS, _PREPARING_SECONDS = 120, 1800


class ConnectionOptions(TypedDict, total=False):
    url: str | None
    """The server. By default `FLASHPAN_URL`, or else a private server that this process starts."""
    api_key: str | None
    """By default `FLASHPAN_API_KEY`, or else for a loopback URL the local server's key."""
    request_timeout: float | None
    """Seconds to wait for the server to answer (600); 0 for no limit."""
    max_wait: float | None
    """Seconds to wait for a server that is busy (120) or is preparing an image (1,800)."""
    max_bytes: int | None
    """The most that one call takes from a sandbox into memory (64 MiB)."""


def check_keys(what: str, given: object, known: type) -> None:
    """`known` is a TypedDict."""
    if not isinstance(given, Mapping):
        raise InvalidArgumentException(f"{what} must be a dict")
    names = known.__annotations__
    if unknown := [key for key in given if key not in names]:
        raise InvalidArgumentException(f"{what} has no {unknown[0]!r}; it takes {', '.join(names)}")


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def segment(name: str) -> str:
    """Makes an id one step of a path, whatever it holds."""
    if not name.strip("."):
        raise InvalidArgumentException(f"{name!r} is no id")
    return quote(name, safe="")


def parse(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise ServerException(f"the answer is not the JSON that Flashpan sends: {data[:80]!r}") from None


def too_much(limit: int) -> OutputLimitException:
    return OutputLimitException(
        f"the sandbox sent over {limit:,} bytes; raise `max_bytes`, or read a file with format='stream'"
    )


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Reply:
    """An answer whose body is yet to be read."""

    def __init__(self, io: IO, response: httpx.Response, limit: int) -> None:
        self._io, self._response, self._limit = io, response, limit
        self.status, self.headers = response.status_code, response.headers
        # Nothing is decompressed, so a small answer cannot unpack to a huge one.
        self._read = io.reader(response)
        self._buffer = bytearray()
        self._timer: Timer | None = None
        self._abandoned: SandboxException | None = None

    async def __aenter__(self) -> Reply:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        await self._io.close(self._response)

    def abandon(self, reason: SandboxException) -> None:
        """Makes reading raise `reason`, even where another thread or task is waiting in it."""
        self._abandoned = reason
        if not self._response.is_closed:
            with contextlib.suppress(OSError):
                stream = self._response.extensions["network_stream"]
                stream.get_extra_info("socket").shutdown(socket.SHUT_RDWR)

    def allow(self, seconds: float | None) -> None:
        """Before any reading: lets the body be silent, but limits its whole time."""
        self._response.request.extensions["timeout"]["read"] = None
        if seconds:
            late = TimeoutException(f"it did not end within {seconds:g} s; pass a larger `timeout`, or 0")
            self._timer = self._io.later(seconds, lambda: self.abandon(late))

    async def chunk(self) -> bytes:
        """Empty at the end."""
        try:
            chunk = await self._read()
        except httpx.TransportError as error:
            raise self._abandoned or _broken(error, self._response.request) from None
        if self._abandoned:
            raise self._abandoned
        return chunk

    async def _fill(self) -> bool:
        if len(self._buffer) > self._limit:
            raise too_much(self._limit)
        self._buffer += (chunk := await self.chunk())
        return bool(chunk)

    def _take(self, count: int) -> bytes:
        taken = bytes(self._buffer[:count])
        del self._buffer[:count]
        return taken

    async def exactly(self, count: int) -> bytes:
        while len(self._buffer) < count:
            if not await self._fill():
                raise ConnectionException("the server's answer broke off")
        return self._take(count)

    async def line(self) -> bytes:
        """Empty at the end."""
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            if not await self._fill():
                return await self.exactly(searched + 1) if searched else b""
        return self._take(end + 1)

    async def body(self) -> bytes:
        async with self:
            while await self._fill():
                pass
        return self._take(len(self._buffer))

    async def json(self) -> Any:
        return parse(await self.body() or b"null")


def _broken(error: httpx.TransportError, request: httpx.Request) -> SandboxException:
    server = request.url.netloc.decode()
    if isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout):
        return TimeoutException(f"{server} did not answer within `request_timeout`")
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return ConnectionException(
            f"no answer from {server} ({error}); start it, or correct or unset FLASHPAN_URL",
            error_code="unreachable",
        )
    return ConnectionException(f"the connection to {server} broke ({error or type(error).__name__})")


class Connection:
    def __init__(self, io: IO, options: Mapping[str, Any]) -> None:
        """Takes the `ConnectionOptions` among `options`."""
        self.io = io
        self.options = present({name: options.get(name) for name in ConnectionOptions.__annotations__})
        self.max_bytes: int = self.options.get("max_bytes", 64 << 20)
        self.request_timeout: float = self.options.get("request_timeout", 600)
        self.max_wait: float = self.options.get("max_wait", _BUSY_SECONDS)

    def using(self, options: ConnectionOptions) -> Connection:
        check_keys("this call", options, ConnectionOptions)
        if not (changes := present(options)):
            return self
        # One server's key is not offered to another.
        moved = {"api_key": None} if changes.get("url") not in (None, self.options.get("url")) else {}
        return Connection(self.io, {**self.options, **moved, **changes})

    def awaiting(self) -> Connection:
        """The same options, and the same server once that is settled."""
        twin = copy.copy(self)
        twin.io = AWAITING
        return twin

    async def _locate(self) -> tuple[httpx.URL, str]:
        """The server is settled by the first request, since a sandbox or a job is on no other."""
        url = self.options.get("url") or os.environ.get("FLASHPAN_URL")
        key = self.options.get("api_key")
        if not url:
            url, key = await _local.private_server(self.io)
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise InvalidArgumentException("FLASHPAN_URL or `url` must be like http://127.0.0.1:8787")
        key = key or os.environ.get("FLASHPAN_API_KEY") or (_is_loopback(parsed.host) and _local.stored_key())
        if not key:
            raise AuthenticationException(f"there is no key for {parsed.host}; set FLASHPAN_API_KEY")
        self.options.update(url=url, api_key=key)
        return parsed, key.strip()

    async def call(self, method: str, path: str, body: object = None, **how: Any) -> Any:
        """Sends JSON and returns JSON."""
        return await (await self.open(method, path, body, **how)).json()

    async def open(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        content: Content = b"",
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        limit: int | None = None,
        harmless: bool = False,
    ) -> Reply:
        """Returns a successful answer. `harmless` says that it would not matter if the request ran twice."""
        url, key = await self._locate()
        headers = {"X-API-Key": key, "Accept-Encoding": "identity", **(headers or {})}
        if body is not None:
            content, headers["Content-Type"] = (
                json.dumps(body, default=os.fspath).encode(),
                "application/json",
            )
        seconds = (self.request_timeout if timeout is None else timeout) or None
        retries = _Retries(self.options.get("max_wait"), harmless or method == "GET")
        while True:
            request = httpx.Request(
                method,
                str(url).rstrip("/") + path,
                params=present(query or {}),
                headers=headers,
                content=self.io.body(content),
                extensions={"timeout": httpx.Timeout(seconds, connect=min(seconds or 30, 30)).as_dict()},
            )
            try:
                response = await self.io.send(request, is_direct=_is_loopback(url.host))
            except httpx.TransportError as broken:
                error, advice = _broken(broken, request), ""
            else:
                reply = Reply(self.io, response, limit or self.max_bytes)
                if response.is_success:
                    return reply
                error, advice = await _refusal(reply), reply.headers.get("Retry-After", "")
            is_spent = isinstance(content, Iterator | AsyncIterable)
            if is_spent or (pause := retries.pause(error, advice)) is None:
                raise error
            await self.io.sleep(pause)


async def _refusal(reply: Reply) -> SandboxException:
    body: object = None
    with contextlib.suppress(SandboxException):
        data = await reply.body()
        body = data.decode(errors="replace")
        body = parse(data)
    return refusal(reply.status, body)


class _Retries:
    def __init__(self, max_wait: float | None, harmless: bool) -> None:
        self._max_wait, self._harmless = max_wait, harmless
        self._began, self._failures, self._has_told = time.monotonic(), 0, False

    def pause(self, error: SandboxException, advice: str) -> float | None:
        """Seconds until the next attempt, if there is to be one."""
        is_preparing = error.error_code in ("image_preparing", "tier_preparing")
        if is_preparing or error.status_code == 429:
            patience = _PREPARING_SECONDS if is_preparing else _BUSY_SECONDS
            waited = time.monotonic() - self._began
            left = (patience if self._max_wait is None else self._max_wait) - waited
            if left > 0 and not self._has_told and (is_preparing or waited > 5):
                self._has_told = True
                tell(inert(f"flashpan: waiting: {error}\n"))
            seconds = min(int(advice), 2 if is_preparing else 30) if advice.isdecimal() else 1
            return min(seconds + _jitter(0.05, 0.25), left) if left > 0 else None
        is_gateway = error.status_code in (502, 503, 504) and error.error_code is None
        may_pass = isinstance(error, ConnectionException) or error.error_code == "sandbox_failed"
        may_pass |= is_gateway and not isinstance(error, SandboxNotRunningException)
        self._failures += 1
        if self._failures <= _RETRIES and (
            error.error_code == "unreachable" or (may_pass and self._harmless)
        ):
            return 0.05 * 3.0**self._failures * _jitter(0.5, 1)
        return None
