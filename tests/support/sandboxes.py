"""A plain client for long-lived sandboxes. The official ones take too long to load under emulation."""

import base64
import contextlib
import json
import struct
import urllib.parse
from dataclasses import dataclass

from .host import SCALE


@dataclass
class Ran:
    """How a command ended. `error` is the protocol's, if the stream ended with one."""

    stdout: str = ""
    stderr: str = ""
    code: int | None = None
    error: dict | None = None


def messages(response):
    """Yields the messages of a Connect stream."""
    while header := response.read(5):
        yield json.loads(response.read(struct.unpack(">BI", header)[1]))


def finish(events):
    """Reads a command's events to their end, and returns how it ended."""
    ran = Ran()
    for message in events:
        event = message.get("event", {})
        for name, data in event.get("data", {}).items():
            name = "stderr" if name == "stderr" else "stdout"
            setattr(ran, name, getattr(ran, name) + base64.b64decode(data).decode())
        ran.code = event.get("end", {}).get("exitCode", ran.code)
        ran.error = message.get("error")
    return ran


class Box:
    """A long-lived sandbox, which is new unless `about` describes one. Its `with` block deletes it."""

    def __init__(self, server, about=None, **fields):
        if about is None:
            answer = server.request({"timeout": 300 * SCALE, **fields}, path="/v2/sandboxes")
            assert answer.status == 201, answer.json
            about = answer.json
        self.server = server
        self.about = about
        self.id = about["sandboxID"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.control("", method="DELETE")

    def control(self, route, method="POST", **fields):
        """Sends a request to /sandboxes/ID followed by `route`, and returns the answer."""
        return self.server.request(fields, method=method, path=f"/sandboxes/{self.id}{route}")

    def info(self):
        return self.server.get(f"/sandboxes/{self.id}").json

    def pause(self, **fields):
        answer = self.control("/pause", **fields)
        assert answer.status == 204, answer.json

    def resume(self, **fields):
        """Resumes the sandbox, and returns whether its memory was kept."""
        answer = self.control("/connect", timeout=300 * SCALE, **fields)
        assert answer.status in (200, 201), answer.json
        return answer.json["memoryKept"]

    def fork(self, **fields):
        """Returns the copies that one request to fork makes."""
        answer = self.control("/fork", timeout=300 * SCALE, **fields)
        assert answer.status == 201 and all("sandbox" in fork for fork in answer.json), answer.json
        return [Box(self.server, fork["sandbox"]) for fork in answer.json]

    def headers(self, port=49983, **more):
        """Returns the headers that route a request to a port of the sandbox. The default is envd's."""
        token = {"X-Access-Token": self.about["envdAccessToken"]}
        return {"E2b-Sandbox-Id": self.id, "E2b-Sandbox-Port": port, **token, **more}

    @contextlib.contextmanager
    def open(self, path, body=None, method="POST", port=49983, **more):
        """Sends a request to a port of the sandbox, and yields the response."""
        with contextlib.closing(
            self.server.send(body, method, path, self.headers(port, **more))
        ) as connection:
            with connection.getresponse() as response:
                yield response

    def call(self, method, **fields):
        """Calls a method of envd's process or file service that has a single answer."""
        service = (
            "process.Process" if method in ("List", "SendInput", "SendSignal") else "filesystem.Filesystem"
        )
        headers = self.headers(**{"Content-Type": "application/json"})
        return self.server.request(fields, path=f"/{service}/{method}", headers=headers)

    @contextlib.contextmanager
    def stream(self, method, message, user=None, seconds=0):
        """Calls a streaming method of envd's process service, and yields its messages."""
        body = json.dumps(message).encode()
        headers = {"Content-Type": "application/connect+json", "Connect-Timeout-Ms": int(seconds * 1000)}
        if user:
            headers["Authorization"] = "Basic " + base64.b64encode(f"{user}:".encode()).decode()
        with self.open(
            f"/process.Process/{method}", struct.pack(">BI", 0, len(body)) + body, **headers
        ) as response:
            assert response.status == 200, response.read()
            yield messages(response)

    def start(self, text, cwd=None, **options):
        """Starts a Bash script. The result is a context manager that yields its events."""
        return self.stream(
            "Start", {"process": {"cmd": "/bin/bash", "args": ["-c", text], "cwd": cwd}}, **options
        )

    def background(self, text):
        """Starts a Bash script whose output nobody reads, and returns its pid."""
        with self.start(text) as events:
            return next(events)["event"]["start"]["pid"]

    def run(self, text, **options):
        """Runs a Bash script, and returns how it ended."""
        with self.start(text, **options) as events:
            return finish(events)

    def sh(self, text, **options):
        """Returns the output of a Bash script that must succeed."""
        ran = self.run(text, **options)
        assert ran.code == 0, ran
        return ran.stdout

    def transfer(self, path, content=None, **headers):
        """Reads the file, or writes it if there is content. Returns the status and the body."""
        route = "/files?" + urllib.parse.urlencode({"path": path})
        with self.open(route, content, "GET" if content is None else "POST", **headers) as response:
            return response.status, response.read()

    def cell(self, code, **fields):
        """Runs code in the interpreter, and returns the last event of each type."""
        with self.open("/execute", {"code": code, **fields}, port=49999) as response:
            events = [json.loads(line) for line in response]
        assert events[-1] == {"type": "end_of_execution"}, events
        return {event["type"]: event for event in events}

    def value(self, code, **fields):
        """Returns the text of the value of code that must succeed in the interpreter."""
        events = self.cell(code, **fields)
        assert "error" not in events, events
        return events.get("result", {}).get("text")
