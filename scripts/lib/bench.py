"""Flashpan's published figures. Each is measured in turns with its baseline, so that noise hits both."""

import contextlib
import http.client
import json
import os
import re
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from figures import report, timed

EMULATED = "FLASHPAN_LAB" in os.environ
CACHE = Path(
    os.environ.get("FLASHPAN_CACHE")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flashpan")
)
KEY = secrets.token_hex()


class Server:
    def __init__(self, pid: int, port: int) -> None:
        self.pid = pid
        self.port = port

    def caller(self, **fields: object) -> Callable[[], None]:
        """Runs code that prints 1 over one kept-alive connection, and checks the answer."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)

        body = json.dumps({"code": "print(1)", **fields}).encode()

        def call() -> None:
            connection.request("POST", "/execute", body, {"X-API-Key": KEY})
            answer = json.loads(connection.getresponse().read())
            if answer.get("stdout") != "1\n":
                raise SystemExit(f"wrong answer: {answer}")

        return call

    def children(self) -> list[str]:
        lists = Path(f"/proc/{self.pid}/task").glob("*/children")
        found = [pid for children in lists for pid in children.read_text().split()]
        return found + [pid for child in found for pid in Server(int(child), 0).children()]


@contextlib.contextmanager
def serve(flashpan: str, tier: str, pool: int, config: str = "") -> Iterator[Server]:
    command = [flashpan, "serve", "--listen", "127.0.0.1:0", "--tier", tier, "--pool", str(pool)]
    with tempfile.TemporaryDirectory() as home:
        Path(home, "config.toml").write_text(config)
        command += ["--config", f"{home}/config.toml"]
        env = {**os.environ, "FLASHPAN_HOME": home, "FLASHPAN_API_KEY": KEY}
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
            try:
                log = ""
                for line in process.stderr or ():
                    log += line
                    if found := re.search(r"listening on http://[\d.]+:(\d+)", line):
                        yield Server(process.pid, int(found[1]))
                        return
                raise SystemExit(log)
            finally:
                process.terminate()
                process.communicate()


def settle() -> None:
    """Waits until the machine is idle, which it is once the pool has refilled."""

    def idle_share() -> float:
        before = [int(n) for n in Path("/proc/stat").read_text().split()[1:9]]
        time.sleep(1)
        after = [int(n) for n in Path("/proc/stat").read_text().split()[1:9]]
        return (after[3] - before[3]) / max(1, sum(after) - sum(before))

    for _ in range(60):
        if idle_share() > 0.9:
            return


def unsandboxed() -> None:
    subprocess.run([sys.executable, "-c", "print(1)"], stdout=subprocess.PIPE, check=True)


def summary(times: list[float]) -> str:
    ordered = sorted(times)
    return (
        f"p50 {statistics.median(times):.2f} ms, p99 {ordered[len(times) * 99 // 100]:.2f} ms, n={len(times)}"
    )


def rate(make_worker: Callable[[], Callable[[], None]], clients: int, each: int) -> float:
    def work(_: int) -> None:
        call = make_worker()
        for _ in range(each):
            call()

    with ThreadPoolExecutor(clients) as threads:
        return clients * each * 1000 / timed(lambda: [*threads.map(work, range(clients))].clear())


def bench_container(flashpan: str) -> None:
    with serve(flashpan, "container", 4) as server:
        call = server.caller()
        pooled, plain = [], []
        for _ in range(300):
            # Each pause lets the teardown and refill end, so that neither side pays for them.
            time.sleep(0.03)
            pooled.append(timed(call))
            time.sleep(0.03)
            plain.append(timed(unsandboxed))
        ratio = statistics.median(pooled) / statistics.median(plain)
        details = [f"pooled /execute: {summary(pooled)}", f"python3 -c: {summary(plain)}"]
        report("container, pooled print(1) over HTTP", ratio, "times unsandboxed Python", 1, details)

        clients = 2 * (os.cpu_count() or 1)
        rounds = [
            (rate(server.caller, clients, 100), rate(lambda: unsandboxed, clients, 100)) for _ in range(3)
        ]
        ours, theirs = (statistics.median(side) for side in zip(*rounds, strict=True))
        details = [f"{ours:.0f} against {theirs:.0f} runs/s, {clients} clients, refill and teardown included"]
        report("container, sustained", ours / theirs, "times unsandboxed Python's rate", None, details)


def bench_receipts(flashpan: str) -> None:
    times: dict[str, list[float]] = {"true": [], "false": []}
    # Two servers differ a little by chance, in their layouts, so there are several of each.
    for _ in range(4):
        with contextlib.ExitStack() as servers:
            calls = {
                enabled: servers.enter_context(
                    serve(flashpan, "container", 4, f"audit.enabled = {enabled}")
                ).caller()
                for enabled in times
            }
            for enabled in list(times) * 150:
                time.sleep(0.03)
                times[enabled].append(timed(calls[enabled]))
    ratio = statistics.median(times["true"]) / statistics.median(times["false"])
    details = [f"with the audit log: {summary(times['true'])}", f"without: {summary(times['false'])}"]
    report("container, pooled print(1) with a receipt", ratio, "times one without", 1.05, details)


def bench_preload(flashpan: str) -> None:
    subprocess.run([flashpan, "setup", "--tier", "container", "--image", "datascience"], check=True)
    with serve(flashpan, "container", 4) as server:
        request = {"code": "import pandas; print(1)", "image": "datascience"}
        # A variable that Python reads at start-up gets the run a cold interpreter.
        calls = server.caller(**request), server.caller(**request, env={"TZ": "UTC"})
        preloaded: list[float] = []
        cold: list[float] = []
        calls[0]()
        for call, times in list(zip(calls, (preloaded, cold), strict=True)) * 30:
            time.sleep(0.1)
            times.append(timed(call))
    ratio = statistics.median(preloaded) / statistics.median(cold)
    details = [f"preloaded: {summary(preloaded)}", f"cold: {summary(cold)}"]
    report("container, `import pandas` in datascience", ratio, "times a cold import", 0.1, details)


def private_mib(pid: str) -> float:
    """Its anonymous pages, its page tables, and the copy of Firecracker that the jailer made for it."""
    status = Path(f"/proc/{pid}/status").read_text()
    kib = sum(map(int, re.findall(r"^(?:RssAnon|VmPTE):\s+(\d+)", status, re.MULTILINE)))
    return (kib * 1024 + Path(f"/proc/{pid}/exe").stat().st_size) / 2**20


def bench_vm(flashpan: str) -> None:
    label = "vm (emulated)" if EMULATED else "vm"
    boots, pooled = [], []
    memory: list[float] = []
    for _ in range(3):
        # Without a snapshot the server boots a VM, and records the time to its agent's first answer.
        for snapshot in CACHE.glob("v1/snapshots/1cpu-256mib-1024disk-*/state"):
            shutil.rmtree(snapshot.parent)
        with serve(flashpan, "vm", 4) as server:
            [record] = CACHE.glob("v1/snapshots/1cpu-256mib-1024disk-*/boot.json")
            boots.append(json.loads(record.read_text())["boot_ms"])
            settle()
            vms = [pid for pid in server.children() if "firecracker" in Path(f"/proc/{pid}/comm").read_text()]
            memory += map(private_mib, vms)
            call = server.caller()
            for _ in range(5):
                pooled.append(timed(call))
                settle()
    ratio = statistics.median(pooled) / statistics.median(boots)
    # Emulated times say nothing about real hardware, so only their ratio is shown.
    times = [f"pooled /execute: {summary(pooled)}", f"cold boot: {summary(boots)}"]
    details = [f"medians of {len(pooled)} runs and {len(boots)} boots"] if EMULATED else times
    report(f"{label}, pooled print(1) over HTTP", ratio, "times a cold boot", 0.1, details)
    details = [f"the largest of {len(memory)} pooled VMs; the median is {statistics.median(memory):.1f} MiB"]
    report(f"{label}, private host memory of an idle restored VM", max(memory), "MiB", 12, details)


if __name__ == "__main__":
    for bench in {"container": [bench_container, bench_receipts, bench_preload], "vm": [bench_vm]}[
        sys.argv[2]
    ]:
        bench(sys.argv[1])
