"""This module runs a Flashpan server on loopback, and has a client that checks every answer."""

import contextlib
import http.client
import json
import os
import re
import secrets
import shutil
import struct
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .figures import EMULATED

REPO = Path(__file__).parents[3]
FLASHPAN = str(REPO / "target/release/flashpan")
CACHE = Path(
    os.environ.get("FLASHPAN_CACHE")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flashpan")
)
KEY = secrets.token_hex()


class JobResults(NamedTuple):
    """`JobResults` are a job's rows as JSON Lines, and the time from submitting it to its last row."""

    lines: bytes
    seconds: float


class Answer(NamedTuple):
    """An `Answer` is an HTTP response, read to its end."""

    status: int
    content: bytes

    def json(self) -> Any:
        """Returns the body's JSON."""
        return json.loads(self.content)


class Server:
    """A `Server` is a running server, with one kept-alive connection to it."""

    def __init__(self, pid: int, port: int, log: Path, key: str = KEY) -> None:
        self.pid = pid
        self.port = port
        self.log = log
        self.key = key
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)

    def with_new_connection(self) -> "Server":
        """Returns the same server with a connection of its own, for another thread."""
        return Server(self.pid, self.port, self.log, self.key)

    def cli(self, *args: str) -> str:
        """Runs a command on the home of a server that `serve` started, and returns its output."""
        env = {**os.environ, "FLASHPAN_HOME": str(self.log.parent)}
        return subprocess.run([FLASHPAN, *args], env=env, check=True, capture_output=True, text=True).stdout

    def with_new_key(self, name: str) -> "Server":
        """Creates an API key with the default limits, and returns the same server as that key reaches it."""
        return Server(self.pid, self.port, self.log, self.cli("key", "create", name).strip())

    def exchange(self, method: str, path: str, body: bytes = b"", headers: Any = ()) -> Answer:
        """Sends a request and returns its answer, whatever the status."""
        self.connection.request(method, path, body, {"X-API-Key": self.key, **dict(headers)})
        response = self.connection.getresponse()
        return Answer(response.status, response.read())

    def request(self, method: str, path: str, body: bytes = b"", headers: Any = ()) -> bytes:
        """Sends a request and returns the answer's body, or exits if the request failed."""
        status, content = self.exchange(method, path, body, headers)
        if status >= 300:
            raise SystemExit(f"{method} {path}: {status} {content[:500]!r}")
        return content

    def post(self, path: str, **fields: object) -> Any:
        """Posts the fields as JSON, and returns the answer's JSON."""
        return json.loads(self.request("POST", path, json.dumps(fields).encode()))

    def make_runner(self, **fields: object) -> Callable[[], None]:
        """Returns a function that runs code on a connection of its own, and checks that it prints 1."""
        client = self.with_new_connection()
        body = json.dumps({"code": "print(1)", **fields}).encode()

        def call() -> None:
            if (answer := json.loads(client.request("POST", "/execute", body)))["stdout"] != "1\n":
                raise SystemExit(f"wrong answer: {answer}")

        return call

    def run_job(self, body: bytes) -> JobResults:
        """Submits a job, reads its results, and deletes it. The deletion is not timed."""
        started = time.perf_counter()
        path = "/jobs/" + json.loads(self.request("POST", "/jobs", body))["id"]
        results = self.request("GET", f"{path}/results", headers={"Accept": "application/x-ndjson"})
        seconds = time.perf_counter() - started
        self.request("DELETE", path)
        return JobResults(results, seconds)

    def create_sandbox(self, **fields: object) -> "LongLivedSandbox":
        """Creates a long-lived sandbox."""
        return LongLivedSandbox(self, self.post("/v2/sandboxes", timeout=3600, **fields))


class LongLivedSandbox:
    """A `LongLivedSandbox` is one sandbox on a `Server`, reached through E2B's API."""

    def __init__(self, server: Server, description: dict[str, str]) -> None:
        self.server = server
        self.id = description["sandboxID"]
        self.route = f"/sandboxes/{self.id}"
        self.headers = {
            "E2b-Sandbox-Id": self.id,
            "E2b-Sandbox-Port": "49983",
            "X-Access-Token": description["envdAccessToken"],
        }

    def run(self, script: str) -> None:
        """Runs a shell script in the sandbox, and exits unless it succeeds."""
        body = json.dumps({"process": {"cmd": "/bin/sh", "args": ["-c", script]}}).encode()
        headers = {**self.headers, "Content-Type": "application/connect+json"}
        framed = struct.pack(">BI", 0, len(body)) + body
        events = self.server.request("POST", "/process.Process/Start", framed, headers)
        if b'"exit status 0"' not in events:
            raise SystemExit(f"{script} failed: {events!r}")

    def fork(self) -> "LongLivedSandbox":
        """Returns a copy of the sandbox."""
        [fork] = self.server.post(f"{self.route}/fork", timeout=3600)
        if "sandbox" not in fork:
            raise SystemExit(f"the fork failed: {fork}")
        return LongLivedSandbox(self.server, fork["sandbox"])

    def kill(self) -> None:
        """Ends the sandbox."""
        self.server.request("DELETE", self.route)


@contextlib.contextmanager
def serve(tier: str, pool: int, config: str = "", prefix: Sequence[str] = (), **env: str) -> Iterator[Server]:
    """Runs a server for the length of the block. A `prefix` must end by executing its arguments."""
    command = [*prefix, FLASHPAN, "serve", "--listen", "127.0.0.1:0", "--tier", tier, "--pool", str(pool)]
    with tempfile.TemporaryDirectory() as home:
        Path(home, "config.toml").write_text(config)
        command += ["--config", f"{home}/config.toml"]
        log = Path(home, "log")
        env = {**os.environ, "FLASHPAN_HOME": home, "FLASHPAN_API_KEY": KEY, **env}
        with log.open("w") as file, subprocess.Popen(command, env=env, stdout=file, stderr=file) as process:
            try:
                yield wait_until_listening(process, log)
            finally:
                process.terminate()


def wait_until_listening(process: "subprocess.Popen[bytes]", log: Path) -> Server:
    """Returns the server that a process becomes, or exits with its log if it ends first."""
    while not (found := re.search(r"listening on http://[\d.]+:(\d+)\D", log.read_text())):
        if process.poll() is not None:
            raise SystemExit(log.read_text())
        time.sleep(0.1 if EMULATED else 0.01)
    return Server(process.pid, int(found[1]), log)


def write_small_image(path: Path) -> None:
    """Writes a root tarball with only a static BusyBox. No two are alike, so none shares a pool."""
    with tarfile.open(path, "w", dereference=True) as archive:
        archive.add(shutil.which("busybox") or "busybox", "bin/busybox")
        shell = tarfile.TarInfo("bin/sh")
        shell.type, shell.linkname = tarfile.SYMTYPE, "busybox"
        archive.addfile(shell)
        archive.addfile(tarfile.TarInfo(secrets.token_hex()))


def descendants(pid: int) -> list[int]:
    """Returns the ids of all processes below this one."""
    found: list[int] = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, children.read_text().split())
    return found + [below for child in found for below in descendants(child)]


def sum_mib(text: str, *fields: str) -> float:
    """Returns the sum of these fields of a file in `/proc`, in MiB."""
    return sum(map(int, re.findall(rf"^(?:{'|'.join(fields)}):\s+(\d+)", text, re.MULTILINE))) / 1024


def anonymous_mib(pid: int) -> float:
    """Returns the anonymous memory of one process."""
    return sum_mib(Path(f"/proc/{pid}/status").read_text(), "RssAnon")
