"""What the server says of sandboxes, processes and files."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from enum import Enum
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

D = TypeVar("D", bound="DataclassInstance")


def build(kind: type[D], reply: Mapping[str, Any], **ready: Any) -> D:
    """Fills each field from the key that differs only in case and underscores. Others are ignored."""
    given = {key.replace("_", "").lower(): value for key, value in reply.items() if value is not None}
    for each in dataclasses.fields(kind):
        if each.name not in ready and (key := each.name.replace("_", "")) in given:
            ready[each.name] = _moment(given[key]) if each.type == "datetime" else given[key]
    return kind(**ready)


_EPOCH = datetime.fromtimestamp(0, timezone.utc)


def _moment(text: str) -> datetime:
    """Python 3.10 reads neither `Z` nor nanoseconds, and a sandbox can give a file any time."""
    text = re.sub(r"\.(\d+)", lambda digits: "." + digits[1][:6].ljust(6, "0"), text)
    try:
        return datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        return _EPOCH


class SandboxState(str, Enum):
    RUNNING = "running"
    PAUSED = "paused"


@dataclass
class SandboxQuery:
    metadata: Mapping[str, str] | None = None
    state: Sequence[SandboxState | str] | None = None
    started_after: datetime | None = None
    template: str | None = None


@dataclass(frozen=True)
class Denial:
    """Something that the policy refused."""

    kind: str
    target: str
    reason: str
    message: str


@dataclass(frozen=True)
class SandboxInfo:
    sandbox_id: str
    template_id: str
    state: SandboxState
    started_at: datetime
    end_at: datetime
    cpu_count: float
    memory_mb: int
    metadata: dict[str, str] = field(default_factory=dict)
    name: str | None = None
    allow_internet_access: bool | None = None
    tier: str | None = None
    root: bool | None = None
    enforced: list[str] = field(default_factory=list)
    denials: list[Denial] = field(default_factory=list)

    @classmethod
    def _of(cls, reply: Mapping[str, Any]) -> SandboxInfo:
        denials = [build(Denial, denial) for denial in reply.get("denials") or []]
        return build(cls, reply, state=SandboxState(reply["state"]), name=reply.get("alias"), denials=denials)


@dataclass(frozen=True)
class SandboxMetrics:
    """Sizes are bytes."""

    timestamp: datetime
    cpu_count: float
    cpu_used_pct: float
    mem_used: int
    mem_total: int
    mem_cache: int
    disk_used: int
    disk_total: int


@dataclass(frozen=True)
class SnapshotInfo:
    snapshot_id: str
    names: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ProcessInfo:
    pid: int
    tag: str | None = None
    cmd: str = ""
    args: list[str] = field(default_factory=list)
    envs: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None


@dataclass(frozen=True)
class PtySize:
    rows: int
    cols: int


class FileType(Enum):
    FILE = "file"
    DIR = "dir"
    SYMLINK = "symlink"


_FILE_TYPES = {
    "FILE_TYPE_FILE": FileType.FILE,
    "FILE_TYPE_DIRECTORY": FileType.DIR,
    "FILE_TYPE_SYMLINK": FileType.SYMLINK,
}


@dataclass(frozen=True)
class WriteInfo:
    name: str = ""
    path: str = ""
    type: FileType | None = None
    metadata: dict[str, str] | None = None


@dataclass(frozen=True)
class EntryInfo(WriteInfo):
    size: int = 0
    mode: int = 0
    permissions: str = ""
    owner: str = ""
    group: str = ""
    modified_time: datetime = _EPOCH
    symlink_target: str | None = None

    @classmethod
    def _of(cls, reply: Mapping[str, Any]) -> EntryInfo:
        kind = FileType.SYMLINK if reply.get("isSymlink") else _FILE_TYPES.get(reply.get("type", ""))
        return build(cls, reply, type=kind, size=int(reply.get("size", 0)))


class FilesystemEventType(Enum):
    CREATE = "create"
    WRITE = "write"
    REMOVE = "remove"
    RENAME = "rename"
    CHMOD = "chmod"


@dataclass(frozen=True)
class FilesystemEvent:
    name: str
    type: FilesystemEventType
    entry: EntryInfo | None = None

    @classmethod
    def _of(cls, reply: Mapping[str, Any]) -> FilesystemEvent:
        kind = FilesystemEventType[reply["type"].removeprefix("EVENT_TYPE_")]
        return cls(reply.get("name", ""), kind, EntryInfo._of(reply["entry"]) if reply.get("entry") else None)
