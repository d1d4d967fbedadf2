"""A user's own query: it can read the results, and touch nothing else."""

import json
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import duckdb

from reslens.core.errors import InputError
from reslens.storage.database import Connection, Database

_FLOAT = struct.Struct("f")


@contextmanager
def run_query(database: Database, sql: str) -> Iterator[tuple[list[str], Iterator[list[Any]]]]:
    """The column names and the rows. The database is held until the block ends."""
    with database.reading() as connection:
        connection.execute("SET enable_external_access = false; SET lock_configuration = true")
        try:
            if not connection.extract_statements(sql):
                raise InputError("the query is empty")
            columns = connection.execute(sql).description or []
            readers = [_READERS.get(str(column[1])) for column in columns]
            yield [column[0] for column in columns], _rows(connection, readers)
        except duckdb.Error as error:
            if isinstance(error, duckdb.PermissionException) or "read-only mode" in str(error):
                raise InputError(
                    "`reslens sql` only reads this database; see `export`, `merge` and `delete`"
                ) from error
            raise InputError(_short(error)) from error


def _shortest(value: float) -> float:
    """A 32-bit number by its fewest digits, or 0.1 would print as 0.10000000149."""
    candidates = (float(f"{value:.{digits}g}") for digits in (7, 8, 9))
    return next((c for c in candidates if _FLOAT.pack(c) == _FLOAT.pack(value)), value)


_READERS: dict[str, Callable[[Any], Any]] = {"JSON": json.loads, "FLOAT": _shortest}


def _rows(cursor: Connection, readers: list[Callable[[Any], Any] | None]) -> Iterator[list[Any]]:
    while batch := cursor.fetchmany(2048):
        for row in batch:
            yield [
                read(cell) if read and cell is not None else cell
                for cell, read in zip(row, readers, strict=True)
            ]


def _short(error: duckdb.Error) -> str:
    """The cause and DuckDB's suggestion, without its echo of the query."""
    return "\n".join(re.split(r"\n+LINE \d+:", str(error))[0].strip().splitlines()[:2])
