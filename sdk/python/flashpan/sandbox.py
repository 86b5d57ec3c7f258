"""This module has `Sandbox` and `AsyncSandbox`, the API of long-lived sandboxes."""

from __future__ import annotations

import base64
import builtins
import dataclasses
import hashlib
import time
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast
from urllib.parse import quote, urlencode

from . import _call
from ._http import Connection, ConnectionOptions, path_segment, without_none
from ._io import AWAITING, BLOCKING, Awaiting, Blocking
from ._paginator import Paginator
from ._sandbox_client import SandboxClient, SharedState
from ._sync_async import IOMode, SyncOrAsyncContext, sync_or_async, sync_or_async_by_id, sync_or_async_static
from .commands import Commands, Pty
from .errors import InvalidArgumentException, NotFoundException, SandboxException, exception_from_response
from .files import Filesystem
from .interpreter import Interpreter
from .models import SandboxInfo, SandboxMetrics, SandboxQuery, SandboxState, SnapshotInfo, from_json
from .options import NetworkRules, SandboxOptions, network_update, new_sandbox, whole_seconds

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

S = TypeVar("S")
CheckpointMode = Literal["full", "filesystem"]


def _keeps_memory(mode: CheckpointMode | None) -> bool | None:
    """Returns whether a checkpoint in this mode keeps memory, or None to leave that to the server."""
    if mode not in (None, "full", "filesystem"):
        raise InvalidArgumentException("`mode` must be 'full' or 'filesystem'")
    return None if mode is None else mode == "full"


