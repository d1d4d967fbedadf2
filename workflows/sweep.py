"""Every pair of some models and data sets, on one Ray instance and into one database."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.core.options import Options
from reslens.core.progress import Progress
from reslens.storage.database import Database
from reslens.storage.runs import list_runs
from reslens.tasks.data.load import load_examples
from reslens.tasks.data.source import DataSource
from reslens.tasks.detector.detector import DetectorLike, as_detector, check_detector
from reslens.tasks.methods.registry import choose_method
from reslens.tasks.models.facts import model_facts, sharding_tokenizer
from reslens.tasks.models.model_files import locate_model
from reslens.workflows.cluster.executor import OnRay
from reslens.workflows.job import Data, Job, Model
from reslens.workflows.plan import plan
from reslens.workflows.preparation import is_chat, lens_for, make_job
from reslens.workflows.reports import claim_report, compare_runs
from reslens.workflows.result import RunResult, columns_in_words
from reslens.workflows.run import result_of, run_job

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    kind: str
    models: Sequence[str | os.PathLike[str]]
    datasets: Sequence[Any]
    options: Options
    detector: DetectorLike = None


def check_jobs(sweep: Sweep) -> list[Job]:
    """A job for each pair, as far as it can be known without the hardware."""
    if not sweep.models or not sweep.datasets:
        raise InputError("give at least one model and one data set")
    options, free_text = sweep.options, choose_method(sweep.kind, sweep.options).free_text
    if options.samples_text and options.seed is None:
        options = replace(options, seed=0)  # or the same command could not resume
    located = [locate_model(m, options.revision, options.trust_remote_code) for m in sweep.models]
    loaded = []
    for dataset in sweep.datasets:
        source = DataSource.within(options, dataset=dataset, needs_answers=not free_text)
        found = load_examples(source)
        hint = [found.number_hint] if found.number_hint and options.match != "number" else []
        for warning in [*found.warnings, *hint]:
            _log.warning("%s", warning)
        data = Data(found.name, found.table, found.digest, found.columns, found.extra_columns)
        single = options.single_token or (found.single_token and not options.unlabelled)
        loaded.append((data, replace(options, single_token=single), dataset))
    chat = any(is_chat(options, data) for data, _, _ in loaded)
    jobs = []
    for files in located:
        facts = model_facts(files)
        lens = lens_for(options, files, facts)
        model = Model(files, facts, sharding_tokenizer(files, facts, chat), lens)
        jobs += [make_job(sweep.kind, model, *own) for own in loaded]
    if isinstance(sweep.detector, str | os.PathLike):
        return [replace(job, detector_file=os.fspath(sweep.detector)) for job in jobs]
    return jobs


def run_sweep(
    sweep: Sweep, db: str | os.PathLike[str] | None, progress: Progress, dry_run: bool = False
) -> list[RunResult]:
    """A sweep of one pair raises its failure. A larger one reports it and goes on."""
    database, detector = Database(db), as_detector(sweep.detector)
    with OnRay(sweep.options, progress) as executor:
        progress.stage("checking models and data")
        jobs = check_jobs(sweep)
        if not dry_run:
            database.prepare()
        jobs = executor.expected = [executor.with_dtype(job) for job in jobs]
        for job in jobs:
            check_detector(detector, job.info, _log.warning)
        if dry_run:
            return [
                result_of(job, "planned", database, summary=plan(job, executor)) for job in jobs
            ]
        _refuse_unplaceable(jobs, executor, database)
        for job in jobs:
            claim_report(database, job.info.run_id)
        for line in dict.fromkeys(_what_was_read(job.data) for job in jobs if job.data.columns):
            progress.tell(line)
        results = []
        for job in jobs:
            try:
                has_room = not executor.placement(job).problem
                results.append(run_job(job, database, executor, detector, progress, has_room))
            except Exception as error:
                if len(jobs) == 1:
                    raise
                is_bug = not isinstance(error, ReslensError)
                pair = f"{job.info.model} on {job.info.dataset}"
                _log.error("%s failed: %s", pair, error, exc_info=is_bug)
                results.append(result_of(job, "failed", database, error=first_line(error)))
    complete = list(dict.fromkeys(r.run_id for r in results if r.status == "complete"))
    if len(complete) < 2 or jobs[0].method.free_text:
        return results
    progress.stage("drawing the comparison")
    comparison = compare_runs(database, complete)
    return [replace(result, comparison=comparison) for result in results]


def _what_was_read(data: Data) -> str:
    return f"{data.name}: {len(data.table):,} examples; {columns_in_words(data.columns)}"


def _refuse_unplaceable(jobs: list[Job], executor: OnRay, database: Database) -> None:
    """A run that is complete needs no room."""
    for job in jobs:
        if problem := executor.placement(job).problem:
            with database.reading() as connection:
                complete = {r["run_id"] for r in list_runs(connection) if r["status"] == "complete"}
            if job.info.run_id not in complete:
                raise ReslensError(f"{job.info.model}: {problem}")
