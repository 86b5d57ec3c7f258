"""This module has the options of a sandbox, and turns them into the server's requests."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from ._http import ConnectionOptions, check_keys, without_none
from .errors import InvalidArgumentException

Tier = Literal["vm", "container"]
StrPath = str | os.PathLike[str]

_ALL_ADDRESSES = "0.0.0.0/0"
_EGRESS_SETTINGS = ("max_connections", "max_bytes", "requests_per_minute", "secrets")
_MIB_PER_UNIT = {"k": 1 / 1024, "": 1, "m": 1, "g": 1024}


class FilesystemOptions(TypedDict, total=False):
    """`FilesystemOptions` say which files a sandbox shares with the host, and which it cannot use."""

    read_only: Sequence[StrPath]
    """Lists paths on the server's host to copy in, each `PATH` or `HOST:GUEST`."""
    read_write: Sequence[StrPath]
    """Lists paths as `read_only` does. Changes to them come back when the sandbox ends."""
    blocked: Sequence[StrPath]
    """Lists paths in the sandbox that can be neither read nor written."""
    read_only_root: bool


class NetworkRules(TypedDict, total=False):
    """`NetworkRules` say which hosts a sandbox can reach. `update_network` can replace them."""

    allow: Sequence[str]
    """Lists the hosts that can be reached."""
    block_outbound: bool
    """True allows nothing but `allow`. False allows every public host as well."""
    allow_out: Sequence[str]
    deny_out: Sequence[str]


class NetworkOptions(NetworkRules, total=False):
    """`NetworkOptions` are the rules, and the settings that are fixed when a sandbox is created."""

    max_connections: int
    max_bytes: int
    requests_per_minute: int
    secrets: Sequence[Mapping[str, Any]]
    allow_public_traffic: bool


class Resources(TypedDict, total=False):
    """`Resources` are the limits of a sandbox."""

    cpu: float | str
    """Gives a number of CPUs, such as 2, "0.5" or "500m"."""
    memory: int | str
    """Gives a size such as "512m" or "2g". A number is MiB."""
    disk: int | str
    stack: int | str
    processes: int
    timeout: float
    """Limits the seconds of each call that names no limit of its own."""


class Lifecycle(TypedDict, total=False):
    """A `Lifecycle` says what happens when a sandbox's time is up, and whether use resumes it."""

    on_timeout: Literal["kill", "pause"]
    auto_resume: bool


class SandboxOptions(ConnectionOptions, total=False):
    """`SandboxOptions` are the keyword arguments of `Sandbox` and `Sandbox.create`."""

    image: str | None
    """Names an image or a snapshot (`datascience`), as `template` does."""
    timeout: float | None
    """Ends the sandbox after this many seconds (300)."""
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
    """Gives a policy as in the HTTP API. The other options are laid over it."""
    lifecycle: Lifecycle | None
    allow_internet_access: bool | None
    cpu_count: int | None
    memory_mb: int | None
    idempotency_key: str | None


def _get_section(options: Mapping[str, Any], name: str, known: type) -> dict[str, Any]:
    """Returns the nested dict `name` without its None values, once its keys are checked against `known`."""
    given = {} if options.get(name) is None else options[name]
    check_keys(f"`{name}`", given, known)
    return without_none(given)


def _get_list(section: Mapping[str, Any], name: str) -> list[Any]:
    """Returns an option that must be a list. A single string would otherwise pass as its characters."""
    items = section.get(name) or []
    if isinstance(items, str | bytes | os.PathLike):
        raise InvalidArgumentException(f"`{name}` must be a list, even of one")
    return list(items)


def _get_bool(section: Mapping[str, Any], name: str) -> bool | None:
    """Returns an option that must be a bool, so that text such as "false" cannot lift a restriction."""
    if not isinstance(flag := section.get(name), bool | None):
        raise InvalidArgumentException(f"`{name}` must be True or False")
    return flag


def _absolute(path: StrPath) -> str:
    """Makes a path, or the host's half of `HOST:GUEST`, absolute. The server does not know our directory."""
    host, colon, guest = os.fspath(path).partition(":")
    if not host:
        raise InvalidArgumentException("a path in `filesystem` is empty")
    return (host if host.startswith("/") else os.path.abspath(os.path.expanduser(host))) + colon + guest


def _blocked_paths(filesystem: Mapping[str, Any]) -> list[str]:
    """Returns the blocked paths, and also each path at which a share puts one of them in the sandbox."""
    blocked = list(filesystem["blocked"])
    for share in (*filesystem.get("read_only", ()), *filesystem.get("read_write", ())):
        host, _, guest = share.partition(":")
        below = [os.path.relpath(path, host) for path in filesystem["blocked"]]
        inside = [rest for rest in below if guest and rest.split("/")[0] != ".."]
        blocked += [os.path.normpath(f"{guest}/{rest}") for rest in inside]
    return blocked


def _get_mib(resources: Mapping[str, Any], name: str) -> int | None:
    """Returns a size among the resources in MiB, or None if it is not given."""
    if name not in resources:
        return None
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmg])i?b?)?", str(resources[name]).lower())):
        raise InvalidArgumentException(f"`{name}` must be like '512m' or '2g', not {resources[name]!r}")
    return round(float(size[1]) * _MIB_PER_UNIT[size[2] or ""])


