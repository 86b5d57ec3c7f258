"""This module runs one server after another on the same home, whose disk can be made full."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from ..server import KEY, Server, wait_until_listening, write_small_image

IMAGE = "small"
DISK_BYTES = 4 << 30
# With no spare, a write meets the full disk itself instead of being refused beforehand.
CONFIG = "server.spare_disk_mib = 0"


class HistoryHost:
    """A `HistoryHost` has a home on a tmpfs, which only the commands that it starts can see."""

    def __init__(
        self, tier: str, command: Callable[..., list[str]], env: Mapping[str, str], work: Path, holder: int
    ) -> None:
        self.tier = tier
        self.command = command
        self.home = env["FLASHPAN_HOME"]
        self.env = {**env, "FLASHPAN_API_KEY": KEY}
        self.work = work
        # This process keeps the mount namespace alive between servers.
        self.holder = holder
        self.process: subprocess.Popen[bytes] | None = None
        self.is_disk_full = False

    def in_namespace(self, *command: str) -> list[str]:
        """Returns a command that runs where the home is mounted, with the same pid."""
        return ["nsenter", f"--mount=/proc/{self.holder}/ns/mnt", *command]

    def cli(self, *args: str) -> str:
        """Runs a Flashpan command that must succeed, and returns its output."""
        command = self.in_namespace(*self.command(*args))
        ran = subprocess.run(command, env=self.env, capture_output=True, text=True)
        if ran.returncode:
            raise SystemExit(f"flashpan {' '.join(args)}: {ran.stdout}{ran.stderr}")
        return ran.stdout

    def start(self) -> Server:
        """Starts a server, and returns it once it listens."""
        log, config = self.work / "log", self.work / "history.toml"
        config.write_text(CONFIG)
        flags = ["--listen", "127.0.0.1:0", "--tier", self.tier, "--pool", "0", "--config", str(config)]
        with log.open("w") as file:
            command = self.in_namespace(*self.command("serve", *flags))
            self.process = subprocess.Popen(command, env=self.env, stdin=subprocess.DEVNULL, stderr=file)
        return wait_until_listening(self.process, log)

    def send_signal(self, number: signal.Signals) -> None:
        """Signals the server, if it is running."""
        if self.process:
            self.process.send_signal(number)

    def wait(self) -> int:
        """Waits for the server to end, and returns its exit code, or the negated signal that killed it."""
        return self.process.wait(600) if self.process else 0

    def fill_disk(self, room_bytes: int) -> None:
        """Shrinks the home's disk until it has only this much room."""
        space = os.statvfs(f"/proc/{self.holder}/root{self.home}")
        self.is_disk_full = self.resize_disk((space.f_blocks - space.f_bfree) * space.f_frsize + room_bytes)

    def free_disk(self) -> None:
        """Gives the home's disk its room back."""
        if self.is_disk_full:
            self.is_disk_full = not self.resize_disk(DISK_BYTES)

    def resize_disk(self, size_bytes: int) -> bool:
        """Returns whether the size was taken. It is refused if the server has just written more than that."""
        command = self.in_namespace("mount", "-o", f"remount,size={size_bytes}", self.home)
        return subprocess.run(command, stderr=subprocess.DEVNULL).returncode == 0


@contextlib.contextmanager
def open_host(
    tier: str, command: Callable[..., list[str]], env: Mapping[str, str], work: Path
) -> Iterator[HistoryHost]:
    """Mounts the home that `env` names, and gives it a small image. It needs root.

    `command` turns Flashpan's arguments into a command that executes it. `work` is a directory for the log.
    """
    script = f'mount -t tmpfs -o size={DISK_BYTES},mode=700 none "$0"; echo; exec cat'
    holding = ["unshare", "--mount", "sh", "-ec", script, env["FLASHPAN_HOME"]]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            raise SystemExit("the home's disk could not be mounted")
        host = HistoryHost(tier, command, env, work, holder.pid)
        write_small_image(work / "small.tar")
        host.cli("image", "import", str(work / "small.tar"), "--name", IMAGE)
        try:
            yield host
        finally:
            host.free_disk()
            host.send_signal(signal.SIGTERM)
            host.wait()
            host.cli("image", "remove", IMAGE)
