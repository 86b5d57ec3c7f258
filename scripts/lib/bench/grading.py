"""This module measures `flashpan eval` against graders that have no sandbox, and rewards against `eval`."""

import base64
import functools
import json
import os
import shlex
import statistics
import subprocess
import tempfile
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from . import workloads
from .figures import EMULATED, Figure, Times, timed
from .server import FLASHPAN, REPO, serve
from .workloads import VENV, Files, Workload

CPUS = len(os.sched_getaffinity(0))
ROUNDS = 2 if EMULATED else 3
CASES = 40
# Emulation would otherwise time the slowest references out.
EMULATED_TIMEOUT = "60"
REWARD_BATCH = 64
REWARD_GROUP = 8

# A side does its work once, and returns the milliseconds that count.
Side = Callable[[], float]


def environment(files: Files) -> dict[str, str]:
    """Returns the environment in which Flashpan has a new home, and no server to call."""
    home = str(files.samples.parent / "home")
    return {**os.environ, "FLASHPAN_HOME": home, "FLASHPAN_URL": "", "FLASHPAN_BINARY": FLASHPAN}


def eval_command(files: Files, *flags: str) -> list[str]:
    """Returns the command with which Flashpan grades the files."""
    timeout = ["--timeout", EMULATED_TIMEOUT] if EMULATED else []
    return [FLASHPAN, "eval", str(files.samples), "--problems", str(files.problems), *flags, *timeout]


def run(command: list[str], env: Mapping[str, str]) -> str:
    """Runs a command and returns its output, or exits with its errors."""
    ended = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if ended.returncode:
        raise SystemExit(f"{shlex.join(command)[:300]} failed:\n{ended.stderr[-2000:]}")
    return ended.stdout


def run_grader(name: str, files: Files, *arguments: object) -> str:
    """Runs one of `graders.py` in the environment that has its package, and returns its output."""
    command = [VENV / "bin/python", "-m", "bench.graders", name, *files, *arguments]
    path = f"{REPO}/scripts/lib:{REPO}/sdk/python"
    return run(list(map(str, command)), {**environment(files), "PYTHONPATH": path})


def time_eval(workload: Workload, *flags: str) -> float:
    """Returns the milliseconds that `flashpan eval` takes, from its start to its exit."""
    with workload.files() as files:
        return timed(lambda: run(eval_command(files, *flags), environment(files)))


def time_grader(name: str, workload: Workload, *arguments: object) -> float:
    """Returns the milliseconds that one of `graders.py` takes, from its start to its exit."""
    with workload.files() as files:
        return timed(lambda: run_grader(name, files, *arguments))


def warm_up(workload: Workload, *flags: str) -> None:
    """Grades one sample, so that no timed run builds an image or a base snapshot."""
    time_eval(Workload(workload.problems, workload.samples[:1], workload.should_pass[:1]), *flags)


def race(ours: Side, baseline: str, theirs: Callable[[int], float], tier: str) -> Times:
    """Times Flashpan and a baseline in turns. The first round finds the baseline's best number of workers."""
    counts = {CPUS, 2 * CPUS} | ({4} if tier == "container" else set())
    our_times = [ours()]
    first, workers = min((theirs(count), count) for count in sorted(counts))
    their_times = [first]
    for _ in range(ROUNDS - 1):
        our_times.append(ours())
        their_times.append(theirs(workers))
    return {"Flashpan": our_times, f"{baseline}, {workers} at once": their_times}


def race_grader(workload: Workload, tier: str, baseline: str, grader: str, timeout: object) -> Times:
    """Times `flashpan eval` against one of `graders.py`, which the figure calls `baseline`."""
    warm_up(workload, "--tier", tier)
    return race(
        lambda: time_eval(workload, "--tier", tier),
        baseline,
        lambda workers: time_grader(grader, workload, workers, timeout),
        tier,
    )


def compare_rates(name: str, times: Times, count: int, what: str, target: float, note: str) -> Figure:
    """Returns the first side's rate over the second's, where each has done `count` of `what` in its times."""
    rates = {side.split(",")[0]: count * 1000 / statistics.median(taken) for side, taken in times.items()}
    (_, ours), (baseline, theirs) = rates.items()
    return Figure(
        name,
        ours / theirs,
        f"times the rate of {baseline}",
        at_least=target,
        amounts={} if EMULATED else rates,
        amount_unit=f"{what}/s",
        note=note,
    ).with_times(times)


def compare_humaneval(tier: str, target: float) -> Figure:
    """Compares Flashpan's rate on HumanEval with the human-eval harness's."""
    count = 164 if EMULATED else 1640
    workload = workloads.humaneval(count)
    timeout = EMULATED_TIMEOUT if EMULATED else 3
    times = race_grader(workload, tier, "human-eval", "human_eval", timeout)
    note = f"{count:,} samples, from start to exit"
    return compare_rates(f"{tier}, eval of HumanEval", times, count, "samples", target, note)


