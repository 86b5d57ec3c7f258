"""`sandbox.files`."""

from __future__ import annotations

import builtins
import contextlib
import os
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any, Literal, TypedDict, overload

from ._dual import Callback, Coro, Feed, M, Scoped, dual
from ._http import Reply, check_keys
from ._io import Awaiting, Blocking, Content
from ._link import Link, Part
from .errors import FileNotFoundException, InvalidArgumentException, NotFoundException, SandboxException
from .models import EntryInfo, FilesystemEvent, FileType, WriteInfo, build
from .options import StrPath

if TYPE_CHECKING:
    from typing_extensions import Unpack

WriteData = (
    str | bytes | bytearray | memoryview | IO[bytes] | IO[str] | Iterable[bytes] | AsyncIterable[bytes]
)

_SERVICE = "/filesystem.Filesystem"
_CHUNK = 1 << 20


class WriteEntry(TypedDict):
    path: StrPath
    data: WriteData


class ReadOptions(TypedDict, total=False):
    user: str | None
    request_timeout: float | None


def chunks(file: IO[Any]) -> Iterator[bytes]:
    while chunk := file.read(_CHUNK):
        yield chunk.encode() if isinstance(chunk, str) else chunk


def _content(data: Any) -> Content:
    if isinstance(data, str | bytes | bytearray | memoryview):
        return data.encode() if isinstance(data, str) else bytes(data)
    if isinstance(data, AsyncIterable):
        return data
    if hasattr(data, "read"):
        return chunks(data)
    if not isinstance(data, Iterable):
        raise InvalidArgumentException(
            f"`data` is text, bytes, an open file or chunks, not {type(data).__name__}"
        )
    return iter(data)


@contextlib.contextmanager
def _about_a_file() -> Iterator[None]:
    try:
        yield
    except NotFoundException as error:
        if type(error) is not NotFoundException:
            raise
        raise FileNotFoundException(str(error), error.status_code, error.error_code) from None


class FileStream(Part[M], Feed[M, bytes], Scoped[M]):
    """A file's bytes as they arrive. Use `with` unless you iterate over it."""

    def __init__(self, link: Link, reply: Reply) -> None:
        super().__init__(link)
        self._reply = reply

    async def _next(self) -> bytes | None:
        async with self._link.reading(self._reply, is_last=False):
            return await self._reply.chunk() or None

    async def _close(self) -> None:
        await self._reply.close()

    _release = _close
    close = dual(_close)


class WatchHandle(Part[M], Scoped[M]):
    """Has either a stream that feeds a callback, or a watcher on the server that is asked for news."""

    def __init__(self, link: Link, source: Reply | str) -> None:
        super().__init__(link)
        self._source = source
        self._stopped = SandboxException("the watch was stopped")
        self._failure: Exception | None = None

    async def _follow(
        self, reply: Reply, on_event: Callback[FilesystemEvent], on_exit: Callback[Exception | None]
    ) -> None:
        try:
            async with self._link.reading(reply):
                while (frame := await self._link.frame(reply)) is not None:
                    if "filesystem" in frame:
                        await self._io.notify(on_event, FilesystemEvent._of(frame["filesystem"]))
        except Exception as error:
            if error is not self._stopped and not on_exit:
                self._failure = error
            await self._io.notify(on_exit, None if error is self._stopped else error)
        else:
            await self._io.notify(on_exit, None)

    @dual
    async def get_new_events(self, request_timeout: float | None = None) -> list[FilesystemEvent]:
        """Those since the last call."""
        if not isinstance(self._source, str):
            raise InvalidArgumentException("this watch gives its events to `on_event`")
        body = {"watcherId": self._source}
        reply = await self._link.call("POST", f"{_SERVICE}/GetWatcherEvents", body, timeout=request_timeout)
        return [FilesystemEvent._of(event) for event in reply.get("events", [])]

    async def _close(self) -> None:
        """Stops watching. Raises what ended the watch early, if there was no `on_exit` to tell."""
        if isinstance(self._source, str):
            with contextlib.suppress(NotFoundException):
                await self._link.call("POST", f"{_SERVICE}/RemoveWatcher", {"watcherId": self._source})
        elif self._failure:
            raise self._failure
        else:
            self._source.abandon(self._stopped)

    stop = dual(_close)


