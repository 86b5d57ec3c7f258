"""This module makes 100,000 runs of many kinds on one server, each with a result that only it can have."""

import json
import os
import random
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from .figures import Figure, wait_until_idle
from .server import CACHE, Server, anonymous_mib, descendants, serve

RUNS = 100_000
ROUNDS = 20
CLIENTS = 6
# With these settings the audit log is at its bound, and has been pruned, before the first reading.
CONFIG = "audit = {rotate_kib = 256, keep_files = 4}\nceilings.policy.network.allow = ['a.test']"


class RunKind(NamedTuple):
    """A `RunKind` is one kind of Python run, with how often it is chosen and how it must end."""

    weight: int
    # This code follows `print(N)`.
    code: str
    fields: dict[str, Any]
    status: str


KINDS = [
    RunKind(600, "", {}, "ok"),
    RunKind(100, "raise ValueError", {}, "error"),
    RunKind(40, "open('out', 'w').write(input())", {"stdin": "x", "collect": ["out"]}, "ok"),
    RunKind(40, "import os; os.fork() or os._exit(0)", {}, "ok"),
    RunKind(20, "import os; os.abort()", {}, "error"),
    RunKind(20, "import os; os.fork()", {"policy": {"level": "strict"}}, "error"),
    RunKind(20, "print('x' * 9999)", {"limits": {"output_bytes": 100}}, "output_limit"),
    RunKind(5, "import time; time.sleep(9)", {"timeout": 0.5}, "timeout"),
    RunKind(5, "b'x' * (64 << 20)", {"limits": {"memory_mib": 24}}, "memory_limit"),
    RunKind(5, "open('big', 'wb').write(bytes(2 << 20))", {"limits": {"disk_mib": 1}}, "disk_limit"),
    RunKind(5, "", {"policy": {"network": {"allow": ["a.test"]}}}, "ok"),
]


def checked_run(server: Server, number: int) -> bool:
    """Makes the run that `number` seeds, and returns whether its result is right."""
    generator = random.Random(number)
    [kind] = generator.choices(KINDS, [kind.weight for kind in KINDS])
    print_number = f"print({number}, flush=True)\n"
    match generator.randrange(100):
        case 0 if number % 4 == 0:
            sandbox = server.create_sandbox()
            sandbox.run(f"echo {number} >file; grep -qx {number} file")
            sandbox.kill()
            return True
        case 1 | 2 | 3 | 4 | 5:
            answer = server.post("/execute", code=f"echo {number}", language="bash")
            status = "ok"
        case 6 | 7:
            cases = [{"stdin": str(number), "expected_stdout": str(number)}]
            answer = server.post("/execute", code="print(input())", cases=cases)
            status = "ok"
        case 8 | 9:
            answer = server.post("/run_code", code=print_number, language="python")["run_result"]
            status = "Finished"
        case _:
            answer = server.post("/execute", code=print_number + kind.code, **kind.fields)
            status = kind.status
    is_right = answer["status"] == status and answer["stdout"].startswith(f"{number}\n")
    if not is_right:
        print(f"bench: run {number} should be {status}: {answer}", file=sys.stderr)
    return bool(is_right)


def count_wrong_verdicts(server: Server, numbers: range) -> int:
    """Grades one sample for each number, and returns how many verdicts are wrong."""
    rows: list[object] = [{"problem": {"task_id": 1, "tests": "assert n % 3"}}]
    rows += [{"sample": {"task_id": 1, "completion": f"n = {number}"}} for number in numbers]
    results = server.run_job("\n".join(map(json.dumps, rows)).encode()).lines.splitlines()
    return sum(
        json.loads(row)["passed"] != (number % 3 > 0) for row, number in zip(results, numbers, strict=True)
    )


def resources_held(server: Server) -> dict[str, float]:
    """Returns the descriptors, processes, memory and disk that the server holds once it is idle."""
    # The wait leaves the pools of other shapes as full at one reading as at another.
    wait_until_idle()
    time.sleep(2)
    proc = Path(f"/proc/{server.pid}")
    files = [path for top in (server.log.parent, CACHE / "v1/running") for path in top.rglob("*")]
    return {
        "descriptors": len(os.listdir(proc / "fd")),
        "processes": len(descendants(server.pid)),
        "memory": anonymous_mib(server.pid),
        "disk": sum(path.lstat().st_blocks for path in files) / 2048,
    }


def mixed() -> Iterator[Figure]:
    """Counts wrong results, and compares the resources held late in the test with those held early."""
    wrong = 0
    round_size = RUNS // ROUNDS
    readings: list[dict[str, float]] = []
    with serve("container", 4, CONFIG) as server, ThreadPoolExecutor(CLIENTS + 1) as threads:

        def client(numbers: range) -> int:
            connection = server.with_new_connection()
            return sum(not checked_run(connection, number) for number in numbers)

        for start in range(0, RUNS, round_size):
            middle = start + round_size * 4 // 5
            graded = threads.submit(
                count_wrong_verdicts, server.with_new_connection(), range(middle, start + round_size)
            )
            wrong += sum(threads.map(client, (range(start + at, middle, CLIENTS) for at in range(CLIENTS))))
            wrong += graded.result()
            readings.append(resources_held(server))
            print(f"bench: {start + round_size} runs, {wrong} wrong, {readings[-1]}", file=sys.stderr)
    yield Figure(f"{RUNS:,} mixed runs", wrong, "wrong results", 0)
    for name, unit in ("descriptors", "open"), ("processes", "alive"), ("memory", "MiB"), ("disk", "MiB"):
        # The log's size rises and falls with each file, so the highest of several readings is taken.
        early, late = (max(reading[name] for reading in some) for some in (readings[1:6], readings[-5:]))
        amounts = {"from 10,000 to 30,000 runs": early, "from 80,000 to the end": late}
        yield Figure(
            f"{RUNS:,} mixed runs, {name}",
            late / early,
            "times the early peak",
            1.1,
            amounts=amounts,
            amount_unit=unit,
        )
