"""This module sends requests to the server. It finds the server, retries, and bounds the answers."""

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

from . import _local_server
from ._display import escape_controls, write_stderr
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
    exception_from_response,
)

# This is the largest size that the server's own limits allow for a run's result or a job's row.
MAX_RESULT_BYTES = 2 << 30
_MAX_RETRIES = 3
# The shared generator is left alone, since a training run may have seeded its sequence.
_jitter = random.SystemRandom().uniform
_BUSY_SECONDS = 120
_PREPARING_SECONDS = 1800


class ConnectionOptions(TypedDict, total=False):
    """`ConnectionOptions` say how to reach the server. Every entry point of the API takes them."""

    url: str | None
    """Names the server. The default is `FLASHPAN_URL`, or else a private server for this process."""
    api_key: str | None
    """The default is `FLASHPAN_API_KEY`, or else, for a loopback URL, the local server's key."""
    request_timeout: float | None
    """Limits the seconds to wait for the server to answer (600). 0 is no limit."""
    max_wait: float | None
    """Limits the seconds to wait for a server that is busy (120) or is preparing an image (1,800)."""
    max_bytes: int | None
    """Limits what one call takes from a sandbox into memory (64 MiB)."""


def check_keys(what: str, given: object, known: type) -> None:
    """Raises unless `given` is a dict with only keys of the TypedDict `known`. The message names `what`."""
    if not isinstance(given, Mapping):
        raise InvalidArgumentException(f"{what} must be a dict")
    names = known.__annotations__
    if unknown := [key for key in given if key not in names]:
        raise InvalidArgumentException(f"{what} has no {unknown[0]!r}; it takes {', '.join(names)}")


def without_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields whose values are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def path_segment(name: str) -> str:
    """Quotes an id so that it is exactly one segment of a URL's path, whatever it holds."""
    if not name.strip("."):
        raise InvalidArgumentException(f"{name!r} is no id")
    return quote(name, safe="")


def parse_json(data: bytes) -> Any:
    """Parses JSON from the server, or raises `ServerException`."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise ServerException(f"the answer is not the JSON that Flashpan sends: {data[:80]!r}") from None


def output_limit_error(limit: int) -> OutputLimitException:
    """Builds the exception for a sandbox that sent more than `limit` bytes."""
    return OutputLimitException(
        f"the sandbox sent over {limit:,} bytes; raise `max_bytes`, or read a file with format='stream'"
    )


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Reply:
    """A `Reply` is an HTTP response whose body is yet to be read. It buffers about `limit` bytes at most."""

    def __init__(self, io: IO, response: httpx.Response, limit: int) -> None:
        self._io = io
        self._response = response
        self._limit = limit
        self.status = response.status_code
        self.headers = response.headers
        # Nothing is decompressed, so a small answer cannot unpack to a huge one.
        self._read = io.body_reader(response)
        self._buffer = bytearray()
        self._timer: Timer | None = None
        self._abort_reason: SandboxException | None = None

    async def __aenter__(self) -> Reply:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the response, and cancels its timeout."""
        if self._timer:
            self._timer.cancel()
        await self._io.close(self._response)

    def abort(self, reason: SandboxException) -> None:
        """Makes reading raise `reason`, even where another thread or task is waiting in it."""
        self._abort_reason = reason
        if not self._response.is_closed:
            with contextlib.suppress(OSError):
                stream = self._response.extensions["network_stream"]
                stream.get_extra_info("socket").shutdown(socket.SHUT_RDWR)

    def set_body_timeout(self, seconds: float | None) -> None:
        """Lets the body be silent for any time, but limits its total time. Call this before any read."""
        self._response.request.extensions["timeout"]["read"] = None
        if seconds:
            timed_out = TimeoutException(
                f"it did not end within {seconds:g} s; pass a larger `timeout`, or 0"
            )
            self._timer = self._io.call_later(seconds, lambda: self.abort(timed_out))

    async def read_chunk(self) -> bytes:
        """Returns the body's next chunk, which is empty at the end."""
        try:
            chunk = await self._read()
        except httpx.TransportError as error:
            raise self._abort_reason or _network_error(error, self._response.request) from None
        if self._abort_reason:
            raise self._abort_reason
        return chunk

    async def _fill(self) -> bool:
        """Adds a chunk to the buffer. Returns False at the end of the body."""
        if len(self._buffer) > self._limit:
            raise output_limit_error(self._limit)
        chunk = await self.read_chunk()
        self._buffer += chunk
        return bool(chunk)

    def _take(self, count: int) -> bytes:
        taken = bytes(self._buffer[:count])
        del self._buffer[:count]
        return taken

    async def read_exactly(self, count: int) -> bytes:
        """Returns the next `count` bytes, or raises if the body ends first."""
        while len(self._buffer) < count:
            if not await self._fill():
                raise ConnectionException("the server's answer broke off")
        return self._take(count)

    async def read_line(self) -> bytes:
        """Returns the next line, which is empty at the end. Raises if the body ends within a line."""
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            if not await self._fill():
                return await self.read_exactly(searched + 1) if searched else b""
        return self._take(end + 1)

    async def read_body(self) -> bytes:
        """Returns the rest of the body, and closes the response."""
        async with self:
            while await self._fill():
                pass
        return self._take(len(self._buffer))

    async def read_json(self) -> Any:
        """Returns the rest of the body as JSON, and closes the response. An empty body is None."""
        return parse_json(await self.read_body() or b"null")


