"""Other ways to run `print(1)`, each on the host's own Python."""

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

# An empty environment, so that no start-up hook of the host's packages slows a baseline.
PYTHON = REPO / "target/bench-python"
PROGRAM = [str(PYTHON / "bin/python3"), "-c", "print(1)"]
FRESH = {"/proc": "proc", "/dev": "tmpfs", "/tmp": "tmpfs"}
SYSTEM = [path for path in ("/usr", "/lib", "/lib64", str(PYTHON)) if os.path.exists(path)]


def run(command: list[str]) -> None:
    printed = subprocess.check_output(command, stdin=subprocess.DEVNULL, env={"PATH": os.environ["PATH"]})
    if printed != b"1\n":
        raise SystemExit(f"{command[0]} printed {printed!r}")


def unsandboxed() -> None:
    run(PROGRAM)


def bubblewrap() -> None:
    binds = [word for path in SYSTEM for word in ("--ro-bind", path, path)]
    run(["bwrap", "--unshare-all", "--tmpfs", "/tmp", *binds, "--proc", "/proc", "--dev", "/dev", *PROGRAM])


@contextlib.contextmanager
def runtimes() -> Iterator[dict[str, Callable[[], None]]]:
    """runc and gVisor, which are set up for root alone."""
    binds = [
        {"destination": path, "type": "bind", "source": path, "options": ["rbind", "ro"]} for path in SYSTEM
    ]
    fresh = [{"destination": path, "type": kind, "source": kind} for path, kind in FRESH.items()]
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
