"""This module measures one key's steady load, alone and then beside another key that does its worst."""

import contextlib
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .figures import Figure, Times, compare, short_pause, timed, wait_until_idle
from .neighbour_ways import IMAGES, Ready, kernel_memory, many_images
from .server import LongLivedSandbox, Server, anonymous_mib, serve, write_small_image

ROUNDS = 25
# Only `kernel_memory` is meant to make the server short. The ample limit protects the host from the others.
SHORT_HOST_MIB = 1536
AMPLE_HOST_MIB = 6144

# It needs a pipe of the usual size, an inotify watch and about 50 ms of CPU.
PROGRAM = """
import ctypes, fcntl, os
libc = ctypes.CDLL(None)
watch = libc.inotify_add_watch(libc.inotify_init(), b'.', 2)
print(fcntl.fcntl(os.pipe()[0], fcntl.F_GETPIPE_SZ), watch, sum(number % 7 for number in range(700_000)))
"""
PROGRAM_OUTPUT = "65536 1 2100000\n"
# This is the largest single process that the steady key has, so a careless eviction would choose its sandbox.
RESIDENT = (
    "python3 -c \"import time; held = b'x' * (60 << 20); time.sleep(900)\" >/dev/null 2>&1 & echo $! >pid"
)


class SteadyLoad:
    """A `SteadyLoad` is one key's requests, one at a time, with a list of the answers that were not right."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.wrong: list[str] = []
        self.resident = server.create_sandbox()
        self.resident.run(RESIDENT)

    def execute(self, code: str, expected: str) -> None:
        """Runs code with a timeout of 3 s, and checks its output."""
        answer = self.server.exchange("POST", "/execute", json.dumps({"code": code, "timeout": 3}).encode())
        if answer.status != 200 or (answer.json()["status"], answer.json()["stdout"]) != ("ok", expected):
            self.wrong.append(repr(answer)[:300])

    def use_sandbox(self, sandbox: LongLivedSandbox | None = None) -> None:
        """Checks the process in the given sandbox, or else creates one, runs a command in it and kills it."""
        try:
            if sandbox:
                sandbox.run("kill -0 $(cat pid)")
            else:
                sandbox = self.server.create_sandbox(memoryMB=64)
                sandbox.run("true")
                sandbox.kill()
        except SystemExit as failure:
            self.wrong.append(str(failure)[:300])

    def measure(self) -> Times:
        """Times each kind of request in turn."""
        kinds: dict[str, Callable[[], None]] = {
            "the program": lambda: self.execute(PROGRAM, PROGRAM_OUTPUT),
            "print(1)": lambda: self.execute("print(1)", "1\n"),
            "a new sandbox": self.use_sandbox,
        }
        times: Times = {kind: [] for kind in kinds}
        for _ in range(ROUNDS):
            for kind, request in kinds.items():
                short_pause()
                times[kind].append(timed(request))
        self.use_sandbox(self.resident)
        return times


@contextlib.contextmanager
def memory_limit(mib: int) -> Iterator[list[str]]:
    """Makes a cgroup with this much memory, and yields a prefix for a command that is to run in it."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if "memory" in own:
        parent, limit = Path("/sys/fs/cgroup/memory" + own["memory"]), "memory.limit_in_bytes"
    else:
        # On cgroup v2 a group that has processes, as this one has, can give its children no limits.
        parent, limit = Path("/sys/fs/cgroup" + str(Path(own[""]).parent)), "memory.max"
    group = Path(tempfile.mkdtemp(prefix="bench-", dir=parent))
    try:
        (group / limit).write_text(str(mib << 20))
        yield ["sh", "-ec", 'echo 0 >"$0"/cgroup.procs; exec "$@"', str(group)]
    finally:
        time.sleep(0.5)
        group.rmdir()


@contextlib.contextmanager
def small_images(server: Server, names: list[str]) -> Iterator[None]:
    """Adds images for the length of the block."""
    for name in names:
        write_small_image(path := server.log.parent / "image.tar")
        server.cli("image", "import", str(path), "--name", name)
    try:
        yield
    finally:
        server.cli("image", "remove", *names)


@contextlib.contextmanager
def doing_its_worst(way: Callable[[Server, Ready], None], server: Server) -> Iterator[str]:
    """Runs a way in another process, so that it does not slow this one's client, and yields its words."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=way, args=[server, sender.send])
    process.start()
    sender.close()
    try:
        yield receiver.recv()
    finally:
        process.terminate()
        process.join()
        for about in server.exchange("GET", "/v2/sandboxes").json():
            server.exchange("DELETE", f"/sandboxes/{about['sandboxID']}")


def measurement(way: Callable[[Server, Ready], None]) -> Callable[[], Iterator[Figure]]:
    """Returns the measurement of one way, which has the way's name."""

    def measure() -> Iterator[Figure]:
        with (
            memory_limit(SHORT_HOST_MIB if way is kernel_memory else AMPLE_HOST_MIB) as prefix,
            serve("container", 4, prefix=prefix) as server,
            small_images(server, IMAGES if way is many_images else IMAGES[:1]),
        ):
            steady = SteadyLoad(server.with_new_key("steady"))
            wait_until_idle()
            alone = steady.measure()
            with doing_its_worst(way, server.with_new_key("worst")) as words:
                beside = steady.measure()
                server_mib = anonymous_mib(server.pid)
            steady.server.exchange("DELETE", steady.resident.route)
        name = f"beside {way.__name__.replace('_', ' ')}"
        times = {"beside": beside["the program"], "alone": alone["the program"]}
        figure = compare(name, times, "times alone", 2.5)
        figure.amounts = {
            kind: statistics.median(beside[kind]) / statistics.median(alone[kind]) for kind in alone
        }
        figure.amount_unit = "p50, times alone"
        figure.note = f"{words}; the server holds {server_mib:.0f} MiB"
        yield figure
        yield Figure(f"{name}, wrong", len(steady.wrong), "answers", 0, note="".join(steady.wrong[:1]))

    measure.__name__ = way.__name__
    return measure
