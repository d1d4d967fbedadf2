"""The user's own scores, judged like ours and stored with the run; and the table of any runs."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reslens.core.errors import InputError
from reslens.storage.database import Database, run_lock
from reslens.storage.reads import info_of, read_table
from reslens.storage.records import SCORES, StoredRun, table_of
from reslens.storage.runs import find_runs, list_runs
from reslens.tasks.analysis.signals import MEANINGS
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
        new = table_of(SCORES, _read_scores(scores, run))
        names = new["signal"].unique()
        kept = run.scores.filter(~pc.field("signal").isin(names))
        aggregated = aggregate(replace(run, scores=pa.concat_tables([kept, new])))
        evaluated = store_aggregate(database, run_id, aggregated)["evaluated"]
    return {name: evaluated[name] for name in names.to_pylist()}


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
    predictions = run.rows.predictions.select(["example_id", "correct"]).to_pydict()
    waiting = dict(zip(*predictions.values(), strict=True))  # a skipped example is not among them
    for place, (example, *cells) in table.rows:
        if example not in waiting:
            continue
        labelled = waiting.pop(example) is not None
        for name, cell in zip(table.columns, cells, strict=True):
            if not math.isnan(value := _number(cell)):
                yield {"example_id": example, "signal": name, "value": value}
            elif labelled:
                cause = f"{name!r} is {listing([cell or ''])}, which is not a number"
                raise refusal(table.name, cause, place, table.unit)
    if missing := [at for at, label in waiting.items() if label is not None]:
        cause = f"has no row for {len(missing):,} labelled answers, such as example_id {missing[0]}"
        raise refusal(table.name, cause)


def _number(cell: str | None) -> float:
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
    if lacking := [run_id for run_id in run_ids if given and not len(metrics[run_id])]:
        raise InputError(f"run {lacking[0]} has no metrics: it is unfinished, or has no labels")
    runs = [
        Compared(info_of(entries[run_id]), entries[run_id]["summary"], table)
        for run_id, table in metrics.items()
        if len(table)
    ]
    if not runs:
        raise InputError(f"{database.path} holds no complete run with labels")
    for run in runs:
        for caveat in (run.summary.get("detector_source") or {}).get("caveats", ()):
            _log.warning("in run %s, %s", run.info.run_id, caveat)
    return runs