def compare_python_cases(tier: str, target: float) -> Figure:
    """Compares Flashpan's rate on short cases with that of LiveCodeBench's grader."""
    # That grader gives each worker whole problems, so it needs many problems to keep them all busy.
    workload = workloads.python_cases(10, 2, CASES) if EMULATED else workloads.python_cases(50, 4, CASES)
    count = len(workload.samples)
    timeout = EMULATED_TIMEOUT if EMULATED else 6
    times = race_grader(workload, tier, "LiveCodeBench", "livecodebench", timeout)
    note = f"{count} samples of {CASES} cases, from start to exit"
    return compare_rates(f"{tier}, short cases in Python", times, count * CASES, "cases", target, note)


def humaneval() -> Iterator[Figure]:
    """Measures HumanEval on `container`."""
    yield compare_humaneval("container", 7)


def humaneval_on_vm() -> Iterator[Figure]:
    """Measures HumanEval on `vm`."""
    yield compare_humaneval("vm", 3)


def cases() -> Iterator[Figure]:
    """Measures Python's short cases on `container`."""
    yield compare_python_cases("container", 3)


def cases_on_vm() -> Iterator[Figure]:
    """Measures Python's short cases on `vm`."""
    yield compare_python_cases("vm", 1.5)


def export_binaries(workload: Workload, folder: Path) -> list[list[str]]:
    """Compiles C++ samples as Flashpan does, copies them to `folder`, and returns the command for each.

    They come with the image's loader and libraries, since the host's may be too old for them.
    """
    cpp = tomllib.loads((REPO / "images/languages.toml").read_text())["cpp"]
    libraries = "$(ldd main | grep -o '/[^ ]*')"
    script = f"{shlex.join(cpp['compile'])} && mkdir out && cp main {libraries} out"
    commands = []
    with serve("container", 1) as server:
        for number, sample in enumerate(workload.samples):
            source = {"path": cpp["file"], "content": sample["completion"]}
            request = {"language": "bash", "image": cpp["image"], "limits": {"memory_mib": 1024}}
            answer = server.post("/execute", code=script, files=[source], collect=["out"], **request)
            if answer["status"] != "ok" or answer["truncated"]:
                raise SystemExit(f"a sample did not compile: {answer['stderr']}")
            for file in answer["files"]:
                name = Path(file["path"]).name
                path = folder / (f"main{number}" if name == "main" else name)
                path.write_bytes(base64.b64decode(file["content"]))
                path.chmod(0o755)
            [loader] = folder.glob("ld-*")
            commands.append([str(loader), "--library-path", str(folder), f"{folder}/main{number}"])
    return commands


def cpp() -> Iterator[Figure]:
    """Measures the cases of C++ samples against running each binary with no sandbox.

    Each side's time is what more cases add for the same samples, which leaves out compiling and starting.
    """
    samples, added = 4 * CPUS, 600
    few, many = (workloads.cpp_cases(samples, count) for count in (1, 1 + added))
    warm_up(few, "--tier", "container")
    with tempfile.TemporaryDirectory() as folder:
        commands = json.dumps(export_binaries(few, Path(folder)))
        times = race(
            lambda: time_eval(many, "--tier", "container") - time_eval(few, "--tier", "container"),
            "no sandbox",
            lambda workers: (
                time_grader("binaries", many, workers, commands)
                - time_grader("binaries", few, workers, commands)
            ),
            "container",
        )
    note = f"the time that {added} more cases add to each of {samples} samples"
    yield compare_rates("container, short cases in C++", times, samples * added, "cases", 0.7, note)


def time_rewards(workload: Workload) -> float:
    """Returns the milliseconds that a trainer waits for the rewards of all the samples, batch by batch."""
    with workload.files() as files:
        return float(run_grader("rewards", files, REWARD_BATCH)) * 1000


def rewards() -> Iterator[Figure]:
    """Measures reward calls against one `eval` of all their completions, both on the default tier."""
    problems = REWARD_BATCH // REWARD_GROUP
    for name, workload in (
        ("HumanEval", workloads.humaneval_groups(20 * problems, REWARD_GROUP)),
        ("short cases", workloads.python_cases(5 * problems, REWARD_GROUP, CASES)),
    ):
        workload.samples = workloads.as_replies(workload.samples)
        sides: dict[str, Side] = {
            "rewards": functools.partial(time_rewards, workload),
            "eval": functools.partial(time_eval, workload, "--extract"),
        }
        warm_up(workload, "--extract")
        times: Times = {side: [] for side in sides}
        for _ in range(ROUNDS):
            for side, work in sides.items():
                times[side].append(work())
        count = len(workload.samples)
        note = f"{count // REWARD_BATCH} calls of {REWARD_BATCH} completions, with no pause between them"
        yield compare_rates(f"rewards for {name}", times, count, "samples", 0.8, note)
