"""This module has the two I/O modes: `Blocking` for the sync API, and `Awaiting` for the async API.

The rest of the package is written once, as coroutines. With `Blocking` they never suspend, so `run_blocking`
runs them on the caller's own thread with no event loop. That is why the sync API works inside a running loop,
and why Ctrl-C and callbacks behave as in any blocking code.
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
from typing import Any, NamedTuple, Protocol, TypeVar

import httpx

T = TypeVar("T")
Content = bytes | Iterable[bytes] | AsyncIterable[bytes]

# Each running command holds a connection, so a cap would stall the calls that end them.
_POOL_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=32)


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends to its end, and returns its value."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    coroutine.close()
    raise RuntimeError("a blocking call tried to suspend")


class Timer(Protocol):
    """A `Timer` is an action that is scheduled for later."""

    def cancel(self) -> object:
        """Keeps the action from running."""


class Event(NamedTuple):
    """An `Event` is set once, which wakes the threads or tasks that wait for it."""

    set: Callable[[], None]
    wait: Callable[[], Awaitable[object]]


class _ClientKey(NamedTuple):
    """A `_ClientKey` says which requests may share one pool of connections."""

    # A forked child must not use its parent's connections.
    pid: int
    bypass_proxy: bool
    loop: asyncio.AbstractEventLoop | None = None


class _LoopClient(NamedTuple):
    """A `_LoopClient` is an event loop's HTTP client, with the generator that closes it."""

    client: httpx.AsyncClient
    closer: AsyncGenerator[httpx.AsyncClient, None]


class Blocking:
    """`Blocking` is the I/O mode of the sync API. Its coroutines block the thread, and never suspend."""

    def __init__(self) -> None:
        self._clients: dict[_ClientKey, httpx.Client] = {}

    async def send(self, request: httpx.Request, bypass_proxy: bool) -> httpx.Response:
        """Sends a request, and returns the response with its body unread."""
        key = _ClientKey(os.getpid(), bypass_proxy)
        if key not in self._clients:
            # Given a transport, httpx takes no proxy from the environment, but still SSL_CERT_FILE.
            direct = httpx.HTTPTransport(limits=_POOL_LIMITS) if bypass_proxy else None
            self._clients.setdefault(key, httpx.Client(transport=direct, limits=_POOL_LIMITS))
        return self._clients[key].send(request, stream=True)

    def request_body(self, content: Content) -> Content:
        """Returns a request's body in a form that `send` can stream."""
        if not isinstance(content, Iterable):
            raise TypeError("an async iterable needs the async API")
        return content

    def body_reader(self, response: httpx.Response) -> Callable[[], Awaitable[bytes]]:
        """Returns a function that reads the body's next raw chunk, which is empty at the end."""
        chunks = response.iter_raw()

        async def read() -> bytes:
            return next(chunks, b"")

        return read

    async def close(self, response: httpx.Response) -> None:
        """Closes a response."""
        response.close()

    async def sleep(self, seconds: float) -> None:
        """Blocks the thread for this long."""
        time.sleep(seconds)

    async def run_off_loop(self, work: Callable[[], T]) -> T:
        """Runs blocking work on the caller's thread."""
        return work()

    async def invoke_callback(self, callback: Callable[[T], object] | None, value: T) -> None:
        """Calls the user's callback, if there is one."""
        if not callback:
            return
        outcome = callback(value)
        if inspect.iscoroutine(outcome):
            outcome.close()
            raise TypeError("an async callback needs the async API")

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs a coroutine in the background, on a thread of its own."""
        threading.Thread(target=run_blocking, args=[work], name="flashpan", daemon=True).start()

    def call_later(self, seconds: float, action: Callable[[], None]) -> Timer:
        """Schedules `action` on a timer thread."""
        timer = threading.Timer(seconds, action)
        timer.daemon = True
        timer.start()
        return timer

    def new_event(self) -> Event:
        """Returns a new event for threads."""
        event = threading.Event()

        async def wait() -> None:
            # On Windows, Ctrl-C does not end a wait.
            while not event.wait(0.5):
                pass

        return Event(event.set, wait)


class Awaiting:
    """`Awaiting` is the I/O mode of the async API. It has the methods of `Blocking`, on asyncio."""

    def __init__(self) -> None:
        self._clients: dict[_ClientKey, _LoopClient] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def send(self, request: httpx.Request, bypass_proxy: bool) -> httpx.Response:
        """Sends a request, and returns the response with its body unread."""
        key = _ClientKey(os.getpid(), bypass_proxy, asyncio.get_running_loop())
        if key not in self._clients:
            for old in list(self._clients):
                if old.loop and old.loop.is_closed():
                    self._clients.pop(old, None)
            direct = httpx.AsyncHTTPTransport(limits=_POOL_LIMITS) if bypass_proxy else None
            closer = self._close_with_loop(httpx.AsyncClient(transport=direct, limits=_POOL_LIMITS))
            self._clients[key] = _LoopClient(await anext(closer), closer)
        return await self._clients[key].client.send(request, stream=True)

    @staticmethod
    async def _close_with_loop(client: httpx.AsyncClient) -> AsyncGenerator[httpx.AsyncClient, None]:
        """Yields the client, and closes it when the loop ends.

        A loop closes its generators as it ends, which is the only notice that it gives.
        """
        async with client:
            yield client

    def request_body(self, content: Content) -> Content:
        """Returns a request's body in a form that `send` can stream."""

        async def chunks(source: Iterable[bytes]) -> AsyncIterator[bytes]:
            for chunk in source:
                yield chunk

        return content if isinstance(content, bytes | AsyncIterable) else chunks(content)

    def body_reader(self, response: httpx.Response) -> Callable[[], Awaitable[bytes]]:
        """Returns a function that reads the body's next raw chunk, which is empty at the end."""
        chunks = response.aiter_raw()
        return lambda: anext(chunks, b"")

    async def close(self, response: httpx.Response) -> None:
        """Closes a response."""
        await response.aclose()

    async def sleep(self, seconds: float) -> None:
        """Suspends the task for this long."""
        await asyncio.sleep(seconds)

    async def run_off_loop(self, work: Callable[[], T]) -> T:
        """Runs blocking work on another thread, so that the loop goes on."""
        return await asyncio.to_thread(work)

    async def invoke_callback(self, callback: Callable[[T], object] | None, value: T) -> None:
        """Calls the user's callback, if there is one, and awaits it if it is async."""
        if not callback:
            return
        outcome = callback(value)
        if inspect.isawaitable(outcome):
            await outcome

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs a coroutine in the background, as a task."""
        # A loop holds its tasks only weakly.
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def call_later(self, seconds: float, action: Callable[[], None]) -> Timer:
        """Schedules `action` on the running loop."""
        return asyncio.get_running_loop().call_later(seconds, action)

    def new_event(self) -> Event:
        """Returns a new event for tasks."""
        event = asyncio.Event()
        return Event(event.set, event.wait)


IO = Blocking | Awaiting
BLOCKING = Blocking()
AWAITING = Awaiting()
