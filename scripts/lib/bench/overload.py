"""This module sends more requests than the server can take, at a steady rate, answered or not."""

import collections
import json
import re
import selectors
import socket
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .figures import Figure, Times, compare, wait_until_idle
from .server import KEY, Server, anonymous_mib, serve

BODY = json.dumps({"code": "print(1)"})
HEADERS = f"Host: a\r\nX-API-Key: {KEY}\r\nContent-Length: {len(BODY)}\r\n"
RUN = f"POST /execute HTTP/1.1\r\n{HEADERS}\r\n{BODY}".encode()
HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
LENGTH = re.compile(rb"content-length: (\d+)\r\n(?:.+\r\n)*\r\n")
SECONDS = 8
# Nothing is measured for these seconds, in which the queue fills or drains.
WARM_UP_SECONDS = 2
# The connections are used in turn. Each costs the server memory, so without a fixed number that memory would
# follow this client's worst stall.
CONNECTIONS = 800


@dataclass
class LoadPeriod:
    """A `LoadPeriod` holds the times of each kind of answer at one rate, and the server's MiB afterwards."""

    times: Times = field(default_factory=lambda: collections.defaultdict(list))
    memory: float = 0

    def goodput(self) -> float:
        """Returns the runs a second that succeeded."""
        return len(self.times["run"]) / SECONDS


class InFlight(NamedTuple):
    """An `InFlight` is a request that has been sent, with as much of its answer as has come."""

    sent_at: float
    request: bytes
    answer: bytearray


def classify(request: bytes, answer: bytearray) -> str:
    """Returns `health`, `refusal` or `run` for a whole answer, and exits if the answer is wrong."""
    if request is not HEALTH and answer[9:12] == b"429":
        return "refusal"
    kind = "health" if request is HEALTH else "run"
    if b'"status":"ok"' not in answer or (kind == "run" and rb'"1\n"' not in answer):
        raise SystemExit(f"wrong answer: {answer!r}")
    return kind


def offer_load(server: Server, rate: float) -> LoadPeriod:
    """Sends `rate` requests a second for one period.

    It uses one thread and plain sockets, since the client's own work comes out of the same cores.
    """
    period = LoadPeriod()
    selector = selectors.DefaultSelector()
    free: collections.deque[socket.socket] = collections.deque()
    busy: dict[socket.socket, InFlight] = {}

    def connect() -> None:
        free.append(socket.create_connection(("127.0.0.1", server.port)))
        selector.register(free[-1], selectors.EVENT_READ, free[-1])

    for _ in range(CONNECTIONS):
        connect()
    began = time.perf_counter()
    sent = 0
    while (now := time.perf_counter() - began) < WARM_UP_SECONDS + SECONDS or busy:
        while sent < min(now, WARM_UP_SECONDS + SECONDS) * rate:
            sent += 1
            if not free:
                connect()
            connection = free.popleft()
            request = RUN if sent % 100 else HEALTH
            busy[connection] = InFlight(time.perf_counter(), request, bytearray())
            connection.sendall(request)
        for ready, _ in selector.select(0.005):
            sent_at, request, answer = busy[ready.data]
            answer += ready.data.recv(65536)
            if not (head := LENGTH.search(answer)) or len(answer) < head.end() + int(head[1]):
                continue
            free.append(ready.data)
            del busy[ready.data]
            kind = classify(request, answer)
            if WARM_UP_SECONDS <= now < WARM_UP_SECONDS + SECONDS:
                period.times[kind].append((time.perf_counter() - sent_at) * 1000)
    period.memory = anonymous_mib(server.pid)
    for connection in free:
        connection.close()
    return period


def tenfold() -> Iterator[Figure]:
    """Measures goodput, memory, refusals and health checks at ten times the server's capacity."""
    with serve("container", 4) as server:
        # The first period only finds the capacity, and the second corrects it.
        capacity = offer_load(server, 2 * offer_load(server, 500).goodput()).goodput()
        periods: dict[float, list[LoadPeriod]] = {1: [], 1.5: [], 10: []}
        for _ in range(4):
            for load, taken in periods.items():
                wait_until_idle()
                taken.append(offer_load(server, load * capacity))
    rates = {
        f"at {load} times": statistics.median(map(LoadPeriod.goodput, taken))
        for load, taken in periods.items()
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
    first, *_, last = (period.memory for period in periods[10])
    sizes = {"after the first spell": first, "after the last": last}
    yield Figure(
        "ten times capacity, memory", last / first, "times its first", 1.1, amounts=sizes, amount_unit="MiB"
    )
    for kind in "refusal", "health":
        times = {kind: [one for period in periods[10] for one in period.times[kind]]}
        times["a run at capacity"] = [one for period in periods[1] for one in period.times["run"]]
        yield compare(f"ten times capacity, {kind}", times, "times a run at capacity", 1)
