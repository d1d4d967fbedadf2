"""Every pair of some models and data sets, on one Ray instance and into one database."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.core.options import Settings, dtype_name
from reslens.storage.database import Database
from reslens.storage.runs import list_runs
from reslens.tasks.data.source import DataSource
from reslens.tasks.detector.detector import DetectorLike, as_detector, check_detector
from reslens.tasks.models.model_files import locate_model
from reslens.workflows.cluster.ray_session import RaySession
from reslens.workflows.job import Job, check_pairs, make_job
from reslens.workflows.plan import plan
from reslens.workflows.progress import Progress
from reslens.workflows.reports import compare_runs
from reslens.workflows.resources import Resources
from reslens.workflows.result import RunResult
from reslens.workflows.run import run_job

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    models: Sequence[str | os.PathLike[str]]
    sources: Sequence[DataSource]
    settings: Settings
    revision: str | None = None
    dtype: str | None = None
    trust_remote_code: bool = False
    detector: DetectorLike = None


def run_sweep(
    sweep: Sweep, database: Database, asked: Resources, progress: Progress, dry_run: bool = False
) -> list[RunResult]:
    """A sweep of one pair raises its failure. A larger one reports it and goes on."""
    if not sweep.models or not sweep.sources:
        raise InputError("give at least one model and one data set")
    dtype, detector = dtype_name(sweep.dtype), as_detector(sweep.detector)
    progress.stage("checking models and data")
    models = [locate_model(m, sweep.revision, sweep.trust_remote_code) for m in sweep.models]
    pairs = check_pairs(models, sweep.sources, sweep.settings)
    if not dry_run:
        database.prepare()
    with RaySession(asked) as session:
        jobs = [make_job(pair, dtype, session.hardware, asked) for pair in pairs]
        for job in jobs:
            check_detector(detector, job.info, _log.warning)
        if dry_run:
            return [replace(_result(job, database, "planned"), summary=plan(job)) for job in jobs]
        _refuse_unplaceable(jobs, database)
        results = []
        for job in jobs:
            try:
                results.append(run_job(job, database, session, asked, detector, progress))
            except Exception as error:
                if len(jobs) == 1:
                    raise
                is_bug = not isinstance(error, ReslensError)
                pair_name = f"{job.info.model} on {job.info.dataset}"
                _log.error("%s failed: %s", pair_name, error, exc_info=is_bug)
                results.append(replace(_result(job, database, "failed"), error=first_line(error)))
    complete = list(dict.fromkeys(r.run_id for r in results if r.status == "complete"))
    if len(complete) < 2 or sweep.settings.kind != "score":
        return results
    progress.stage("drawing the comparison")
    comparison = compare_runs(database, complete)
    return [replace(result, comparison=comparison) for result in results]


def _refuse_unplaceable(jobs: list[Job], database: Database) -> None:
    """A run that is complete needs no room."""
    for job in (job for job in jobs if job.placement.problem):
        with database.reading() as connection:
            complete = {r["run_id"] for r in list_runs(connection) if r["status"] == "complete"}
        if job.info.run_id not in complete:
            raise ReslensError(f"{job.info.model}: {job.placement.problem}")


def _result(job: Job, database: Database, status: str) -> RunResult:
    return RunResult(job.info.run_id, job.info.model, job.info.dataset, status, database.path)
