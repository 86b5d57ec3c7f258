"""This module has the records in which the server describes sandboxes, processes and files."""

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


def from_json(cls: type[D], reply: Mapping[str, Any], **values: Any) -> D:
    """Builds a dataclass from the server's JSON, apart from the fields that are given in `values`.

    Each field is filled from the key that differs from its name only in case and underscores. Other keys are
    ignored.
    """
    given = {key.replace("_", "").lower(): value for key, value in reply.items() if value is not None}
    for each in dataclasses.fields(cls):
        key = each.name.replace("_", "")
        if each.name not in values and key in given:
            is_time = each.type in ("datetime", "datetime | None")
            values[each.name] = _parse_time(given[key]) if is_time else given[key]
    return cls(**values)


_EPOCH = datetime.fromtimestamp(0, timezone.utc)


def _parse_time(text: str) -> datetime:
    """Parses an RFC 3339 time, or returns the epoch for a time that Python cannot hold.

    Python 3.10 reads neither `Z` nor nanoseconds, and a sandbox can give a file any time.
    """
    text = re.sub(r"\.(\d+)", lambda digits: "." + digits[1][:6].ljust(6, "0"), text)
    try:
        return datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        return _EPOCH


class SandboxState(str, Enum):
    """A `SandboxState` says whether a sandbox is running or paused."""

    RUNNING = "running"
    PAUSED = "paused"


@dataclass
class SandboxQuery:
    """A `SandboxQuery` filters `Sandbox.list`."""

    metadata: Mapping[str, str] | None = None
    state: Sequence[SandboxState | str] | None = None
    started_after: datetime | None = None
    template: str | None = None


@dataclass(frozen=True)
class Denial:
    """A `Denial` is something that the policy refused."""

    kind: str
    target: str
    reason: str
    message: str


@dataclass(frozen=True)
class SandboxInfo:
    """A `SandboxInfo` describes one sandbox."""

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
    rolled_back_to: datetime | None = None
    rolled_back_at: datetime | None = None
    rebooted_at: datetime | None = None

    @classmethod
    def _from_json(cls, reply: Mapping[str, Any]) -> SandboxInfo:
        denials = [from_json(Denial, denial) for denial in reply.get("denials") or []]
        return from_json(
            cls, reply, state=SandboxState(reply["state"]), name=reply.get("alias"), denials=denials
        )


@dataclass(frozen=True)
class SandboxMetrics:
    """`SandboxMetrics` are a sandbox's use of resources at one time. Sizes are in bytes."""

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
    """A `SnapshotInfo` names a snapshot, from which new sandboxes can start."""

    snapshot_id: str
    names: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ProcessInfo:
    """A `ProcessInfo` describes a running command or terminal."""

    pid: int
    tag: str | None = None
    cmd: str = ""
    args: list[str] = field(default_factory=list)
    envs: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None


@dataclass(frozen=True)
class PtySize:
    """A `PtySize` is a terminal's size in characters."""

    rows: int
    cols: int


class FileType(Enum):
    """A `FileType` is the kind of an entry in a directory."""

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
    """A `WriteInfo` names a file that was written."""

    name: str = ""
    path: str = ""
    type: FileType | None = None
    metadata: dict[str, str] | None = None


@dataclass(frozen=True)
class EntryInfo(WriteInfo):
    """An `EntryInfo` describes a file, a directory or a symbolic link."""

    size: int = 0
    mode: int = 0
    permissions: str = ""
    owner: str = ""
    group: str = ""
    modified_time: datetime = _EPOCH
    symlink_target: str | None = None

    @classmethod
    def _from_json(cls, reply: Mapping[str, Any]) -> EntryInfo:
        kind = FileType.SYMLINK if reply.get("isSymlink") else _FILE_TYPES.get(reply.get("type", ""))
        return from_json(cls, reply, type=kind, size=int(reply.get("size", 0)))


class FilesystemEventType(Enum):
    """A `FilesystemEventType` is the kind of a change in a watched directory."""

    CREATE = "create"
    WRITE = "write"
    REMOVE = "remove"
    RENAME = "rename"
    CHMOD = "chmod"


@dataclass(frozen=True)
class FilesystemEvent:
    """A `FilesystemEvent` is one change in a watched directory."""

    name: str
    type: FilesystemEventType
    entry: EntryInfo | None = None

    @classmethod
    def _from_json(cls, reply: Mapping[str, Any]) -> FilesystemEvent:
        kind = FilesystemEventType[reply["type"].removeprefix("EVENT_TYPE_")]
        return cls(
            reply.get("name", ""), kind, EntryInfo._from_json(reply["entry"]) if reply.get("entry") else None
        )
