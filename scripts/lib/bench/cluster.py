"""This module measures jobs through a nats-server on loopback, beside the same jobs on a server alone."""

import contextlib
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .figures import Figure, wait_until_idle
from .server import Server, serve
from .workloads import humaneval_problems, reference_samples

SAMPLES = 1640
ROUNDS = 16
SLEEPING_SAMPLES = 320
WORKERS_CONFIG = "server = {max_running = 4, job_workers = 4}\n"
NATS_READY = re.compile(r"connections on (\S+)\n.*ready", re.DOTALL)


@contextlib.contextmanager
def nats_server() -> Iterator[str]:
    """Runs a nats-server, and yields the configuration that makes a node use it."""
    with tempfile.TemporaryDirectory() as store, Path(store, "log").open("w") as log:
        command = ["nats-server", "--addr", "127.0.0.1", "--port", "-1", "--jetstream", "--store_dir", store]
        with subprocess.Popen(command, stderr=log) as process:
            try:
                while not (found := NATS_READY.search(Path(log.name).read_text())):
                    if process.poll() is not None:
                        raise SystemExit(Path(log.name).read_text())
                    time.sleep(0.1)
                yield f"cluster.nats = 'nats://{found[1]}'\n"
            finally:
                process.terminate()


def job_rate(server: Server, problems: Sequence[object], samples: Sequence[object]) -> float:
    """Runs a job, and returns its samples a second, from sending the job to reading its last result."""
    rows = [*({"problem": row} for row in problems), *({"sample": row} for row in samples)]
    body = "\n".join(map(json.dumps, rows)).encode()
    wait_until_idle()
    results = server.run_job(body)
    if [json.loads(row)["passed"] for row in results.lines.splitlines()] != [True] * len(samples):
        raise SystemExit(f"not every sample passed: {results.lines[:500]!r}")
    return len(samples) / results.seconds


class Traffic(NamedTuple):
    """`Traffic` is what a node has sent and received through NATS."""

    messages: float
    bytes: float


def traffic(server: Server) -> Traffic:
    """Returns a node's traffic so far, from its metrics."""
    text = server.request("GET", "/metrics").decode()

    def total(what: str) -> float:
        return sum(map(float, re.findall(rf"^flashpan_nats_{what}\S+ (\S+)", text, re.MULTILINE)))

    return Traffic(total("messages"), total("bytes"))


def compare_rates(name: str, rates: dict[str, list[float]], unit: str, target: float) -> Figure:
    """Returns the median ratio of the first side's rate to the second's.

    Each round is compared with its own baseline, since the host's speed drifts between rounds.
    """
    medians = {side: statistics.median(taken) for side, taken in rates.items()}
    each = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    figure = Figure(name, statistics.median(each), unit, at_least=target, amounts=medians)
    figure.amount_unit = "samples/s"
    figure.note = f"its rounds gave {min(each):.2f} to {max(each):.2f}"
    return figure


def overhead() -> Iterator[Figure]:
    """Measures what NATS costs one node that grades HumanEval, in rate and in traffic."""
    rows = humaneval_problems()
    samples = list(reference_samples(SAMPLES))
    rates: dict[str, list[float]] = {"through NATS": [], "alone": []}
    with nats_server() as config, serve("container", 4, config) as node, serve("container", 4) as alone:
        sides = list(zip(rates.values(), (node, alone), strict=True))
        before = traffic(node)
        for _ in range(ROUNDS):
            sides.reverse()
            for taken, server in sides:
                taken.append(job_rate(server, rows, samples))
        after = traffic(node)
        messages = (after.messages - before.messages) / SAMPLES / ROUNDS
        size = (after.bytes - before.bytes) / SAMPLES / ROUNDS
        wait_until_idle()
        before = traffic(node)
        time.sleep(5)
        idle = (traffic(node).messages - before.messages) / 5
    yield compare_rates("one node, HumanEval", rates, "of its rate alone", 0.85)
    yield Figure("NATS messages", messages, "for each sample")
    yield Figure("NATS bytes", size, "for each sample")
    yield Figure("NATS messages of an idle node", idle, "a second")


def scaling() -> Iterator[Figure]:
    """Measures four nodes against one, on samples that sleep and so do not compete for the CPUs."""
    problem = {"task_id": 1, "tests": "assert True"}
    sample = {"task_id": 1, "completion": "import time; time.sleep(0.5)"}
    rates: dict[str, list[float]] = {"four nodes": [], "one node": []}
    with contextlib.ExitStack() as started:
        four_nodes_config = WORKERS_CONFIG + started.enter_context(nats_server())
        one_node_config = WORKERS_CONFIG + started.enter_context(nats_server())
        first, *_ = [started.enter_context(serve("container", 1, four_nodes_config)) for _ in range(4)]
        single = started.enter_context(serve("container", 1, one_node_config))
        for _ in range(3):
            rates["four nodes"].append(job_rate(first, [problem], [sample] * SLEEPING_SAMPLES))
            rates["one node"].append(job_rate(single, [problem], [sample] * SLEEPING_SAMPLES))
    yield compare_rates("four nodes, samples that sleep", rates, "times one node's rate", 3.6)
