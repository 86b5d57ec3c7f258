"""What a sandbox can be asked to be, and how the server is told."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from ._http import ConnectionOptions, check_keys, present
from .errors import InvalidArgumentException

Tier = Literal["vm", "container"]
StrPath = str | os.PathLike[str]

_EVERYWHERE = "0.0.0.0/0"
_MIB = {"k": 1 / 1024, "": 1, "m": 1, "g": 1024}


class FilesystemOptions(TypedDict, total=False):
    read_only: Sequence[StrPath]
    """Paths on the server's host to copy in, each `PATH` or `HOST:GUEST`."""
    read_write: Sequence[StrPath]
    """Likewise. Changes come back when the sandbox ends."""
    blocked: Sequence[StrPath]
    """Paths in the sandbox that can be neither read nor written."""
    read_only_root: bool


class NetworkRules(TypedDict, total=False):
    allow: Sequence[str]
    """The hosts that can be reached."""
    block_outbound: bool
    """True: nothing but `allow`. False: every public host as well."""
    allow_out: Sequence[str]
    deny_out: Sequence[str]


class NetworkOptions(NetworkRules, total=False):
    max_connections: int
    max_bytes: int
    requests_per_minute: int
    secrets: Sequence[Mapping[str, Any]]
    allow_public_traffic: bool


class Resources(TypedDict, total=False):
    cpu: float | str
    """Such as 2, "0.5" or "500m"."""
    memory: int | str
    """Such as "512m" or "2g". A number is MiB."""
    disk: int | str
    stack: int | str
    processes: int
    timeout: float
    """Seconds for each call, unless it names its own."""


class Lifecycle(TypedDict, total=False):
    on_timeout: Literal["kill", "pause"]
    auto_resume: bool


class SandboxOptions(ConnectionOptions, total=False):
    image: str | None
    """An image or a snapshot (`datascience`); the same as `template`."""
    timeout: float | None
    """Seconds until the sandbox ends (300)."""
    metadata: Mapping[str, str] | None
    envs: Mapping[str, str] | None
    tier: Tier | None
    """Only picks the tier."""
    mode: Tier | None
    """Picks the tier and locks it down: no root, no spawning, and no network but what `network` allows."""
    spawn: bool | None
    root: bool | None
    filesystem: FilesystemOptions | None
    network: NetworkOptions | None
    resources: Resources | None
    policy: Mapping[str, Any] | None
    """As in the HTTP API. The other options are laid over it."""
    lifecycle: Lifecycle | None
    allow_internet_access: bool | None
    cpu_count: int | None
    memory_mb: int | None
    idempotency_key: str | None


def _section(options: Mapping[str, Any], name: str, known: type) -> dict[str, Any]:
    given = {} if options.get(name) is None else options[name]
    check_keys(f"`{name}`", given, known)
    return present(given)


def _list(section: Mapping[str, Any], name: str) -> list[Any]:
    items = section.get(name) or []
    if isinstance(items, str | bytes | os.PathLike):
        raise InvalidArgumentException(f"`{name}` must be a list, even of one")
    return list(items)


def _flag(section: Mapping[str, Any], name: str) -> bool | None:
    """Text such as "false" must not open a wall by being true."""
    if not isinstance(flag := section.get(name), bool | None):
        raise InvalidArgumentException(f"`{name}` must be True or False")
    return flag


def _absolute(path: StrPath) -> str:
    """The server does not know our directory."""
    host, colon, guest = os.fspath(path).partition(":")
    if not host:
        raise InvalidArgumentException("a path in `filesystem` is empty")
    return (host if host.startswith("/") else os.path.abspath(os.path.expanduser(host))) + colon + guest


def _blocked(filesystem: Mapping[str, Any]) -> list[str]:
    """A blocked path is also blocked wherever a share puts it."""
    blocked = list(filesystem["blocked"])
    for share in (*filesystem.get("read_only", ()), *filesystem.get("read_write", ())):
        host, _, guest = share.partition(":")
        below = [os.path.relpath(path, host) for path in filesystem["blocked"]]
        inside = [rest for rest in below if guest and rest.split("/")[0] != ".."]
        blocked += [os.path.normpath(f"{guest}/{rest}") for rest in inside]
    return blocked


def _mib(resources: Mapping[str, Any], name: str) -> int | None:
    if name not in resources:
        return None
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmg])i?b?)?", str(resources[name]).lower())):
        raise InvalidArgumentException(f"`{name}` must be like '512m' or '2g', not {resources[name]!r}")
    return round(float(size[1]) * _MIB[size[2] or ""])


