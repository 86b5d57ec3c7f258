"""More requests than the server can take, sent at a steady rate whether or not they are answered."""

import collections
import json
import re
import selectors
import socket
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .figures import Figure, Times, compare, settle
from .server import KEY, Server, mib, serve

BODY = json.dumps({"code": "print(1)"})
HEADERS = f"Host: a\r\nX-API-Key: {KEY}\r\nContent-Length: {len(BODY)}\r\n"
RUN = f"POST /execute HTTP/1.1\r\n{HEADERS}\r\n{BODY}".encode()
HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
LENGTH = re.compile(rb"content-length: (\d+)\r\n(?:.+\r\n)*\r\n")
SECONDS = 8
# Until the queue is full, or has drained.
WARM_UP = 2
# Used in turn. Each costs the server memory, which would otherwise follow this client's worst stall.
CONNECTIONS = 800


@dataclass
class Spell:
    times: Times = field(default_factory=lambda: collections.defaultdict(list))
    memory: float = 0

    def goodput(self) -> float:
        return len(self.times["run"]) / SECONDS


def offer(server: Server, rate: float) -> Spell:
    """One thread and plain sockets, since the client's own work comes out of the same cores."""
    spell, selector = Spell(), selectors.DefaultSelector()
    free: collections.deque[socket.socket] = collections.deque()
    busy: dict[socket.socket, tuple[float, bytes, bytearray]] = {}

    def connect() -> None:
        free.append(socket.create_connection(("127.0.0.1", server.port)))
        selector.register(free[-1], selectors.EVENT_READ, free[-1])

    for _ in range(CONNECTIONS):
        connect()
    began, sent = time.perf_counter(), 0
    while (now := time.perf_counter() - began) < WARM_UP + SECONDS or busy:
        while sent < min(now, WARM_UP + SECONDS) * rate:
            sent += 1
            if not free:
                connect()
            connection, request = free.popleft(), RUN if sent % 100 else HEALTH
            busy[connection] = (time.perf_counter(), request, bytearray())
            connection.sendall(request)
        for ready, _ in selector.select(0.005):
            asked, request, answer = busy[ready.data]
            answer += ready.data.recv(65536)
            if not (head := LENGTH.search(answer)) or len(answer) < head.end() + int(head[1]):
                continue
            free.append(ready.data)
            del busy[ready.data]
            kind = "health" if request is HEALTH else "refusal" if answer[9:12] == b"429" else "run"
            if kind != "refusal" and (
                b'"status":"ok"' not in answer or (kind == "run" and rb'"1\n"' not in answer)
            ):
                raise SystemExit(f"wrong answer: {answer!r}")
            if WARM_UP <= now < WARM_UP + SECONDS:
                spell.times[kind].append((time.perf_counter() - asked) * 1000)
    spell.memory = mib(Path(f"/proc/{server.pid}/status").read_text(), "RssAnon")
    for connection in free:
        connection.close()
    return spell


def tenfold() -> Iterator[Figure]:
    with serve("container", 4) as server:
        # The first spell only finds the capacity, and the second corrects it.
        capacity = offer(server, 2 * offer(server, 500).goodput()).goodput()
        spells: dict[float, list[Spell]] = {1: [], 1.5: [], 10: []}
        for _ in range(4):
            for load, taken in spells.items():
                settle()
                taken.append(offer(server, load * capacity))
    rates = {
        f"at {load} times": statistics.median(map(Spell.goodput, taken)) for load, taken in spells.items()
    }
    share = rates["at 10 times"] / max(rates.values())
    yield Figure(
        "ten times capacity, goodput",
        share,
        "of its peak",
        at_least=0.85,
        amounts=rates,
        amount_unit="runs/s",
    )
    first, *_, last = (spell.memory for spell in spells[10])
    sizes = {"after the first spell": first, "after the last": last}
    yield Figure(
        "ten times capacity, memory", last / first, "times its first", 1.1, amounts=sizes, amount_unit="MiB"
    )
    for kind in "refusal", "health":
        times = {kind: [one for spell in spells[10] for one in spell.times[kind]]}
        times["a run at capacity"] = [one for spell in spells[1] for one in spell.times["run"]]
        yield compare(f"ten times capacity, {kind}", times, "times a run at capacity", 1)
