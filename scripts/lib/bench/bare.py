"""This module is the `vm` tier's baseline: the jailer and Firecracker alone, on Flashpan's own snapshot."""

import contextlib
import json
import os
import shutil
import socket
import struct
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from .figures import EMULATED
from .server import CACHE

UID = 65534
AGENT_PORT = 52
HELLO = b'"hello"'


class BareVm:
    """A `BareVm` is one jailed Firecracker. Its jail is filled before timing, which favours the baseline."""

    def __init__(self, firecracker: Path, base: Path) -> None:
        self.firecracker = firecracker
        self.base = base
        self.root = base / firecracker.name / "bare/root"
        self.root.mkdir(parents=True)
        self.root_fd = os.open(self.root, os.O_PATH)
        self.process: subprocess.Popen[bytes] | None = None

    def connect(self, name: str) -> socket.socket:
        """Connects to a Unix socket in the jail, waiting until Firecracker listens on it."""
        while self.process and self.process.poll() is None:
            stream = socket.socket(socket.AF_UNIX)
            if stream.connect_ex(f"/proc/self/fd/{self.root_fd}/{name}") == 0:
                stream.settimeout(300)
                return stream
            stream.close()
            time.sleep(0.01 if EMULATED else 0.001)
        raise SystemExit("the bare Firecracker has ended")

    def call(self, request: str, **fields: object) -> None:
        """Sends a request, such as `PATCH /vm`, to Firecracker's API, and exits unless it succeeds."""
        body = json.dumps(fields)
        with self.connect("api.sock") as api:
            api.sendall(f"{request} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            if not (answer := api.recv(4096)).startswith(b"HTTP/1.1 204"):
                raise SystemExit(f"{request}: {answer!r}")

    def restore(self, source: Path, suffix: str = "") -> None:
        """Starts the jailer, loads the snapshot, and greets the agent."""
        for name in "state", "memory":
            os.link(source / f"{name}{suffix}", self.root / name)
        jailer = self.firecracker.with_name(self.firecracker.name.replace("firecracker", "jailer"))
        command = [
            str(jailer) if jailer.exists() else "jailer",
            "--id",
            "bare",
            "--uid",
            str(UID),
            "--gid",
            str(UID),
        ]
        command += ["--exec-file", str(self.firecracker), "--chroot-base-dir", str(self.base)]
        command += ["--", "--api-sock", "api.sock", "--level", "Warn"]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        memory = {"backend_type": "File", "backend_path": "memory"}
        self.call("PUT /snapshot/load", snapshot_path="state", mem_backend=memory, resume_vm=True)
        while True:
            with self.connect("vsock.sock") as agent, contextlib.suppress(ConnectionError):
                agent.sendall(b"CONNECT %d\n" % AGENT_PORT)
                if agent.recv(64).startswith(b"OK "):
                    agent.sendall(struct.pack("<IIB", len(HELLO), 1, 0) + HELLO)
                    if HELLO not in agent.recv(4096):
                        raise SystemExit("the agent did not answer")
                    return

    def fork_to(self, clone: "BareVm") -> None:
        """Pauses this VM, takes a full snapshot, and restores that as `clone`."""
        self.call("PATCH /vm", state="Paused")
        self.call("PUT /snapshot/create", snapshot_path="state.new", mem_file_path="memory.new")
        clone.restore(self.root, ".new")


@contextlib.contextmanager
def prepare_vm(firecracker: Path, snapshot: Path) -> Iterator[BareVm]:
    """Yields a VM that is yet to be restored, with its disks in its jail, and kills it afterwards."""
    with tempfile.TemporaryDirectory(dir=CACHE) as base:
        vm = BareVm(firecracker, Path(base))
        image = snapshot.name.split("-")[-3]
        root_disk = max(CACHE.glob(f"v1/disks/{image}-*/root.ext4"), key=os.path.getmtime)
        os.link(root_disk, vm.root / "root.ext4")
        subprocess.run(["cp", "--sparse=auto", snapshot / "scratch.ext4", vm.root], check=True)
        shutil.chown(vm.root / "scratch.ext4", UID, UID)
        try:
            yield vm
        finally:
            os.close(vm.root_fd)
            if vm.process:
                vm.process.kill()
                vm.process.wait()
