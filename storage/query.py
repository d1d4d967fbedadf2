"""A user's own query: it can read the results, and touch nothing else."""

import json
import queue
import re
import struct
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import duckdb

from reslens.core.errors import InputError, ReslensError
from reslens.storage.database import Connection, Database, is_damage
from reslens.storage.runs import find_runs
from reslens.storage.schema import comment_on_views, literal
from reslens.storage.tables import VIEWS

if TYPE_CHECKING:
    import pyarrow as pa

Result = tuple[list[str], Iterator[list[Any]]]  # the column names, and the rows

_FLOAT = struct.Struct("f")
_CATALOG = re.compile("duckdb_|information_schema|pg_|describe|show", re.IGNORECASE)
_WRITING = re.compile("read-only mode|attached database")
_CHUNK_CHARACTERS = 2**16
_CHUNKS_AHEAD = 1024


@contextmanager
def run_query(database: Database, sql: str) -> Iterator[Result]:
    """The database is held until the block ends."""
    with database.reading() as connection, _guarding(connection, sql):
        yield _result(connection.execute(sql))


def query_table(database: Database, sql: str) -> "pa.Table":
    """All rows at once. The database is free again when this returns."""
    with database.reading() as connection, _guarding(connection, sql):
        rows = connection.sql(sql)
        if rows is None:
            raise InputError("the statement gives no table")
        return rows.to_arrow_table()


def view_of_run(database: Database, view: str, run_id: str) -> "pa.Table":
    """One run's rows, in the order of the view's key."""
    if view not in VIEWS:
        raise InputError(f"there is no view {view!r}; there are {', '.join(VIEWS)}")
    order = ", ".join(("run_id", *VIEWS[view].key))
    with database.reading() as connection:
        find_runs(connection, [run_id])  # one that is gone would pass for one without rows
        rows = connection.sql(f"FROM {view} WHERE run_id = {literal(run_id)} ORDER BY {order}")
        return rows.to_arrow_table()


def stream_query(
    database: Database, sql: str, as_text: Callable[..., Iterator[str]]
) -> Generator[str]:
    """`as_text(names, rows)` in chunks, as they are ready.

    The query runs ahead of its reader, so that a pager seldom holds the database. Where it cannot
    run any further ahead and a run waits to write, it gives way.
    """
    chunks: queue.SimpleQueue[str | BaseException | None] = queue.SimpleQueue()
    room = threading.Semaphore(_CHUNKS_AHEAD)
    opened: list[Connection] = []  # the query's connection, once there is one

    def wait_for_room() -> None:
        while not room.acquire(blocking=False):
            if database.awaited or database.stop_waiting.wait(0.01):
                raise ReslensError(
                    "the result is cut short: it was being read slowly while a run waited for "
                    f"{database.path}. Send it to a file, and read that"
                )

    def work() -> None:
        try:
            with database.reading() as connection:
                opened.append(connection)
                with _guarding(connection, sql):
                    for chunk in _chunks(as_text(*_result(connection.execute(sql)))):
                        wait_for_room()
                        chunks.put(chunk)
            chunks.put(None)
        except BaseException as error:  # raised again in the thread that reads
            chunks.put(error)

    thread = threading.Thread(target=work, name="reslens-query", daemon=True)
    thread.start()
    try:
        while True:
            chunk = chunks.get()
            if chunk is None:
                break
            if isinstance(chunk, BaseException):
                raise chunk
            yield chunk
            room.release()
    finally:
        database.stop_waiting.set()
        while thread.is_alive():
            for connection in opened:
                with suppress(duckdb.ConnectionException):  # it has closed since
                    connection.interrupt()
            thread.join(0.05)


def _chunks(texts: Iterator[str]) -> Iterator[str]:
    parts, size = [], 0
    for text in texts:
        parts.append(text)
        size += len(text)
        if size >= _CHUNK_CHARACTERS:
            yield "".join(parts)
            parts, size = [], 0
    yield "".join(parts)


@contextmanager
def _guarding(connection: Connection, sql: str) -> Iterator[None]:
    """Inside the block `sql` can only read, and its failure is the user's error."""
    if _CATALOG.search(sql):
        with suppress(duckdb.InvalidInputException):  # a file of today's format has its own
            comment_on_views(connection)
    connection.execute("SET enable_external_access = false; SET lock_configuration = true")
    connection.execute("BEGIN READ ONLY")  # an older file's views are in memory, and writable
    try:
        if not connection.extract_statements(sql):
            raise InputError("the query is empty")
        yield
    except duckdb.Error as error:
        if is_damage(error):
            raise
        if isinstance(error, duckdb.PermissionException) or _WRITING.search(str(error)):
            raise InputError(
                "`reslens sql` only reads this database; see `export`, `merge` and `delete`"
            ) from error
        raise InputError(_short(error)) from error


def _shortest(value: float) -> float:
    """A 32-bit number by its fewest digits, or 0.1 would print as 0.10000000149."""
    for digits in (7, 8, 9):
        rounded = float(f"{value:.{digits}g}")
        if _FLOAT.pack(rounded) == _FLOAT.pack(value):
            return rounded
    return value


def _shortest_of_each(values: list[float | None]) -> list[float | None]:
    return [None if value is None else _shortest(value) for value in values]


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # DuckDB allows more, such as nan
        return text


_READERS: dict[str, Callable[[Any], Any]] = {
    "JSON": _from_json,
    "FLOAT": _shortest,
    "FLOAT[]": _shortest_of_each,
}


def _result(cursor: Connection) -> Result:
    columns = cursor.description or []
    readers = [_READERS.get(str(column[1])) for column in columns]
    return [column[0] for column in columns], _rows(cursor, readers)


def _rows(cursor: Connection, readers: list[Callable[[Any], Any] | None]) -> Iterator[list[Any]]:
    while batch := cursor.fetchmany(256):
        for row in batch:
            yield [
                read(cell) if read and cell is not None else cell
                for cell, read in zip(row, readers, strict=True)
            ]


def _short(error: duckdb.Error) -> str:
    """The cause and DuckDB's suggestion, without its echo of the query."""
    before_echo = re.split(r"\n+LINE \d+:", str(error))[0]
    return "\n".join(before_echo.strip().splitlines()[:2])
