"""This machine's Flashpan: its key, its binary, and the private server of this process."""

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

from ._display import inert, tell
from ._io import IO
from .errors import SetupException

_ELSEWHERE = "run `flashpan serve` on a Linux host, and point FLASHPAN_URL and FLASHPAN_API_KEY at it"
_STOP_SECONDS = 60


def stored_key() -> str | None:
    try:
        data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
        home = os.environ.get("FLASHPAN_HOME") or Path(os.path.expanduser(data), "flashpan")
        return Path(home, "api-key").read_text().strip()
    except OSError:
        return None


def _wheels_scripts() -> list[str]:
    """Where pip put the program, which `sysconfig` cannot tell after `--user`, `--prefix` or `--target`."""
    packages = Path(__file__).parent.parent
    if packages.name in ("site-packages", "dist-packages") and packages.parent.name.startswith("python"):
        return [str(packages.parent.parent.parent / "bin")]
    return [str(packages / "bin")] if any(packages.glob("flashpan-*.dist-info")) else []


def _binary() -> str:
    if not sys.platform.startswith("linux"):
        raise SetupException(
            f"sandboxes run only on Linux, so this machine can only be a client: {_ELSEWHERE}"
        )
    if named := os.environ.get("FLASHPAN_BINARY"):
        return named
    places = [*_wheels_scripts(), sysconfig.get_path("scripts"), *os.get_exec_path()]
    # A relative place would run whatever the working directory holds.
    if found := shutil.which("flashpan", path=os.pathsep.join(filter(os.path.isabs, places))):
        return found
    raise SetupException(
        "there is no `flashpan` program to start, since this package was installed as a client alone. "
        "Install the manylinux wheel, if this host's glibc is as new as its name says; or in a checkout of "
        "Flashpan, run `cargo install --locked --path orchestrator`; or set FLASHPAN_BINARY to a program; "
        f"or {_ELSEWHERE}"
    )


class _Private:
    """It stops when its input closes, so it also ends with a process that is killed."""

    def __init__(self) -> None:
        binary, pipe = _binary(), subprocess.PIPE
        try:
            # In a session of its own, it does not get the Ctrl-C that is meant for one call.
            self._process = subprocess.Popen(
                [binary, "serve", "--private"], stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            raise SetupException(f"{binary} cannot be started ({error}); see FLASHPAN_BINARY") from None
        self.owner = os.getpid()
        self.address: tuple[str, str] | None = None
        self.said: collections.deque[str] = collections.deque(maxlen=20)
        self.has_ended = False
        self._relay = threading.Thread(target=self._pass_on, name="flashpan-server", daemon=True)
        self._relay.start()
        threading.Thread(target=self._watch, name="flashpan-server", daemon=True).start()
        atexit.register(self._stop)

    def _pass_on(self) -> None:
        """A notebook shows `sys.stderr`, and not the descriptor that a child would inherit."""
        assert self._process.stderr
        # Unbuffered, since a fork while this thread held a buffer's lock would leave it held.
        with open(self._process.stderr.fileno(), "rb", buffering=0, closefd=False) as notices:
            while line := notices.readline(4096):
                self.said.append(inert(line.decode(errors="replace")))
                tell(self.said[-1])

    def _watch(self) -> None:
        assert self._process.stdout
        try:
            ready = json.loads(os.read(self._process.stdout.fileno(), 4096))
            self.address = ready["url"], ready["key"]
        except (ValueError, LookupError, TypeError):
            self._process.terminate()
        self._process.wait()
        self._relay.join(1)
        self.has_ended = True

    def _stop(self) -> None:
        if self.owner != os.getpid():
            return
        # A forked child may still hold its input open.
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._relay.join(1)


_server: _Private | None = None
_starting = threading.Lock()


def _after_fork() -> None:
    """A child shares a server that is ready. It has no thread to learn of one that is not."""
    global _server, _starting
    _server, _starting = _server if _server and _server.address else None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


async def private_server(io: IO) -> tuple[str, str]:
    """Its URL and key. If the wait is interrupted, set-up goes on for the next call."""
    global _server
    with _starting:
        if _server is None or _server.has_ended:
            _server = _Private()
        server = _server
    while not server.address:
        if server.has_ended:
            said = "".join(server.said)
            raise SetupException(f"the local server did not start; try `flashpan doctor`. It said:\n{said}")
        await io.sleep(0.01)
    return server.address
