"""Whole runs without Ray: the same jobs, by the executor that works in this process."""

from functools import lru_cache
from types import SimpleNamespace

from reslens.core.option_parsing import parse_options
from reslens.core.options import Options, Settings
from reslens.core.progress import Progress
from reslens.tasks.data.example import Example
from reslens.tasks.detector.detector import as_detector
from reslens.workflows.job.in_process import InProcess
from reslens.workflows.job.job import Model
from reslens.workflows.job.job_data import given_data
from reslens.workflows.job.option_defaults import settle
from reslens.workflows.run.run import run_job
from reslens.workflows.run.sweep import Sweep, check_jobs
from tests.stored import prepared


def method(kind="score", **given):
    """With the defaults that it has for a model of any length."""
    model = Model(None, SimpleNamespace(context_length=None), None)
    chosen, options = settle(kind, Options(**given), model, given_data([]))
    return chosen(Settings.within(options))


def examples(rows):
    return [Example(example_id=0, **row) for row in rows]


@lru_cache(4)
def _loaded(files, lens):
    return InProcess.load(files, parse_options(device="cpu", lens=lens))


def job_here(model, dataset, kind="score", detector=None, **options):
    asked = parse_options(**{"dtype": "float32"} | options)
    (job,) = check_jobs(Sweep(kind, [model], [dataset], asked, detector))
    return job


def run_here(model, dataset, db, kind="score", detector=None, **options):
    """Like `reslens.run`, or with `kind="generate"` like `reslens generate --dataset`."""
    job, database = job_here(model, dataset, kind, detector, **options), prepared(db)
    executor = _loaded(job.model.files, job.options.lens)
    return run_job(job, database, executor, as_detector(detector), Progress())
