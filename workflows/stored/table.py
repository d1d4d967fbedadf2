"""What `reslens table` reads: the runs' metrics and scores, and only for gains their layers."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from reslens.core.errors import InputError
from reslens.storage.database import Database
from reslens.storage.reads import info_of, read_table
from reslens.storage.run_summary import DetectorSource, RunSummary
from reslens.storage.runs import find_runs, list_runs
from reslens.tasks.analysis.paired_signals import LabelledScores
from reslens.tasks.analysis.run_verdicts import judge_signals
from reslens.tasks.analysis.slices import slice_by
from reslens.tasks.report.compared_runs import Compared
from reslens.tasks.report.signal_metrics import answer_metrics
from reslens.workflows.stored.reports import load_run, store_slicing

_log = logging.getLogger(__name__)


def runs_with_metrics(
    database: Database, given: list[str], by: Sequence[str] = (), needs_scores: bool = False
) -> list[Compared]:
    """The given runs, or else every complete one that has labels and all that is asked for.

    The database is only read, but for the slices that `by` adds to it.
    """
    with database.reading() as connection:
        entries = {entry["run_id"]: entry for entry in list_runs(connection)}
        run_ids = find_runs(connection, given) or list(entries)
        metrics = {run_id: read_table(connection, run_id, "metrics") for run_id in run_ids}
    for run_id in run_ids:
        if given and not len(metrics[run_id]):
            raise InputError(f"run {run_id} has no metrics: it is unfinished, or has no labels")
    runs, refusals = [], []
    for run_id, table in metrics.items():
        if not len(table):
            continue
        entry = entries[run_id]
        run = Compared(info_of(entry), RunSummary.from_json(entry["summary"]), table)
        try:
            runs.append(_with_scores(database, run, by, needs_scores))
        except InputError as error:
            refusals.append(error)
    if refusals and (given or not runs):
        raise refusals[0]
    if not runs:
        raise InputError(f"{database.path} holds no complete run with labels")
    for refusal in refusals:
        _log.warning("left out, %s", refusal)
    for run in runs:
        _warn_of(run)
        if run.slicing:
            store_slicing(database, run.info.run_id, run.slicing)
    return runs


def with_gains(database: Database, run: Compared, signals: Sequence[str]) -> Compared:
    """With the verdicts on those of `signals` that it has. This reads the whole run, and fits."""
    measured = answer_metrics(run.metrics, run.info.n_layers)
    names = [name for name in signals if name in measured]
    gains = judge_signals(load_run(database, run.info.run_id), names)
    for reason in dict.fromkeys(one.text for one in gains.values() if one.gain is None):
        _log.warning("run %s: %s", run.info.run_id, reason)
    return replace(run, gains=gains)


def _with_scores(database: Database, run: Compared, by: Sequence[str], needed: bool) -> Compared:
    run_id = run.info.run_id
    with database.reading() as connection:
        scores = read_table(connection, run_id, "scores")
        predictions = read_table(connection, run_id, "predictions")
    if not len(scores):
        lack = (
            f"run {run_id} is of the first release, which stored no scores to slice or to pair; "
            "its command adds them"
        )
        if needed or by:
            raise InputError(lack)
        _log.warning("%s. Until then none of its signals is in bold", lack)
        return run
    answers = LabelledScores.of(predictions, scores, run.metrics)
    slicing = slice_by(by, run.info, predictions, answers) if by else None
    return replace(run, answers=answers, slicing=slicing)


def _warn_of(run: Compared) -> None:
    for caveat in (run.summary.detector_source or DetectorSource()).caveats:
        _log.warning("in run %s, %s", run.info.run_id, caveat)
