"""Every pair of some models and data sets, on one Ray instance and into one database."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.core.options import DefaultModel, Options
from reslens.core.progress import Progress
from reslens.storage.database import Database
from reslens.storage.reads import read_entry
from reslens.tasks.data.example import Data
from reslens.tasks.detector.detector import Detector, DetectorLike, as_detector
from reslens.tasks.models.facts import model_facts, sharding_tokenizer
from reslens.tasks.models.model_files import locate_model
from reslens.tasks.report.wording import last_part
from reslens.workflows.cluster.executor import OnRay
from reslens.workflows.job.job import Job, Model
from reslens.workflows.job.job_data import load_data, with_found_columns
from reslens.workflows.job.option_defaults import is_chat, under_rule_of, with_options_of
from reslens.workflows.job.preparation import detector_for, lens_for, make_job
from reslens.workflows.job.run_result import RunResult, columns_in_words
from reslens.workflows.run.dry_run import plan
from reslens.workflows.run.run import result_of, run_job
from reslens.workflows.stored.reports import claim_report, compare_runs

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    kind: str
    models: Sequence[str | os.PathLike[str]]
    datasets: Sequence[Any]
    options: Options
    detector: DetectorLike = None
    needs_responses: bool = False  # whether the data must bring the answers, as for `verify`


def check_jobs(sweep: Sweep) -> list[Job]:
    """A job for each pair, as far as it can be known without the hardware."""
    detector = as_detector(sweep.detector)
    sweep = _as_used_by(detector, sweep) if detector else sweep
    if not sweep.models or not sweep.datasets:
        raise InputError("give at least one model and one data set")
    options = sweep.options
    located = [
        locate_model(model, options.revision, options.trust_remote_code) for model in sweep.models
    ]
    roles = _required_roles(sweep, detector)
    all_data = [load_data(sweep.kind, one, options, _log.warning, roles) for one in sweep.datasets]
    chat = bool(options.server_model) or any(is_chat(options, data) for data in all_data)
    detector_file = None
    if isinstance(sweep.detector, str | os.PathLike):
        detector_file = os.fspath(sweep.detector)
    jobs = []
    for files in located:
        facts = model_facts(files)
        lens = lens_for(options, files, facts)
        model = Model(files, facts, sharding_tokenizer(files, facts, chat), lens)
        for dataset, data in zip(sweep.datasets, all_data, strict=True):
            named = with_found_columns(options, data)
            job = make_job(sweep.kind, model, under_rule_of(detector, data), named, dataset)
            jobs.append(replace(job, detector_file=detector_file))
    return jobs


def _required_roles(sweep: Sweep, detector: Detector | None) -> tuple[str, ...]:
    """Their columns are found by their usual names."""
    lacks_context = detector and detector.needs_context and not sweep.options.context_column
    required = {"context": lacks_context, "response": sweep.needs_responses}
    return tuple(role for role, is_required in required.items() if is_required)


def _as_used_by(detector: Detector, sweep: Sweep) -> Sweep:
    """A detector brings its entailment model. Where no model is given, it brings all its own."""
    if not any(isinstance(model, DefaultModel) for model in sweep.models):
        return replace(
            sweep, options=with_options_of(detector, sweep.options, ["entailment_model"])
        )
    options = with_options_of(detector, sweep.options)
    return replace(sweep, models=[detector.model], options=options)


def run_sweep(
    sweep: Sweep, db: str | os.PathLike[str] | None, progress: Progress, dry_run: bool = False
) -> list[RunResult]:
    """A sweep of one pair raises its failure. A larger one reports it and goes on."""
    database, given_detector = Database(db), as_detector(sweep.detector)
    with OnRay(sweep.options, progress) as executor:
        progress.stage("checking models and data")
        jobs = check_jobs(sweep)
        if not dry_run:
            database.prepare()
        jobs = executor.expected = [executor.with_dtype(job) for job in jobs]
        detectors = [detector_for(job, given_detector, _log.warning) for job in jobs]
        if dry_run:
            return [
                result_of(job, "planned", database, summary=asdict(plan(job, executor)))
                for job in jobs
            ]
        _refuse_unplaceable(jobs, executor, database)
        for job in jobs:
            claim_report(database, job.info.run_id)
        for line in dict.fromkeys(_what_was_read(job.data) for job in jobs if job.data.columns):
            progress.tell(line)
        results = []
        for job, detector, name in zip(
            jobs, detectors, _names(sweep.options.name, jobs), strict=True
        ):
            has_room = not executor.placement(job).problem
            try:
                result = run_job(job, database, executor, detector, progress, has_room)
                results.append(result.named(name))
            except Exception as error:
                if len(jobs) == 1:
                    raise
                results.append(_failure(job, error, database))
    finished = [result.run_id for result in results if result.status == "complete"]
    complete = list(dict.fromkeys(finished))
    if len(complete) < 2 or jobs[0].method.free_text:
        return results
    progress.stage("drawing the comparison")
    comparison = compare_runs(database, complete)
    return [replace(result, comparison=comparison) for result in results]


def _names(name: str | None, jobs: list[Job]) -> list[str | None]:
    """Several runs are NAME/MODEL/DATASET, with the parts that vary, or else NAME/1 and so on."""
    if name is None or len(jobs) == 1:
        return [name] * len(jobs)
    models, datasets = [job.info.model for job in jobs], [job.info.dataset for job in jobs]
    varying = [parts for parts in (models, datasets) if len(set(parts)) > 1]
    endings = ["/".join(map(last_part, parts)) for parts in zip(*varying, strict=True)]
    if len(set(endings)) < len(jobs):
        endings = [str(number + 1) for number in range(len(jobs))]
    return [f"{name}/{ending}" for ending in endings]


def _failure(job: Job, error: Exception, database: Database) -> RunResult:
    is_bug = not isinstance(error, ReslensError)
    _log.error("%s on %s failed: %s", job.info.model, job.info.dataset, error, exc_info=is_bug)
    return result_of(job, "failed", database, error=first_line(error))


def _what_was_read(data: Data) -> str:
    return f"{data.name}: {len(data.table):,} examples; {columns_in_words(data.columns)}"


def _refuse_unplaceable(jobs: list[Job], executor: OnRay, database: Database) -> None:
    """A run that is complete needs no room."""
    for job in jobs:
        problem = executor.placement(job).problem
        if not problem:
            continue
        with database.reading() as connection:
            entry = read_entry(connection, job.info.run_id)
        if entry is None or entry["status"] != "complete":
            raise ReslensError(f"{job.info.model}: {problem}")
