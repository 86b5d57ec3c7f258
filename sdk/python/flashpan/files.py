"""This module implements `sandbox.files`."""

from __future__ import annotations

import builtins
import contextlib
import os
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any, Literal, TypedDict, overload

from ._http import Reply, check_keys
from ._io import Awaiting, Blocking, Content
from ._sandbox_client import SandboxClient, SandboxComponent
from ._sync_async import Callback, Coro, IOMode, SyncOrAsyncContext, SyncOrAsyncIterable, sync_or_async
from .errors import FileNotFoundException, InvalidArgumentException, NotFoundException, SandboxException
from .models import EntryInfo, FilesystemEvent, FileType, WriteInfo, from_json
from .options import StrPath

if TYPE_CHECKING:
    from typing_extensions import Unpack

WriteData = (
    str | bytes | bytearray | memoryview | IO[bytes] | IO[str] | Iterable[bytes] | AsyncIterable[bytes]
)

_SERVICE = "/filesystem.Filesystem"
_CHUNK_BYTES = 1 << 20


class WriteEntry(TypedDict):
    """A `WriteEntry` is one file for `write_files`."""

    path: StrPath
    data: WriteData


class ReadOptions(TypedDict, total=False):
    """`ReadOptions` are the keyword arguments of `files.read`."""

    user: str | None
    request_timeout: float | None


def read_chunks(file: IO[Any]) -> Iterator[bytes]:
    """Yields the rest of an open file as bytes, a chunk at a time."""
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk.encode() if isinstance(chunk, str) else chunk


def _request_content(data: Any) -> Content:
    """Returns what was passed to `write` as the body of a request."""
    if isinstance(data, str | bytes | bytearray | memoryview):
        return data.encode() if isinstance(data, str) else bytes(data)
    if isinstance(data, AsyncIterable):
        return data
    if hasattr(data, "read"):
        return read_chunks(data)
    if not isinstance(data, Iterable):
        raise InvalidArgumentException(
            f"`data` is text, bytes, an open file or chunks, not {type(data).__name__}"
        )
    return iter(data)


@contextlib.contextmanager
def _as_file_not_found() -> Iterator[None]:
    """Turns a plain `NotFoundException` from the block into a `FileNotFoundException`."""
    try:
        yield
    except NotFoundException as error:
        if type(error) is not NotFoundException:
            raise
        raise FileNotFoundException(str(error), error.status_code, error.error_code) from None


class FileStream(SandboxComponent[IOMode], SyncOrAsyncIterable[IOMode, bytes], SyncOrAsyncContext[IOMode]):
    """A `FileStream` yields a file's bytes as they arrive. Use `with` unless you iterate over it."""

    def __init__(self, client: SandboxClient, reply: Reply) -> None:
        super().__init__(client)
        self._reply = reply

    async def _next(self) -> bytes | None:
        async with self._client.reading(self._reply, keep_open=True):
            return await self._reply.read_chunk() or None

    async def _close(self) -> None:
        """Stops reading the file."""
        await self._reply.close()

    _release = _close
    close = sync_or_async(_close)


class WatchHandle(SandboxComponent[IOMode], SyncOrAsyncContext[IOMode]):
    """A `WatchHandle` is a watch on a directory.

    Its source is either a stream that feeds a callback, or the id of a watcher on the server that is polled
    for events.
    """

    def __init__(self, client: SandboxClient, source: Reply | str) -> None:
        super().__init__(client)
        self._source = source
        self._stopped = SandboxException("the watch was stopped")
        self._failure: Exception | None = None

    async def _follow(
        self, reply: Reply, on_event: Callback[FilesystemEvent], on_exit: Callback[Exception | None]
    ) -> None:
        """Passes the stream's events to `on_event` until it ends, and then calls `on_exit`."""
        try:
            async with self._client.reading(reply):
                while (frame := await self._client.read_frame(reply)) is not None:
                    if "filesystem" in frame:
                        await self._io.invoke_callback(
                            on_event, FilesystemEvent._from_json(frame["filesystem"])
                        )
        except Exception as error:
            if error is not self._stopped and not on_exit:
                self._failure = error
            await self._io.invoke_callback(on_exit, None if error is self._stopped else error)
        else:
            await self._io.invoke_callback(on_exit, None)

    @sync_or_async
    async def get_new_events(self, request_timeout: float | None = None) -> list[FilesystemEvent]:
        """Returns the events since the last call."""
        if not isinstance(self._source, str):
            raise InvalidArgumentException("this watch gives its events to `on_event`")
        body = {"watcherId": self._source}
        reply = await self._client.call("POST", f"{_SERVICE}/GetWatcherEvents", body, timeout=request_timeout)
        return [FilesystemEvent._from_json(event) for event in reply.get("events", [])]

    async def _close(self) -> None:
        """Stops watching. Raises what ended the watch early, if there was no `on_exit` to tell."""
        if isinstance(self._source, str):
            with contextlib.suppress(NotFoundException):
                await self._client.call("POST", f"{_SERVICE}/RemoveWatcher", {"watcherId": self._source})
        elif self._failure:
            raise self._failure
        else:
            self._source.abort(self._stopped)

    stop = sync_or_async(_close)


