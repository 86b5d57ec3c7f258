"""This module measures single runs on the `container` tier."""

import base64
import contextlib
import functools
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import peers
from .figures import Figure, Times, compare, short_pause, time_in_turns, timed, wait_until_idle
from .server import FLASHPAN, serve

# This program does arithmetic and scattered writes over 16 MiB, for about a second.
CPU_BOUND_PROGRAM = """#include <stdio.h>
static unsigned table[1 << 22];
int main(void) {
    unsigned long x = 1;
    for (long i = 0; i < 400000000; i++) {
        x ^= x << 13, x ^= x >> 7, x ^= x << 17;
        if (i % 64 == 0) table[x % (1 << 22)]++;
    }
    printf("%d\\n", x + table[x % (1 << 22)] != 0);
}"""


def pooled() -> Iterator[Figure]:
    """Measures a run from a full pool against unsandboxed Python."""
    with serve("container", 4) as server:
        times = time_in_turns(
            {"Flashpan": server.make_runner(), "no sandbox": peers.unsandboxed}, 300, short_pause
        )
    yield compare("container, pooled print(1)", times, "times unsandboxed Python", 0.4)


def sustained() -> Iterator[Figure]:
    """Measures the rate of runs under constant load against other sandboxes."""
    clients = 2 * len(os.sched_getaffinity(0))

    def load(callers: list[Callable[[], None]], times: list[float]) -> float:
        """Returns the runs a second over three seconds of clients that never pause, and adds to `times`."""

        def client(call: Callable[[], None]) -> list[float]:
            taken = []
            while time.perf_counter() < started + 3:
                taken.append(timed(call))
            return taken

        wait_until_idle()
        with ThreadPoolExecutor(clients) as threads:
            started = time.perf_counter()
            fresh = [one for taken in threads.map(client, callers) for one in taken]
        times += fresh
        return len(fresh) / (time.perf_counter() - started)

    with serve("container", clients) as server, peers.runtimes() as runtimes:
        others = {"no sandbox": peers.unsandboxed, "bubblewrap": peers.bubblewrap, **runtimes}
        sides = {"Flashpan": [server.make_runner() for _ in range(clients)]}
        sides |= {name: [call] * clients for name, call in others.items()}
        times: Times = {side: [] for side in sides}
        rounds = [{side: load(callers, times[side]) for side, callers in sides.items()} for _ in range(5)]
    rates = {side: statistics.median(one[side] for one in rounds) for side in sides}
    yield Figure(
        "container, sustained",
        rates["Flashpan"] / rates["bubblewrap"],
        "times bubblewrap's rate",
        at_least=2.5,
        amounts=rates,
        amount_unit="runs/s",
        note=f"{clients} clients" + ("" if runtimes else "; runc and gVisor are measured only as root"),
    ).with_times(times)


def cpu() -> Iterator[Figure]:
    """Measures a CPU-bound program in a sandbox against the same program outside."""
    with tempfile.TemporaryDirectory() as folder, serve("container", 4) as server:
        program = Path(folder, "spin")
        subprocess.run(
            ["gcc", "-O2", "-static", "-s", "-xc", "-o", program, "-"],
            input=CPU_BOUND_PROGRAM.encode(),
            check=True,
        )
        file = {
            "path": "spin",
            "content": base64.b64encode(program.read_bytes()).decode(),
            "encoding": "base64",
        }
        sides: dict[str, Callable[[], None]] = {
            "Flashpan": server.make_runner(language="sh", code="exec ./spin", files=[file]),
            "no sandbox": functools.partial(peers.run, [str(program)]),
        }
        yield compare(
            "container, a CPU-bound program", time_in_turns(sides, 25, short_pause), "times unsandboxed", 1.03
        )


def receipts() -> Iterator[Figure]:
    """Measures what writing a receipt adds to a run."""
    times: Times = {"with": [], "without": []}
    # Two servers differ a little by chance, in their layouts, so there are several of each.
    for _ in range(4):
        with contextlib.ExitStack() as servers:
            sides = {
                side: servers.enter_context(serve("container", 4, f"audit.enabled = {enabled}")).make_runner()
                for side, enabled in zip(times, ("true", "false"), strict=True)
            }
            for side, taken in time_in_turns(sides, 150, short_pause).items():
                times[side] += taken
    yield compare("container, pooled print(1) with a receipt", times, "times one without", 1.05)


def preload() -> Iterator[Figure]:
    """Measures `import pandas` in a preloaded interpreter against a cold one."""
    subprocess.run([FLASHPAN, "setup", "--tier", "container", "--image", "datascience"], check=True)
    with serve("container", 4) as server:
        call = functools.partial(server.make_runner, code="import pandas; print(1)", image="datascience")
        # A variable that Python reads at start-up gets the run a cold interpreter.
        sides = {"preloaded": call(), "cold": call(env={"TZ": "UTC"})}
        sides["preloaded"]()
        times = time_in_turns(sides, 30, lambda: time.sleep(0.1))
    yield compare("container, `import pandas` in datascience", times, "times a cold import", 0.1)
