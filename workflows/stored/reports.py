"""Reports beside the database, made from it alone."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from reslens.core.errors import InputError, ReslensError
from reslens.core.files import PAGE, RUN_FIGURES, claim_files, refuse_link, write_files
from reslens.storage import writes
from reslens.storage.database import Database
from reslens.storage.reads import info_of, read_columns, read_run, read_table
from reslens.storage.records import SLICES, StoredRun
from reslens.storage.run_summary import RunSummary
from reslens.storage.runs import find_runs, list_runs
from reslens.tasks.analysis.slices import column_values
from reslens.tasks.methods.all_methods import method_of
from reslens.tasks.report.aggregation import Aggregated, aggregate
from reslens.tasks.report.compared_runs import GRADE_COLUMNS, Compared, with_links

if TYPE_CHECKING:
    from reslens.tasks.analysis.slices import Slicing

_SLICES_PATIENCE_SECONDS = 2
_log = logging.getLogger(__name__)


def report_page(database: Database, run_id: str) -> Path:
    return database.path.parent / database.checked_id(run_id) / PAGE


def claim_report(database: Database, run_id: str) -> Path:
    """The run's page, unless somebody else's files are in its way. Call it before the work."""
    page = report_page(database, run_id)
    refuse_link(page.parent)
    claim_files(page.parent, [PAGE, *RUN_FIGURES])
    return page


def _write_report(database: Database, run_id: str, files: dict[str, bytes]) -> Path:
    """With links to the comparisons that hold the run."""
    page = claim_report(database, run_id)
    beside = database.path.parent.glob("comparison-*/comparison.csv")
    tables = {path.parent.name: path.read_bytes() for path in beside if path.is_file()}
    write_files(page.parent, files | {PAGE: with_links(files[PAGE], run_id, tables)})
    return page


def store_aggregate(database: Database, run_id: str, aggregated: Aggregated) -> dict[str, Any]:
    """Complete the run, write its report, and return its summary as `RunResult` has it."""
    with database.writing() as connection:
        writes.replace_table(connection, run_id, "detections", aggregated.detections)
        writes.replace_table(connection, run_id, "scores", aggregated.scores)
        for name, table in aggregated.sentence_results.tables().items():
            writes.replace_table(connection, run_id, name, table)
        slices = [SLICES.empty_table(), *(slicing.table() for slicing in aggregated.slicings)]
        writes.replace_table(connection, run_id, "slices", pa.concat_tables(slices))
        writes.finish_run(connection, run_id, aggregated.metrics, aggregated.summary)
    _write_report(database, run_id, aggregated.files)
    return aggregated.summary.as_json()


def store_slicing(database: Database, run_id: str, slicing: "Slicing") -> None:
    """A table or a page is worth having even from a database that cannot be written."""
    slices = slicing.table()
    try:
        database.prepare()
        with database.writing(_SLICES_PATIENCE_SECONDS) as connection:
            writes.replace_slices(connection, run_id, slicing.column, slices)
    except ReslensError as error:
        _log.warning("the slices of run %s are not stored for SQL: %s", run_id, error)


def with_slicing(run: StoredRun, by: Sequence[str]) -> StoredRun:
    """The run with this column last in `sliced_by`, unless it cannot be sliced by it."""
    if not run.rows.predictions["correct"].drop_null():
        raise InputError(f"run {run.info.run_id} has no labels, which --by needs")
    column, _ = column_values(run.info, run.rows.predictions, by)
    return replace(run, sliced_by=(*(other for other in run.sliced_by if other != column), column))


def load_run(database: Database, given: str | None) -> StoredRun:
    """The run whose id starts with `given`, or else the latest."""
    with database.reading() as connection:
        entries = {entry["run_id"]: entry for entry in list_runs(connection)}
        if not entries:
            raise InputError(f"{database.path} holds no runs")
        run_id = list(entries)[-1] if given is None else find_runs(connection, [given])[0]
        return read_run(connection, info_of(entries[run_id]))


def redraw(database: Database, given: list[str], by: Sequence[str] = ()) -> Path:
    """One run's report, or the comparison of several.

    The database is only read, but for the slices that `by` adds to it.
    """
    with database.reading() as connection:
        run_ids = find_runs(connection, given)
    if len(run_ids) > 1:
        return compare_runs(database, run_ids, by)
    run = load_run(database, next(iter(run_ids), None))
    claim_report(database, run.info.run_id)
    return _write_report(database, run.info.run_id, _drawn(database, run, by).files)


def _drawn(database: Database, run: StoredRun, by: Sequence[str]) -> Aggregated:
    if not by:
        return aggregate(run)
    drawn = aggregate(with_slicing(run, by))
    if run.info.status == "complete" and len(run.scores):  # or they are not of the stored scores
        store_slicing(database, run.info.run_id, drawn.slicings[-1])
    return drawn


def compare_runs(database: Database, run_ids: list[str], by: Sequence[str] = ()) -> Path:
    from reslens.tasks.report.report_files import comparison_report

    with database.reading() as connection:
        entries = {entry["run_id"]: entry for entry in list_runs(connection)}
        metrics = {run_id: read_table(connection, run_id, "metrics") for run_id in run_ids}
        grades = {
            run_id: read_columns(connection, run_id, "predictions", *GRADE_COLUMNS)
            for run_id in run_ids
        }
    name = hashlib.sha256(" ".join(sorted(run_ids)).encode()).hexdigest()[:8]
    folder = database.path.parent / f"comparison-{name}"
    refuse_link(folder)
    compared, reports = [], {}
    for run_id in run_ids:
        entry, page = entries[run_id], claim_report(database, run_id)
        if method_of(info_of(entry)).free_text:
            raise InputError(f"run {run_id} is a generation, which has no answers to compare")
        summary = RunSummary.from_json(entry["summary"])
        analysed = entry["status"] == "complete" and summary.is_current
        if analysed and not by and page.exists() and page.stat().st_size:
            compared.append(Compared(info_of(entry), summary, metrics[run_id]))
            reports[run_id] = {PAGE: page.read_bytes()}
        else:
            drawn = _drawn(database, load_run(database, run_id), by)
            slicing = drawn.slicings[-1] if by else None
            compared.append(Compared(info_of(entry), drawn.summary, drawn.metrics, slicing=slicing))
            reports[run_id] = drawn.files
    compared = [replace(run, grades=grades[run.info.run_id]) for run in compared]
    write_files(folder, comparison_report(compared))
    for run_id, files in reports.items():
        _write_report(database, run_id, files)
    return folder / PAGE
