"""100,000 runs of many kinds on one server, each with a result that only it can have."""

import json
import os
import random
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .figures import Figure, settle
from .server import CACHE, Server, descendants, mib, serve

RUNS = 100_000
ROUNDS = 20
CLIENTS = 6
# The log is at its bound, and has been pruned, before the first look.
CONFIG = "audit = {rotate_kib = 256, keep_files = 4}\nceilings.policy.network.allow = ['a.test']"

# Each one's weight, code after `print(N)`, other fields, and status.
KINDS: list[tuple[int, str, dict[str, Any], str]] = [
    (600, "", {}, "ok"),
    (100, "raise ValueError", {}, "error"),
    (40, "open('out', 'w').write(input())", {"stdin": "x", "collect": ["out"]}, "ok"),
    (40, "import os; os.fork() or os._exit(0)", {}, "ok"),
    (20, "import os; os.abort()", {}, "error"),
    (20, "import os; os.fork()", {"policy": {"level": "strict"}}, "error"),
    (20, "print('x' * 9999)", {"limits": {"output_bytes": 100}}, "output_limit"),
    (5, "import time; time.sleep(9)", {"timeout": 0.5}, "timeout"),
    (5, "b'x' * (64 << 20)", {"limits": {"memory_mib": 24}}, "memory_limit"),
    (5, "open('big', 'wb').write(bytes(2 << 20))", {"limits": {"disk_mib": 1}}, "disk_limit"),
    (5, "", {"policy": {"network": {"allow": ["a.test"]}}}, "ok"),
]


def run(server: Server, number: int) -> bool:
    chance = random.Random(number)
    [(_, code, fields, status)] = chance.choices(KINDS, [kind[0] for kind in KINDS])
    printing = f"print({number}, flush=True)\n"
    match chance.randrange(100):
        case 0 if number % 4 == 0:
            box = server.create()
            box.run(f"echo {number} >file; grep -qx {number} file")
            box.kill()
            return True
        case 1 | 2 | 3 | 4 | 5:
            answer, status = server.post("/execute", code=f"echo {number}", language="bash"), "ok"
        case 6 | 7:
            cases = [{"stdin": str(number), "expected_stdout": str(number)}]
            answer, status = server.post("/execute", code="print(input())", cases=cases), "ok"
        case 8 | 9:
            answer, status = (
                server.post("/run_code", code=printing, language="python")["run_result"],
                "Finished",
            )
        case _:
            answer = server.post("/execute", code=printing + code, **fields)
    is_right = answer["status"] == status and answer["stdout"].startswith(f"{number}\n")
    if not is_right:
        print(f"bench: run {number} should be {status}: {answer}", file=sys.stderr)
    return bool(is_right)


def job(server: Server, numbers: range) -> int:
    """Returns how many verdicts are wrong."""
    rows: list[object] = [{"problem": {"task_id": 1, "tests": "assert n % 3"}}]
    rows += [{"sample": {"task_id": 1, "completion": f"n = {number}"}} for number in numbers]
    path = (
        "/jobs/"
        + json.loads(server.request("POST", "/jobs", "\n".join(map(json.dumps, rows)).encode()))["id"]
    )
    results = server.request(
        "GET", f"{path}/results", headers={"Accept": "application/x-ndjson"}
    ).splitlines()
    server.request("DELETE", path)
    return sum(
        json.loads(row)["passed"] != (number % 3 > 0) for row, number in zip(results, numbers, strict=True)
    )


def holdings(server: Server) -> dict[str, float]:
    # So that the pools of other shapes are as full at one look as at another.
    settle()
    time.sleep(2)
    own = Path(f"/proc/{server.pid}")
    files = [path for top in (server.log.parent, CACHE / "v1/running") for path in top.rglob("*")]
    return {
        "descriptors": len(os.listdir(own / "fd")),
        "processes": len(descendants(server.pid)),
        "memory": mib((own / "status").read_text(), "RssAnon"),
        "disk": sum(path.lstat().st_blocks for path in files) / 2048,
    }


def mixed() -> Iterator[Figure]:
    wrong, size = 0, RUNS // ROUNDS
    looks: list[dict[str, float]] = []
    with serve("container", 4, CONFIG) as server, ThreadPoolExecutor(CLIENTS + 1) as threads:

        def client(numbers: range) -> int:
            own = server.another()
            return sum(not run(own, number) for number in numbers)

        for start in range(0, RUNS, size):
            middle = start + size * 4 // 5
            graded = threads.submit(job, server.another(), range(middle, start + size))
            wrong += sum(threads.map(client, (range(start + at, middle, CLIENTS) for at in range(CLIENTS))))
            wrong += graded.result()
            looks.append(holdings(server))
            print(f"bench: {start + size} runs, {wrong} wrong, {looks[-1]}", file=sys.stderr)
    yield Figure(f"{RUNS:,} mixed runs", wrong, "wrong results", 0)
    for name, unit in ("descriptors", "open"), ("processes", "alive"), ("memory", "MiB"), ("disk", "MiB"):
        # The log's size rises and falls with each file, so the highest of several looks is taken.
        early, late = (max(look[name] for look in some) for some in (looks[1:6], looks[-5:]))
        amounts = {"from 10,000 to 30,000 runs": early, "from 80,000 to the end": late}
        yield Figure(
            f"{RUNS:,} mixed runs, {name}",
            late / early,
            "times the early peak",
            1.1,
            amounts=amounts,
            amount_unit=unit,
        )
