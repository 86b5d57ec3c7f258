#!/usr/bin/env python3
"""From inside a sandbox, run a program in a cell: a fresh copy of the image that has none of the
sandbox's files, variables or processes, no network and no root.

Every sandbox has this file as the module `flashpan_cell` and the command `flashpan-cell`, so it keeps
to the standard library of Python 3.8.
"""

from __future__ import annotations

import argparse
import array
import contextlib
import io
import json
import os
import selectors
import socket
import sys
import tarfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

_ADDRESS = "\0flashpan-cell"
_MAX_PACKET = 128 << 10
_CHUNK = 1 << 16
_LANGUAGES = {
    "python": ("python3", "main.py"),
    "bash": ("bash", "main.sh"),
    "javascript": ("node", "main.js"),
}


class CellError(Exception):
    """The cell could not be made. A program that fails gives a result instead."""


@dataclass(frozen=True)
class CellResult:
    exit_code: int | None
    signal: int | None
    timed_out: bool
    stdout: str
    stderr: str
    truncated: bool

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and not self.timed_out


def run(
    code: str,
    language: str = "python",
    *,
    stdin: str | bytes = b"",
    files: Mapping[str, str | bytes] | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float = 30,
    max_output: int = 1 << 20,
) -> CellResult:
    """Runs `python`, `bash` or `javascript` code. The other arguments are those of `run_command`."""
    if language not in _LANGUAGES:
        raise ValueError(f"a cell runs {', '.join(_LANGUAGES)}, not {language!r}; see run_command")
    argv = _LANGUAGES[language]
    if argv[1] in (files or {}):
        raise ValueError(f"the code is written to {argv[1]}, so give that file another name")
    files = {**(files or {}), argv[1]: code}
    return run_command(argv, stdin=stdin, files=files, env=env, timeout=timeout, max_output=max_output)


def run_command(
    argv: Sequence[str],
    *,
    stdin: str | bytes = b"",
    files: Mapping[str, str | bytes] | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float = 30,
    max_output: int = 1 << 20,
) -> CellResult:
    """Runs a program among `files`, and keeps the first `max_output` bytes of each of its streams."""
    if isinstance(argv, str) or not argv:
        raise ValueError("argv is a list of the program and its arguments, such as ['ls', '-l']")
    return _run(argv, env or {}, timeout, [_bytes(stdin), None, None, _archive(files or {})], max_output)


