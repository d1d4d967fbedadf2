"""`reslens generate` for one prompt, in this process. What is stored is what was just shown."""

import logging
from dataclasses import replace
from pathlib import Path

from reslens.core.errors import InputError
from reslens.core.options import DefaultModel, Options
from reslens.core.terminal import note
from reslens.storage import writes
from reslens.storage.database import Database, run_lock
from reslens.storage.records import ShardRows, StoredRun
from reslens.tasks.detector.detector import as_detector
from reslens.tasks.models.model_files import locate_model
from reslens.tasks.report.aggregation import aggregate
from reslens.workflows.job.in_process import InProcess, Watcher
from reslens.workflows.job.job_data import one_prompt
from reslens.workflows.job.option_defaults import with_options_of
from reslens.workflows.job.preparation import detector_for
from reslens.workflows.job.run_result import RunResult
from reslens.workflows.stored.reports import claim_report, store_aggregate

_log = logging.getLogger(__name__)


def generate_and_store(
    model: str,
    prompt: str,
    options: Options,
    db: Path | None,
    detector_file: Path | None,
    watcher: Watcher | None,
) -> tuple[RunResult, StoredRun]:
    if not prompt.strip():
        raise InputError("the prompt is empty")
    detector, database = as_detector(detector_file), Database(db)
    if detector and isinstance(model, DefaultModel):
        model, options = detector.model, with_options_of(detector, options, "generate")
    files = locate_model(model, options.revision, options.trust_remote_code)
    database.prepare()
    note(f"loading {model}")
    executor = InProcess.load(files, options)
    job = executor.job("generate", one_prompt(prompt), options)
    job = replace(job, detector_file=str(detector_file) if detector_file else None)
    info = job.info
    detector = detector_for(job, detector, _log.warning)
    page = claim_report(database, info.run_id)
    with run_lock(database, info.run_id):
        run = executor.generate(job, detector, watcher)
        paths = tuple(sorted(executor.replica.engine.paths))
        with database.writing() as connection:
            writes.forget_run(connection, info.run_id)
            writes.begin_run(connection, info)
            writes.append_shards(connection, info.run_id, [ShardRows(run.rows, paths)])
        summary = store_aggregate(database, info.run_id, aggregate(run, detector))
    return RunResult.of(info, "complete", database, summary=summary, report=page), run
