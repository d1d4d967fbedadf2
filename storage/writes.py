"""Each change to a run, as statements inside the caller's transaction."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from reslens.storage.database import Connection
from reslens.storage.records import Rows, RunInfo, ShardRows
from reslens.storage.schema import literal
from reslens.storage.tables import EXAMPLE_TABLES, HALVES, TABLES


def begin_run(connection: Connection, info: RunInfo) -> None:
    """Record a new run, or mark one that was begun before as running again."""
    values = asdict(info) | {"status": "running", "started_at": _now()}
    values |= {name: json.dumps(values[name]) for name in ("settings", "versions")}
    connection.execute(
        f"INSERT INTO stored_runs ({', '.join(values)}) VALUES ({', '.join('?' * len(values))}) "
        "ON CONFLICT DO UPDATE SET status = 'running', error = NULL",
        list(values.values()),
    )


def append_shards(connection: Connection, run_id: str, shards: Sequence[ShardRows]) -> None:
    """Rows and ledger entries together. A shard that the ledger has already is passed over."""
    keyed = {min(ids): shard for shard in shards if (ids := shard.rows.example_ids)}
    known = connection.execute(
        "SELECT first_example_id FROM stored_ledger WHERE run_id = ?", [run_id]
    ).fetchall()
    for (key,) in known:
        keyed.pop(key, None)
    ledger = {
        "first_example_id": pa.array(keyed, pa.int64()),
        "forward_paths": pa.array([s.forward_paths for s in keyed.values()], pa.list_(pa.string())),
    }
    _insert(connection, run_id, "ledger", pa.table(ledger))
    rows = Rows.concat([shard.rows for shard in keyed.values()])
    for name in EXAMPLE_TABLES:
        _insert(connection, run_id, name, getattr(rows, name))
    _add_embeddings(connection, run_id, Rows.concat([shard.rows for shard in shards]).embeddings)


def _add_embeddings(connection: Connection, run_id: str, embeddings: pa.Table) -> None:
    if len(embeddings):
        query = "SELECT token_id FROM stored_embeddings WHERE run_id = ?"
        known = connection.execute(query, [run_id]).fetchnumpy()["token_id"]
        ids, first = np.unique(embeddings["token_id"].to_numpy(), return_index=True)
        _insert(connection, run_id, "embeddings", embeddings.take(first[~np.isin(ids, known)]))


def set_grading(connection: Connection, run_id: str, grading: str | None) -> None:
    connection.execute("UPDATE stored_runs SET grading = ? WHERE run_id = ?", [grading, run_id])


def set_command(connection: Connection, run_id: str, command: str) -> None:
    connection.execute("UPDATE stored_runs SET command = ? WHERE run_id = ?", [command, run_id])


def finish_run(
    connection: Connection, run_id: str, metrics: pa.Table, summary: dict[str, Any]
) -> None:
    replace_table(connection, run_id, "metrics", metrics)
    connection.execute(
        "UPDATE stored_runs SET status = 'complete', summary = ?, "
        "finished_at = coalesce(finished_at, ?) WHERE run_id = ?",
        [json.dumps(summary), _now(), run_id],
    )


def stop_run(connection: Connection, run_id: str, status: str, error: str | None) -> None:
    connection.execute(
        "UPDATE stored_runs SET status = ?, error = ? WHERE run_id = ? AND status = 'running'",
        [status, error, run_id],
    )


def forget_run(connection: Connection, run_id: str) -> None:
    for name in TABLES:
        connection.execute(f"DELETE FROM stored_{name} WHERE run_id = ?", [run_id])


def replace_table(connection: Connection, run_id: str, name: str, table: pa.Table) -> None:
    connection.execute(f"DELETE FROM stored_{name} WHERE run_id = ?", [run_id])
    _insert(connection, run_id, name, table)


def _insert(connection: Connection, run_id: str, name: str, table: pa.Table) -> None:
    if len(table):
        for column, (kind, _) in TABLES[name].columns.items():
            if kind == HALVES:
                bits = [chunk.view(pa.list_(pa.uint16())) for chunk in table[column].chunks]
                table = table.drop(column).append_column(column, pa.chunked_array(bits))
        connection.register("incoming", table)
        connection.execute(
            f"INSERT INTO stored_{name} BY NAME SELECT {literal(run_id)} AS run_id, * FROM incoming"
        )
        connection.unregister("incoming")


def _now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None, microsecond=0)
