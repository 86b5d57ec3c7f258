"""Debian's `docker-registry` on loopback, and a reverse proxy for it that misbehaves on request."""

import base64
import contextlib
import http.client
import http.server
import json
import socket
import subprocess
import threading

from .host import wait_until
from .tools import find_program

USER = "tester"
PASSWORD = "open sesame"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


class Registry:
    """A registry that stores its images in `directory`, and requires `USER` and `PASSWORD`."""

    def __init__(self, directory):
        with socket.create_server(("127.0.0.1", 0)) as vacant:
            self.port = vacant.getsockname()[1]
        self.host = f"127.0.0.1:{self.port}"
        subprocess.run(
            ["htpasswd", "-bBc", directory / "users", USER, PASSWORD], check=True, capture_output=True
        )
        config = {
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": str(directory)}},
            "http": {"addr": self.host},
            "auth": {"htpasswd": {"realm": "test", "path": str(directory / "users")}},
        }
        (directory / "config.yml").write_text(json.dumps(config))
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(
            [find_program("docker-registry"), "serve", directory / "config.yml"], env={}, **quiet
        )
        wait_until(self._is_up)

    def _is_up(self):
        with contextlib.suppress(ConnectionError):
            return self.call("GET", "/v2/")[0] == 200

    def close(self):
        self.process.kill()
        self.process.wait()

    def call(self, method, path, body=None, **headers):
        """Sends a request with the credentials, and returns the status, the headers and the body."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, path, body, {"Authorization": f"Basic {BASIC}", **headers})
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def push(self, repository, blobs, top):
        """Pushes the blobs, and tags `top` as latest. Parts must come before what refers to them."""
        for digest, data in blobs.items():
            if b'"schemaVersion"' in data[:20]:
                kind = {"Content-Type": json.loads(data)["mediaType"]}
                name = "latest" if digest == top["digest"] else digest
                answer = self.call("PUT", f"/v2/{repository}/manifests/{name}", data, **kind)
            else:
                place = self.call("POST", f"/v2/{repository}/blobs/uploads/")[1]["Location"]
                answer = self.call("PUT", f"{place.partition(self.host)[2]}&digest={digest}", data)
            assert answer[0] == 201, answer


class Relay(http.server.BaseHTTPRequestHandler):
    """The handler of `front`: it passes a request on to the registry, and lets `tamper` change the answer."""

    def do_GET(self):
        front = self.server
        front.seen.append((self.path, self.headers))
        passed = {name: self.headers[name] for name in ("Accept", "Range") if name in self.headers}
        status, headers, body = front.registry.call("GET", self.path, **passed)
        answer = {"status": status, "body": body, "headers": {"Content-Type": headers["Content-Type"] or ""}}
        answer.update(front.tamper(self, body) or {})
        self.send_response(answer["status"])
        for name, value in {"Content-Length": len(answer["body"]), **answer["headers"]}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer["body"])

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def front(registry, tamper=lambda request, body: None, tls=None):
    """Yields a reverse proxy for the registry, which needs no credentials.

    `tamper` may return another `status`, `body` or `headers`. The proxy's `seen` lists the requests.
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        server.registry = registry
        server.tamper = tamper
        server.seen = []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
