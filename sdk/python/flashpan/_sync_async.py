"""This module exposes one coroutine as both a sync and an async call, at run time and to type checkers.

Each call of the API is written once, as a coroutine. The decorators here run that coroutine to its end for an
object whose `_io` is `BLOCKING`, and return it to be awaited otherwise.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from ._io import AWAITING, BLOCKING, IO, Awaiting, Blocking, run_blocking

if TYPE_CHECKING:
    from typing_extensions import Self

P = ParamSpec("P")
T = TypeVar("T")
# `IOMode` is `Blocking` in the sync API and `Awaiting` in the async API.
IOMode = TypeVar("IOMode", bound=IO)
Coro = Coroutine[Any, Any, T]
Callback = Callable[[T], object] | None


class SyncOrAsync(Generic[IOMode]):
    """A `SyncOrAsync` is an object whose decorated methods block or must be awaited, as its `_io` says."""

    _io: IOMode


class _MethodVariants(Generic[P, T]):
    """A `_MethodVariants` holds the sync and the async variant of one method."""

    def __init__(self, method: Callable[Concatenate[Any, P], Coro[T]]) -> None:
        @functools.wraps(method)
        def blocking(instance: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return run_blocking(method(instance, *args, **kwargs))

        self._awaiting = method
        self._blocking = blocking
        self.__doc__ = method.__doc__

    def _variant_for(self, instance: Any) -> Any:
        """Returns the variant that suits the `_io` of an instance or a class."""
        return self._blocking if instance._io is BLOCKING else self._awaiting


class sync_or_async(_MethodVariants[P, T]):
    """Decorates a coroutine as an instance method that is sync or async, as the instance is."""

    @overload
    def __get__(self, instance: SyncOrAsync[Blocking], owner: Any) -> Callable[P, T]: ...
    @overload
    def __get__(self, instance: SyncOrAsync[Awaiting], owner: Any) -> Callable[P, Coro[T]]: ...
    @overload
    def __get__(self, instance: None, owner: Any) -> Callable[..., Any]: ...
    def __get__(self, instance: Any, owner: Any) -> Any:
        return self._awaiting if instance is None else MethodType(self._variant_for(instance), instance)


class sync_or_async_static(_MethodVariants[P, T]):
    """Decorates a method that may also be called on the class, and then gets a blank instance."""

    @overload
    def __get__(self, instance: Any, owner: type[SyncOrAsync[Blocking]]) -> Callable[P, T]: ...
    @overload
    def __get__(self, instance: Any, owner: type[SyncOrAsync[Awaiting]]) -> Callable[P, Coro[T]]: ...
    def __get__(self, instance: Any, owner: Any) -> Any:
        return MethodType(self._variant_for(owner), owner() if instance is None else instance)


class sync_or_async_by_id(_MethodVariants[P, T]):
    """Decorates a method that may also be called on the class, with a sandbox's id first."""

    @overload
    def __get__(self, instance: SyncOrAsync[Blocking], owner: Any) -> Callable[P, T]: ...
    @overload
    def __get__(self, instance: SyncOrAsync[Awaiting], owner: Any) -> Callable[P, Coro[T]]: ...
    @overload
    def __get__(
        self, instance: None, owner: type[SyncOrAsync[Blocking]]
    ) -> Callable[Concatenate[str, P], T]: ...
    @overload
    def __get__(
        self, instance: None, owner: type[SyncOrAsync[Awaiting]]
    ) -> Callable[Concatenate[str, P], Coro[T]]: ...
    def __get__(self, instance: Any, owner: Any) -> Any:
        variant = self._variant_for(owner)

        @functools.wraps(variant)
        def by_id(sandbox_id: str, *args: Any, **kwargs: Any) -> Any:
            return variant(owner._from_id(sandbox_id), *args, **kwargs)

        return by_id if instance is None else MethodType(variant, instance)


def sync_and_async(
    function: Callable[Concatenate[IO, P], Coro[T]],
) -> tuple[Callable[P, T], Callable[P, Coro[T]]]:
    """Returns the public functions `name` and `name_async` for the coroutine function `_name`."""

    def blocking(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(function(BLOCKING, *args, **kwargs))

    async def awaiting(*args: P.args, **kwargs: P.kwargs) -> T:
        return await function(AWAITING, *args, **kwargs)

    signature = inspect.signature(functools.partial(function, BLOCKING))
    for variant, suffix in ((blocking, ""), (awaiting, "_async")):
        variant.__name__ = variant.__qualname__ = function.__name__.lstrip("_") + suffix
        variant.__module__ = function.__module__
        variant.__doc__ = function.__doc__
        vars(variant)["__signature__"] = signature
    return blocking, awaiting


class SyncOrAsyncIterable(SyncOrAsync[IOMode], Generic[IOMode, T]):
    """A `SyncOrAsyncIterable` yields items as they arrive, to `for` or to `async for`."""

    async def _next(self) -> T | None:
        """Returns the next item, or None at the end."""
        raise NotImplementedError

    async def _release(self) -> None:
        """Frees what the iteration holds. It is called whenever a loop over the items is left."""

    def __iter__(self: SyncOrAsyncIterable[Blocking, T]) -> Iterator[T]:
        if self._io is not BLOCKING:
            raise TypeError("use `async for` with the async API")
        try:
            while (item := run_blocking(self._next())) is not None:
                yield item
        finally:
            run_blocking(self._release())

    async def __aiter__(self: SyncOrAsyncIterable[Awaiting, T]) -> AsyncIterator[T]:
        try:
            while (item := await self._next()) is not None:
                yield item
        finally:
            await self._release()


class SyncOrAsyncContext(SyncOrAsync[IOMode]):
    """A `SyncOrAsyncContext` is a context manager for `with` or for `async with`."""

    async def _open(self) -> None:
        """Runs when the block is entered."""
        pass

    async def _close(self) -> None:
        """Runs when the block is left."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        if self._io is not BLOCKING:
            raise TypeError("use `async with` with the async API")
        run_blocking(self._open())
        return self

    def __exit__(self, *_: object) -> None:
        run_blocking(self._close())

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close()
