"""This module grades many samples: it has `evaluate`, and the jobs that `evaluate` runs as."""

from __future__ import annotations

import builtins
import contextlib
import secrets
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast

from ._display import html_text, write_stderr
from ._http import (
    MAX_RESULT_BYTES,
    Connection,
    ConnectionOptions,
    Reply,
    check_keys,
    parse_json,
    path_segment,
)
from ._io import AWAITING, BLOCKING, IO, Awaiting, Blocking
from ._job_body import JobBody, Rows
from ._sync_async import (
    Callback,
    IOMode,
    SyncOrAsync,
    SyncOrAsyncIterable,
    sync_and_async,
    sync_or_async,
    sync_or_async_static,
)
from .errors import ConnectionException, GradingException, InvalidArgumentException, SandboxException
from .models import from_json
from .runs import GradingOptions, request_fields

if TYPE_CHECKING:
    from typing_extensions import Unpack

J = TypeVar("J")
Row = dict[str, Any]

_DEFAULT_KS = (1, 10, 100)
_CLEAN_UP_SECONDS = 10


class JobOptions(GradingOptions, total=False):
    """`JobOptions` are the keyword arguments of `evaluate` and `Job.submit`."""

    format: str | None
    language: str | None
    extract: bool | None
    """Takes each sample's code out of its Markdown fences."""
    isolate: Literal["rewind", "cell", "sandbox"] | None
    idempotency_key: str | None
    """The same key and rows give the same job, for as long as the server keeps it."""


@dataclass(frozen=True)
class Progress:
    """A `Progress` counts a job's samples."""

    samples: int
    done: int = 0
    passed: int = 0
    errors: int = 0
    """Counts the samples that could not be graded. They count in no score."""

    def __str__(self) -> str:
        errors = f", {self.errors} not graded" if self.errors else ""
        return f"{self.done}/{self.samples} samples, {self.passed} passed{errors}"


@dataclass(frozen=True)
class JobStatus:
    """A `JobStatus` says how far a job has come."""

    id: str
    state: Literal["running", "done", "cancelled", "failed"]
    progress: Progress
    tier: str | None = None
    error: str | None = None
    summary: dict[str, Any] | None = None

    @classmethod
    def _from_json(cls, reply: Mapping[str, Any]) -> JobStatus:
        return from_json(cls, reply, progress=from_json(Progress, reply["progress"]))


@dataclass(frozen=True)
class Evaluation:
    """An `Evaluation` is the outcome of a finished job."""

    scores: dict[str, float]
    """Holds `pass@1` and the other scores."""
    progress: Progress
    summary: dict[str, Any] = field(repr=False)
    """Holds all that `flashpan eval --json` prints."""
    rows: list[Row] = field(repr=False)
    """Holds the samples in their order, each with `passed`, `verdict`, `evidence` and the rest."""

    @property
    def evidence(self) -> dict[str, int]:
        """Counts the samples by how they were judged. A `shared` sample could have forged its pass."""
        return dict(self.summary.get("evidence", {}))

    def _repr_html_(self) -> str:
        lines = [str(self.progress)]
        for name, score in self.scores.items():
            low, high = self.summary["intervals"][name]
            lines.append(f"{name:<16}{score:.3f}  ({low:.3f} to {high:.3f})")
        lines += [f"{name:<16}{count}" for name, count in self.summary["verdicts"].items()]
        lines += [f"{name + ' evidence':<20}{count}" for name, count in self.evidence.items()]
        return html_text("\n".join(lines))


class _ProgressPrinter:
    """A `_ProgressPrinter` redraws one line on a terminal or in a notebook, and writes few lines to a log."""

    def __init__(self) -> None:
        self._can_redraw = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        self._last_shown = time.monotonic()

    def __call__(self, progress: Progress) -> None:
        is_last = progress.done == progress.samples
        if is_last or time.monotonic() - self._last_shown > (0.2 if self._can_redraw else 10):
            self._last_shown = time.monotonic()
            if self._can_redraw:
                write_stderr(f"\rflashpan: {progress}" + ("\n" if is_last else ""))
            else:
                write_stderr(f"flashpan: {progress}\n")


