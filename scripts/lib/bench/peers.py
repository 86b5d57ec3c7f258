"""This module has the baselines: other ways to run `print(1)`, each on the host's own Python."""

import contextlib
import functools
import json
import os
import secrets
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from .server import REPO

# This virtual environment is empty, so that no start-up hook of the host's packages slows a baseline.
PYTHON = REPO / "target/bench-python"
PROGRAM = [str(PYTHON / "bin/python3"), "-c", "print(1)"]
FRESH_MOUNTS = {"/proc": "proc", "/dev": "tmpfs", "/tmp": "tmpfs"}
SYSTEM_DIRS = [path for path in ("/usr", "/lib", "/lib64", str(PYTHON)) if os.path.exists(path)]


def run(command: list[str]) -> None:
    """Runs a command, and exits unless it prints 1."""
    printed = subprocess.check_output(command, stdin=subprocess.DEVNULL, env={"PATH": os.environ["PATH"]})
    if printed != b"1\n":
        raise SystemExit(f"{command[0]} printed {printed!r}")


def unsandboxed() -> None:
    """Runs the program with no sandbox."""
    run(PROGRAM)


def bubblewrap() -> None:
    """Runs the program under bubblewrap."""
    binds = [word for path in SYSTEM_DIRS for word in ("--ro-bind", path, path)]
    run(["bwrap", "--unshare-all", "--tmpfs", "/tmp", *binds, "--proc", "/proc", "--dev", "/dev", *PROGRAM])


@contextlib.contextmanager
def runtimes() -> Iterator[dict[str, Callable[[], None]]]:
    """Yields functions that run the program under runc and gVisor, or none unless this is root."""
    binds = [
        {"destination": path, "type": "bind", "source": path, "options": ["rbind", "ro"]}
        for path in SYSTEM_DIRS
    ]
    fresh = [{"destination": path, "type": kind, "source": kind} for path, kind in FRESH_MOUNTS.items()]
    spec = {
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "process": {"args": PROGRAM, "cwd": "/", "user": {"uid": 65534, "gid": 65534}},
        "mounts": [*fresh, *binds],
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "mount", "ipc", "uts", "network")]},
    }
    with tempfile.TemporaryDirectory() as bundle:
        Path(bundle, "rootfs").mkdir()
        Path(bundle, "config.json").write_text(json.dumps(spec))

        def start(*runtime: str) -> None:
            run([*runtime, "--root", f"{bundle}/state", "run", "--bundle", bundle, secrets.token_hex(8)])

        gvisor = functools.partial(start, "runsc", "--network=none", "--ignore-cgroups")
        yield {} if os.geteuid() else {"runc": functools.partial(start, "runc"), "gVisor": gvisor}
