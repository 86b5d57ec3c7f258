"""This module reads listings that come a page at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, cast

from ._http import Connection
from ._sync_async import IOMode, SyncOrAsyncIterable, T, sync_or_async


class Paginator(SyncOrAsyncIterable[IOMode, T]):
    """A `Paginator` is a listing. Iterate over it for every item, or call `next_items` while `has_next`."""

    def __init__(
        self, connection: Connection, path: str, query: Mapping[str, Any], parse_item: Callable[[Any], T]
    ) -> None:
        self._connection = connection
        self._io = cast(IOMode, connection.io)
        self._path = path
        self._query = query
        self._parse_item = parse_item
        self._page: deque[T] = deque()
        self.has_next = True
        self.next_token: str | None = query.get("nextToken")

    async def _fetch(self) -> list[T]:
        """Returns the items of the next page."""
        if not self.has_next:
            return []
        reply = await self._connection.open(
            "GET", self._path, query={**self._query, "nextToken": self.next_token}
        )
        items = [self._parse_item(each) for each in await reply.read_json()]
        self.next_token = reply.headers.get("X-Next-Token")
        self.has_next = bool(self.next_token)
        return items

    next_items = sync_or_async(_fetch)

    async def _next(self) -> T | None:
        while not self._page and self.has_next:
            self._page.extend(await self._fetch())
        return self._page.popleft() if self._page else None
