"""`reslens verify --dataset`: a run that reads a log's answers with a detector, and its flags."""

import os
from dataclasses import replace

from reslens.core.options import DEFAULT_MODEL, Options
from reslens.core.progress import Progress
from reslens.storage.database import Database
from reslens.storage.run_summary import RunSummary
from reslens.tasks.detector.detector import DetectorLike
from reslens.tasks.prompts.encoding import EMPTY_ANSWER
from reslens.tasks.report.flags import Flags, flags_of
from reslens.workflows.job.run_result import RunResult
from reslens.workflows.run.sweep import Sweep, run_sweep
from reslens.workflows.stored.reports import load_run


def verify_dataset(
    dataset: str,
    detector: DetectorLike,
    options: Options,
    db: str | os.PathLike[str] | None,
    progress: Progress,
) -> tuple[RunResult, Flags]:
    """Labels come only from a column that an option names, since a reference shows no support."""
    if not options.changed("label_column", "spans_column", "answer_column"):
        options = replace(options, unlabelled=True)
    sweep = Sweep("score", [DEFAULT_MODEL], [dataset], options, detector, needs_responses=True)
    (result,) = run_sweep(sweep, db, progress)
    return result, flags_of(load_run(Database(result.db), result.run_id))


def unchecked_answers(result: RunResult) -> int:
    """Those that were skipped, and may claim something."""
    summary = RunSummary.from_json(result.summary)
    return summary.skipped - summary.skip_reasons.get(EMPTY_ANSWER, 0)
