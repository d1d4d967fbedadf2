"""Reports beside the database, made from it alone."""

import hashlib
from pathlib import Path
from typing import Any

from reslens.core.errors import InputError
from reslens.core.files import write_files
from reslens.storage import writes
from reslens.storage.database import Database
from reslens.storage.reads import info_of, read_run, read_table
from reslens.storage.records import StoredRun
from reslens.storage.runs import find_runs, list_runs
from reslens.tasks.report.aggregation import Aggregated, aggregate


def report_page(database: Database, name: str) -> Path:
    return database.path.parent / name / "report.html"


def store_aggregate(database: Database, run_id: str, aggregated: Aggregated) -> dict[str, Any]:
    """Complete the run, write its report, and return its summary."""
    with database.writing() as connection:
        writes.replace_table(connection, run_id, "detections", aggregated.detections)
        writes.finish_run(connection, run_id, aggregated.metrics, aggregated.summary)
    write_files(report_page(database, run_id).parent, aggregated.files)
    return aggregated.summary


def load_run(database: Database, given: str | None) -> StoredRun:
    """The run whose id starts with `given`, or else the latest."""
    with database.reading() as connection:
        entries = {entry["run_id"]: entry for entry in list_runs(connection)}
        if not entries:
            raise InputError(f"{database.path} holds no runs")
        run_id = list(entries)[-1] if given is None else find_runs(connection, [given])[0]
        return read_run(connection, info_of(entries[run_id]))


def redraw(database: Database, given: list[str]) -> Path:
    """One run's report, or the comparison of several. The database is only read."""
    with database.reading() as connection:
        run_ids = find_runs(connection, given)
    if len(run_ids) > 1:
        return compare_runs(database, run_ids)
    run = load_run(database, next(iter(run_ids), None))
    page = report_page(database, run.info.run_id)
    write_files(page.parent, aggregate(run).files)
    return page


def compare_runs(database: Database, run_ids: list[str]) -> Path:
    from reslens.tasks.report.compared import Compared
    from reslens.tasks.report.contents import comparison_report

    with database.reading() as connection:
        entries = {entry["run_id"]: entry for entry in list_runs(connection)}
        metrics = {run_id: read_table(connection, run_id, "metrics") for run_id in run_ids}
    compared = []
    for run_id in run_ids:
        entry = entries[run_id]
        if entry["kind"] != "score":
            raise InputError(f"run {run_id} is a generation, which has no answers to compare")
        if entry["status"] == "complete":
            compared.append(Compared(info_of(entry), entry["summary"], metrics[run_id]))
        else:
            so_far = aggregate(load_run(database, run_id))
            compared.append(Compared(info_of(entry), so_far.summary, so_far.metrics))
    name = hashlib.sha256(" ".join(sorted(run_ids)).encode()).hexdigest()[:8]
    page = report_page(database, f"comparison-{name}")
    write_files(page.parent, comparison_report(compared))
    return page