def _parse_cpus(cpu: object) -> float:
    if not (share := re.fullmatch(r"(\d*\.?\d+)(m?)", str(cpu))):
        raise InvalidArgumentException(f"`cpu` must be like 2, '0.5' or '500m', not {cpu!r}")
    return float(share[1]) / (1000 if share[2] else 1)


def _allowed_hosts(network: Mapping[str, Any], is_locked: bool) -> list[str] | None:
    """Returns every allowed host, or None if the rules are E2B's alone or are left to the server."""
    block_outbound = _get_bool(network, "block_outbound")
    if not (is_locked or "allow" in network or block_outbound is not None):
        return None
    if set(_get_list(network, "deny_out")) - (set() if block_outbound is False else {_ALL_ADDRESSES}):
        raise InvalidArgumentException("`deny_out` does not go with `mode`, `allow` or `block_outbound`")
    return (
        _get_list(network, "allow")
        + _get_list(network, "allow_out")
        + (["*"] if block_outbound is False else [])
    )


def _e2b_rules(network: Mapping[str, Any]) -> dict[str, Any]:
    return without_none(
        {
            "allowOut": _get_list(network, "allow_out") or None,
            "denyOut": _get_list(network, "deny_out") or None,
        }
    )


def network_update(rules: NetworkRules, is_locked: bool) -> dict[str, Any]:
    """Returns the body of the request that replaces a sandbox's rules.

    `is_locked` says that the sandbox was created with `mode`.
    """
    check_keys("`network`", rules, NetworkRules)
    if (hosts := _allowed_hosts(without_none(rules), is_locked)) is None:
        return _e2b_rules(rules)
    return {
        "allowOut": [_ALL_ADDRESSES if host == "*" else host for host in hosts],
        "denyOut": [_ALL_ADDRESSES],
    }


def _check_consistency(template: str | None, options: Mapping[str, Any]) -> None:
    """Raises if the options contradict each other."""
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


def _policy(
    options: Mapping[str, Any], filesystem: dict[str, Any], network: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the `policy` option with the `filesystem`, `network` and `spawn` options laid over it."""
    is_locked = bool(options.get("mode"))
    policy = dict(options.get("policy") or {})
    for name in filesystem.keys() - {"read_only_root"}:
        filesystem[name] = [_absolute(path) for path in _get_list(filesystem, name)]
    if "blocked" in filesystem:
        filesystem["blocked"] = _blocked_paths(filesystem) + _get_list(
            policy.get("filesystem") or {}, "blocked"
        )
    egress = {name: network.get(name) for name in _EGRESS_SETTINGS}
    egress = without_none({"allow": _allowed_hosts(network, is_locked), **egress})
    for name, fields in (("filesystem", filesystem), ("network", egress)):
        if fields:
            policy[name] = {**(policy.get(name) or {}), **fields}
    spawn = _get_bool(options, "spawn")
    if spawn is not None or is_locked:
        policy["spawn"] = bool(spawn)
    return policy


def _limits(resources: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `resources` option as the server's `limits`."""
    limits = {
        "cpus": _parse_cpus(resources["cpu"]) if "cpu" in resources else None,
        "processes": resources.get("processes"),
        **{f"{name}_mib": _get_mib(resources, name) for name in ("memory", "disk", "stack")},
    }
    return without_none(limits)


def new_sandbox(template: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Checks a sandbox's options, and returns the body of the request that creates it."""
    check_keys("Sandbox", options, SandboxOptions)
    _check_consistency(template, options)
    mode = options.get("mode")
    filesystem = _get_section(options, "filesystem", FilesystemOptions)
    network = _get_section(options, "network", NetworkOptions)
    resources = _get_section(options, "resources", Resources)
    lifecycle = _get_section(options, "lifecycle", Lifecycle)
    if lifecycle.get("on_timeout", "kill") not in ("kill", "pause"):
        raise InvalidArgumentException("`on_timeout` must be 'kill' or 'pause'")

    policy = _policy(options, filesystem, network)
    limits = _limits(resources)
    hosts = _allowed_hosts(network, is_locked=bool(mode))
    rules = _e2b_rules(network) if hosts is None else {}
    body = {
        "templateID": template or options.get("image") or "datascience",
        "timeout": whole_seconds(options.get("timeout")),
        "metadata": dict(options.get("metadata") or {}),
        "envVars": dict(options.get("envs") or {}),
        "tier": mode or options.get("tier"),
        "root": False if mode else options.get("root"),
        "limits": limits or None,
        "policy": policy or None,
        "network": without_none({**rules, "allowPublicTraffic": network.get("allow_public_traffic")}) or None,
        "allow_internet_access": False if hosts == [] else options.get("allow_internet_access"),
        "autoPause": lifecycle.get("on_timeout") == "pause" or None,
        "autoResume": {"enabled": True} if lifecycle.get("auto_resume") else None,
        "cpuCount": options.get("cpu_count"),
        "memoryMB": options.get("memory_mb"),
    }
    return without_none(body)


def whole_seconds(seconds: float | None) -> int | None:
    """Rounds a time up to the whole seconds that the server takes."""
    return None if seconds is None else math.ceil(seconds)
