"""One run, from wherever it stood to complete, by either executor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from reslens.core.errors import ReslensError, first_line
from reslens.core.progress import Progress
from reslens.storage import writes
from reslens.storage.database import Database, run_lock
from reslens.storage.reads import done_examples, info_of, read_entry, read_run
from reslens.storage.records import Rows, ShardRows, StoredRun
from reslens.storage.writes import Writer
from reslens.tasks.detector.detector import Detector
from reslens.tasks.prompts.sharding import Shard, Sharded
from reslens.tasks.report.aggregation import Aggregated, aggregate
from reslens.workflows.job import Job, Workload
from reslens.workflows.reports import report_page, store_aggregate
from reslens.workflows.result import RunResult

T = TypeVar("T")


class Executor(Protocol):
    """Where a job's steps run: `OnRay`, or `InProcess`."""

    @property
    def replicas(self) -> int:
        """How many are ready."""

    def start(self, job: Workload) -> None:
        """Begin to load the model."""

    def shard(self, job: Job) -> Sharded: ...

    def map(
        self, job: Workload, task: Callable[[Any, Shard], T], shards: Sequence[Shard]
    ) -> Iterator[list[T]]:
        """`task(replica, shard)` for each shard, exactly once, as they finish."""

    def aggregate(self, run: StoredRun, detector: Detector | None) -> Aggregated: ...


def run_job(
    job: Job, database: Database, executor: Executor, detector: Detector | None, progress: Progress
) -> RunResult:
    run_id = job.info.run_id
    page = report_page(database, run_id)
    with run_lock(database, run_id):
        with database.reading(patience=None) as connection:
            entry = read_entry(connection, run_id)
        reused = bool(entry and entry["status"] == "complete")
        if not entry or not reused:
            summary = _complete(job, database, executor, detector, progress)
        elif detector or not page.exists():
            with database.reading(patience=None) as connection:
                run = read_run(connection, info_of(entry))
            summary = store_aggregate(database, run_id, aggregate(run, detector))
        else:
            summary = entry["summary"]
    return RunResult.of(job.info, "complete", database, summary=summary, report=page, reused=reused)


def _complete(
    job: Job, database: Database, executor: Executor, detector: Detector | None, progress: Progress
) -> dict[str, Any]:
    with database.writing() as connection:
        writes.begin_run(connection, job.info)
        done = done_examples(connection, job.info.run_id)
    try:
        if len(done) < job.info.examples:
            _score_missing(job, done, database, executor, progress)
        progress.stage("computing metrics and drawing")
        with database.reading(patience=None) as connection:
            run = read_run(connection, replace(job.info, status="complete"))
        return store_aggregate(database, job.info.run_id, executor.aggregate(run, detector))
    except BaseException as error:
        failed = isinstance(error, Exception)
        # If the database is itself the trouble, the run stays "running" and resumes all the same.
        with suppress(ReslensError), database.writing(patience=1) as connection:
            status, cause = ("failed", first_line(error)) if failed else ("interrupted", None)
            writes.stop_run(connection, job.info.run_id, status, cause)
        raise


def _score_missing(
    job: Job, done: set[int], database: Database, executor: Executor, progress: Progress
) -> None:
    executor.start(job)  # the model loads while the examples are sharded
    sharded = executor.shard(job).without(done)
    stored = len(done) + len(sharded.skipped)
    with Writer(database, job.info.run_id) as writer:
        writer.add(ShardRows(Rows(skipped=sharded.skipped)))
        for finished in executor.map(job, job.method, sharded.shards):
            for shard in finished:
                writer.add(shard)
                stored += len(shard.rows.predictions) + len(shard.rows.skipped)
            if executor.replicas or finished:
                progress.count(stored, job.info.examples, executor.replicas)
