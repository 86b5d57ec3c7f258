"""A real `flashpan serve` on loopback, and a client for it."""

import contextlib
import copy
import http.client
import json
import os
import re
import secrets
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .host import SCALE, descendants, read, survivors, wait_until
from .targets import Account

# The log of each server's process that no test has stopped or killed, and that must therefore be running.
_expected_to_run = {}


def fail_if_a_server_died():
    """Fails, once for each, if any server has ended without `Server.kill` or `Server.send_signal`."""
    dead = [process for process in list(_expected_to_run) if process.poll() is not None]
    reports = [
        f"a server died with status {one.returncode}:\n{read(_expected_to_run.pop(one))}" for one in dead
    ]
    if reports:
        raise AssertionError("\n".join(reports))


@dataclass
class Answer:
    """An HTTP response whose body is JSON."""

    status: int
    headers: http.client.HTTPMessage
    json: dict


@dataclass
class Footprint:
    """The processes, directories and cgroups that a server has made on the host."""

    processes: dict
    paths: list

    def remains(self):
        """Returns those of them that still exist."""
        mounts = read("/proc/self/mountinfo")
        return survivors(self.processes) + [
            path for path in self.paths if path.exists() or str(path) in mounts
        ]


class Server:
    """A `flashpan serve` process, and a client that has its key.

    As a context manager it stops the server, and fails if the server had died or leaves anything behind.
    A test that ends a server on purpose says so by using `kill` or `send_signal`.
    """

    def __init__(self, target, *args, account=None, name_tier=True, config="", netns=None, prefix=(), **env):
        self.tier = target.tier
        self.account = account or Account(target)
        self.owns_account = account is None
        self.log = self.account.dir / f"server-{secrets.token_hex(4)}.log"
        tier = ["--tier", target.tier] if name_tier else []
        self.netns = netns
        command = self.account.command("serve", "--listen", "127.0.0.1:0", *tier, *args, config=config)
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                netns.command(*prefix, *command) if netns else [*prefix, *command],
                env=self.account.env(**env),
                stdin=subprocess.DEVNULL,
                stderr=log,
            )
        try:
            self.port = wait_until(self._port, seconds=600)
        except BaseException:
            self.process.kill()
            raise
        _expected_to_run[self.process] = self.log
        self._footprint_at_stop = None
        self.key = env.get("FLASHPAN_API_KEY") or (self.account.home / "api-key").read_text().strip()

    def _port(self):
        assert self.process.poll() is None, self.log.read_text()
        found = re.search(
            r"listening on https?://127.0.0.1:(\d+).*curl .*\n", self.log.read_text(), re.DOTALL
        )
        return found and int(found[1])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            if self.is_alive() and self.process in _expected_to_run:
                self.send_signal(signal.SIGTERM)
            self.process.wait(60 * SCALE)
        finally:
            self.process.kill()
        fail_if_a_server_died()
        if footprint := self._footprint_at_stop:
            assert (self.process.returncode, footprint.remains()) == (0, []), self.log.read_text()
        if self.owns_account:
            self.account.close()

    def is_alive(self):
        return self.process.poll() is None

    def send_signal(self, number):
        """Ends the server on purpose. After any signal but SIGKILL it must exit with 0 and leave nothing."""
        if not self.is_alive():
            fail_if_a_server_died()
            return
        if number != signal.SIGKILL:
            self._footprint_at_stop = self.footprint()
        _expected_to_run.pop(self.process, None)
        self.process.send_signal(number)

    def stop(self):
        """Stops the server on purpose, and returns its exit code, which may be any."""
        self.send_signal(signal.SIGTERM)
        code = self.process.wait(60 * SCALE)
        footprint, self._footprint_at_stop = self._footprint_at_stop, None
        assert footprint.remains() == []
        return code

    def kill(self):
        """Kills the server on purpose. The next server on the same cache clears up what it leaves."""
        self.send_signal(signal.SIGKILL)
        self.process.wait()

    def cli(self, *args):
        """Runs a command that must succeed on the server's home, and returns its output."""
        ran = subprocess.run(
            self.account.command(*args),
            env=self.account.env(),
            capture_output=True,
            text=True,
            timeout=300 * SCALE,
        )
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    def tenant(self, *flags):
        """Creates an API key with these flags, and returns a client that uses it."""
        other = copy.copy(self)
        other.name = f"key-{secrets.token_hex(4)}"
        other.key = self.cli("key", "create", other.name, *flags).strip()
        return other

    def metrics(self):
        """Returns the text of /metrics."""
        with contextlib.closing(self.send(None, "GET", "/metrics")) as connection:
            return connection.getresponse().read().decode()

    def metric(self, name, *labels):
        """Returns the sum of the metric's series that have these labels."""
        series = re.findall(rf"^flashpan_{name}(\{{.*\}})? (\S+)$", self.metrics(), re.MULTILINE)
        return sum(float(value) for own, value in series if all(label in own for label in labels))

    def home(self):
        """Returns the home as the server sees it, which may be through a mount of its own."""
        return Path(f"/proc/{self.process.pid}/root{self.account.home}")

    def run_dir(self):
        """Returns the directory in the cache that holds this server's jails and records."""
        links = []
        for descriptor in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                links.append(os.readlink(descriptor))
        return self.account.cache / "v1/running" / re.search(r"running/(flashpan-\w+)", " ".join(links))[1]

    def cgroups(self):
        """Returns the cgroups that the server has made for its sandboxes."""
        record = json.loads(read(self.run_dir() / "cgroup.json") or "{}")
        return sorted(
            {Path(path) for group in record.values() for path in group.values() if isinstance(path, str)}
        )

    def footprint(self):
        """Returns what the server has on the host now."""
        return Footprint(descendants(self.process.pid), [self.run_dir(), *self.cgroups()])

    def send(self, body=None, method="POST", path="/execute", headers=None):
        """Sends a request and returns its connection. The key goes with it unless `headers` are given."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120 * SCALE)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        with self.netns.entered() if self.netns else contextlib.nullcontext():
            connection.connect()
        connection.request(method, path, data, {"X-API-Key": self.key} if headers is None else headers)
        return connection

    def request(self, *args, **kwargs):
        """Sends a request as `send` does, and returns the `Answer`."""
        return receive(self.send(*args, **kwargs))

    def execute(self, code, **fields):
        """Runs code with POST /execute, which must answer 200, and returns the result."""
        answer = self.request({"code": code, "timeout": 30 * SCALE, **fields})
        assert answer.status == 200, answer.json
        return answer.json

    def execute_when_ready(self, code, **fields):
        """Runs code as `execute` does, but waits while the image's pool is still starting."""
        body = {"code": code, "timeout": 30 * SCALE, **fields}
        while (answer := self.request(body)).json.get("error_code") == "image_preparing":
            time.sleep(1)
        assert answer.status == 200, answer.json
        return answer.json

    def output(self, code, **fields):
        """Returns the output of a program that must succeed."""
        result = self.execute(code, **fields)
        assert result["status"] == "ok", result
        return result["stdout"]

    def refusal(self, code="", **fields):
        """Asks for a run that should be refused, and returns the status, the error code and the message."""
        answer = self.request({"code": code, **fields})
        return answer.status, answer.json.get("error_code"), answer.json.get("message")

    def get(self, path):
        return self.request(method="GET", path=path)

    def records(self):
        """Returns the audit log's records, without a line that is still being written."""
        files = sorted((self.account.home / "audit").glob("*.jsonl"))
        return [json.loads(line) for file in files for line in file.read_bytes().split(b"\n")[:-1]]

    def bash(self, code, **fields):
        """Returns the output of a Bash script that must succeed."""
        return self.output(code, language="bash", **fields)

    @contextlib.contextmanager
    def stream(self, code, **fields):
        """Runs code and yields its events as they come. It hangs up afterwards."""
        headers = {"X-API-Key": self.key, "Accept": "application/x-ndjson"}
        body = {"code": code, "timeout": 30 * SCALE, **fields}
        with contextlib.closing(self.send(body, headers=headers)) as connection:
            with connection.getresponse() as response:
                assert (response.status, response.headers["Content-Type"]) == (200, "application/x-ndjson")
                yield map(json.loads, response)

    @contextlib.contextmanager
    def running(self, setup=""):
        """Keeps a program running once it has done `setup`, and yields the rest of its events."""
        code = f"{setup}\nprint('ready', flush=True)\nimport time\ntime.sleep({300 * SCALE})"
        with self.stream(code, timeout=300 * SCALE) as events:
            assert next(events) == {"type": "stdout", "data": "ready\n"}
            yield events


def at_once(*calls):
    """Calls each function in a thread of its own, and returns their results in order."""
    with ThreadPoolExecutor(len(calls)) as threads:
        return [future.result() for future in [threads.submit(call) for call in calls]]


def receive(connection):
    """Reads the `Answer` from a connection, and closes the connection."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Answer(response.status, response.headers, json.loads(response.read() or "null"))
