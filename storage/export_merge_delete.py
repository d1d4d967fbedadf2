"""Whole runs out of, into and from a database: export, merge and delete."""

import logging
from contextlib import ExitStack
from pathlib import Path

import duckdb
import pyarrow.parquet as pq

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.core.escaping import FORMULA_START
from reslens.core.files import claim_files, refuse_link, remove_report, replacing
from reslens.storage.database import Connection, Database, is_damage, run_lock
from reslens.storage.replies import forget_replies, merge_replies
from reslens.storage.runs import done_query, find_runs, names_in, set_name
from reslens.storage.schema import literal, view_columns
from reslens.storage.tables import DERIVED_TABLES, EXAMPLE_TABLES, SHARED_TABLES, TABLES, VIEWS
from reslens.storage.writes import forget_run

_log = logging.getLogger(__name__)


def export_runs(database: Database, runs: list[str], out: Path | None, form: str) -> dict[str, int]:
    """One file for each view, of the given runs or all. Returns each file's number of rows."""
    folder = out or database.path.parent / "export"
    if not out:
        refuse_link(folder)
    counts = {}
    with database.reading() as connection, ExitStack() as finished:
        run_ids = find_runs(connection, runs)
        claim_files(folder, (f"{name}.{form}" for name in VIEWS), _is_export, "an export")
        for name in VIEWS:
            query = _export_query(connection, name, run_ids, form)
            target = folder / f"{name}.{form}"
            try:
                scratch = finished.enter_context(replacing(target))  # once all are written
                copy = f"COPY ({query}) TO {literal(str(scratch))} (FORMAT {form})"
                counts[str(target)] = connection.execute(copy).fetchall()[0][0]
            except (OSError, duckdb.IOException) as error:
                if is_damage(error):
                    raise
                raise ReslensError(f"cannot write {target}: {first_line(error)}") from error
    return counts


def _export_query(connection: Connection, name: str, run_ids: list[str], form: str) -> str:
    columns = "*"
    if form == "csv":
        view = connection.sql(f"FROM {name}")
        typed = zip(view.columns, view.types, strict=True)
        columns = ", ".join(_for_spreadsheets(column, str(sql_type)) for column, sql_type in typed)
    query = f"SELECT {columns} FROM {name}"
    if run_ids:
        query += f" WHERE run_id IN ({', '.join(map(literal, run_ids))})"
    return f"{query} ORDER BY {', '.join(('run_id', *VIEWS[name].key))}"


def _is_export(path: Path) -> bool:
    """Its columns are exactly its view's. With one more or fewer, somebody has worked on it."""
    with path.open("rb") as file:
        if path.suffix == ".csv":
            names = file.readline(4096).decode().removesuffix("\n").split(",")
        else:
            footer = pq.ParquetFile(file)
            names = footer.schema_arrow.names if "DuckDB" in footer.metadata.created_by else []
    return names == list(view_columns(path.stem))


def _for_spreadsheets(column: str, kind: str) -> str:
    name = f'"{column}"'
    if kind == "VARCHAR":
        is_formula = f"regexp_matches({name}, {literal(FORMULA_START)})"
        return f"CASE WHEN {is_formula} THEN '''' || {name} ELSE {name} END AS {name}"
    return f"to_json({name}) AS {name}" if kind.endswith("]") else name


def merge_runs(database: Database, other: Database) -> dict[str, int]:
    """Copy what `other` has and `database` lacks. Returns the examples added to each run."""
    with other.reading() as connection:
        rows = connection.sql("SELECT run_id FROM stored_runs").fetchall()
        run_ids = [other.checked_id(run_id) for (run_id,) in rows]
        # Read in full, so that its damage is not laid to the other file.
        for name in TABLES | SHARED_TABLES:
            connection.execute(f"SELECT max(hash(COLUMNS(*))) FROM stored_{name}").fetchall()
    database.prepare()
    if database.path.samefile(other.path):
        raise InputError(f"{other.path} is the database itself; name another to merge from")
    with ExitStack() as held:
        for run_id in run_ids:
            held.enter_context(run_lock(database, run_id))
        connection = held.enter_context(database.writing(other=other))
        merge_replies(connection)
        names = names_in(connection)
        added = {run_id: _merge_run(connection, run_id) for run_id in run_ids}
        _merge_names(connection, run_ids, names)
        return added


