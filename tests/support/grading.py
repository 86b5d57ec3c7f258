"""Clients for `flashpan eval` and for `/jobs`."""

import contextlib
import json
from dataclasses import dataclass

from .host import SCALE, wait_until

ADD = {
    "task_id": "add",
    "prompt": "def add(a, b):\n",
    "entry_point": "add",
    "test": "def check(candidate):\n    assert candidate(2, 3) == 5\n",
}
RIGHT, WRONG = "    return a + b\n", "    return a - b\n"

# Any program that ends well passes it.
ANYTHING = {"task_id": "any", "tests": "assert True"}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def samples_of(problem, *codes, field="completion"):
    [name] = [name for name in ("task_id", "question_id", "name") if name in problem]
    return [{name: problem[name], field: code} for code in codes]


def verdicts(rows):
    return [row["verdict"] for row in rows]


@dataclass
class Graded:
    scores: dict
    rows: list
    notices: str


class Grader:
    def __init__(self, flashpan, account):
        self.flashpan, self.account = flashpan, account
        self.dir = account.make_dir("eval")
        self.problems, self.samples = self.dir / "problems.jsonl", self.dir / "samples.jsonl"
        self.results = self.dir / "samples.jsonl_results.jsonl"

    def write(self, problems, samples):
        """Each is rows, or the file's bytes."""
        for path, content in ((self.problems, problems), (self.samples, samples)):
            path.write_bytes(content if isinstance(content, bytes) else lines(content).encode())

    def arguments(self, *args):
        tier = ["--tier", self.account.target.tier]
        return ["eval", str(self.samples), "--problems", str(self.problems), *tier, *args]

    def run(self, *args, **env):
        return self.flashpan(*self.arguments(*args), **env)

    def rows(self):
        return [json.loads(line) for line in self.results.read_bytes().splitlines()]

    def grade(self, problems, samples, *args, status=0, **env):
        self.write(problems, samples)
        ran = self.run("--json", *args, **env)
        assert ran.returncode == status, ran.stderr
        return Graded(json.loads(ran.stdout), self.rows(), ran.stderr)

    def verdicts(self, problem, codes, *args, field="completion"):
        return verdicts(self.grade([problem], samples_of(problem, *codes, field=field), *args).rows)

    def refusal(self, problems, samples, *args):
        self.write(problems, samples)
        ran = self.run(*args)
        assert (ran.returncode, ran.stdout) == (125, ""), ran.stderr
        return ran.stderr


def job_body(problems, samples, **options):
    rows = [
        {"options": options},
        *({"problem": row} for row in problems),
        *({"sample": row} for row in samples),
    ]
    return lines(rows).encode()


class Job:
    def __init__(self, server, problems, samples, **options):
        answer = server.request(job_body(problems, samples, **options), path="/jobs")
        assert answer.status == 201, answer.json
        self.server, self.path = server, answer.headers["Location"]

    @classmethod
    def at(cls, server, path):
        job = cls.__new__(cls)
        job.server, job.path = server, path
        return job

    def status(self):
        return self.server.get(self.path).json

    def done(self):
        return self.status()["progress"]["done"]

    def wait_for(self, results):
        wait_until(lambda: self.done() >= results, seconds=60)

    def cancel(self):
        return self.server.request(path=f"{self.path}/cancel").json

    def rows(self):
        """All of them, once the job has ended."""
        headers = {"X-API-Key": self.server.key, "Accept": "application/x-ndjson"}
        with contextlib.closing(self.server.send(None, "GET", f"{self.path}/results", headers)) as connection:
            return [json.loads(line) for line in connection.getresponse()]


def run_job(server, problem, *codes, **options):
    samples = samples_of(problem, *codes)
    return Job(server, [problem], samples, **{"timeout": 20 * SCALE, **options}).rows()
