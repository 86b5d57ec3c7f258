#!/usr/bin/env python3
"""This module runs a program in a cell, from inside a sandbox.

A cell is a fresh copy of the image that has none of the sandbox's files, variables or processes, no network
and no root. Every sandbox has this file as the module `flashpan_cell` and the command `flashpan-cell`, so it
keeps to the standard library of Python 3.8.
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
from typing import NamedTuple

_AGENT_ADDRESS = "\0flashpan-cell"
_MAX_PACKET = 128 << 10
_CHUNK = 1 << 16


class _Language(NamedTuple):
    """A `_Language` is the command line that runs code: the interpreter, and the code's file."""

    interpreter: str
    file: str


_LANGUAGES = {
    "python": _Language("python3", "main.py"),
    "bash": _Language("bash", "main.sh"),
    "javascript": _Language("node", "main.js"),
}


class _Streams(NamedTuple):
    """`_Streams` are the four streams that a cell is given, in the order that the agent expects.

    Each is bytes to feed to the cell, a descriptor of ours to pass on, or None to capture the output.
    """

    stdin: bytes | int
    stdout: int | None
    stderr: int | None
    files_tar: bytes


class CellError(Exception):
    """The cell could not be made. A program that fails gives a result instead."""


@dataclass(frozen=True)
class CellResult:
    """A `CellResult` says how the program in a cell ended, and what it wrote."""

    exit_code: int | None
    signal: int | None
    timed_out: bool
    stdout: str
    stderr: str
    truncated: bool

    @property
    def ok(self) -> bool:
        """Returns whether the program exited with 0 in time."""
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
    if argv.file in (files or {}):
        raise ValueError(f"the code is written to {argv.file}, so give that file another name")
    files = {**(files or {}), argv.file: code}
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
    streams = _Streams(stdin=_to_bytes(stdin), stdout=None, stderr=None, files_tar=_tar(files or {}))
    return _run(argv, env or {}, timeout, streams, max_output)


def _to_bytes(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else data


def _tar(files: Mapping[str, str | bytes]) -> bytes:
    """Packs files as a tar archive. Scripts and ELF programs are made executable."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, content in files.items():
            path = PurePosixPath(name)
            data = _to_bytes(content)
            if path.is_absolute() or ".." in path.parts or not path.parts:
                raise ValueError(f"a file's path must be relative and have no '..', unlike {name!r}")
            entry = tarfile.TarInfo(str(path))
            entry.size = len(data)
            entry.mtime = int(time.time())
            entry.mode = 0o755 if data.startswith((b"#!", b"\x7fELF")) else 0o644
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()


def _run(
    argv: Sequence[str],
    env: Mapping[str, str],
    timeout: float,
    streams: _Streams,
    max_output: int,
) -> CellResult:
    """Asks the agent for a cell, serves the cell's streams, and returns its result."""
    request = json.dumps({"argv": list(argv), "env": dict(env), "timeout": timeout}).encode()
    if len(request) > _MAX_PACKET:
        raise ValueError("the arguments and variables are over 128 KiB; pass large data as a file")
    outputs = [bytearray() for _ in streams]
    with _connect() as agent, selectors.DefaultSelector() as selector, contextlib.ExitStack() as our_ends:
        with contextlib.ExitStack() as cell_ends:
            descriptors = []
            for stream, output in zip(streams, outputs):  # noqa: B905 (Python 3.8 has no `strict`)
                if isinstance(stream, int):
                    descriptors.append(stream)
                    continue
                read_end, write_end = os.pipe()
                if stream is None:
                    pipe = our_ends.enter_context(io.FileIO(read_end, "r"))
                    selector.register(pipe, selectors.EVENT_READ, (pipe, output))
                    cell_end = write_end
                else:
                    pipe = our_ends.enter_context(io.FileIO(write_end, "w"))
                    selector.register(pipe, selectors.EVENT_WRITE, (pipe, bytearray(stream)))
                    cell_end = read_end
                cell_ends.callback(os.close, cell_end)
                descriptors.append(cell_end)
                os.set_blocking(pipe.fileno(), False)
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
    """Connects to the agent's socket for cells."""
    with contextlib.ExitStack() as on_failure:
        try:
            agent = on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            agent.connect(_AGENT_ADDRESS)
        except (OSError, AttributeError) as error:
            raise CellError(
                "cells are made only inside a Flashpan sandbox that may spawn and has no `commands.allow`"
            ) from error
        on_failure.pop_all()
    return agent


def _pump(agent: socket.socket, selector: selectors.BaseSelector, max_kept: int) -> bytes:
    """Feeds and drains the pipes until the agent has replied and they hold no more. Returns the reply.

    Only the first `max_kept` bytes of each output are kept.
    """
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
                data += chunk[: max_kept - len(data)]
                is_finished = not chunk
            else:
                try:
                    del data[: os.write(key.fd, data[:_CHUNK])]
                except BrokenPipeError:
                    data.clear()
                is_finished = not data
            if is_finished:
                selector.unregister(pipe)
                pipe.close()


def _read_files(paths: Sequence[Path]) -> dict[str, bytes]:
    """Reads the files to copy in. Each keeps its last name, and a directory brings its regular files."""
    files = {}
    for path in paths:
        name = Path(os.path.abspath(path)).name
        below = (file for file in path.rglob("*") if file.is_file() and not file.is_symlink())
        for file in below if path.is_dir() else [path]:
            files[str(name / file.relative_to(path))] = file.read_bytes()
    return files


def main() -> int:
    """Runs the command `flashpan-cell`, and returns its exit code."""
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
        streams = _Streams(stdin=0, stdout=1, stderr=2, files_tar=_tar(_read_files(args.file)))
        result = _run(argv, env, args.timeout, streams, max_output=0)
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