def _cpus(cpu: object) -> float:
    if not (share := re.fullmatch(r"(\d*\.?\d+)(m?)", str(cpu))):
        raise InvalidArgumentException(f"`cpu` must be like 2, '0.5' or '500m', not {cpu!r}")
    return float(share[1]) / (1000 if share[2] else 1)


def _only_hosts(network: Mapping[str, Any], is_locked: bool) -> list[str] | None:
    """The whole list of hosts, unless the rules are E2B's alone or are left to the server."""
    blocks = _flag(network, "block_outbound")
    if not (is_locked or "allow" in network or blocks is not None):
        return None
    if set(_list(network, "deny_out")) - (set() if blocks is False else {_EVERYWHERE}):
        raise InvalidArgumentException("`deny_out` does not go with `mode`, `allow` or `block_outbound`")
    return _list(network, "allow") + _list(network, "allow_out") + (["*"] if blocks is False else [])


def _e2b_rules(network: Mapping[str, Any]) -> dict[str, Any]:
    return present(
        {"allowOut": _list(network, "allow_out") or None, "denyOut": _list(network, "deny_out") or None}
    )


def network_update(rules: NetworkRules, is_locked: bool) -> dict[str, Any]:
    check_keys("`network`", rules, NetworkRules)
    if (hosts := _only_hosts(present(rules), is_locked)) is None:
        return _e2b_rules(rules)
    return {"allowOut": [_EVERYWHERE if host == "*" else host for host in hosts], "denyOut": [_EVERYWHERE]}


def _check_agreement(template: str | None, options: Mapping[str, Any]) -> None:
    mode = options.get("mode")
    if mode not in (None, "vm", "container"):
        raise InvalidArgumentException(f"`mode` must be 'vm' or 'container', not {mode!r}")
    if mode and options.get("tier") not in (None, mode):
        raise InvalidArgumentException("`mode` and `tier` name different tiers; give one")
    if template and options.get("image") not in (None, template):
        raise InvalidArgumentException("`template` and `image` name different images; give one")
    for name in ("root", "allow_internet_access"):
        if mode and options.get(name):
            raise InvalidArgumentException(f"`mode` locks a sandbox down; for {name}=True, use `tier`")


def new_sandbox(template: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """The body of the request that creates it."""
    check_keys("Sandbox", options, SandboxOptions)
    _check_agreement(template, options)
    mode = options.get("mode")
    filesystem = _section(options, "filesystem", FilesystemOptions)
    network = _section(options, "network", NetworkOptions)
    resources = _section(options, "resources", Resources)
    lifecycle = _section(options, "lifecycle", Lifecycle)
    if lifecycle.get("on_timeout", "kill") not in ("kill", "pause"):
        raise InvalidArgumentException("`on_timeout` must be 'kill' or 'pause'")

    policy = dict(options.get("policy") or {})
    for name in filesystem.keys() - {"read_only_root"}:
        filesystem[name] = [_absolute(path) for path in _list(filesystem, name)]
    if "blocked" in filesystem:
        filesystem["blocked"] = _blocked(filesystem) + _list(policy.get("filesystem") or {}, "blocked")
    hosts = _only_hosts(network, is_locked=bool(mode))
    caps = ("max_connections", "max_bytes", "requests_per_minute", "secrets")
    egress = present({"allow": hosts, **{name: network.get(name) for name in caps}})
    for name, fields in (("filesystem", filesystem), ("network", egress)):
        if fields:
            policy[name] = {**(policy.get(name) or {}), **fields}
    if (spawn := _flag(options, "spawn")) is not None or mode:
        policy["spawn"] = bool(spawn)

    limits = {
        "cpus": _cpus(resources["cpu"]) if "cpu" in resources else None,
        "processes": resources.get("processes"),
        **{f"{name}_mib": _mib(resources, name) for name in ("memory", "disk", "stack")},
    }
    rules = _e2b_rules(network) if hosts is None else {}
    body = {
        "templateID": template or options.get("image") or "datascience",
        "timeout": whole_seconds(options.get("timeout")),
        "metadata": dict(options.get("metadata") or {}),
        "envVars": dict(options.get("envs") or {}),
        "tier": mode or options.get("tier"),
        "root": False if mode else options.get("root"),
        "limits": present(limits) or None,
        "policy": policy or None,
        "network": present({**rules, "allowPublicTraffic": network.get("allow_public_traffic")}) or None,
        "allow_internet_access": False if hosts == [] else options.get("allow_internet_access"),
        "autoPause": lifecycle.get("on_timeout") == "pause" or None,
        "autoResume": {"enabled": True} if lifecycle.get("auto_resume") else None,
        "cpuCount": options.get("cpu_count"),
        "memoryMB": options.get("memory_mb"),
    }
    return present(body)


def whole_seconds(seconds: float | None) -> int | None:
    return None if seconds is None else math.ceil(seconds)