class Results(SyncOrAsyncIterable[IOMode, Row]):
    """`Results` yields a job's rows in their order, as they are graded.

    It goes on after a broken connection or a restart of the server.
    """

    def __init__(self, connection: Connection, path: str, start: int) -> None:
        self._connection = connection
        self._io = cast(IOMode, connection.io)
        self._path = path
        self._next_index = start
        self._reply: Reply | None = None

    async def _read_line(self) -> bytes:
        if not self._reply:
            self._reply = await self._connection.open(
                "GET",
                self._path,
                query={"from": self._next_index},
                headers={"Accept": "application/x-ndjson"},
                limit=MAX_RESULT_BYTES,
            )
            self._reply.set_body_timeout(None)
        return await self._reply.read_line()

    async def _next(self) -> Row | None:
        deadline = None
        while True:
            try:
                line = await self._read_line()
                break
            except ConnectionException:
                await self._release()
                deadline = deadline or time.monotonic() + self._connection.max_wait
                if time.monotonic() >= deadline:
                    raise
                await self._io.sleep(0.2)
        if not line:
            return None
        row: Row = parse_json(line)
        self._next_index = row["sample_index"] + 1
        return row

    async def _release(self) -> None:
        if reply := self._reply:
            self._reply = None
            await reply.close()


def _k_query(k: int | Sequence[int]) -> dict[str, str]:
    """Checks the `k` of pass@k, and returns it as a query."""
    ks = [k] if isinstance(k, int) else k
    if not ks or not all(isinstance(each, int) and each > 0 for each in ks):
        raise InvalidArgumentException("`k` must be whole numbers above 0, as in (1, 10)")
    return {"k": ",".join(map(str, ks))}