def _network_error(error: httpx.TransportError, request: httpx.Request) -> SandboxException:
    """Translates a failure of the network into this package's exception."""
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
    """A `Connection` sends requests to one server, with one set of `ConnectionOptions`."""

    def __init__(self, io: IO, options: Mapping[str, Any]) -> None:
        """Takes the `ConnectionOptions` among `options`."""
        self.io = io
        self.options = without_none({name: options.get(name) for name in ConnectionOptions.__annotations__})
        self.max_bytes: int = self.options.get("max_bytes", 64 << 20)
        self.request_timeout: float = self.options.get("request_timeout", 600)
        self.max_wait: float = self.options.get("max_wait", _BUSY_SECONDS)

    def with_options(self, options: ConnectionOptions) -> Connection:
        """Returns a connection with these options laid over this connection's."""
        check_keys("this call", options, ConnectionOptions)
        if not (changes := without_none(options)):
            return self
        # One server's key is not offered to another.
        is_other_server = changes.get("url") not in (None, self.options.get("url"))
        inherited = {**self.options, "api_key": None} if is_other_server else self.options
        return Connection(self.io, {**inherited, **changes})

    def as_async(self) -> Connection:
        """Returns an async connection that shares these options, and so resolves to the same server."""
        connection = copy.copy(self)
        connection.io = AWAITING
        return connection

    async def _resolve_server(self) -> tuple[httpx.URL, str]:
        """Returns the server's URL and key.

        The first request fixes both, since a sandbox or a job exists on only one server.
        """
        url = self.options.get("url") or os.environ.get("FLASHPAN_URL")
        key = self.options.get("api_key")
        if not url:
            url, key = await _local_server.private_server(self.io)
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise InvalidArgumentException("FLASHPAN_URL or `url` must be like http://127.0.0.1:8787")
        key = (
            key
            or os.environ.get("FLASHPAN_API_KEY")
            or (_is_loopback(parsed.host) and _local_server.stored_key())
        )
        if not key:
            raise AuthenticationException(f"there is no key for {parsed.host}; set FLASHPAN_API_KEY")
        self.options.update(url=url, api_key=key)
        return parsed, key.strip()

    async def call(self, method: str, path: str, body: object = None, **request_options: Any) -> Any:
        """Sends JSON and returns JSON. The other arguments are those of `open`."""
        return await (await self.open(method, path, body, **request_options)).read_json()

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
        idempotent: bool = False,
    ) -> Reply:
        """Sends a request, with retries, and returns the successful reply with its body unread.

        `body` is sent as JSON, and `content` as it is. `limit` replaces `max_bytes` for this reply.
        `idempotent` says that it would not matter if the request ran twice.
        """
        url, key = await self._resolve_server()
        headers = {"X-API-Key": key, "Accept-Encoding": "identity", **(headers or {})}
        if body is not None:
            content = json.dumps(body, default=os.fspath).encode()
            headers["Content-Type"] = "application/json"
        seconds = (self.request_timeout if timeout is None else timeout) or None
        retries = _RetryPolicy(self.options.get("max_wait"), idempotent=idempotent or method == "GET")
        while True:
            request = httpx.Request(
                method,
                str(url).rstrip("/") + path,
                params=without_none(query or {}),
                headers=headers,
                content=self.io.request_body(content),
                extensions={"timeout": httpx.Timeout(seconds, connect=min(seconds or 30, 30)).as_dict()},
            )
            try:
                response = await self.io.send(request, bypass_proxy=_is_loopback(url.host))
            except httpx.TransportError as transport_error:
                error = _network_error(transport_error, request)
                retry_after = ""
            else:
                reply = Reply(self.io, response, limit or self.max_bytes)
                if response.is_success:
                    return reply
                error = await _read_error(reply)
                retry_after = reply.headers.get("Retry-After", "")
            if isinstance(content, Iterator | AsyncIterable):
                # A streamed body has been consumed, and cannot be sent again.
                raise error
            delay = retries.next_delay(error, retry_after)
            if delay is None:
                raise error
            await self.io.sleep(delay)


