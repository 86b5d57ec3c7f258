"""Jobs through a nats-server on loopback, beside the same jobs on a server alone."""

import contextlib
import gzip
import itertools
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from .figures import Figure, settle
from .grading import problems
from .server import Server, serve

SAMPLES = 1640
ROUNDS = 16
NAPS = 320
WORKERS = "server = {max_running = 4, job_workers = 4}\n"


@contextlib.contextmanager
def nats() -> Iterator[str]:
    """Yields a node's configuration."""
    with tempfile.TemporaryDirectory() as store, Path(store, "log").open("w") as log:
        command = ["nats-server", "--addr", "127.0.0.1", "--port", "-1", "--jetstream", "--store_dir", store]
        with subprocess.Popen(command, stderr=log) as process:
            try:
                while not (
                    found := re.search(
                        r"connections on (\S+)\n.*ready", Path(log.name).read_text(), re.DOTALL
                    )
                ):
                    if process.poll() is not None:
                        raise SystemExit(Path(log.name).read_text())
                    time.sleep(0.1)
                yield f"cluster.nats = 'nats://{found[1]}'\n"
            finally:
                process.terminate()


def rate(server: Server, problems: Sequence[object], samples: Sequence[object]) -> float:
    """From sending the job to having read its last result."""
    rows = [*({"problem": row} for row in problems), *({"sample": row} for row in samples)]
    body = "\n".join(map(json.dumps, rows)).encode()
    settle()
    started = time.perf_counter()
    path = "/jobs/" + json.loads(server.request("POST", "/jobs", body))["id"]
    results = server.request("GET", f"{path}/results", headers={"Accept": "application/x-ndjson"})
    taken = time.perf_counter() - started
    server.request("DELETE", path)
    if [json.loads(row)["passed"] for row in results.splitlines()] != [True] * len(samples):
        raise SystemExit(f"not every sample passed: {results[:500]!r}")
    return len(samples) / taken


def traffic(server: Server) -> list[float]:
    text = server.request("GET", "/metrics").decode()
    return [
        sum(map(float, re.findall(rf"^flashpan_nats_{what}\S+ (\S+)", text, re.MULTILINE)))
        for what in ("messages", "bytes")
    ]


def ratio(name: str, rates: dict[str, list[float]], unit: str, target: float) -> Figure:
    """Each round is compared with its own baseline, since the host's speed drifts between rounds."""
    medians = {side: statistics.median(taken) for side, taken in rates.items()}
    each = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    figure = Figure(name, statistics.median(each), unit, at_least=target, amounts=medians)
    figure.amount_unit, figure.note = "samples/s", f"its rounds gave {min(each):.2f} to {max(each):.2f}"
    return figure


def overhead() -> Iterator[Figure]:
    rows = [json.loads(line) for line in gzip.decompress(problems().read_bytes()).splitlines()]
    samples = [
        {"task_id": row["task_id"], "completion": f"{row['canonical_solution']}\nSAMPLE = {index}\n"}
        for index, row in zip(range(SAMPLES), itertools.cycle(rows))
    ]
    rates: dict[str, list[float]] = {"through NATS": [], "alone": []}
    with nats() as config, serve("container", 4, config) as node, serve("container", 4) as alone:
        sides, before = list(zip(rates.values(), (node, alone), strict=True)), traffic(node)
        for _ in range(ROUNDS):
            sides.reverse()
            for taken, server in sides:
                taken.append(rate(server, rows, samples))
        grown = (now - then for now, then in zip(traffic(node), before, strict=True))
        messages, size = (amount / SAMPLES / ROUNDS for amount in grown)
        settle()
        before = traffic(node)
        time.sleep(5)
        idle = (traffic(node)[0] - before[0]) / 5
    yield ratio("one node, HumanEval", rates, "of its rate alone", 0.85)
    yield Figure("NATS messages", messages, "for each sample")
    yield Figure("NATS bytes", size, "for each sample")
    yield Figure("NATS messages of an idle node", idle, "a second")


def scaling() -> Iterator[Figure]:
    problem, sample = (
        {"task_id": 1, "tests": "pass"},
        {"task_id": 1, "completion": "import time; time.sleep(0.5)"},
    )
    rates: dict[str, list[float]] = {"four nodes": [], "one node": []}
    with contextlib.ExitStack() as started:
        many, one = (WORKERS + started.enter_context(nats()) for _ in range(2))
        first, *_, single = (
            started.enter_context(serve("container", 1, config)) for config in [many] * 4 + [one]
        )
        for _ in range(3):
            rates["four nodes"].append(rate(first, [problem], [sample] * NAPS))
            rates["one node"].append(rate(single, [problem], [sample] * NAPS))
    yield ratio("four nodes, samples that sleep", rates, "times one node's rate", 3.6)