class Filesystem(Part[M]):
    """A relative path starts at the user's home."""

    async def _rpc(self, method: str, user: str | None, timeout: float | None, **body: Any) -> Any:
        harmless = method in ("Stat", "ListDir")
        with _about_a_file():
            return await self._link.call(
                "POST", f"{_SERVICE}/{method}", body, user=user, timeout=timeout, harmless=harmless
            )

    async def _transfer(self, method: str, path: StrPath, user: str | None, **how: Any) -> Reply:
        with _about_a_file():
            return await self._link.open(
                method, "/files", query={"path": os.fspath(path), "username": user}, **how
            )

    if TYPE_CHECKING:

        @overload
        def read(
            self: Filesystem[Blocking],
            path: StrPath,
            format: Literal["text"] = "text",
            **options: Unpack[ReadOptions],
        ) -> str: ...
        @overload
        def read(
            self: Filesystem[Blocking],
            path: StrPath,
            format: Literal["bytes"],
            **options: Unpack[ReadOptions],
        ) -> bytes: ...
        @overload
        def read(
            self: Filesystem[Blocking],
            path: StrPath,
            format: Literal["stream"],
            **options: Unpack[ReadOptions],
        ) -> FileStream[Blocking]: ...
        @overload
        def read(
            self: Filesystem[Awaiting],
            path: StrPath,
            format: Literal["text"] = "text",
            **options: Unpack[ReadOptions],
        ) -> Coro[str]: ...
        @overload
        def read(
            self: Filesystem[Awaiting],
            path: StrPath,
            format: Literal["bytes"],
            **options: Unpack[ReadOptions],
        ) -> Coro[bytes]: ...
        @overload
        def read(
            self: Filesystem[Awaiting],
            path: StrPath,
            format: Literal["stream"],
            **options: Unpack[ReadOptions],
        ) -> Coro[FileStream[Awaiting]]: ...
        def read(self, path: StrPath, format: str = "text", **options: Any) -> Any:
            """Returns a file as `text` or `bytes`, or as a `stream` of any size."""

    else:

        @dual
        async def read(self, path, format="text", **options):
            """Returns a file as `text` or `bytes`, or as a `stream` of any size."""
            return await self._read(path, format, options)

    async def _read(self, path: StrPath, format: str, options: ReadOptions) -> str | bytes | FileStream[M]:
        check_keys("`read`", options, ReadOptions)
        if format not in ("text", "bytes", "stream"):
            raise InvalidArgumentException("`format` must be 'text', 'bytes' or 'stream'")
        reply = await self._transfer("GET", path, options.get("user"), timeout=options.get("request_timeout"))
        if format == "stream":
            return FileStream(self._link, reply)
        async with self._link.reading(reply):
            data = await reply.body()
        return data if format == "bytes" else data.decode(errors="replace")

    async def _write(
        self,
        path: StrPath,
        data: WriteData,
        user: str | None = None,
        request_timeout: float | None = None,
        *,
        metadata: Mapping[str, str] | None = None,
    ) -> WriteInfo:
        """Makes or replaces a file, and makes its parents. An open file or an iterable is streamed."""
        headers = {f"X-Metadata-{key}": value for key, value in (metadata or {}).items()}
        headers["Content-Type"] = "application/octet-stream"
        reply = await self._transfer(
            "POST", path, user, content=_content(data), headers=headers, timeout=request_timeout
        )
        return build(WriteInfo, (await reply.json())[0], type=FileType.FILE)

    write = dual(_write)

    @dual
    async def write_files(
        self,
        files: Iterable[WriteEntry],
        user: str | None = None,
        request_timeout: float | None = None,
        *,
        metadata: Mapping[str, str] | None = None,
    ) -> builtins.list[WriteInfo]:
        return [
            await self._write(file["path"], file["data"], user, request_timeout, metadata=metadata)
            for file in files
        ]

    @dual
    async def list(
        self, path: StrPath, depth: int = 1, user: str | None = None, request_timeout: float | None = None
    ) -> builtins.list[EntryInfo]:
        if depth < 1:
            raise InvalidArgumentException("`depth` must be at least 1")
        reply = await self._rpc("ListDir", user, request_timeout, path=path, depth=depth)
        return [EntryInfo._of(entry) for entry in reply.get("entries", [])]

    @dual
    async def get_info(
        self, path: StrPath, user: str | None = None, request_timeout: float | None = None
    ) -> EntryInfo:
        return EntryInfo._of((await self._rpc("Stat", user, request_timeout, path=path))["entry"])

    @dual
    async def exists(
        self, path: StrPath, user: str | None = None, request_timeout: float | None = None
    ) -> bool:
        try:
            await self._rpc("Stat", user, request_timeout, path=path)
        except FileNotFoundException:
            return False
        return True

    @dual
    async def make_dir(
        self, path: StrPath, user: str | None = None, request_timeout: float | None = None
    ) -> bool:
        """Makes its parents too. False if it was there."""
        try:
            await self._rpc("MakeDir", user, request_timeout, path=path)
        except SandboxException as error:
            if error.error_code != "already_exists":
                raise
            return False
        return True

    @dual
    async def rename(
        self,
        old_path: StrPath,
        new_path: StrPath,
        user: str | None = None,
        request_timeout: float | None = None,
    ) -> EntryInfo:
        reply = await self._rpc("Move", user, request_timeout, source=old_path, destination=new_path)
        return EntryInfo._of(reply["entry"])

    @dual
    async def remove(
        self, path: StrPath, user: str | None = None, request_timeout: float | None = None
    ) -> None:
        """Removes a file or a whole directory. A missing one is no error."""
        await self._rpc("Remove", user, request_timeout, path=path)

    @dual
    async def watch_dir(
        self,
        path: StrPath,
        on_event: Callback[FilesystemEvent] = None,
        on_exit: Callback[Exception | None] = None,
        *,
        user: str | None = None,
        request_timeout: float | None = None,
        timeout: float = 0,
        recursive: bool = False,
        include_entry: bool = False,
    ) -> WatchHandle[M]:
        """Gives changes to `on_event`, or keeps them for `get_new_events`. A `timeout` of 0 is none."""
        body = {"path": os.fspath(path), "recursive": recursive, "includeEntry": include_entry}
        link = self._link
        if not on_event:
            return WatchHandle(
                link, (await self._rpc("CreateWatcher", user, request_timeout, **body))["watcherId"]
            )
        with _about_a_file():
            reply = await link.stream(
                f"{_SERVICE}/WatchDir", body, timeout, user=user, timeout=request_timeout
            )
            async with link.reading(reply, is_last=False):
                # The first frame says that the watch is in place.
                await link.frame(reply)
        handle = WatchHandle[M](link, reply)
        self._io.spawn(handle._follow(reply, on_event, on_exit))
        return handle
