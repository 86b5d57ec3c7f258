"""Other ways to run `print(1)`, each on the host's own Python."""

import contextlib
import functools
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

PROGRAM = [sys.executable, "-c", "print(1)"]
SYSTEM = [path for path in ("/usr", "/lib", "/lib64") if os.path.exists(path)]


def run(command: list[str]) -> None:
    printed = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True).stdout
    if printed != b"1\n":
        raise SystemExit(f"{command[0]} printed {printed!r}")


def unsandboxed() -> None:
    run(PROGRAM)


def bubblewrap() -> None:
    binds = [word for path in SYSTEM for word in ("--ro-bind", path, path)]
    run(["bwrap", "--unshare-all", *binds, "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", *PROGRAM])


@contextlib.contextmanager
def runtimes() -> Iterator[dict[str, Callable[[], None]]]:
    """runc and gVisor, which are set up for root alone."""
    binds = [
        {"destination": path, "type": "bind", "source": path, "options": ["rbind", "ro"]} for path in SYSTEM
    ]
    spec = {
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "process": {"args": PROGRAM, "cwd": "/", "user": {"uid": 65534, "gid": 65534}},
        "mounts": [{"destination": "/proc", "type": "proc", "source": "proc"}, *binds],
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "mount", "ipc", "uts", "network")]},
    }
    with tempfile.TemporaryDirectory() as bundle:
        Path(bundle, "rootfs").mkdir()
        Path(bundle, "config.json").write_text(json.dumps(spec))

        def start(*runtime: str) -> None:
            run([*runtime, "--root", f"{bundle}/state", "run", "--bundle", bundle, secrets.token_hex(8)])

        gvisor = functools.partial(start, "runsc", "--network=none", "--ignore-cgroups")
        yield {} if os.geteuid() else {"runc": functools.partial(start, "runc"), "gVisor": gvisor}