def _bytes(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else data


def _archive(files: Mapping[str, str | bytes]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, content in files.items():
            path, data = PurePosixPath(name), _bytes(content)
            if path.is_absolute() or ".." in path.parts or not path.parts:
                raise ValueError(f"a file's path must be relative and have no '..', unlike {name!r}")
            entry = tarfile.TarInfo(str(path))
            entry.size, entry.mtime = len(data), int(time.time())
            entry.mode = 0o755 if data.startswith((b"#!", b"\x7fELF")) else 0o644
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()


def _run(
    argv: Sequence[str],
    env: Mapping[str, str],
    timeout: float,
    streams: Sequence[bytes | int | None],
    max_output: int,
) -> CellResult:
    """Each of the cell's four streams is fed from bytes, is a descriptor of ours, or (None) is captured."""
    request = json.dumps({"argv": list(argv), "env": dict(env), "timeout": timeout}).encode()
    if len(request) > _MAX_PACKET:
        raise ValueError("the arguments and variables are over 128 KiB; pass large data as a file")
    outputs = [bytearray() for _ in streams]
    with _connect() as agent, selectors.DefaultSelector() as selector, contextlib.ExitStack() as ours:
        with contextlib.ExitStack() as theirs:
            descriptors = []
            for stream, output in zip(streams, outputs):  # noqa: B905 (Python 3.8 has no `strict`)
                if isinstance(stream, int):
                    descriptors.append(stream)
                    continue
                reading, writing = os.pipe()
                near, far = (reading, writing) if stream is None else (writing, reading)
                theirs.callback(os.close, far)
                descriptors.append(far)
                os.set_blocking(near, False)
                pipe = ours.enter_context(io.FileIO(near, "r" if stream is None else "w"))
                if stream is None:
                    selector.register(pipe, selectors.EVENT_READ, (pipe, output))
                else:
                    selector.register(pipe, selectors.EVENT_WRITE, (pipe, bytearray(stream)))
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
            # An agent that refuses at once has left its reason to be read.
            with contextlib.suppress(ConnectionError):
                agent.sendmsg([request], [rights])
        reply = json.loads(_pump(agent, selector, max_output + 1) or '{"Err": "the sandbox hung up"}')
    if "Err" in reply:
        raise CellError(reply["Err"])
    stdout, stderr = (output[:max_output].decode(errors="replace") for output in outputs[1:3])
    truncated = any(len(output) > max_output for output in outputs)
    end = reply["Ok"]
    return CellResult(end["exit_code"], end["signal"], end["timed_out"], stdout, stderr, truncated)


def _connect() -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        try:
            agent = on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            agent.connect(_ADDRESS)
        except (OSError, AttributeError) as error:
            raise CellError(
                "cells are made only inside a Flashpan sandbox that may spawn and has no `commands.allow`"
            ) from error
        on_failure.pop_all()
    return agent


def _pump(agent: socket.socket, selector: selectors.BaseSelector, keep: int) -> bytes:
    """Feeds and drains the pipes until the agent has replied and they hold no more."""
    selector.register(agent, selectors.EVENT_READ)
    reply = None
    while True:
        ready = selector.select(None if reply is None else 0)
        if reply is not None and not ready:
            return reply
        for key, _ in ready:
            if key.fileobj is agent:
                selector.unregister(agent)
                try:
                    reply = agent.recv(_MAX_PACKET)
                except ConnectionResetError:
                    # Linux reports an unread request before it hands over the reply.
                    reply = agent.recv(_MAX_PACKET)
                continue
            pipe, data = key.data
            if key.events == selectors.EVENT_READ:
                chunk = os.read(key.fd, _CHUNK)
                data += chunk[: keep - len(data)]
                is_over = not chunk
            else:
                try:
                    del data[: os.write(key.fd, data[:_CHUNK])]
                except BrokenPipeError:
                    data.clear()
                is_over = not data
            if is_over:
                selector.unregister(pipe)
                pipe.close()


def _named_files(paths: Sequence[Path]) -> dict[str, bytes]:
    """Each arrives under its last name; a directory brings its regular files."""
    files = {}
    for path in paths:
        name = Path(os.path.abspath(path)).name
        below = (file for file in path.rglob("*") if file.is_file() and not file.is_symlink())
        for file in below if path.is_dir() else [path]:
            files[str(name / file.relative_to(path))] = file.read_bytes()
    return files


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="flashpan-cell",
        description="Run a command away from this sandbox's files, variables, processes and network.",
        epilog="The exit code is the command's, or 124 for a timeout, or 125 if no cell could be made.",
    )
    parser.add_argument("--timeout", type=float, default=30, metavar="S", help="seconds (default: 30)")
    parser.add_argument(
        "--file", type=Path, action="append", default=[], metavar="PATH", help="a file or directory to copy"
    )
    parser.add_argument("--env", action="append", default=[], metavar="K=V", help="a variable to set")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    argv = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not argv:
        parser.error("name a command to run")
    if not all("=" in pair for pair in args.env):
        parser.error("--env takes NAME=VALUE")
    try:
        env = dict(pair.split("=", 1) for pair in args.env)
        result = _run(argv, env, args.timeout, [0, 1, 2, _archive(_named_files(args.file))], 0)
    except (CellError, OSError, ValueError) as error:
        print(f"flashpan-cell: {error}", file=sys.stderr)
        return 125
    except KeyboardInterrupt:
        return 130
    if result.timed_out:
        return 124
    return 128 + (result.signal or 0) if result.exit_code is None else result.exit_code


if __name__ == "__main__":
    sys.exit(main())