class BaseSandbox(Interpreter[IOMode], SyncOrAsyncContext[IOMode], Generic[IOMode, S]):
    """A `BaseSandbox` has all that `Sandbox` and `AsyncSandbox` do. `S` is the subclass itself."""

    def __init__(self, template: str | None = None, **options: Unpack[SandboxOptions]) -> None:
        request = new_sandbox(template, options)
        state = SharedState(
            request,
            idempotency_key=options.get("idempotency_key"),
            call_timeout=(options.get("resources") or {}).get("timeout"),
            is_locked=bool(options.get("mode")),
        )
        self._client = SandboxClient(Connection(self._io, options), state)

    @classmethod
    def _from_state(cls, connection: Connection, state: SharedState) -> Self:
        """Returns another object for the sandbox that `state` describes."""
        sandbox = cls.__new__(cls)
        sandbox._client = SandboxClient(connection, state)
        return sandbox

    @classmethod
    def _from_id(cls, sandbox_id: str) -> Self:
        """Returns an object for an existing sandbox, for the calls that are made on the class."""
        return cls._from_state(
            Connection(cls._io, {}), SharedState({}, description={"sandboxID": sandbox_id})
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._client.state.description.get('sandboxID', 'not started')}>"

    async def _open(self) -> None:
        await self._client.start()

    async def _close(self) -> None:
        await self._client.kill({})

    @property
    def sandbox_id(self) -> str:
        """Returns the sandbox's id."""
        return str(self._client.description()["sandboxID"])

    @property
    def traffic_access_token(self) -> str | None:
        """Returns the value for the `E2B-Traffic-Access-Token` header of requests to `get_host`."""
        return self._client.description().get("trafficAccessToken")

    @property
    def memory_kept(self) -> bool:
        """Returns False if the last `connect` resumed the sandbox from its files alone."""
        return self._client.description().get("memoryKept") is not False

    @property
    def commands(self) -> Commands[IOMode]:
        """Returns the calls that run commands in the sandbox."""
        return Commands(self._client)

    @property
    def pty(self) -> Pty[IOMode]:
        """Returns the calls that run terminals in the sandbox."""
        return Pty(self._client)

    @property
    def files(self) -> Filesystem[IOMode]:
        """Returns the calls on the sandbox's files."""
        return Filesystem(self._client)

    @sync_or_async
    async def call(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a function in a new process in the sandbox. Its arguments and its value travel as JSON.

        Its source is sent, with the functions, classes and constants that it refers to. Libraries must
        be in the image. What it raises comes back as a `CallException`.
        """
        return await _call.call(self._client, function, args, kwargs)

    @sync_or_async_static
    async def create(self, template: str | None = None, **options: Unpack[SandboxOptions]) -> S:
        """Starts a sandbox now. It lasts until it is killed or its `timeout` passes."""
        sandbox = type(self)(template, **options)
        await sandbox._open()
        return cast(S, sandbox)

    @sync_or_async_by_id
    async def connect(
        self,
        timeout: float | None = None,
        *,
        on_resume: Literal["restore", "reboot"] = "restore",
        **options: Unpack[ConnectionOptions],
    ) -> S:
        """Resumes the sandbox if it is paused, and gives it at least `timeout` seconds (300) to live."""
        client = self._client
        if on_resume not in ("restore", "reboot"):
            raise InvalidArgumentException("`on_resume` must be 'restore' or 'reboot'")
        body = without_none(
            {"timeout": whole_seconds(timeout), "memory": False if on_resume == "reboot" else None}
        )
        client.connection = client.connection.with_options(options)
        client.state.description = await client.control(
            "POST", "/connect", body, {}, idempotent=on_resume == "restore"
        )
        return cast(S, self)

    @classmethod
    def list(
        cls,
        query: SandboxQuery | None = None,
        limit: int | None = None,
        next_token: str | None = None,
        order: Literal["asc", "desc"] | None = None,
        **options: Unpack[ConnectionOptions],
    ) -> Paginator[IOMode, SandboxInfo]:
        """Lists the running and paused sandboxes of this key. `limit` is the size of a page."""
        query = query or SandboxQuery()
        # As in E2B, each key and value is encoded twice, and once more as part of the query.
        pairs = {quote(key): quote(value) for key, value in (query.metadata or {}).items()}
        filters = {
            "metadata": urlencode(pairs) or None,
            "state": ",".join(SandboxState(state).value for state in query.state or []) or None,
            "startedAfter": query.started_after and query.started_after.astimezone().isoformat(),
            "template": query.template,
        }
        paging = {"limit": limit, "nextToken": next_token, "order": order}
        connection = Connection(cls._io, {}).with_options(options)
        return Paginator(connection, "/v2/sandboxes", {**filters, **paging}, SandboxInfo._from_json)

    @sync_or_async_by_id
    async def kill(self, **options: Unpack[ConnectionOptions]) -> bool:
        """Ends the sandbox, and brings back the changes to `read_write` shares.

        Returns False if there was no such sandbox.
        """
        return await self._client.kill(options)

    @sync_or_async
    async def is_running(self, request_timeout: float | None = None) -> bool:
        """Returns False if the sandbox is paused or has ended."""
        return await self._client.is_running(request_timeout)

    @sync_or_async_by_id
    async def set_timeout(self, timeout: float, **options: Unpack[ConnectionOptions]) -> None:
        """Makes the sandbox end this many seconds from now."""
        await self._client.control(
            "POST", "/timeout", {"timeout": whole_seconds(timeout)}, options, idempotent=True
        )

    @sync_or_async_by_id
    async def get_info(self, **options: Unpack[ConnectionOptions]) -> SandboxInfo:
        """Returns the server's current description of the sandbox."""
        return SandboxInfo._from_json(await self._client.control("GET", "", None, options))

    @sync_or_async_by_id
    async def get_metrics(
        self, start: datetime | None = None, end: datetime | None = None, **options: Unpack[ConnectionOptions]
    ) -> builtins.list[SandboxMetrics]:
        """Returns the samples of the sandbox's use of resources between two times."""
        query = {"start": start and int(start.timestamp()), "end": end and int(end.timestamp())}
        reply = await self._client.control("GET", "/metrics", None, options, query=query)
        return [from_json(SandboxMetrics, each) for each in reply]

    @sync_or_async_by_id
    async def update_network(self, network: NetworkRules, **options: Unpack[ConnectionOptions]) -> None:
        """Replaces the sandbox's network rules."""
        body = network_update(network, self._client.state.is_locked)
        await self._client.control("PUT", "/network", body, options, idempotent=True)

    @sync_or_async_by_id
    async def pause(
        self,
        keep_memory: bool | None = None,
        *,
        mode: CheckpointMode | None = None,
        **options: Unpack[ConnectionOptions],
    ) -> bool:
        """Saves and stops the sandbox until `connect`. Returns False if it was paused already."""
        memory = _keeps_memory(mode) if keep_memory is None else keep_memory
        try:
            await self._client.control("POST", "/pause", without_none({"memory": memory}), options)
        except SandboxException as error:
            if error.error_code != "already_paused":
                raise
            return False
        return True

    @sync_or_async_by_id
    async def fork(
        self,
        timeout: float | None = None,
        count: int = 1,
        *,
        mode: CheckpointMode | None = None,
        **options: Unpack[ConnectionOptions],
    ) -> builtins.list[S | SandboxException]:
        """Makes copies that live for `timeout` seconds (300).

        A copy that failed is an exception in the list.
        """
        client = self._client
        lifetime = whole_seconds(300 if timeout is None else timeout)
        body = without_none({"timeout": lifetime, "count": count, "memory": _keeps_memory(mode)})
        forks: builtins.list[Any] = []
        for fork in await client.control("POST", "/fork", body, options):
            if description := fork.get("sandbox"):
                state = dataclasses.replace(client.state, description=description)
                forks.append(self._from_state(client.connection.with_options(options), state))
            else:
                forks.append(exception_from_response(fork["error"].get("code", 500), fork["error"]))
        return forks

    @sync_or_async_by_id
    async def create_snapshot(
        self,
        name: str | None = None,
        *,
        mode: CheckpointMode | None = None,
        **options: Unpack[ConnectionOptions],
    ) -> SnapshotInfo:
        """Saves the sandbox as a template for new sandboxes, and leaves it running."""
        body = without_none({"name": name, "memory": _keeps_memory(mode)})
        return from_json(SnapshotInfo, await self._client.control("POST", "/snapshots", body, options))

    def list_snapshots(
        self, limit: int | None = None, next_token: str | None = None, name: str | None = None
    ) -> Paginator[IOMode, SnapshotInfo]:
        """Lists the snapshots that were made of this sandbox."""
        query = {"sandboxID": self.sandbox_id, "limit": limit, "nextToken": next_token, "name": name}
        return Paginator(
            self._client.connection, "/snapshots", query, lambda each: from_json(SnapshotInfo, each)
        )

    @sync_or_async_static
    async def delete_snapshot(self, snapshot_id: str, **options: Unpack[ConnectionOptions]) -> bool:
        """Deletes a snapshot. Returns False if there was no such snapshot."""
        try:
            await self._client.connection.with_options(options).call(
                "DELETE", f"/templates/{path_segment(snapshot_id)}"
            )
        except NotFoundException:
            return False
        return True

    def get_host(self, port: int) -> str:
        """Returns the host at which a server on this port in the sandbox is reached over `http://`."""
        return f"{port}-{self.sandbox_id}.{self._client.description()['domain']}"

    def download_url(
        self, path: str, user: str | None = None, use_signature_expiration: int | None = None
    ) -> str:
        """Returns a URL that lets anyone GET this file.

        The URL lasts for `use_signature_expiration` seconds, or else as long as the sandbox.
        """
        return self._signed_url("read", path, user, use_signature_expiration)

    def upload_url(
        self, path: str, user: str | None = None, use_signature_expiration: int | None = None
    ) -> str:
        """Returns a URL that lets anyone POST this file. It lasts as long as a `download_url` does."""
        return self._signed_url("write", path, user, use_signature_expiration)

    def _signed_url(self, operation: str, path: str, user: str | None, seconds: int | None) -> str:
        expiry = None if seconds is None else int(time.time() + seconds)
        parts = [path, operation, user or "", self._client.description()["envdAccessToken"], expiry]
        digest = hashlib.sha256(":".join(str(part) for part in parts if part is not None).encode()).digest()
        signature = "v1_" + base64.b64encode(digest).decode().rstrip("=")
        query = {"path": path, "username": user, "signature": signature, "signature_expiration": expiry}
        return f"{self._client.connection.options['url'].rstrip('/')}/files?{urlencode(without_none(query))}"


class AsyncSandbox(BaseSandbox[Awaiting, "AsyncSandbox"]):
    """An `AsyncSandbox` is a `Sandbox` whose calls are awaited."""

    _io = AWAITING


class Sandbox(BaseSandbox[Blocking, "Sandbox"]):
    """A `Sandbox` keeps its files, processes and variables between calls.

    It starts at `with` or at its first use. Only calls on it are confined: other code in the block runs in
    this process. `async with` gives an `AsyncSandbox`.
    """

    _io = BLOCKING

    async def __aenter__(self) -> AsyncSandbox:  # type: ignore[override]
        self._async_sandbox = AsyncSandbox._from_state(self._client.connection.as_async(), self._client.state)
        await self._async_sandbox._open()
        return self._async_sandbox

    async def __aexit__(self, *_: object) -> None:
        await self._async_sandbox._close()
