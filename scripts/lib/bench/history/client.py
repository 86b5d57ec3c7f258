"""This module makes a history's calls, and checks what the server shows against the possible states."""

import collections
import contextlib
import http.client
import json
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..server import Answer, LongLivedSandbox
from .host import HistoryHost
from .model import Files, State, Status

PATHS = ("/workspace/first", "/workspace/second")
# This many sandboxes that have gone are still asked for, in case one comes back.
MAX_GONE = 4


class BrokenPromise(Exception):
    """A `BrokenPromise` is something that the server did and the model forbids."""


@dataclass
class Tracked:
    """A `Tracked` is a sandbox, with every state that agrees with what has been seen of it."""

    sandbox: LongLivedSandbox
    possible: set[State]

    def has_status(self, status: Status) -> bool:
        """Returns whether the sandbox is known to have this status."""
        return all(state.status == status for state in self.possible)

    def apply(self, event: Callable[[State], set[State]], is_certain: bool = True) -> None:
        """Follows an event. If it is not certain to have happened, the earlier states remain possible too."""
        after = {new for state in self.possible for new in event(state)}
        self.possible = after if is_certain else after | self.possible

    def observe(self, seen: object, expected: Callable[[State], object]) -> None:
        """Keeps the states in which `seen` is what was expected, and fails if there is none."""
        agreeing = {state for state in self.possible if expected(state) == seen}
        if not agreeing:
            raise BrokenPromise(f"{self.sandbox.id} shows {seen}, and should be one of {self.possible}")
        self.possible = agreeing


def content_of(version: int) -> bytes:
    """Returns the bytes of a file's version. They start with its number, and fill up to a few hundred KiB."""
    chance = random.Random(version)
    return b"%d\n" % version + chance.randbytes(chance.choice([0, 3000, 300_000]))


class HistoryClient:
    """A `HistoryClient` is the caller of one server after another, and remembers what they acknowledged."""

    def __init__(self, host: HistoryHost, seed: int) -> None:
        self.host = host
        self.chance = random.Random(seed)
        self.server = host.start()
        self.sandboxes: list[Tracked] = []
        self.gone: collections.deque[Tracked] = collections.deque(maxlen=MAX_GONE)
        self.counts: collections.Counter[str] = collections.Counter()
        self.latest_steps: collections.deque[str] = collections.deque(maxlen=40)
        # How long each kind of call last took, so that a kill can be aimed inside the next.
        self.seconds: dict[str, float] = collections.defaultdict(lambda: 0.02)
        self.kills_during: str | None = None

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Adds the latest steps and the server's log to a failure."""
        try:
            yield
        except (BrokenPromise, OSError, http.client.HTTPException) as error:
            steps = "\n".join(self.latest_steps)
            raise BrokenPromise(f"{error!r}, after:\n{steps}\n{self.server.log.read_text()}") from error

    def call(self, kind: str, method: str, path: str, body: Any = b"", headers: Any = ()) -> Answer | None:
        """Makes a call that changes something. Returns its answer, or None if a fault cut it off."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        started, answer = time.monotonic(), None
        if is_killed := self.kills_during == kind:
            with self.killing_during(kind), contextlib.suppress(OSError, http.client.HTTPException):
                answer = self.server.exchange(method, path, data, headers)
        else:
            while b"image_preparing" in (answer := self.server.exchange(method, path, data, headers)).content:
                time.sleep(0.2)
            self.seconds[kind] = time.monotonic() - started
        self.note(kind, f"{path} {dict(headers).get('E2b-Sandbox-Id', '')}: {answer and answer.status}")
        if answer is None or (self.host.is_disk_full and answer.status >= 500):
            self.counts["cut off" if is_killed else "refused"] += 1
            return None
        if answer.status >= 300:
            raise BrokenPromise(f"{method} {path} got {answer}")
        return answer

    def note(self, kind: str, details: str = "") -> None:
        """Counts a step, and keeps it for a failure's report."""
        self.counts[kind] += 1
        self.latest_steps.append(f"{kind} {details}")

    @contextlib.contextmanager
    def killing_during(self, kind: str) -> Iterator[None]:
        """Kills the server at a seeded moment during the block, or just after it."""
        self.kills_during = None
        killer = threading.Timer(self.chance.uniform(0, 1.3 * self.seconds[kind]), self.kill_now)
        killer.start()
        try:
            yield
        finally:
            killer.join()

    def kill_now(self) -> None:
        """Sends SIGKILL."""
        self.host.send_signal(signal.SIGKILL)

    def check_statuses(self) -> None:
        """Checks the status of every sandbox, and that the server lists no others."""
        for tracked in [*self.sandboxes, *self.gone]:
            tracked.observe(self.status_of(tracked), lambda state: state.status)
        self.gone += [tracked for tracked in self.sandboxes if tracked.has_status("gone")]
        self.sandboxes = [tracked for tracked in self.sandboxes if not tracked.has_status("gone")]
        listed = {about["sandboxID"] for about in self.server.exchange("GET", "/v2/sandboxes").json()}
        if listed != {tracked.sandbox.id for tracked in self.sandboxes}:
            raise BrokenPromise(f"the server lists {listed}")

    def status_of(self, tracked: Tracked) -> object:
        """Returns the status that the server gives."""
        answer = self.server.exchange("GET", tracked.sandbox.route)
        return "gone" if answer.status == 404 else answer.json().get("state", answer)

    def check_files(self, tracked: Tracked) -> Files:
        """Checks a running sandbox's files, with its original token, and returns their versions."""
        versions = []
        for path in PATHS:
            status, content = self.server.exchange(
                "GET", f"/files?path={path}", headers=tracked.sandbox.headers
            )
            number = content.partition(b"\n")[0]
            if status != 404 and not (
                status == 200 and number.isdigit() and content == content_of(int(number))
            ):
                raise BrokenPromise(
                    f"{path} of {tracked.sandbox.id} is no whole version: {status} {content[:200]!r}"
                )
            versions.append(0 if status == 404 else int(number))
        self.note("read", f"{tracked.sandbox.id}: {versions}")
        tracked.observe(tuple(versions), lambda state: state.files)
        return tuple(versions)

    def check_receipt(self, receipt: str) -> None:
        """Checks that an acknowledged run still has its receipt."""
        answer = self.server.exchange("GET", f"/receipts/{receipt}")
        if answer.status != 200 or answer.json()["outcome"]["status"] != "ok":
            raise BrokenPromise(f"the receipt {receipt} is {answer}")
