"""Gives one coroutine a sync and an async face, at run time and for type checkers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from ._io import AWAITING, BLOCKING, IO, Awaiting, Blocking, finish

if TYPE_CHECKING:
    from typing_extensions import Self

P = ParamSpec("P")
T = TypeVar("T")
M = TypeVar("M", bound=IO)
Coro = Coroutine[Any, Any, T]
Callback = Callable[[T], object] | None


class Dual(Generic[M]):
    """An object whose `@dual` methods block or must be awaited, as its `_io` says."""

    _io: M


class _Method(Generic[P, T]):
    def __init__(self, method: Callable[Concatenate[Any, P], Coro[T]]) -> None:
        @functools.wraps(method)
        def blocking(this: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return finish(method(this, *args, **kwargs))

        self._awaiting, self._blocking = method, blocking
        self.__doc__ = method.__doc__

    def _face(self, this: Any) -> Any:
        return self._blocking if this._io is BLOCKING else self._awaiting


class dual(_Method[P, T]):
    """A method of an instance."""

    @overload
    def __get__(self, this: Dual[Blocking], owner: Any) -> Callable[P, T]: ...
    @overload
    def __get__(self, this: Dual[Awaiting], owner: Any) -> Callable[P, Coro[T]]: ...
    @overload
    def __get__(self, this: None, owner: Any) -> Callable[..., Any]: ...
    def __get__(self, this: Any, owner: Any) -> Any:
        return self._awaiting if this is None else MethodType(self._face(this), this)


class dual_static(_Method[P, T]):
    """May also be called on the class, and then gets a blank instance."""

    @overload
    def __get__(self, this: Any, owner: type[Dual[Blocking]]) -> Callable[P, T]: ...
    @overload
    def __get__(self, this: Any, owner: type[Dual[Awaiting]]) -> Callable[P, Coro[T]]: ...
    def __get__(self, this: Any, owner: Any) -> Any:
        return MethodType(self._face(owner), owner() if this is None else this)


class dual_by_id(_Method[P, T]):
    """May also be called on the class, with a sandbox's id first."""

    @overload
    def __get__(self, this: Dual[Blocking], owner: Any) -> Callable[P, T]: ...
    @overload
    def __get__(self, this: Dual[Awaiting], owner: Any) -> Callable[P, Coro[T]]: ...
    @overload
    def __get__(self, this: None, owner: type[Dual[Blocking]]) -> Callable[Concatenate[str, P], T]: ...
    @overload
    def __get__(self, this: None, owner: type[Dual[Awaiting]]) -> Callable[Concatenate[str, P], Coro[T]]: ...
    def __get__(self, this: Any, owner: Any) -> Any:
        face = self._face(owner)

        @functools.wraps(face)
        def by_id(sandbox_id: str, *args: Any, **kwargs: Any) -> Any:
            return face(owner._with_id(sandbox_id), *args, **kwargs)

        return by_id if this is None else MethodType(face, this)


def both(
    function: Callable[Concatenate[IO, P], Coro[T]],
) -> tuple[Callable[P, T], Callable[P, Coro[T]]]:
    """Makes `name` and `name_async` of the function `_name`."""

    def blocking(*args: P.args, **kwargs: P.kwargs) -> T:
        return finish(function(BLOCKING, *args, **kwargs))

    async def awaiting(*args: P.args, **kwargs: P.kwargs) -> T:
        return await function(AWAITING, *args, **kwargs)

    signature = inspect.signature(functools.partial(function, BLOCKING))
    for face, suffix in ((blocking, ""), (awaiting, "_async")):
        face.__name__ = face.__qualname__ = function.__name__.lstrip("_") + suffix
        face.__module__, face.__doc__ = function.__module__, function.__doc__
        vars(face)["__signature__"] = signature
    return blocking, awaiting


class Feed(Dual[M], Generic[M, T]):
    """Items that arrive one by one, for `for` or `async for`."""

    async def _next(self) -> T | None:
        raise NotImplementedError

    async def _release(self) -> None:
        """Called when a loop over it is left."""

    def __iter__(self: Feed[Blocking, T]) -> Iterator[T]:
        if self._io is not BLOCKING:
            raise TypeError("use `async for` with the async API")
        try:
            while (item := finish(self._next())) is not None:
                yield item
        finally:
            finish(self._release())

    async def __aiter__(self: Feed[Awaiting, T]) -> AsyncIterator[T]:
        try:
            while (item := await self._next()) is not None:
                yield item
        finally:
            await self._release()


class Scoped(Dual[M]):
    """For `with` or `async with`."""

    async def _open(self) -> None:
        pass

    async def _close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        if self._io is not BLOCKING:
            raise TypeError("use `async with` with the async API")
        finish(self._open())
        return self

    def __exit__(self, *_: object) -> None:
        finish(self._close())

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close()
