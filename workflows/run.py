"""One run, from wherever it stood to complete, by either executor."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

from reslens.core.errors import ReslensError, first_line
from reslens.core.progress import Progress
from reslens.storage import writes
from reslens.storage.database import Database, run_lock
from reslens.storage.reads import (
    done_examples,
    info_of,
    read_entry,
    read_run,
    tokens_without_embedding,
)
from reslens.storage.records import EXAMPLES, Rows, ShardRows, StoredRun, table_of
from reslens.storage.writes import Writer
from reslens.tasks.detector.detector import Detector
from reslens.tasks.methods.method import embed_tokens
from reslens.tasks.prompts.sharding import Shard, Sharded
from reslens.tasks.report.aggregation import Aggregated, aggregate
from reslens.workflows.job import Job, Workload
from reslens.workflows.reports import report_page, store_aggregate
from reslens.workflows.result import RunResult

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Executor(Protocol):
    """Where a job's steps run: `OnRay`, or `InProcess`."""

    @property
    def replicas(self) -> int:
        """How many are ready."""

    def start(self, job: Workload) -> None:
        """Begin to load the model."""

    def shard(self, job: Job) -> Sharded: ...

    def map(
        self,
        job: Workload,
        task: Callable[[Any, Any], T],
        shards: Sequence[Any],
        keep: bool = False,
    ) -> Iterator[list[T]]:
        """`task(replica, shard)` for each shard, exactly once, as they finish.

        With `keep`, the replicas stay for another call.
        """

    def aggregate(self, run: StoredRun, detector: Detector | None) -> Aggregated: ...


def result_of(job: Job, status: str, database: Database, **more: Any) -> RunResult:
    return RunResult.of(job.info, status, database, columns=dict(job.data.columns), **more)


def run_job(
    job: Job,
    database: Database,
    executor: Executor,
    detector: Detector | None,
    progress: Progress,
    has_room: bool = True,
) -> RunResult:
    """Without room for a replica, a complete run is handed back with whatever it lacks."""
    run_id = job.info.run_id
    page = report_page(database, run_id)
    with run_lock(database, run_id):
        with database.reading(patience=None) as connection:
            entry = read_entry(connection, run_id)
            lacking = [] if job.method.free_text else tokens_without_embedding(connection, run_id)
        reused = bool(entry and entry["status"] == "complete")
        if entry and entry["grading"] != job.info.grading:
            _tell_of_earlier_rules(job, entry, database)
        if lacking and has_room:
            _add_embeddings(job, lacking, database, executor, keep=not reused)
        if entry and detector:
            with database.writing() as connection:
                writes.set_command(connection, run_id, job.info.command)
        if not entry or not reused:
            summary = _complete(job, database, executor, detector, progress)
        elif detector or lacking or not page.exists():
            run = _read(job, database)
            summary = store_aggregate(database, run_id, aggregate(run, detector))
        else:
            summary = entry["summary"]
    return result_of(job, "complete", database, summary=summary, report=page, reused=reused)


def _read(job: Job, database: Database) -> StoredRun:
    with database.reading(patience=None) as connection:
        entry = read_entry(connection, job.info.run_id)
        assert entry
        return read_run(connection, replace(info_of(entry), status="complete"))


def _tell_of_earlier_rules(job: Job, entry: dict[str, Any], database: Database) -> None:
    """A stored run keeps its grades. An unfinished one gets the rest by today's rules."""
    earlier, today, run_id = entry["grading"], job.info.grading, job.info.run_id
    if entry["status"] != "complete" and today not in (rules := earlier.split(" + ")):
        with database.writing() as connection:
            writes.set_grading(connection, run_id, " + ".join([*rules, str(today)]))
    again = f"`reslens delete {run_id}` and this command"
    remedy = f"{again} give today's"
    if job.method.new_tokens:
        remedy = f"`reslens grade {run_id} --match {job.options.match}` grades its replies anew"
        remedy += f", and {again} also write them anew"
    _log.warning(
        "run %s keeps grades by the earlier rules %r, and today's are %r; %s",
        *(run_id, earlier, today, remedy),
    )


def _add_embeddings(
    job: Job, token_ids: list[int], database: Database, executor: Executor, keep: bool
) -> None:
    """For a run that was begun before the control existed."""
    shard = Shard(table_of(EXAMPLES, [{"example_id": 0}]), ())
    for found in executor.map(job, partial(embed_tokens, token_ids), [shard], keep):
        shards = [ShardRows(Rows(embeddings=one.rows.embeddings)) for one in found]
        if shards:
            with database.writing() as connection:
                writes.append_shards(connection, job.info.run_id, shards)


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
        aggregated = executor.aggregate(_read(job, database), detector)
        return store_aggregate(database, job.info.run_id, aggregated)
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