class BaseJob(SyncOrAsync[IOMode], Generic[IOMode, J]):
    """A `BaseJob` has all that `Job` and `AsyncJob` do. `J` is the subclass itself."""

    def __init__(self, job_id: str = "", **options: Unpack[ConnectionOptions]) -> None:
        self.id = job_id
        self._connection = Connection(self._io, {}).with_options(options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"

    @property
    def _path(self) -> str:
        return f"/jobs/{path_segment(self.id)}"

    @sync_or_async_static
    async def submit(self, samples: Rows, problems: Rows, **options: Unpack[JobOptions]) -> J:
        """Starts a job. Each of `samples` and `problems` is an iterable of dicts, or a file's path."""
        job = type(self)()
        await job._submit(samples, problems, options)
        return cast(J, job)

    async def _submit(
        self, samples: Rows, problems: Rows, options: JobOptions, max_errors: int | None = None
    ) -> None:
        check_keys("a job", options, JobOptions)
        connection = Connection(self._io, options)
        fields = request_fields(options)
        headers = {"Idempotency-Key": fields.pop("idempotency_key", None) or secrets.token_hex(16)}
        with contextlib.closing(JobBody()) as body:
            await self._io.run_off_loop(lambda: body.fill(fields, problems, samples))
            try:
                reply = await connection.call(
                    "POST",
                    "/jobs",
                    content=body,
                    query={"max_errors": max_errors},
                    headers=headers,
                    idempotent=True,
                )
            except SandboxException as error:
                raise body.locate_error(error) from None
        self.id = reply["id"]
        self._connection = connection

    @sync_or_async_static
    async def list(self, **options: Unpack[ConnectionOptions]) -> builtins.list[JobStatus]:
        """Returns the status of each job, the newest first."""
        connection = self._connection.with_options(options)
        jobs = []
        before = None
        while True:
            page = await connection.call("GET", "/jobs", query={"limit": 1000, "before": before})
            jobs += [JobStatus._from_json(job) for job in page["jobs"]]
            before = page["next"]
            if not before:
                return jobs

    async def _status(self, k: int | Sequence[int] = _DEFAULT_KS) -> JobStatus:
        """Returns the job's state and progress, and its summary if it has one."""
        return JobStatus._from_json(await self._connection.call("GET", self._path, query=_k_query(k)))

    status = sync_or_async(_status)

    def results(self, start: int = 0) -> Results[IOMode]:
        """Returns an iterable of the rows from the sample `start` on, which lasts until the job ends."""
        return Results(self._connection, f"{self._path}/results", start)

    async def _wait(
        self, k: int | Sequence[int] = _DEFAULT_KS, progress: bool | Callback[Progress] = False
    ) -> Evaluation:
        """Returns every row and the scores. Raises `GradingException` if the job failed or was cancelled."""
        report = _ProgressPrinter() if progress is True else progress or None
        total = (await self._status(k)).progress.samples
        passed = 0
        errors = 0
        rows = []
        results = self.results()
        try:
            while row := await results._next():
                rows.append(row)
                if row["passed"] is True:
                    passed += 1
                elif row["passed"] is None:
                    errors += 1
                await self._io.invoke_callback(report, Progress(total, len(rows), passed, errors))
        finally:
            await results._release()
        status = await self._status(k)
        if status.state != "done" or status.summary is None or len(rows) != total:
            raise GradingException(f"the job is {status.state}: {status.error or status.progress}")
        scores = {name: score for name, score in status.summary.items() if name.startswith("pass@")}
        return Evaluation(scores, status.progress, status.summary, rows)

    wait = sync_or_async(_wait)

    @sync_or_async
    async def cancel(self) -> JobStatus:
        """Stops the job, and keeps the rows that it has."""
        return JobStatus._from_json(
            await self._connection.call("POST", f"{self._path}/cancel", idempotent=True)
        )

    async def _delete(self, request_timeout: float | None = None) -> None:
        """Stops the job, and removes it with its rows."""
        await self._connection.call("DELETE", self._path, timeout=request_timeout)

    delete = sync_or_async(_delete)


class Job(BaseJob[Blocking, "Job"]):
    """A `Job` is an evaluation that the server keeps. `Job.submit` starts a job, and `Job(id)` finds it."""

    _io = BLOCKING


class AsyncJob(BaseJob[Awaiting, "AsyncJob"]):
    """An `AsyncJob` is a `Job` whose calls are awaited."""

    _io = AWAITING


async def grade_as_job(
    io: IO,
    samples: Rows,
    problems: Rows,
    options: JobOptions,
    *,
    k: int | Sequence[int] = 1,
    progress: bool | Callback[Progress] = False,
    max_errors: int | None = None,
) -> Evaluation:
    """Submits a job, waits for it and removes it. A refusal lists up to `max_errors` bad lines."""
    job = Job() if io is BLOCKING else AsyncJob()
    await job._submit(samples, problems, options, max_errors)
    try:
        return await job._wait(k, progress)
    finally:
        with contextlib.suppress(SandboxException):
            await job._delete(_CLEAN_UP_SECONDS)


async def _evaluate(
    io: IO,
    samples: Rows,
    problems: Rows,
    k: int | Sequence[int] = _DEFAULT_KS,
    *,
    progress: bool | Callback[Progress] = True,
    **options: Unpack[JobOptions],
) -> Evaluation:
    """Grades samples as `flashpan eval` does. `samples` and `problems` are iterables of dicts, or paths.

    `progress` is shown on standard error, or given to a function. The job is then removed from the server,
    even after an interruption; `Job.submit` makes one that stays.
    """
    _k_query(k)
    return await grade_as_job(io, samples, problems, options, k=k, progress=progress)


evaluate, evaluate_async = sync_and_async(_evaluate)
