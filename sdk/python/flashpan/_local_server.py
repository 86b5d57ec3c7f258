"""This module finds this machine's key and binary, and runs the private server of this process."""

from __future__ import annotations

import atexit
import collections
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path
from typing import NamedTuple

from ._display import escape_controls, write_stderr
from ._io import IO
from .errors import SetupException

_REMOTE_SERVER_ADVICE = (
    "run `flashpan serve` on a Linux host, and point FLASHPAN_URL and FLASHPAN_API_KEY at it"
)
_STOP_SECONDS = 60


def stored_key() -> str | None:
    """Returns the key that a server on this machine has stored, if there is one."""
    try:
        data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
        home = os.environ.get("FLASHPAN_HOME") or Path(os.path.expanduser(data), "flashpan")
        return Path(home, "api-key").read_text().strip()
    except OSError:
        return None


def _wheel_script_dirs() -> list[str]:
    """Returns the directory where pip put the program, if the package's own path shows it.

    `sysconfig` cannot tell after `--user`, `--prefix` or `--target`.
    """
    packages = Path(__file__).parent.parent
    if packages.name in ("site-packages", "dist-packages") and packages.parent.name.startswith("python"):
        return [str(packages.parent.parent.parent / "bin")]
    return [str(packages / "bin")] if any(packages.glob("flashpan-*.dist-info")) else []


def _find_binary() -> str:
    """Returns the path of the `flashpan` program, or raises `SetupException` with advice."""
    if not sys.platform.startswith("linux"):
        raise SetupException(
            f"sandboxes run only on Linux, so this machine can only be a client: {_REMOTE_SERVER_ADVICE}"
        )
    if named := os.environ.get("FLASHPAN_BINARY"):
        return named
    directories = [*_wheel_script_dirs(), sysconfig.get_path("scripts"), *os.get_exec_path()]
    # A relative directory would run whatever the working directory holds.
    if found := shutil.which("flashpan", path=os.pathsep.join(filter(os.path.isabs, directories))):
        return found
    raise SetupException(
        "there is no `flashpan` program to start, since this package was installed as a client alone. "
        "Install the manylinux wheel, if this host's glibc is as new as its name says; or in a checkout of "
        "Flashpan, run `cargo install --locked --path orchestrator`; or set FLASHPAN_BINARY to a program; "
        f"or {_REMOTE_SERVER_ADVICE}"
    )


class ServerAddress(NamedTuple):
    """A `ServerAddress` is a server's URL, with the key that it accepts."""

    url: str
    key: str


class _PrivateServer:
    """A `_PrivateServer` is a child process that serves only this process.

    The server stops when its standard input closes, so it also ends if this process is killed.
    """

    def __init__(self) -> None:
        binary = _find_binary()
        pipe = subprocess.PIPE
        try:
            # In a session of its own, the server does not get the Ctrl-C that is meant for one call.
            self._process = subprocess.Popen(
                [binary, "serve", "--private"], stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            raise SetupException(f"{binary} cannot be started ({error}); see FLASHPAN_BINARY") from None
        self.owner_pid = os.getpid()
        self.address: ServerAddress | None = None
        self.recent_stderr: collections.deque[str] = collections.deque(maxlen=20)
        self.has_ended = False
        self._relay_thread = threading.Thread(target=self._relay_stderr, name="flashpan-server", daemon=True)
        self._relay_thread.start()
        threading.Thread(target=self._watch, name="flashpan-server", daemon=True).start()
        atexit.register(self._stop)

    def _relay_stderr(self) -> None:
        """Copies the server's standard error to ours.

        A notebook shows `sys.stderr`, and not the descriptor that a child would inherit.
        """
        assert self._process.stderr
        # The file is unbuffered, since a fork while this thread held a buffer's lock would leave it held.
        with open(self._process.stderr.fileno(), "rb", buffering=0, closefd=False) as stderr:
            while line := stderr.readline(4096):
                self.recent_stderr.append(escape_controls(line.decode(errors="replace")))
                write_stderr(self.recent_stderr[-1])

    def _watch(self) -> None:
        """Reads the address that the server announces, and then waits for the server to end."""
        assert self._process.stdout
        try:
            ready = json.loads(os.read(self._process.stdout.fileno(), 4096))
            self.address = ServerAddress(ready["url"], ready["key"])
        except (ValueError, LookupError, TypeError):
            self._process.terminate()
        self._process.wait()
        self._relay_thread.join(1)
        self.has_ended = True

    def _stop(self) -> None:
        if self.owner_pid != os.getpid():
            return
        # A forked child may still hold the server's input open.
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            # Killing it would lose the sandboxes that it has yet to store. It exits when it is done.
            write_stderr(f"flashpan: the private server (pid {self._process.pid}) is still stopping\n")
        self._relay_thread.join(1)


_server: _PrivateServer | None = None
_start_lock = threading.Lock()


def _after_fork() -> None:
    """Keeps a ready server for a forked child, and forgets one that is still starting.

    The child has no thread that would learn of that server's address.
    """
    global _server, _start_lock
    if _server and not _server.address:
        _server = None
    _start_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


async def private_server(io: IO) -> ServerAddress:
    """Starts this process's server unless it is running, and returns its address.

    If the wait is interrupted, the server's set-up goes on for the next call.
    """
    global _server
    with _start_lock:
        if _server is None or _server.has_ended:
            _server = _PrivateServer()
        server = _server
    while not server.address:
        if server.has_ended:
            recent_stderr = "".join(server.recent_stderr)
            raise SetupException(
                f"the local server did not start; try `flashpan doctor`. It said:\n{recent_stderr}"
            )
        await io.sleep(0.01)
    return server.address
