"""Each change to a run, inside the caller's transaction, and the writer that commits its shards."""

import json
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from types import TracebackType

import numpy as np
import psutil
import pyarrow as pa

from reslens.storage.database import Connection, Database
from reslens.storage.reads import skipped_examples
from reslens.storage.records import Rows, RunInfo, ShardRows
from reslens.storage.run_summary import RunSummary
from reslens.storage.schema import literal
from reslens.storage.tables import EXAMPLE_TABLES, HALVES, TABLES

_GATHER_SECONDS = 0.5  # opening the file costs the same for one shard as for many
_BATCH_BYTES = 128 * 2**20  # keeps a commit short, so that readers get their turn
_READERS_TURN_SECONDS = 0.05
_LAST_WAIT_SECONDS = 5


class Writer:
    """Commits in the background. `add` blocks while `limit` bytes wait, which bounds the memory."""

    def __init__(self, database: Database, run_id: str, limit: int | None = None) -> None:
        self._database, self._run_id = database, run_id
        # Replicas should not wait for a commit, and the analysis will hold the whole run anyway.
        self._limit = limit or psutil.virtual_memory().available // 4
        self._waiting: deque[tuple[ShardRows, int]] = deque()  # each with its size
        self._bytes = 0
        self._closing = False
        self._failure: BaseException | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="reslens-writer", daemon=True)

    def __enter__(self) -> "Writer":
        self._thread.start()
        return self

    def add(self, shard: ShardRows) -> None:
        size = sum(table.get_total_buffer_size() for table in shard.rows.tables().values())
        with self._changed:
            self._changed.wait_for(lambda: self._bytes < self._limit or self._failure)
            if self._failure:
                raise self._failure
            self._waiting.append((shard, size))
            self._bytes += size
            self._changed.notify_all()

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Commit what is left. After an error, a held file is not waited for long."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        try:
            self._thread.join(_LAST_WAIT_SECONDS if error else None)
        finally:
            if self._thread.is_alive():
                self._database.stop_waiting.set()
                self._thread.join()
                self._database.stop_waiting.clear()  # the sweep's next run waits as usual
        if self._failure and not error:
            raise self._failure

    def _work(self) -> None:
        try:
            while batch := self._next_batch():
                with self._database.writing() as connection:
                    append_shards(connection, self._run_id, batch)
                if not self._closing:
                    time.sleep(_READERS_TURN_SECONDS)
        except BaseException as failure:  # raised again in the thread that adds
            with self._changed:
                self._failure = failure
                self._changed.notify_all()

    def _next_batch(self) -> list[ShardRows]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closing)
            enough = min(self._limit // 2, _BATCH_BYTES)
            self._changed.wait_for(lambda: self._closing or self._bytes >= enough, _GATHER_SECONDS)
            batch = []
            batch_bytes = 0
            while self._waiting and batch_bytes < _BATCH_BYTES:
                shard, size = self._waiting.popleft()
                batch.append(shard)
                batch_bytes += size
                self._bytes -= size
            self._changed.notify_all()
            return batch


def begin_run(connection: Connection, info: RunInfo) -> None:
    """Record a new run, or mark one that was begun before as running again."""
    values = asdict(info) | {"status": "running", "started_at": _now()}
    values |= {"settings": json.dumps(dict(info.settings)), "versions": json.dumps(info.versions)}
    placeholders = ", ".join("?" for _ in values)
    connection.execute(
        f"INSERT INTO stored_runs ({', '.join(values)}) VALUES ({placeholders}) "
        "ON CONFLICT DO UPDATE SET status = 'running', error = NULL",
        list(values.values()),
    )


def append_shards(connection: Connection, run_id: str, shards: Sequence[ShardRows]) -> None:
    """Rows and ledger entries together. A shard that the ledger has already is passed over."""
    ledger_rows = connection.execute(
        "SELECT first_example_id FROM stored_ledger WHERE run_id = ?", [run_id]
    ).fetchall()
    committed = {row[0] for row in ledger_rows}
    new_shards = {}  # by their first example
    for shard in shards:
        first_example_id = min(shard.rows.example_ids, default=None)
        if first_example_id is not None and first_example_id not in committed:
            new_shards[first_example_id] = shard
    forward_paths = [shard.forward_paths for shard in new_shards.values()]
    ledger = {
        "first_example_id": pa.array(list(new_shards), pa.int64()),
        "forward_paths": pa.array(forward_paths, pa.list_(pa.string())),
    }
    _insert(connection, run_id, "ledger", pa.table(ledger))
    rows = Rows.concat([shard.rows for shard in new_shards.values()])
    for name in EXAMPLE_TABLES:
        _insert(connection, run_id, name, getattr(rows, name))
    _add_embeddings(connection, run_id, Rows.concat([shard.rows for shard in shards]).embeddings)


def _add_embeddings(connection: Connection, run_id: str, embeddings: pa.Table) -> None:
    """One row for each token that the run has none for."""
    if not len(embeddings):
        return
    query = "SELECT token_id FROM stored_embeddings WHERE run_id = ?"
    stored_ids = connection.execute(query, [run_id]).fetchnumpy()["token_id"]
    token_ids, first_rows = np.unique(embeddings["token_id"].to_numpy(), return_index=True)
    is_new = ~np.isin(token_ids, stored_ids)
    _insert(connection, run_id, "embeddings", embeddings.take(first_rows[is_new]))


def set_command(connection: Connection, run_id: str, command: str) -> None:
    connection.execute("UPDATE stored_runs SET command = ? WHERE run_id = ?", [command, run_id])


def finish_run(connection: Connection, run_id: str, metrics: pa.Table, summary: RunSummary) -> None:
    replace_table(connection, run_id, "metrics", metrics)
    connection.execute(
        "UPDATE stored_runs SET status = 'complete', summary = ?, "
        "finished_at = coalesce(finished_at, ?) WHERE run_id = ?",
        [json.dumps(summary.as_json()), _now(), run_id],
    )


def stop_run(connection: Connection, run_id: str, status: str, error: str | None) -> None:
    connection.execute(
        "UPDATE stored_runs SET status = ?, error = ? WHERE run_id = ? AND status = 'running'",
        [status, error, run_id],
    )


def forget_run(connection: Connection, run_id: str) -> None:
    for name in TABLES:
        connection.execute(f"DELETE FROM stored_{name} WHERE run_id = ?", [run_id])


def forget_skipped(connection: Connection, run_id: str, reasons: Sequence[str]) -> int:
    """Remove the skipped rows whose reason starts with one of `reasons`, and say how many.

    The run then lacks those examples, so it resumes as an interrupted one does.
    """
    example_ids = skipped_examples(connection, run_id, reasons)
    if not example_ids:
        return 0
    connection.execute(
        "DELETE FROM stored_skipped WHERE run_id = ? AND example_id IN (SELECT unnest(?))",
        [run_id, example_ids],
    )
    _free_ledger_keys(connection, run_id, example_ids)
    connection.execute(
        "UPDATE stored_runs SET status = 'interrupted', finished_at = NULL "
        "WHERE run_id = ? AND status = 'complete'",
        [run_id],
    )
    return len(example_ids)


def _free_ledger_keys(connection: Connection, run_id: str, example_ids: list[int]) -> None:
    """Let new shards start at these examples.

    The old shards' entries also say how their other examples ran. That moves to a negative key,
    which no shard can have.
    """
    removed = connection.execute(
        "DELETE FROM stored_ledger WHERE run_id = ? AND first_example_id IN (SELECT unnest(?)) "
        "RETURNING forward_paths",
        [run_id, example_ids],
    ).fetchall()
    forward_paths: set[str] = set()
    for (shard_paths,) in removed:
        forward_paths.update(shard_paths)
    if forward_paths:
        connection.execute(
            """INSERT INTO stored_ledger
               SELECT $1, least(coalesce(min(first_example_id), 0), 0) - 1, $2
               FROM stored_ledger WHERE run_id = $1""",
            [run_id, sorted(forward_paths)],
        )


def replace_table(connection: Connection, run_id: str, name: str, table: pa.Table) -> None:
    connection.execute(f"DELETE FROM stored_{name} WHERE run_id = ?", [run_id])
    _insert(connection, run_id, name, table)


def replace_slices(connection: Connection, run_id: str, column: str, slices: pa.Table) -> None:
    """Those by other columns stay."""
    connection.execute(
        "DELETE FROM stored_slices WHERE run_id = ? AND by_column = ?", [run_id, column]
    )
    _insert(connection, run_id, "slices", slices)


def _insert(connection: Connection, run_id: str, name: str, table: pa.Table) -> None:
    if not len(table):
        return
    for column, (sql_type, _) in TABLES[name].columns.items():
        if sql_type == HALVES:
            bits = [chunk.view(pa.list_(pa.uint16())) for chunk in table[column].chunks]
            table = table.drop(column).append_column(column, pa.chunked_array(bits))
    connection.register("incoming", table)
    connection.execute(
        f"INSERT INTO stored_{name} BY NAME SELECT {literal(run_id)} AS run_id, * FROM incoming"
    )
    connection.unregister("incoming")


def _now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None, microsecond=0)
