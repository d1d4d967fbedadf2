"""One run, from wherever it stood to complete, by either executor."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reslens.core.errors import ReslensError, first_line
from reslens.core.files import EXPERIMENT
from reslens.core.progress import Progress
from reslens.storage import writes
from reslens.storage.database import Database, run_lock
from reslens.storage.reads import (
    count_skipped,
    done_examples,
    info_of,
    read_entry,
    read_run,
)
from reslens.storage.records import Rows, ShardRows, StoredRun
from reslens.storage.run_summary import RunSummary
from reslens.storage.writes import Writer
from reslens.tasks.analysis.plugin_signals import with_plugin_scores
from reslens.tasks.detector.detector import Detector
from reslens.tasks.grading.graders import check_grader, keeping_verdicts
from reslens.tasks.prompts.sharding import KILLS_REPLICA, OUT_OF_MEMORY
from reslens.tasks.report.aggregation import aggregate
from reslens.workflows.job.experiment_file import write_experiment
from reslens.workflows.job.job import Job
from reslens.workflows.job.run_result import RunResult
from reslens.workflows.job.scoring import Executor, graded_shards
from reslens.workflows.run.server_replies import with_server_replies
from reslens.workflows.stored.regrade import regrade_if_outdated
from reslens.workflows.stored.reports import report_page, store_aggregate

_log = logging.getLogger(__name__)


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
        if has_room:
            _reopen_if_short_of_memory(run_id, database, progress)
        with database.reading(patience=None) as connection:
            entry = read_entry(connection, run_id)
        was_complete = entry is not None and entry["status"] == "complete"
        adds_scores = bool(detector or job.options.signal)
        if entry and adds_scores:
            with database.writing() as connection:
                writes.set_command(connection, run_id, job.info.command)

        if entry is None or not was_complete:
            summary = _complete(job, database, executor, detector, progress)
        elif adds_scores or not page.exists() or not _has_todays_analysis(entry):
            summary = store_aggregate(database, run_id, aggregate(_read(job, database), detector))
        else:
            summary = entry["summary"]
        has_new_command = adds_scores or not was_complete
        if not job.method.free_text and (
            has_new_command or not page.with_name(EXPERIMENT).exists()
        ):
            write_experiment(job, page.parent)
    if entry and job.options.grader:
        regraded = regrade_if_outdated(database, run_id, job.options)
        if regraded:
            return replace(regraded, columns=dict(job.data.columns))
    return result_of(job, "complete", database, summary=summary, report=page, reused=was_complete)


def _has_todays_analysis(entry: dict[str, Any]) -> bool:
    return RunSummary.from_json(entry["summary"]).is_current


def _reopen_if_short_of_memory(run_id: str, database: Database, progress: Progress) -> None:
    """Those examples were skipped for the hardware's sake, and there may be more of it now."""
    reasons = (OUT_OF_MEMORY, KILLS_REPLICA)
    with database.reading(patience=None) as connection:
        if count_skipped(connection, run_id, reasons) == 0:
            return
    with database.writing() as connection:
        count = writes.forget_skipped(connection, run_id, reasons)
    progress.tell(f"trying again the {count:,} examples that were skipped for want of memory")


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
    except Exception as error:
        _stop(job, database, "failed", first_line(error))
        raise
    except BaseException:
        _stop(job, database, "interrupted", None)
        raise


def _score_missing(
    job: Job, done: set[int], database: Database, executor: Executor, progress: Progress
) -> None:
    unshown = Progress()  # the examples' count shows enough
    grader = keeping_verdicts(job.grader, database, unshown, job.info.run_id)
    check_grader(grader)
    # No card is held while a server writes.
    answered = with_server_replies(job, done, database, progress) if job.method.from_server else job
    executor.start(job)  # the model loads while the examples are sharded
    sharded = executor.shard(answered).without(done)
    n_stored = len(done) + len(sharded.skipped)
    with Writer(database, job.info.run_id) as writer:
        writer.add(ShardRows(Rows(skipped=sharded.skipped)))
        for finished in graded_shards(job, executor, sharded.shards, _log.warning, grader):
            for shard in finished:
                writer.add(shard)
                n_stored += len(shard.rows.predictions) + len(shard.rows.skipped)
            progress.count(n_stored, job.info.examples)


def _read(job: Job, database: Database) -> StoredRun:
    """The run as it is to be analysed, with the scores of the user's signals."""
    with database.reading(patience=None) as connection:
        entry = read_entry(connection, job.info.run_id)
        assert entry
        run = read_run(connection, replace(info_of(entry), status="complete"))
    return with_plugin_scores(run, job.options.signal)


def _stop(job: Job, database: Database, status: str, cause: str | None) -> None:
    """If the database is itself the trouble, the run stays "running" and resumes all the same."""
    with suppress(ReslensError), database.writing(patience=1) as connection:
        writes.stop_run(connection, job.info.run_id, status, cause)
