"""A run's records, back from the database."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reslens.storage.database import Connection
from reslens.storage.records import Rows, RunInfo, SentenceResults, StoredRun, column_of, schema_of
from reslens.storage.run_settings import RunSettings
from reslens.storage.run_summary import RunSummary
from reslens.storage.runs import done_query, list_runs
from reslens.storage.schema import literal
from reslens.storage.tables import HALVES, TABLES


def read_entry(connection: Connection, run_id: str) -> dict[str, Any] | None:
    return next((run for run in list_runs(connection) if run["run_id"] == run_id), None)


def info_of(entry: dict[str, Any]) -> RunInfo:
    values = {field.name: entry[field.name] for field in fields(RunInfo)}
    values["settings"] = RunSettings.of(entry["settings"])
    return RunInfo(**values)


def done_examples(connection: Connection, run_id: str) -> set[int]:
    query = f"SELECT example_id FROM ({done_query()}) WHERE run_id = ?"
    return {row[0] for row in connection.execute(query, [run_id]).fetchall()}


def skipped_examples(connection: Connection, run_id: str, reasons: Sequence[str]) -> list[int]:
    """The ids of the examples whose reason for being skipped starts with one of `reasons`."""
    query = """SELECT DISTINCT example_id
               FROM stored_skipped, unnest($2::VARCHAR[]) AS reasons(opening)
               WHERE run_id = $1 AND starts_with(reason, opening) ORDER BY example_id"""
    return [row[0] for row in connection.execute(query, [run_id, list(reasons)]).fetchall()]


def count_skipped(connection: Connection, run_id: str, reasons: Sequence[str]) -> int:
    """How many rows `writes.forget_skipped` would remove."""
    return len(skipped_examples(connection, run_id, reasons))


def read_columns(connection: Connection, run_id: str, name: str, *columns: str) -> pa.Table:
    """Some of a table's plain columns, in its key's order."""
    quoted = ", ".join(f'"{column}"' for column in columns)
    query = f"SELECT {quoted} FROM stored_{name} WHERE run_id = {literal(run_id)}"
    return connection.sql(f"{query} ORDER BY {', '.join(TABLES[name].key)}").to_arrow_table()


def read_table(connection: Connection, run_id: str, name: str) -> pa.Table:
    table, schema = TABLES[name], schema_of(name)
    *other_columns, last_column = schema.names
    last_type, _ = table.columns[last_column]
    if last_type != HALVES:
        return read_columns(connection, run_id, name, *schema.names).cast(schema)
    # Sorting vectors in DuckDB takes several copies of them, so each goes straight to its place.
    rows = connection.sql(f"FROM stored_{name} WHERE run_id = {literal(run_id)}")
    keys = rows.select(*other_columns).to_arrow_table()
    order = pc.sort_indices(keys, [(key, "ascending") for key in table.key])
    vectors = _read_vectors(connection, rows.select(last_column), np.argsort(order.to_numpy()))
    return pa.table([*keys.take(order).columns, column_of(vectors)], schema=schema)


def _read_vectors(
    connection: Connection, vectors: duckdb.DuckDBPyRelation, places: NDArray[np.intp]
) -> NDArray[np.float16]:
    """A matrix that has the i-th of `vectors` in the row `places[i]`."""
    matrix = np.empty((0, 0), np.uint16)
    start = 0
    connection.execute("SET memory_limit = '1GB'")  # or DuckDB keeps each block that it has read
    for batch in vectors.arrow(1024):
        bits = batch[0].flatten().to_numpy().reshape(len(batch), -1)  # (vector, width)
        if start == 0:
            matrix = np.empty((len(places), bits.shape[1]), np.uint16)
        matrix[places[start : start + len(bits)]] = bits
        start += len(bits)
    connection.execute("RESET memory_limit")
    return matrix.view(np.float16)


def read_run(connection: Connection, info: RunInfo) -> StoredRun:
    rows = Rows(**{name: read_table(connection, info.run_id, name) for name in Rows().tables()})
    detections = read_table(connection, info.run_id, "detections")
    scores = read_table(connection, info.run_id, "scores")
    by_sentence = [read_table(connection, info.run_id, name) for name in SentenceResults().tables()]
    entry = read_entry(connection, info.run_id) or {}
    summary = RunSummary.from_json(entry.get("summary"))
    columns = read_table(connection, info.run_id, "slices")["by_column"].unique().to_pylist()
    return StoredRun(
        info, rows, detections, scores, summary, SentenceResults(*by_sentence), tuple(columns)
    )