def _merge_names(connection: Connection, run_ids: list[str], names_here: dict[str, str]) -> None:
    """No name of this file changes its run, and no run here changes its name."""
    names, names_there = dict(names_here), names_in(connection, "other")
    for run_id in run_ids:
        name = names_there.get(run_id)
        if name and name not in names.values():
            names.setdefault(run_id, name)
        if name and names.get(run_id) != name:
            cause = f"it is named {names[run_id]!r}" if run_id in names else "another run has it"
            _log.warning("run %s comes without its name %r, as %s here", run_id, name, cause)
        set_name(connection, run_id, names.get(run_id))


def _merge_run(connection: Connection, run_id: str) -> int:
    of_run = f"run_id = {literal(run_id)}"
    gradings = connection.sql(
        f"""SELECT here.grading, there.grading FROM stored_runs here
            JOIN other.stored_runs there USING (run_id)
            WHERE {of_run} AND here.grading != there.grading"""
    ).fetchall()
    if gradings:
        here, there = gradings[0]
        _log.warning("run %s is left as it is: graded by %s here, by %s there", run_id, here, there)
        return 0
    added = _copy_new_examples(connection, run_id)
    if not connection.sql(f"FROM stored_runs WHERE {of_run} AND status = 'complete'").fetchall():
        connection.execute(
            f"INSERT OR REPLACE INTO stored_runs BY NAME FROM other.stored_runs WHERE {of_run}"
        )
    connection.execute(
        f"""INSERT INTO stored_embeddings BY NAME FROM other.stored_embeddings WHERE {of_run}
            AND token_id NOT IN (SELECT token_id FROM stored_embeddings WHERE {of_run})"""
    )
    for name in DERIVED_TABLES:
        if not connection.sql(f"FROM stored_{name} WHERE {of_run} LIMIT 1").fetchall():
            connection.execute(
                f"INSERT INTO stored_{name} BY NAME FROM other.stored_{name} WHERE {of_run}"
            )
    return added


def _copy_new_examples(connection: Connection, run_id: str) -> int:
    """They enter the ledger as one shard."""
    of_run = f"run_id = {literal(run_id)}"
    new_examples = connection.sql(
        f"SELECT example_id FROM ({done_query('other')}) WHERE {of_run} "
        f"EXCEPT SELECT example_id FROM ({done_query()}) WHERE {of_run}"
    ).to_arrow_table()
    if not len(new_examples):
        return 0
    connection.register("new_examples", new_examples)
    for name in EXAMPLE_TABLES:
        connection.execute(
            f"INSERT INTO stored_{name} BY NAME FROM other.stored_{name} "
            f"WHERE {of_run} AND example_id IN (FROM new_examples)"
        )
    connection.execute(
        f"""INSERT INTO stored_ledger SELECT {literal(run_id)},
            (SELECT min(example_id) FROM new_examples),
            list_distinct(flatten(list(forward_paths))) FROM other.stored_ledger WHERE {of_run}"""
    )
    return len(new_examples)


def delete_run(database: Database, run_id: str) -> None:
    """Its rows, the replies that it alone used, and its report and diffs, which hold its texts."""
    database.prepare()
    with run_lock(database, run_id):
        with database.writing() as connection:
            forget_run(connection, run_id)
            forget_replies(connection, run_id)
        results = database.path.parent
        for folder in (results / run_id, *results.glob(f"diff-*{run_id}*")):
            remove_report(folder)
