"""Whole runs out of, into and from a database: export, merge and delete."""

import re
from contextlib import ExitStack
from pathlib import Path

import duckdb

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.core.escaping import FORMULA_START
from reslens.core.files import replacing
from reslens.storage.database import Connection, Database
from reslens.storage.locks import run_lock
from reslens.storage.runs import done_query, find_runs
from reslens.storage.schema import literal
from reslens.storage.tables import DERIVED_TABLES, EXAMPLE_TABLES, VIEWS
from reslens.storage.writes import forget_run


def export_runs(database: Database, runs: list[str], folder: Path, form: str) -> dict[str, int]:
    """One file for each view, of the given runs or all. Returns each file's number of rows."""
    counts = {}
    with database.reading() as connection:
        chosen = ", ".join(map(literal, find_runs(connection, runs)))
        for name, view in VIEWS.items():
            found = connection.sql(f"FROM {name}")
            kinds = zip(found.columns, map(str, found.types), strict=True)
            columns = (
                ", ".join(_for_spreadsheets(*kind) for kind in kinds) if form == "csv" else "*"
            )
            query = (
                f"SELECT {columns} FROM {name} {f'WHERE run_id IN ({chosen})' if runs else ''} "
                f"ORDER BY {', '.join(('run_id', *view.key))}"
            )
            target = folder / f"{name}.{form}"
            try:
                with replacing(target) as scratch:
                    copy = f"COPY ({query}) TO {literal(str(scratch))} (FORMAT {form})"
                    counts[str(target)] = connection.execute(copy).fetchall()[0][0]
            except (OSError, duckdb.IOException) as error:
                raise ReslensError(f"cannot write {target}: {first_line(error)}") from error
    return counts


def _for_spreadsheets(column: str, kind: str) -> str:
    name = f'"{column}"'
    if kind == "VARCHAR":
        is_formula = f"regexp_matches({name}, {literal(FORMULA_START)})"
        return f"CASE WHEN {is_formula} THEN '''' || {name} ELSE {name} END AS {name}"
    return f"to_json({name}) AS {name}" if kind.endswith("]") else name


def merge_runs(database: Database, other: Database) -> dict[str, int]:
    """Copy what `other` has and `database` lacks. Returns the examples added to each run."""
    with other.reading() as connection:
        run_ids = [row[0] for row in connection.sql("SELECT run_id FROM stored_runs").fetchall()]
    if not all(re.fullmatch("[0-9a-f]{12}", run_id) for run_id in run_ids):  # they name folders
        raise InputError(f"{other.path} holds a run id that reslens did not make")
    database.prepare()
    if database.path.samefile(other.path):
        raise InputError(f"{other.path} is the database itself; name another to merge from")
    with ExitStack() as held:
        for run_id in run_ids:
            held.enter_context(run_lock(database, run_id))
        connection = held.enter_context(database.writing(other=other))
        return {run_id: _merge_run(connection, run_id) for run_id in run_ids}


def _merge_run(connection: Connection, run_id: str) -> int:
    own = f"run_id = {literal(run_id)}"
    new = connection.sql(
        f"SELECT example_id FROM ({done_query('other')}) WHERE {own} "
        f"EXCEPT SELECT example_id FROM ({done_query()}) WHERE {own}"
    ).to_arrow_table()
    if len(new):
        connection.register("new_examples", new)
        for name in EXAMPLE_TABLES:
            connection.execute(
                f"INSERT INTO stored_{name} BY NAME FROM other.stored_{name} "
                f"WHERE {own} AND example_id IN (FROM new_examples)"
            )
        connection.execute(
            f"""INSERT INTO stored_ledger SELECT {literal(run_id)},
                (SELECT min(example_id) FROM new_examples),
                list_distinct(flatten(list(forward_paths))) FROM other.stored_ledger WHERE {own}"""
        )
    if not connection.sql(f"FROM stored_runs WHERE {own} AND status = 'complete'").fetchall():
        connection.execute(f"INSERT OR REPLACE INTO stored_runs FROM other.stored_runs WHERE {own}")
    connection.execute(
        f"""INSERT INTO stored_embeddings FROM other.stored_embeddings WHERE {own}
            AND token_id NOT IN (SELECT token_id FROM stored_embeddings WHERE {own})"""
    )
    for name in DERIVED_TABLES:
        if not connection.sql(f"FROM stored_{name} WHERE {own} LIMIT 1").fetchall():
            connection.execute(f"INSERT INTO stored_{name} FROM other.stored_{name} WHERE {own}")
    return len(new)


def delete_run(database: Database, run_id: str) -> None:
    with run_lock(database, run_id), database.writing() as connection:
        forget_run(connection, run_id)
