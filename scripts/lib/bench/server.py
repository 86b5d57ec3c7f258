"""A Flashpan server on loopback, and a client that checks every answer."""

import contextlib
import http.client
import json
import os
import re
import secrets
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

REPO = Path(__file__).parents[3]
FLASHPAN = str(REPO / "target/release/flashpan")
CACHE = Path(
    os.environ.get("FLASHPAN_CACHE")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flashpan")
)
KEY = secrets.token_hex()


class Server:
    def __init__(self, pid: int, port: int, log: Path) -> None:
        self.pid, self.port, self.log = pid, port, log
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)

    def another(self) -> "Server":
        """With a kept-alive connection of its own."""
        return Server(self.pid, self.port, self.log)

    def request(self, method: str, path: str, body: bytes = b"", headers: Any = ()) -> bytes:
        self.connection.request(method, path, body, {"X-API-Key": KEY, **dict(headers)})
        response = self.connection.getresponse()
        content = response.read()
        if response.status >= 300:
            raise SystemExit(f"{method} {path}: {response.status} {content[:500]!r}")
        return content

    def post(self, path: str, **fields: object) -> Any:
        return json.loads(self.request("POST", path, json.dumps(fields).encode()))

    def caller(self, **fields: object) -> Callable[[], None]:
        """Runs code that prints 1."""
        client, body = self.another(), json.dumps({"code": "print(1)", **fields}).encode()

        def call() -> None:
            if (answer := json.loads(client.request("POST", "/execute", body)))["stdout"] != "1\n":
                raise SystemExit(f"wrong answer: {answer}")

        return call

    def create(self) -> "Box":
        return Box(self, self.post("/v2/sandboxes", timeout=3600))


class Box:
    """A long-lived sandbox."""

    def __init__(self, server: Server, about: dict[str, str]) -> None:
        self.server, self.route = server, f"/sandboxes/{about['sandboxID']}"
        self.headers = {
            "E2b-Sandbox-Id": about["sandboxID"],
            "E2b-Sandbox-Port": "49983",
            "X-Access-Token": about["envdAccessToken"],
        }

    def run(self, script: str) -> None:
        body = json.dumps({"process": {"cmd": "/bin/sh", "args": ["-c", script]}}).encode()
        headers = {**self.headers, "Content-Type": "application/connect+json"}
        framed = struct.pack(">BI", 0, len(body)) + body
        events = self.server.request("POST", "/process.Process/Start", framed, headers)
        if b'"exit status 0"' not in events:
            raise SystemExit(f"{script} failed: {events!r}")

    def fork(self) -> "Box":
        [fork] = self.server.post(f"{self.route}/fork", timeout=3600)
        if "sandbox" not in fork:
            raise SystemExit(f"the fork failed: {fork}")
        return Box(self.server, fork["sandbox"])

    def kill(self) -> None:
        self.server.request("DELETE", self.route)


@contextlib.contextmanager
def serve(tier: str, pool: int, config: str = "", **env: str) -> Iterator[Server]:
    command = [FLASHPAN, "serve", "--listen", "127.0.0.1:0", "--tier", tier, "--pool", str(pool)]
    with tempfile.TemporaryDirectory() as home:
        Path(home, "config.toml").write_text(config)
        command += ["--config", f"{home}/config.toml"]
        log, env = Path(home, "log"), {**os.environ, "FLASHPAN_HOME": home, "FLASHPAN_API_KEY": KEY, **env}
        with log.open("w") as file, subprocess.Popen(command, env=env, stdout=file, stderr=file) as process:
            try:
                while not (found := re.search(r"listening on http://[\d.]+:(\d+)\D", log.read_text())):
                    if process.poll() is not None:
                        raise SystemExit(log.read_text())
                    time.sleep(0.1)
                yield Server(process.pid, int(found[1]), log)
            finally:
                process.terminate()


def descendants(pid: int) -> list[int]:
    found: list[int] = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, children.read_text().split())
    return found + [below for child in found for below in descendants(child)]


def mib(text: str, *fields: str) -> float:
    """Adds up these fields of a file in `/proc`."""
    return sum(map(int, re.findall(rf"^(?:{'|'.join(fields)}):\s+(\d+)", text, re.MULTILINE))) / 1024
