"""Long-lived sandboxes."""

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
from ._dual import M, Scoped, dual, dual_by_id, dual_static
from ._http import Connection, ConnectionOptions, present, segment
from ._io import AWAITING, BLOCKING, Awaiting, Blocking
from ._link import Link, State
from ._pages import Paginator
from .commands import Commands, Pty
from .errors import InvalidArgumentException, NotFoundException, SandboxException, refusal
from .files import Filesystem
from .interpreter import Interpreter
from .models import SandboxInfo, SandboxMetrics, SandboxQuery, SandboxState, SnapshotInfo, build
from .options import NetworkRules, SandboxOptions, network_update, new_sandbox, whole_seconds

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

S = TypeVar("S")
Keeping = Literal["full", "filesystem"]


def _keeps_memory(mode: Keeping | None) -> bool | None:
    if mode not in (None, "full", "filesystem"):
        raise InvalidArgumentException("`mode` must be 'full' or 'filesystem'")
    return None if mode is None else mode == "full"


class BaseSandbox(Interpreter[M], Scoped[M], Generic[M, S]):
    """All that `Sandbox` and `AsyncSandbox` do. `S` is the class itself."""

    def __init__(self, template: str | None = None, **options: Unpack[SandboxOptions]) -> None:
        request = new_sandbox(template, options)
        state = State(
            request,
            idempotency_key=options.get("idempotency_key"),
            call_timeout=(options.get("resources") or {}).get("timeout"),
            is_locked=bool(options.get("mode")),
        )
        self._link = Link(Connection(self._io, options), state)

    @classmethod
    def _on(cls, connection: Connection, state: State) -> Self:
        sandbox = cls.__new__(cls)
        sandbox._link = Link(connection, state)
        return sandbox

    @classmethod
    def _with_id(cls, sandbox_id: str) -> Self:
        return cls._on(Connection(cls._io, {}), State({}, reply={"sandboxID": sandbox_id}))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._link.state.reply.get('sandboxID', 'not started')}>"

    async def _open(self) -> None:
        await self._link.start()

    async def _close(self) -> None:
        await self._link.kill({})

    @property
    def sandbox_id(self) -> str:
        return str(self._link.described()["sandboxID"])

    @property
    def traffic_access_token(self) -> str | None:
        """For the `E2B-Traffic-Access-Token` header of requests to `get_host`."""
        return self._link.described().get("trafficAccessToken")

    @property
    def memory_kept(self) -> bool:
        """False if the last `connect` resumed it from its files alone."""
        return self._link.described().get("memoryKept") is not False

    @property
    def commands(self) -> Commands[M]:
        return Commands(self._link)

    @property
    def pty(self) -> Pty[M]:
        return Pty(self._link)

    @property
    def files(self) -> Filesystem[M]:
        return Filesystem(self._link)

    @dual
    async def call(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a function in a new process in the sandbox. Its arguments and its value travel as JSON.

        Its source is sent, with the functions, classes and constants that it refers to. Libraries must
        be in the image. What it raises comes back as a `CallException`.
        """
        return await _call.call(self._link, function, args, kwargs)

    @dual_static
    async def create(self, template: str | None = None, **options: Unpack[SandboxOptions]) -> S:
        """Starts a sandbox now. It lasts until it is killed or its `timeout` passes."""
        sandbox = type(self)(template, **options)
        await sandbox._open()
        return cast(S, sandbox)

    @dual_by_id
    async def connect(
        self,
        timeout: float | None = None,
        *,
        on_resume: Literal["restore", "reboot"] = "restore",
        **options: Unpack[ConnectionOptions],
    ) -> S:
        """Resumes it if it is paused, and gives it at least `timeout` seconds (300) to live."""
        link = self._link
        if on_resume not in ("restore", "reboot"):
            raise InvalidArgumentException("`on_resume` must be 'restore' or 'reboot'")
        body = present(
            {"timeout": whole_seconds(timeout), "memory": False if on_resume == "reboot" else None}
        )
        link.connection = link.connection.using(options)
        link.state.reply = await link.control("POST", "/connect", body, {}, harmless=on_resume == "restore")
        return cast(S, self)

    @classmethod
    def list(
        cls,
        query: SandboxQuery | None = None,
        limit: int | None = None,
        next_token: str | None = None,
        order: Literal["asc", "desc"] | None = None,
        **options: Unpack[ConnectionOptions],
    ) -> Paginator[M, SandboxInfo]:
        """The running and paused sandboxes of this key. `limit` is the size of a page."""
        query = query or SandboxQuery()
        # E2B's encoding: each part twice, and once more as the query's value.
        pairs = {quote(key): quote(value) for key, value in (query.metadata or {}).items()}
        filters = {
            "metadata": urlencode(pairs) or None,
            "state": ",".join(SandboxState(state).value for state in query.state or []) or None,
            "startedAfter": query.started_after and query.started_after.astimezone().isoformat(),
            "template": query.template,
        }
        paging = {"limit": limit, "nextToken": next_token, "order": order}
        connection = Connection(cls._io, {}).using(options)
        return Paginator(connection, "/v2/sandboxes", {**filters, **paging}, SandboxInfo._of)

    @dual_by_id
    async def kill(self, **options: Unpack[ConnectionOptions]) -> bool:
        """Ends it, and brings back the changes to `read_write` shares. False if there was none."""
        return await self._link.kill(options)

    @dual
    async def is_running(self, request_timeout: float | None = None) -> bool:
        return await self._link.is_running(request_timeout)

    @dual_by_id
    async def set_timeout(self, timeout: float, **options: Unpack[ConnectionOptions]) -> None:
        """It will end this many seconds from now."""
        await self._link.control(
            "POST", "/timeout", {"timeout": whole_seconds(timeout)}, options, harmless=True
        )

    @dual_by_id
    async def get_info(self, **options: Unpack[ConnectionOptions]) -> SandboxInfo:
        return SandboxInfo._of(await self._link.control("GET", "", None, options))

    @dual_by_id
    async def get_metrics(
        self, start: datetime | None = None, end: datetime | None = None, **options: Unpack[ConnectionOptions]
    ) -> builtins.list[SandboxMetrics]:
        query = {"start": start and int(start.timestamp()), "end": end and int(end.timestamp())}
        reply = await self._link.control("GET", "/metrics", None, options, query=query)
        return [build(SandboxMetrics, each) for each in reply]

    @dual_by_id
    async def update_network(self, network: NetworkRules, **options: Unpack[ConnectionOptions]) -> None:
        """Replaces its rules."""
        body = network_update(network, self._link.state.is_locked)
        await self._link.control("PUT", "/network", body, options, harmless=True)

    @dual_by_id
    async def pause(
        self,
        keep_memory: bool | None = None,
        *,
        mode: Keeping | None = None,
        **options: Unpack[ConnectionOptions],
    ) -> bool:
        """Keeps it until `connect`. False if it was paused already."""
        memory = _keeps_memory(mode) if keep_memory is None else keep_memory
        try:
            await self._link.control("POST", "/pause", present({"memory": memory}), options)
        except SandboxException as error:
            if error.error_code != "already_paused":
                raise
            return False
        return True

    @dual_by_id
    async def fork(
        self,
        timeout: float | None = None,
        count: int = 1,
        *,
        mode: Keeping | None = None,
        **options: Unpack[ConnectionOptions],
    ) -> builtins.list[S | SandboxException]:
        """Makes copies that live for `timeout` seconds (300). One that failed is an exception in the list."""
        link = self._link
        lifetime = whole_seconds(300 if timeout is None else timeout)
        body = present({"timeout": lifetime, "count": count, "memory": _keeps_memory(mode)})
        forks: builtins.list[Any] = []
        for fork in await link.control("POST", "/fork", body, options):
            if reply := fork.get("sandbox"):
                forks.append(
                    self._on(link.connection.using(options), dataclasses.replace(link.state, reply=reply))
                )
            else:
                forks.append(refusal(fork["error"].get("code", 500), fork["error"]))
        return forks

    @dual_by_id
    async def create_snapshot(
        self, name: str | None = None, *, mode: Keeping | None = None, **options: Unpack[ConnectionOptions]
    ) -> SnapshotInfo:
        """Saves it as a template for new sandboxes, and leaves it running."""
        body = present({"name": name, "memory": _keeps_memory(mode)})
        return build(SnapshotInfo, await self._link.control("POST", "/snapshots", body, options))

    def list_snapshots(
        self, limit: int | None = None, next_token: str | None = None, name: str | None = None
    ) -> Paginator[M, SnapshotInfo]:
        """Those that were made of this sandbox."""
        query = {"sandboxID": self.sandbox_id, "limit": limit, "nextToken": next_token, "name": name}
        return Paginator(self._link.connection, "/snapshots", query, lambda each: build(SnapshotInfo, each))

    @dual_static
    async def delete_snapshot(self, snapshot_id: str, **options: Unpack[ConnectionOptions]) -> bool:
        """False if there was none."""
        try:
            await self._link.connection.using(options).call("DELETE", f"/templates/{segment(snapshot_id)}")
        except NotFoundException:
            return False
        return True

    def get_host(self, port: int) -> str:
        """Where a server that listens on this port in the sandbox is reached: `http://` and this."""
        return f"{port}-{self.sandbox_id}.{self._link.described()['domain']}"

    def download_url(
        self, path: str, user: str | None = None, use_signature_expiration: int | None = None
    ) -> str:
        """Lets anyone GET this file, for that many seconds or as long as the sandbox lives."""
        return self._signed("read", path, user, use_signature_expiration)

    def upload_url(
        self, path: str, user: str | None = None, use_signature_expiration: int | None = None
    ) -> str:
        """Lets anyone POST this file, likewise."""
        return self._signed("write", path, user, use_signature_expiration)

    def _signed(self, operation: str, path: str, user: str | None, seconds: int | None) -> str:
        expiry = None if seconds is None else int(time.time() + seconds)
        parts = [path, operation, user or "", self._link.described()["envdAccessToken"], expiry]
        digest = hashlib.sha256(":".join(str(part) for part in parts if part is not None).encode()).digest()
        signature = "v1_" + base64.b64encode(digest).decode().rstrip("=")
        query = {"path": path, "username": user, "signature": signature, "signature_expiration": expiry}
        return f"{self._link.connection.options['url'].rstrip('/')}/files?{urlencode(present(query))}"


class AsyncSandbox(BaseSandbox[Awaiting, "AsyncSandbox"]):
    """A `Sandbox` whose calls are awaited."""

    _io = AWAITING


class Sandbox(BaseSandbox[Blocking, "Sandbox"]):
    """A sandbox that keeps its files, processes and variables between calls.

    It starts at `with` or at its first use. Only calls on it are confined: other code in the block runs here.
    `async with` gives an `AsyncSandbox`.
    """

    _io = BLOCKING

    async def __aenter__(self) -> AsyncSandbox:  # type: ignore[override]
        self._view = AsyncSandbox._on(self._link.connection.awaiting(), self._link.state)
        await self._view._open()
        return self._view

    async def __aexit__(self, *_: object) -> None:
        await self._view._close()
