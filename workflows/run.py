"""One run, from wherever it stood to complete."""

from contextlib import suppress

from reslens.core.errors import ReslensError, first_line
from reslens.storage import writes
from reslens.storage.database import Database
from reslens.storage.locks import run_lock
from reslens.storage.reads import info_of, read_entry, read_run
from reslens.tasks.detector.detector import Detector
from reslens.tasks.report.aggregation import aggregate
from reslens.workflows.cluster.ray_session import RaySession
from reslens.workflows.job import Job
from reslens.workflows.progress import Progress
from reslens.workflows.reports import report_page, store_aggregate
from reslens.workflows.resources import Resources
from reslens.workflows.result import RunResult


def run_job(
    job: Job,
    database: Database,
    session: RaySession,
    asked: Resources,
    detector: Detector | None,
    progress: Progress,
) -> RunResult:
    info = job.info
    page = report_page(database, info.run_id)
    with run_lock(database, info.run_id):
        with database.reading(patience=None) as connection:
            entry = read_entry(connection, info.run_id)
        if entry and entry["status"] == "complete":
            reused, summary = True, entry["summary"]
            if detector or not page.exists():
                with database.reading(patience=None) as connection:
                    run = read_run(connection, info_of(entry))
                summary = store_aggregate(database, info.run_id, aggregate(run, detector))
        else:
            reused, summary = False, _complete(job, database, session, asked, detector, progress)
    return RunResult(
        info.run_id,
        info.model,
        info.dataset,
        "complete",
        database.path,
        summary,
        page,
        None,
        reused,
    )


def _complete(
    job: Job,
    database: Database,
    session: RaySession,
    asked: Resources,
    detector: Detector | None,
    progress: Progress,
) -> dict[str, object]:
    if not session.connected:
        progress.stage("starting Ray")
        session.connect()
    from reslens.workflows.cluster.executor import aggregate_on_ray, score_missing

    with database.writing() as connection:
        writes.begin_run(connection, job.info)
    try:
        score_missing(job, database, asked, progress)
        progress.stage("computing metrics and drawing")
        aggregated = aggregate_on_ray(job.info, database, detector)
        return store_aggregate(database, job.info.run_id, aggregated)
    except BaseException as error:
        failed = isinstance(error, Exception)
        # If the database is itself the trouble, the run stays "running" and resumes all the same.
        with suppress(ReslensError), database.writing(patience=1) as connection:
            status, cause = ("failed", first_line(error)) if failed else ("interrupted", None)
            writes.stop_run(connection, job.info.run_id, status, cause)
        raise