async def _read_error(reply: Reply) -> SandboxException:
    """Returns the exception for an unsuccessful reply, whose body may be JSON, text or unreadable."""
    body: object = None
    with contextlib.suppress(SandboxException):
        data = await reply.read_body()
        body = data.decode(errors="replace")
        body = parse_json(data)
    return exception_from_response(reply.status, body)


class _RetryPolicy:
    """A `_RetryPolicy` decides whether, and when, one request is sent again."""

    def __init__(self, max_wait: float | None, *, idempotent: bool) -> None:
        self._max_wait = max_wait
        self._idempotent = idempotent
        self._began = time.monotonic()
        self._failures = 0
        self._has_announced_wait = False

    def next_delay(self, error: SandboxException, retry_after: str) -> float | None:
        """Returns the seconds until the next attempt, or None to give up."""
        is_preparing = error.error_code in ("image_preparing", "tier_preparing")
        if is_preparing or error.status_code == 429:
            return self._delay_while_busy(error, retry_after, is_preparing)
        return self._delay_after_failure(error)

    def _delay_while_busy(
        self, error: SandboxException, retry_after: str, is_preparing: bool
    ) -> float | None:
        """Follows `Retry-After` until `max_wait` has passed. The server has started nothing."""
        max_wait = self._max_wait
        if max_wait is None:
            max_wait = _PREPARING_SECONDS if is_preparing else _BUSY_SECONDS
        waited = time.monotonic() - self._began
        left = max_wait - waited
        if left <= 0:
            return None
        if not self._has_announced_wait and (is_preparing or waited > 5):
            self._has_announced_wait = True
            write_stderr(escape_controls(f"flashpan: waiting: {error}\n"))
        seconds = min(int(retry_after), 2 if is_preparing else 30) if retry_after.isdecimal() else 1
        return min(seconds + _jitter(0.05, 0.25), left)

    def _delay_after_failure(self, error: SandboxException) -> float | None:
        """Backs off a few times, if the request never arrived or is safe to repeat."""
        is_from_gateway = error.status_code in (502, 503, 504) and error.error_code is None
        is_transient = (
            isinstance(error, ConnectionException)
            or error.error_code == "sandbox_failed"
            or (is_from_gateway and not isinstance(error, SandboxNotRunningException))
        )
        may_retry = error.error_code == "unreachable" or (is_transient and self._idempotent)
        self._failures += 1
        if may_retry and self._failures <= _MAX_RETRIES:
            return 0.05 * 3.0**self._failures * _jitter(0.5, 1)
        return None