class Filesystem(SandboxComponent[IOMode]):
    """A `Filesystem` has the files of one sandbox. A relative path starts at the user's home."""

    async def _rpc(self, method: str, user: str | None, timeout: float | None, **body: Any) -> Any:
        """Calls a method of envd's filesystem service."""
        idempotent = method in ("Stat", "ListDir")
        with _as_file_not_found():
            return await self._client.call(
                "POST", f"{_SERVICE}/{method}", body, user=user, timeout=timeout, idempotent=idempotent
            )

    async def _transfer(self, method: str, path: StrPath, user: str | None, **request_options: Any) -> Reply:
        """Starts the download or the upload of one file."""
        with _as_file_not_found():
            return await self._client.open(
                method, "/files", query={"path": os.fspath(path), "username": user}, **request_options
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

        @sync_or_async
        async def read(self, path, format="text", **options):
            """Returns a file as `text` or `bytes`, or as a `stream` of any size."""
            return await self._read(path, format, options)

    async def _read(
        self, path: StrPath, format: str, options: ReadOptions
    ) -> str | bytes | FileStream[IOMode]:
        check_keys("`read`", options, ReadOptions)
        if format not in ("text", "bytes", "stream"):
            raise InvalidArgumentException("`format` must be 'text', 'bytes' or 'stream'")
        reply = await self._transfer("GET", path, options.get("user"), timeout=options.get("request_timeout"))
        if format == "stream":
            return FileStream(self._client, reply)
        async with self._client.reading(reply):
            data = await reply.read_body()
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
            "POST", path, user, content=_request_content(data), headers=headers, timeout=request_timeout
        )
        return from_json(WriteInfo, (await reply.read_json())[0], type=FileType.FILE)

    write = sync_or_async(_write)

    @sync_or_async
    async def write_files(
        self,
        files: Iterable[WriteEntry],
        user: str | None = None,
        request_timeout: float | None = None,
        *,
        metadata: Mapping[str, str] | None = None,
    ) -> builtins.list[WriteInfo]:
        """Writes several files, one after another."""
        return [
            await self._write(file["path"], file["data"], user, request_timeout, metadata=metadata)
            for file in files
        ]

    @sync_or_async
    async def list(
        self, path: StrPath, depth: int = 1, user: str | None = None, request_timeout: float | None = None
    ) -> builtins.list[EntryInfo]:
        """Returns the entries of a directory, down to `depth` levels."""
        if depth < 1:
            raise InvalidArgumentException("`depth` must be at least 1")
        reply = await self._rpc("ListDir", user, request_timeout, path=path, depth=depth)
        return [EntryInfo._from_json(entry) for entry in reply.get("entries", [])]

    @sync_or_async
    async def get_info(
        self, path: StrPath, user: str | None = None, request_timeout: float | None = None
    ) -> EntryInfo:
        """Describes a file or a directory."""
        return EntryInfo._from_json((await self._rpc("Stat", user, request_timeout, path=path))["entry"])

    @sync_or_async
    async def exists(
        self, path: StrPath, user: str | None = None, request_timeout: float | None = None
    ) -> bool:
        """Returns whether there is anything at this path."""
        try:
            await self._rpc("Stat", user, request_timeout, path=path)
        except FileNotFoundException:
            return False
        return True

    @sync_or_async
    async def make_dir(
        self, path: StrPath, user: str | None = None, request_timeout: float | None = None
    ) -> bool:
        """Makes a directory and its parents. Returns False if it was there already."""
        try:
            await self._rpc("MakeDir", user, request_timeout, path=path)
        except SandboxException as error:
            if error.error_code != "already_exists":
                raise
            return False
        return True

    @sync_or_async
    async def rename(
        self,
        old_path: StrPath,
        new_path: StrPath,
        user: str | None = None,
        request_timeout: float | None = None,
    ) -> EntryInfo:
        """Moves a file or a directory, and describes it at its new path."""
        reply = await self._rpc("Move", user, request_timeout, source=old_path, destination=new_path)
        return EntryInfo._from_json(reply["entry"])

    @sync_or_async
    async def remove(
        self, path: StrPath, user: str | None = None, request_timeout: float | None = None
    ) -> None:
        """Removes a file or a whole directory. A missing one is no error."""
        await self._rpc("Remove", user, request_timeout, path=path)

    @sync_or_async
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
    ) -> WatchHandle[IOMode]:
        """Gives changes to `on_event`, or keeps them for `get_new_events`. A `timeout` of 0 is none."""
        body = {"path": os.fspath(path), "recursive": recursive, "includeEntry": include_entry}
        client = self._client
        if not on_event:
            watcher = await self._rpc("CreateWatcher", user, request_timeout, **body)
            return WatchHandle(client, watcher["watcherId"])
        with _as_file_not_found():
            reply = await client.open_stream(
                f"{_SERVICE}/WatchDir", body, timeout, user=user, timeout=request_timeout
            )
            async with client.reading(reply, keep_open=True):
                # The first frame says that the watch is in place.
                await client.read_frame(reply)
        handle = WatchHandle[IOMode](client, reply)
        self._io.spawn(handle._follow(reply, on_event, on_exit))
        return handle
