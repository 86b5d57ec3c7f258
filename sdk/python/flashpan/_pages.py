"""Listings that come a page at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, cast

from ._dual import Feed, M, T, dual
from ._http import Connection


class Paginator(Feed[M, T]):
    """Iterate over it for every item, or call `next_items` while `has_next`."""

    def __init__(
        self, connection: Connection, path: str, query: Mapping[str, Any], item: Callable[[Any], T]
    ) -> None:
        self._connection, self._io = connection, cast(M, connection.io)
        self._path, self._query, self._item = path, query, item
        self._page: deque[T] = deque()
        self.has_next = True
        self.next_token: str | None = query.get("nextToken")

    async def _fetch(self) -> list[T]:
        if not self.has_next:
            return []
        reply = await self._connection.open(
            "GET", self._path, query={**self._query, "nextToken": self.next_token}
        )
        items = [self._item(each) for each in await reply.json()]
        self.next_token = reply.headers.get("X-Next-Token")
        self.has_next = bool(self.next_token)
        return items

    next_items = dual(_fetch)

    async def _next(self) -> T | None:
        while not self._page and self.has_next:
            self._page.extend(await self._fetch())
        return self._page.popleft() if self._page else None
