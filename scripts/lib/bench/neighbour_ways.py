"""This module has the ways in which one key does its worst, within its default limits.

Each way runs in a process of its own until that process is ended. It calls `ready` once it is in full
effect, with words that show what it holds.
"""

import collections
import contextlib
import itertools
import json
import socket
import struct
import threading
import time
from collections.abc import Callable

from .server import LongLivedSandbox, Server

Ready = Callable[[str], None]

# The operator adds this many images for `many_images`, which is more than there are pools.
IMAGES = [f"neighbour-{number}" for number in range(20)]
# Every program here ends by itself after this long.
SECONDS = 120

FILL_QUOTAS = """
import ctypes, os, resource, time
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
libc = ctypes.CDLL(None)
os.mkdir('watched')
for number in range(4000):
    open(f'watched/{number}', 'w').close()
for _ in range(64):
    watcher = libc.inotify_init()
    all(libc.inotify_add_watch(watcher, b'watched/%d' % number, 2) >= 0 for number in range(4000))
try:
    for _ in range(2000):
        os.pipe()
except OSError:
    pass
"""
FILL_SOCKETS = """
import resource, socket, time
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
pairs = [socket.socketpair() for _ in range(480)]
for end in (end for pair in pairs for end in pair):
    end.send(bytes(200_000), socket.MSG_DONTWAIT)
"""


def send_and_hold(server: Server, path: str, body: bytes, headers: dict[str, str]) -> socket.socket:
    """Sends a request, or as much of it as the server takes within a moment, and never reads the answer."""
    fields = {"Host": "a", "X-API-Key": server.key, "Content-Length": str(len(body)), **headers}
    head = f"POST {path} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=0.05)
    with contextlib.suppress(OSError):
        connection.sendall(head.encode() + b"\r\n" + body)
    return connection


def hold(ready: Ready, connections: list[socket.socket]) -> None:
    """Reports how the connections have been answered so far, and keeps them open."""
    statuses: collections.Counter[str] = collections.Counter()
    for connection in connections:
        connection.setblocking(False)
        try:
            statuses[connection.recv(12, socket.MSG_PEEK)[9:].decode() or "closed"] += 1
        except OSError as error:
            statuses["unanswered" if isinstance(error, BlockingIOError) else "closed"] += 1
    ready(f"its {len(connections)} requests: {dict(statuses)}")
    time.sleep(SECONDS)


def leave_running(sandbox: LongLivedSandbox, code: str) -> None:
    """Starts Python code that keeps what it holds afterwards, and waits until it has run or died."""
    program = f"{code}\nopen('done', 'w')\ntime.sleep({SECONDS})"
    sandbox.run(f"cat >hold.py <<'END'\n{program}\nEND\npython3 hold.py >/dev/null 2>&1 &")
    sandbox.run("for _ in $(seq 200); do [ -e done ] && exit 0; sleep 0.05; done; exit 1")


def unfinished_messages(server: Server, ready: Ready) -> None:
    """Opens 450 streams of input, and stops each 3 MiB into a message of 4 MiB."""
    size = 4 << 20
    headers = {**server.create_sandbox().headers, "Content-Type": "application/connect+json"}
    headers["Content-Length"] = str(5 + size)
    part = struct.pack(">BI", 0, size) + b" " * (3 << 20)
    hold(ready, [send_and_hold(server, "/process.Process/StreamInput", part, headers) for _ in range(450)])


def unread_answers(server: Server, ready: Ready) -> None:
    """Asks for 120 answers of 15 MB, and reads none."""
    body = json.dumps({"code": "print('x' * 15_000_000)"}).encode()
    connections = [send_and_hold(server, "/execute", body, {}) for _ in range(120)]
    time.sleep(6)
    hold(ready, connections)


def spinning_sandboxes(server: Server, ready: Ready) -> None:
    """Keeps 24 long-lived sandboxes spinning."""
    for sandbox in [server.create_sandbox() for _ in range(24)]:
        sandbox.run(f"timeout {SECONDS} sh -c 'while :; do :; done' >/dev/null 2>&1 &")
    ready("24 sandboxes spin")
    time.sleep(SECONDS)


def every_slot(server: Server, ready: Ready) -> None:
    """Fills every slot and the whole queue with programs that spin until their timeout."""
    body = json.dumps({"code": "while True: pass", "timeout": SECONDS}).encode()
    connections = [send_and_hold(server, "/execute", body, {}) for _ in range(400)]
    time.sleep(1)
    hold(ready, connections)


def pipes_and_watches(server: Server, ready: Ready) -> None:
    """Takes all the pipes and inotify watches that four sandboxes can get."""
    for _ in range(4):
        leave_running(server.create_sandbox(), FILL_QUOTAS)
    ready("4 sandboxes hold all the pipes and watches that they could get")
    time.sleep(SECONDS)


def kernel_memory(server: Server, ready: Ready) -> None:
    """Fills socket buffers in ten sandboxes, which together want more memory than the server has."""
    filled = 0
    for sandbox in [server.create_sandbox() for _ in range(10)]:
        # The server may take this one away meanwhile.
        with contextlib.suppress(SystemExit):
            leave_running(sandbox, FILL_SOCKETS)
            filled += 1
    stored = server.log.read_text().count("is being stored")
    ready(
        f"{filled} sandboxes filled 183 MiB of socket buffers each, and the server stored one {stored} times"
    )
    time.sleep(SECONDS)


def paused_sandboxes(server: Server, ready: Ready) -> None:
    """Pauses 140 containers, which is more than the server has running places, and snapshots each."""
    for _ in range(140):
        sandbox = server.create_sandbox(templateID=IMAGES[0])
        server.post(f"{sandbox.route}/snapshots")
        server.request("POST", f"{sandbox.route}/pause", b"{}")
    ready("140 sandboxes are paused, and 140 snapshots stored")
    time.sleep(SECONDS)


def made_up_signatures(server: Server, ready: Ready) -> None:
    """Keeps 60 sandboxes, and sends 1,000 made-up signed URLs a second."""
    for _ in range(60):
        server.create_sandbox(templateID=IMAGES[0])
    stranger = Server(server.pid, server.port, server.log, key="")
    started, statuses = time.monotonic(), collections.Counter[int]()
    for number in range(SECONDS * 1000):
        time.sleep(max(0, started + number / 1000 - time.monotonic()))
        try:
            statuses[stranger.exchange("GET", f"/files?path=/a&signature=v1_{number}").status] += 1
        except OSError:
            stranger.connection.close()
        if number == 500:
            ready(f"its first requests: {dict(statuses)}")


def many_images(server: Server, ready: Ready) -> None:
    """Runs programs on 20 images in turn, from four connections."""
    statuses = collections.Counter[int]()

    def cycle(first: int) -> None:
        client = server.with_new_connection()
        for image in itertools.islice(itertools.cycle(IMAGES), first, None):
            body = json.dumps({"code": "echo 1", "language": "sh", "image": image}).encode()
            statuses[client.exchange("POST", "/execute", body).status] += 1

    for first in range(0, len(IMAGES), 5):
        threading.Thread(target=cycle, args=[first], daemon=True).start()
    time.sleep(3)
    ready(f"its first requests: {dict(statuses)}")
    time.sleep(SECONDS)


WAYS: list[Callable[[Server, Ready], None]] = [
    unfinished_messages,
    unread_answers,
    spinning_sandboxes,
    every_slot,
    pipes_and_watches,
    kernel_memory,
    paused_sandboxes,
    made_up_signatures,
    many_images,
]
