"""A small world for the proxy's tests: two network namespaces, joined to each other and to nothing else.

Flashpan runs in `host`. The servers and the resolver that it can reach are in `outside`.
"""

import contextlib
import ctypes
import gzip
import http.server
import io
import ipaddress
import json
import os
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
import zipfile

CLONE_NEWNET = 0x40000000
libc = ctypes.CDLL(None, use_errno=True)

# The ranges set aside for documentation count as public, and lead nowhere.
HOST = "192.0.2.1"
PUBLIC = "192.0.2.10"
PUBLIC_6 = "2001:db8::10"
PRIVATE = "10.77.0.10"
LISTED = "10.77.0.20"
PRIVATE_6 = "fd77::10"
NAMES = {
    **dict.fromkeys(
        ["web.test", "a.web.test", "other.test", "api.test", "plain.test", "impostor.test"], PUBLIC
    ),
    "six.test": PUBLIC_6,
    "inner.test": PRIVATE,
    "inner6.test": PRIVATE_6,
    "listed.test": LISTED,
    "self.test": HOST,
    "loop.test": "127.0.0.1",
}
GREETER = 2525
SINK = 2526


class Namespace:
    """A new network namespace, which lasts while its `file` is open."""

    def __init__(self):
        with self.entered(new=True):
            self.file = open("/proc/thread-self/ns/net")
        self.path = f"/proc/{os.getpid()}/fd/{self.file.fileno()}"
        self.binds = {}

    @contextlib.contextmanager
    def entered(self, new=False):
        """Moves this thread alone into the namespace. Sockets made meanwhile stay there."""
        with open("/proc/thread-self/ns/net") as home:
            assert (libc.unshare(CLONE_NEWNET) if new else libc.setns(self.file.fileno(), CLONE_NEWNET)) == 0
            try:
                yield
            finally:
                assert libc.setns(home.fileno(), CLONE_NEWNET) == 0

    def command(self, *args):
        """Returns a command that runs in the namespace, with the files in `binds` mounted."""
        binds = "".join(f"mount --bind {source} {target}; " for target, source in self.binds.items())
        return [
            "nsenter",
            f"--net={self.path}",
            "unshare",
            "--mount",
            "sh",
            "-ec",
            f'{binds}exec "$@"',
            "sh",
            *args,
        ]

    def configure(self, *lines):
        """Runs these `ip` commands in the namespace."""
        with self.entered():
            subprocess.run(["ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)


def wheel():
    """Returns a Python wheel, for pip to install through the proxy."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("canary.py", "print('installed')")
        files.writestr("canary-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: canary\nVersion: 1\n")
        files.writestr(
            "canary-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        files.writestr("canary-1.dist-info/RECORD", "")
    return archive.getvalue()


class Site(http.server.BaseHTTPRequestHandler):
    """A web site that records its requests, and whose paths each answer in one way that a test needs."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.world.requests.append((self.path, self.headers))
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key = self.headers.get("Authorization", "")
        if self.path == "/never":
            self.rfile.read()
            return
        if self.path == "/upgrade":
            self.wfile.write(b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n")
            self.wfile.write(self.rfile.readline())
            self.close_connection = True
            return
        body = {
            "/big": bytes(3_000_000),
            "/echo": json.dumps({"key": key, "sent": len(sent)}).encode(),
            "/gzip": gzip.compress(key.encode()),
            "/simple/canary/": b'<a href="/canary-1-py3-none-any.whl">canary</a>',
            "/canary-1-py3-none-any.whl": wheel(),
        }.get(self.path, b"hello\n")
        self.send_response(200)
        headers = {"Content-Length": len(body), "Content-Type": "text/html", "X-Echo": key}
        for name, value in {
            **headers,
            **({"Content-Encoding": "gzip"} if self.path == "/gzip" else {}),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_TRACE = do_GET

    def log_message(self, *_):
        pass


class Greeter(socketserver.StreamRequestHandler):
    """A server that speaks first, as SMTP does, and then echoes one line."""

    def handle(self):
        self.wfile.write(b"220 ready\n")
        self.wfile.write(self.rfile.readline())


class Sink(socketserver.StreamRequestHandler):
    """A server that records how many bytes each connection sent."""

    def handle(self):
        self.server.world.received.append(len(self.rfile.read()))


class Resolver(socketserver.BaseRequestHandler):
    """A DNS server that answers from `NAMES`, and records the lookups."""

    def handle(self):
        query, reply = self.request
        labels = []
        end = 12
        while length := query[end]:
            labels.append(query[end + 1 : end + 1 + length].decode())
            end += 1 + length
        name = ".".join(labels)
        kind = query[end + 2]
        self.server.world.lookups.append(name)
        address = ipaddress.ip_address(NAMES[name]).packed if name in NAMES else b""
        fits = len(address) == {1: 4, 28: 16}.get(kind)
        head = (
            query[:2] + struct.pack("!5H", 0x8180 if address else 0x8183, 1, fits, 0, 0) + query[12 : end + 5]
        )
        reply.sendto(
            head + fits * (struct.pack("!3HIH", 0xC00C, kind, 1, 0, len(address)) + address),
            self.client_address,
        )


class Listener(socketserver.ThreadingTCPServer):
    """A TCP server for both IPv4 and IPv6."""

    address_family = socket.AF_INET6
    daemon_threads = True
    request_queue_size = 64

    def handle_error(self, *_):
        """Prints nothing, since many tests cut a connection short."""


class World:
    """The two namespaces with their servers, and what those servers have seen."""

    def __init__(self, directory):
        self.requests = []
        self.lookups = []
        self.received = []
        self.host = Namespace()
        self.outside = Namespace()
        link = ["link set lo up", "link set eth0 up"]
        self.host.configure(
            f"link add eth0 type veth peer eth0 netns {self.outside.path}",
            *link,
            *addresses(HOST, "10.77.0.1", "2001:db8::1", "fd77::1"),
        )
        self.outside.configure(*link, *addresses(PUBLIC, PRIVATE, LISTED, PUBLIC_6, PRIVATE_6))
        for name, text in {"resolv.conf": f"nameserver {PUBLIC}\n", "hosts": ""}.items():
            (directory / name).write_text(text)
            self.host.binds[f"/etc/{name}"] = directory / name

        with self.outside.entered():
            self.servers = [
                Listener(("::", port), handler)
                for port, handler in [(443, Site), (80, Site), (GREETER, Greeter), (SINK, Sink)]
            ]
            self.servers.append(socketserver.UDPServer((PUBLIC, 53), Resolver))
        with self.host.entered():
            self.servers.append(Listener(("::", 80), Site))
        self.authority, tls = certify(directory)
        self.servers[0].socket = tls.wrap_socket(self.servers[0].socket, True, do_handshake_on_connect=False)
        for server in self.servers:
            server.world = self
            threading.Thread(target=server.serve_forever, daemon=True).start()

    def close(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()
        self.host.file.close()
        self.outside.file.close()

    def fetch_unsandboxed(self, url):
        """Returns what curl gets from the URL in Flashpan's namespace, outside any sandbox."""
        command = self.host.command("curl", "-sSg", "--noproxy", "*", "--cacert", self.authority, url)
        return subprocess.run(command, capture_output=True, text=True).stdout


def addresses(*each):
    """Returns the `ip` commands that give eth0 these addresses."""
    return [
        f"address add {one}/64 dev eth0 nodad" if ":" in one else f"address add {one}/24 dev eth0"
        for one in each
    ]


def certify(directory, *more):
    """Returns the file of an authority, and a server's context for every name but `impostor.test`."""

    def make(name, *more):
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name}", "-days", "2"]
        command = [
            "openssl",
            "req",
            "-x509",
            "-nodes",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
        ]
        subprocess.run([*command, *files, *more], cwd=directory, check=True, capture_output=True)

    make("authority", "-addext", "keyUsage=critical,keyCertSign")
    names = ",".join([*more, *(f"DNS:{name}" for name in NAMES if name != "impostor.test")])
    issuer = ["-CA", "authority.pem", "-CAkey", "authority.key"]
    make("site", *issuer, "-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:false")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "site.pem", directory / "site.key")
    return directory / "authority.pem", context
