"""The two ways of waiting.

Everything above this file is written once, as coroutines. With `Blocking` they never suspend, so `finish`
runs one on the caller's own thread with no event loop. That is why the sync API works inside a running
loop, and why Ctrl-C and callbacks behave as in any blocking code.
"""

from __future__ import annotations

import asyncio
import inspect
import os
import threading
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
)
from typing import Any, Protocol, TypeVar

import httpx

T = TypeVar("T")
Content = bytes | Iterable[bytes] | AsyncIterable[bytes]

# Each running command holds a connection, so a cap would stall the calls that end them.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=32)


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    coroutine.close()
    raise RuntimeError("a blocking call tried to suspend")


class Timer(Protocol):
    def cancel(self) -> object: ...


class Blocking:
    def __init__(self) -> None:
        self._clients: dict[tuple[int, bool], httpx.Client] = {}

    async def send(self, request: httpx.Request, is_direct: bool) -> httpx.Response:
        # A forked child must not speak on its parent's connections.
        key = os.getpid(), is_direct
        if key not in self._clients:
            # Given a transport, httpx takes no proxy from the environment, but still SSL_CERT_FILE.
            direct = httpx.HTTPTransport(limits=_LIMITS) if is_direct else None
            self._clients.setdefault(key, httpx.Client(transport=direct, limits=_LIMITS))
        return self._clients[key].send(request, stream=True)

    def body(self, content: Content) -> Content:
        if not isinstance(content, Iterable):
            raise TypeError("an async iterable needs the async API")
        return content

    def reader(self, response: httpx.Response) -> Callable[[], Awaitable[bytes]]:
        chunks = response.iter_raw()

        async def read() -> bytes:
            return next(chunks, b"")

        return read

    async def close(self, response: httpx.Response) -> None:
        response.close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    async def notify(self, callback: Callable[[T], object] | None, value: T) -> None:
        if callback and inspect.iscoroutine(outcome := callback(value)):
            outcome.close()
            raise TypeError("an async callback needs the async API")

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        threading.Thread(target=finish, args=[work], name="flashpan", daemon=True).start()

    def later(self, seconds: float, action: Callable[[], None]) -> Timer:
        timer = threading.Timer(seconds, action)
        timer.daemon = True
        timer.start()
        return timer

    def event(self) -> tuple[Callable[[], None], Callable[[], Awaitable[object]]]:
        """A function that sets it, and one that waits for that."""
        event = threading.Event()

        async def wait() -> None:
            # On Windows, Ctrl-C does not end a wait.
            while not event.wait(0.5):
                pass

        return event.set, wait


class Awaiting:
    def __init__(self) -> None:
        self._clients: dict[
            tuple[int, asyncio.AbstractEventLoop, bool], tuple[httpx.AsyncClient, object]
        ] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def send(self, request: httpx.Request, is_direct: bool) -> httpx.Response:
        key = os.getpid(), asyncio.get_running_loop(), is_direct
        if key not in self._clients:
            for ended in [old for old in list(self._clients) if old[1].is_closed()]:
                self._clients.pop(ended, None)
            direct = httpx.AsyncHTTPTransport(limits=_LIMITS) if is_direct else None
            holder = self._hold(httpx.AsyncClient(transport=direct, limits=_LIMITS))
            self._clients[key] = await anext(holder), holder
        return await self._clients[key][0].send(request, stream=True)

    @staticmethod
    async def _hold(client: httpx.AsyncClient) -> AsyncGenerator[httpx.AsyncClient, None]:
        """A loop closes its generators as it ends, which is the only notice that it gives."""
        async with client:
            yield client

    def body(self, content: Content) -> Content:
        async def chunks(source: Iterable[bytes]) -> AsyncIterator[bytes]:
            for chunk in source:
                yield chunk

        return content if isinstance(content, bytes | AsyncIterable) else chunks(content)

    def reader(self, response: httpx.Response) -> Callable[[], Awaitable[bytes]]:
        chunks = response.aiter_raw()
        return lambda: anext(chunks, b"")

    async def close(self, response: httpx.Response) -> None:
        await response.aclose()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def notify(self, callback: Callable[[T], object] | None, value: T) -> None:
        if callback and inspect.isawaitable(outcome := callback(value)):
            await outcome

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        # A loop holds its tasks only weakly.
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def later(self, seconds: float, action: Callable[[], None]) -> Timer:
        return asyncio.get_running_loop().call_later(seconds, action)

    def event(self) -> tuple[Callable[[], None], Callable[[], Awaitable[object]]]:
        event = asyncio.Event()
        return event.set, event.wait


IO = Blocking | Awaiting
BLOCKING, AWAITING = Blocking(), Awaiting()
