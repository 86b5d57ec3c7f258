"""Grading many samples: `evaluate`, and the jobs that it runs as."""

from __future__ import annotations

import builtins
import contextlib
import secrets
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast

from ._display import block, tell
from ._dual import Callback, Dual, Feed, M, both, dual, dual_static
from ._http import MAX_RESULT, Connection, ConnectionOptions, Reply, check_keys, parse, segment
from ._io import AWAITING, BLOCKING, IO, Awaiting, Blocking
from ._rows import Body, Rows
from .errors import ConnectionException, GradingException, InvalidArgumentException, SandboxException
from .models import build
from .runs import GradingOptions, for_server

if TYPE_CHECKING:
    from typing_extensions import Unpack

J = TypeVar("J")
Row = dict[str, Any]

_KS = (1, 10, 100)
_CLEAN_UP_SECONDS = 10


class JobOptions(GradingOptions, total=False):
    format: str | None
    language: str | None
    extract: bool | None
    """Take each sample's code out of its Markdown fences."""
    isolate: Literal["cell", "sandbox"] | None
    idempotency_key: str | None
    """The same key and rows give the same job, for as long as the server keeps it."""


@dataclass(frozen=True)
class Progress:
    samples: int
    done: int = 0
    passed: int = 0
    errors: int = 0
    """Samples that could not be graded. They count in no score."""

    def __str__(self) -> str:
        errors = f", {self.errors} not graded" if self.errors else ""
        return f"{self.done}/{self.samples} samples, {self.passed} passed{errors}"


@dataclass(frozen=True)
class JobStatus:
    id: str
    state: Literal["running", "done", "cancelled", "failed"]
    progress: Progress
    tier: str | None = None
    error: str | None = None
    summary: dict[str, Any] | None = None

    @classmethod
    def _of(cls, reply: Mapping[str, Any]) -> JobStatus:
        return build(cls, reply, progress=build(Progress, reply["progress"]))


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, float]
    """`pass@1` and so on."""
    progress: Progress
    summary: dict[str, Any] = field(repr=False)
    """All that `flashpan eval --json` prints."""
    rows: list[Row] = field(repr=False)
    """The samples in their order, each with `passed`, `verdict` and the rest."""

    def _repr_html_(self) -> str:
        lines = [str(self.progress)]
        for name, score in self.scores.items():
            low, high = self.summary["intervals"][name]
            lines.append(f"{name:<16}{score:.3f}  ({low:.3f} to {high:.3f})")
        return block(
            "\n".join(lines + [f"{name:<16}{count}" for name, count in self.summary["verdicts"].items()])
        )


class _Meter:
    """Redraws a line where that can be seen, and writes few lines to a log."""

    def __init__(self) -> None:
        self._is_live = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        self._shown = time.monotonic()

    def __call__(self, progress: Progress) -> None:
        is_last = progress.done == progress.samples
        if is_last or time.monotonic() - self._shown > (0.2 if self._is_live else 10):
            self._shown = time.monotonic()
            start, end = ("\r", "\n" * is_last) if self._is_live else ("", "\n")
            tell(f"{start}flashpan: {progress}{end}")


class Results(Feed[M, Row]):
    """A job's rows in their order, as they are graded. It goes on after a broken connection or a restart."""

    def __init__(self, connection: Connection, path: str, start: int) -> None:
        self._connection, self._io = connection, cast(M, connection.io)
        self._path, self._from = path, start
        self._reply: Reply | None = None

    async def _line(self) -> bytes:
        if not self._reply:
            self._reply = await self._connection.open(
                "GET",
                self._path,
                query={"from": self._from},
                headers={"Accept": "application/x-ndjson"},
                limit=MAX_RESULT,
            )
            self._reply.allow(None)
        return await self._reply.line()

    async def _next(self) -> Row | None:
        deadline = None
        while True:
            try:
                line = await self._line()
                break
            except ConnectionException:
                await self._release()
                deadline = deadline or time.monotonic() + self._connection.max_wait
                if time.monotonic() >= deadline:
                    raise
                await self._io.sleep(0.2)
        if not line:
            return None
        row: Row = parse(line)
        self._from = row["sample_index"] + 1
        return row

    async def _release(self) -> None:
        if reply := self._reply:
            self._reply = None
            await reply.close()


def _k_query(k: int | Sequence[int]) -> dict[str, str]:
    ks = [k] if isinstance(k, int) else k
    if not ks or not all(isinstance(each, int) and each > 0 for each in ks):
        raise InvalidArgumentException("`k` must be whole numbers above 0, as in (1, 10)")
    return {"k": ",".join(map(str, ks))}


