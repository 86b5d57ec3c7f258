"""This program grades a workload in one of the ways that `flashpan eval` is compared with.

Usage: python3 -m bench.graders GRADER PROBLEMS SAMPLES ARGUMENT.... It writes `SAMPLES_results.jsonl`. A
grader's imports are made only when it is chosen, so that they count in no other grader's time.
"""

import json
import os
import sys
import time
from typing import Any

Row = dict[str, Any]


def read_rows(path: str) -> list[Row]:
    """Returns the rows of a file of JSON Lines."""
    with open(path) as file:
        return [json.loads(line) for line in file]


def write_verdicts(samples_path: str, verdicts: list[bool | None]) -> None:
    """Writes whether each sample passed."""
    with open(f"{samples_path}_results.jsonl", "w") as file:
        file.writelines(json.dumps({"passed": passed}) + "\n" for passed in verdicts)


def human_eval(problems_path: str, samples_path: str, workers: str, timeout: str) -> None:
    """Grades with the human-eval harness, which has the problems itself."""
    from human_eval.evaluation import evaluate_functional_correctness

    evaluate_functional_correctness(samples_path, n_workers=int(workers), timeout=float(timeout))


def livecodebench(problems_path: str, samples_path: str, workers: str, timeout: str) -> None:
    """Grades with LiveCodeBench's grader, in one call, so that all its workers are busy.

    The samples of each problem must be adjacent, and in the order of the problems.
    """
    from lighteval.tasks.tasks.lcb.codegen_metrics import codegen_metrics

    problems = []
    generations: dict[str, list[str]] = {}
    for row in read_rows(problems_path):
        cases = json.loads(row["public_test_cases"]) + json.loads(row["private_test_cases"])
        tests = {
            "inputs": [case["input"] for case in cases],
            "outputs": [case["output"] for case in cases],
            "fn_name": json.loads(row["metadata"]).get("func_name"),
        }
        problems.append({"input_output": json.dumps(tests)})
        generations[row["question_id"]] = []
    for row in read_rows(samples_path):
        generations[row["question_id"]].append(row["completion"])
    _, results = codegen_metrics(
        problems, list(generations.values()), [1], num_process_evaluate=int(workers), timeout=int(timeout)
    )
    by_sample = [cases for index in sorted(results) for cases in results[index]]
    write_verdicts(samples_path, [all(case is True for case in cases) for cases in by_sample])


def passes_cases(command: list[str], cases: list[Row]) -> bool:
    """Runs a command once for each case. `subprocess` would add a good part of a short program's time."""
    passed = True
    for case in cases:
        stdin, input_end = os.pipe()
        output_end, stdout = os.pipe()
        # The input is short enough for the pipe to hold it.
        os.write(input_end, case["stdin"].encode())
        os.close(input_end)
        streams = [(os.POSIX_SPAWN_DUP2, stdin, 0), (os.POSIX_SPAWN_DUP2, stdout, 1)]
        pid = os.posix_spawn(command[0], command, {}, file_actions=streams)
        os.close(stdin)
        os.close(stdout)
        output = b""
        while chunk := os.read(output_end, 65536):
            output += chunk
        os.close(output_end)
        passed &= os.waitpid(pid, 0)[1] == 0 and output.split() == case["expected_stdout"].encode().split()
    return passed


def binaries(problems_path: str, samples_path: str, workers: str, commands: str) -> None:
    """Runs compiled samples with no sandbox. `commands` is JSON, with a command for each problem."""
    import multiprocessing

    cases = [row["cases"] for row in read_rows(problems_path)]
    with multiprocessing.Pool(int(workers)) as pool:
        verdicts = pool.starmap(passes_cases, zip(json.loads(commands), cases, strict=True), chunksize=1)
    write_verdicts(samples_path, [*verdicts])


def rewards(problems_path: str, samples_path: str, batch_size: str) -> None:
    """Calls the reward for one batch after another as TRL does, and prints the seconds that the calls took.

    A first call, which is not timed, starts the private server, as the first step of a training run does.
    """
    import flashpan

    problems = read_rows(problems_path)
    samples = read_rows(samples_path)
    key = "task_id" if "task_id" in samples[0] else "question_id"
    by_id = {problem[key]: problem for problem in problems}

    def call(batch: list[Row]) -> list[float | None]:
        columns = {name: [by_id[sample[key]][name] for sample in batch] for name in problems[0]}
        prompts = columns.pop("prompt", [""] * len(batch))
        return flashpan.code_reward([sample["completion"] for sample in batch], prompts=prompts, **columns)

    call([{**sample, "completion": "pass"} for sample in samples[-8:]])
    size = int(batch_size)
    started = time.perf_counter()
    scores = [
        score for start in range(0, len(samples), size) for score in call(samples[start : start + size])
    ]
    print(time.perf_counter() - started)
    write_verdicts(samples_path, [None if score is None else score == 1 for score in scores])


if __name__ == "__main__":
    graders: list[Any] = [human_eval, livecodebench, binaries, rewards]
    {grader.__name__: grader for grader in graders}[sys.argv[1]](*sys.argv[2:])
