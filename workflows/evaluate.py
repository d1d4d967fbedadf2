"""The user's own scores, judged like ours and stored with the run; and the table of any runs."""

import logging
import math
from collections.abc import Iterator
from typing import Any

from reslens.core.errors import InputError
from reslens.storage.database import Database, run_lock
from reslens.storage.reads import info_of, read_table
from reslens.storage.records import SCORES, StoredRun, table_of
from reslens.storage.runs import find_runs, list_runs
from reslens.tasks.analysis.signals import MEANINGS
from reslens.tasks.analysis.stored import outdated, with_user_scores
from reslens.tasks.report.aggregation import aggregate
from reslens.tasks.report.compared import Compared
from reslens.workflows.reports import claim_report, load_run, store_aggregate

MAX_NAME = 100  # characters of a column's name
_log = logging.getLogger(__name__)


def evaluate_run(database: Database, given: str, scores: Any) -> dict[str, dict[str, Any]]:
    """By column of `scores`, a file or a table. It replaces an earlier column of the same name."""
    with database.reading() as connection:
        (run_id,) = find_runs(connection, [given])
    database.prepare()
    claim_report(database, run_id)
    with run_lock(database, run_id):
        run = load_run(database, run_id)
        if run.info.status != "complete":
            raise InputError(f"run {run_id} is {run.info.status}; run its command again first")
        if not run.rows.predictions["correct"].drop_null():
            raise InputError(f"run {run_id} has no labels to judge scores by")
        new_scores = table_of(SCORES, _read_scores(scores, run))
        summary = store_aggregate(database, run_id, aggregate(with_user_scores(run, new_scores)))
    return {name: summary["evaluated"][name] for name in new_scores["signal"].unique().to_pylist()}


def _read_scores(scores: Any, run: StoredRun) -> Iterator[dict[str, Any]]:
    """Every labelled answer needs each score, or the signals would be judged on other answers."""
    from reslens.tasks.data.keyed import read_keyed
    from reslens.tasks.data.table import listing, refusal

    table = read_keyed(scores, "scores", run.info.run_id, set(run.rows.example_ids))
    if not table.columns:
        raise refusal(table.name, "needs a column for each score, beside example_id")
    for name in table.columns:
        if name in MEANINGS or not 0 < len(name.strip()) <= MAX_NAME:
            cause = f"of at most {MAX_NAME} characters that no signal of reslens has"
            raise refusal(table.name, f"the column {listing([name])} needs a name {cause}")
    predictions = run.rows.predictions
    answered = set(predictions["example_id"].to_pylist())  # and not skipped
    labelled = set(predictions["example_id"].filter(predictions["correct"].is_valid()).to_pylist())
    missing = set(labelled)
    for place, (example_id, *cells) in table.rows:
        if example_id not in answered:
            continue
        missing.discard(example_id)
        for name, cell in zip(table.columns, cells, strict=True):
            if cell is not None and not isinstance(cell, str):
                cause = f"{name!r} is a list or an object, where a score is one number"
                raise refusal(table.name, cause, place, table.unit)
            value = _number(cell)
            if not math.isnan(value):
                yield {"example_id": example_id, "signal": name, "value": value}
            elif example_id in labelled:
                cause = f"{name!r} is {listing([cell or ''])}, which is not a number"
                raise refusal(table.name, cause, place, table.unit)
    if missing:
        cause = f"has no row for {len(missing):,} labelled answers"
        raise refusal(table.name, f"{cause}, such as example_id {min(missing)}")


def _number(cell: str | None) -> float:
    """NaN if it is none."""
    try:
        return float(cell or "")
    except ValueError:
        return math.nan


def runs_with_metrics(database: Database, given: list[str]) -> list[Compared]:
    """The given runs, or else every complete one that has labels. The database is only read."""
    with database.reading() as connection:
        entries = {entry["run_id"]: entry for entry in list_runs(connection)}
        run_ids = find_runs(connection, given) or list(entries)
        metrics = {run_id: read_table(connection, run_id, "metrics") for run_id in run_ids}
    for run_id in run_ids:
        if given and not len(metrics[run_id]):
            raise InputError(f"run {run_id} has no metrics: it is unfinished, or has no labels")
    runs = [
        Compared(info_of(entries[run_id]), entries[run_id]["summary"], table)
        for run_id, table in metrics.items()
        if len(table)
    ]
    if not runs:
        raise InputError(f"{database.path} holds no complete run with labels")
    for run in runs:
        for warning in outdated(run.info, run.summary):
            _log.warning("%s", warning)
        for caveat in (run.summary.get("detector_source") or {}).get("caveats", ()):
            _log.warning("in run %s, %s", run.info.run_id, caveat)
    return runs