class BaseJob(Dual[M], Generic[M, J]):
    """All that `Job` and `AsyncJob` do. `J` is the class itself."""

    def __init__(self, job_id: str = "", **options: Unpack[ConnectionOptions]) -> None:
        self.id = job_id
        self._connection = Connection(self._io, {}).using(options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"

    @property
    def _path(self) -> str:
        return f"/jobs/{segment(self.id)}"

    @dual_static
    async def submit(self, samples: Rows, problems: Rows, **options: Unpack[JobOptions]) -> J:
        """Starts a job. Each of `samples` and `problems` is an iterable of dicts, or a file's path."""
        job = type(self)()
        await job._submit(samples, problems, options)
        return cast(J, job)

    async def _submit(self, samples: Rows, problems: Rows, options: JobOptions) -> None:
        check_keys("a job", options, JobOptions)
        connection, fields = Connection(self._io, options), for_server(options)
        headers = {"Idempotency-Key": fields.pop("idempotency_key", None) or secrets.token_hex(16)}
        with contextlib.closing(Body()) as body:
            await self._io.offload(lambda: body.fill(fields, problems, samples))
            try:
                reply = await connection.call("POST", "/jobs", content=body, headers=headers, harmless=True)
            except SandboxException as error:
                raise body.blame(error) from None
        self.id, self._connection = reply["id"], connection

    @dual_static
    async def list(self, **options: Unpack[ConnectionOptions]) -> builtins.list[JobStatus]:
        """The newest first."""
        connection, jobs, before = self._connection.using(options), [], None
        while True:
            page = await connection.call("GET", "/jobs", query={"limit": 1000, "before": before})
            jobs += [JobStatus._of(job) for job in page["jobs"]]
            if not (before := page["next"]):
                return jobs

    async def _status(self, k: int | Sequence[int] = _KS) -> JobStatus:
        return JobStatus._of(await self._connection.call("GET", self._path, query=_k_query(k)))

    status = dual(_status)

    def results(self, start: int = 0) -> Results[M]:
        """Iterate over it for the rows, until the job ends."""
        return Results(self._connection, f"{self._path}/results", start)

    async def _wait(
        self, k: int | Sequence[int] = _KS, progress: bool | Callback[Progress] = False
    ) -> Evaluation:
        """Returns every row and the scores. Raises `GradingException` if the job failed or was cancelled."""
        report = _Meter() if progress is True else progress or None
        total, passed, errors = (await self._status(k)).progress.samples, 0, 0
        rows, results = [], self.results()
        try:
            while row := await results._next():
                rows.append(row)
                passed, errors = passed + (row["passed"] is True), errors + (row["passed"] is None)
                await self._io.notify(report, Progress(total, len(rows), passed, errors))
        finally:
            await results._release()
        status = await self._status(k)
        if status.state != "done" or status.summary is None or len(rows) != total:
            raise GradingException(f"the job is {status.state}: {status.error or status.progress}")
        scores = {name: score for name, score in status.summary.items() if name.startswith("pass@")}
        return Evaluation(scores, status.progress, status.summary, rows)

    wait = dual(_wait)

    @dual
    async def cancel(self) -> JobStatus:
        """Stops it, and keeps the rows that it has."""
        return JobStatus._of(await self._connection.call("POST", f"{self._path}/cancel", harmless=True))

    async def _delete(self, request_timeout: float | None = None) -> None:
        """Stops it, and removes it with its rows."""
        await self._connection.call("DELETE", self._path, timeout=request_timeout)

    delete = dual(_delete)


class Job(BaseJob[Blocking, "Job"]):
    """An evaluation that the server keeps. `Job.submit` starts one, and `Job(id)` finds one again."""

    _io = BLOCKING


class AsyncJob(BaseJob[Awaiting, "AsyncJob"]):
    """A `Job` whose calls are awaited."""

    _io = AWAITING


async def _evaluate(
    io: IO,
    samples: Rows,
    problems: Rows,
    k: int | Sequence[int] = _KS,
    *,
    progress: bool | Callback[Progress] = True,
    **options: Unpack[JobOptions],
) -> Evaluation:
    """Grades samples as `flashpan eval` does. Each of the two is an iterable of dicts, or a file's path.

    `progress` is shown on standard error, or given to a function. The job is then removed from the server,
    even after an interruption; `Job.submit` makes one that stays.
    """
    _k_query(k)
    job = Job() if io is BLOCKING else AsyncJob()
    await job._submit(samples, problems, options)
    try:
        return await job._wait(k, progress)
    finally:
        with contextlib.suppress(SandboxException):
            await job._delete(_CLEAN_UP_SECONDS)


evaluate, evaluate_async = both(_evaluate)
