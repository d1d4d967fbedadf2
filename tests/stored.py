"""Databases for tests, filled without a model or Ray."""

import gzip
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import duckdb
import pyarrow.compute as pc

from reslens.storage import writes
from reslens.storage.database import Database
from reslens.storage.records import ShardRows
from reslens.storage.tables import EXAMPLE_TABLES
from reslens.tasks.analysis.analyse import analyse
from tests.synthetic import synthetic_run


def a_run(n=40, run_id="a" * 12, **options):
    run = synthetic_run(n, 4, **options)
    return replace(run, info=replace(run.info, run_id=run_id, examples=len(run.rows.example_ids)))


def part(run, ids):
    chosen = pc.field("example_id").isin(list(ids))
    tables = {name: getattr(run.rows, name).filter(chosen) for name in EXAMPLE_TABLES}
    return ShardRows(replace(run.rows, **tables), ("packed",))


_analysed = {}  # by id(run), with the run, which keeps that id from being used again


@cache
def _empty_file():
    with tempfile.TemporaryDirectory() as folder:
        database = Database(Path(folder) / "empty.duckdb")
        database.prepare()
        return database.path.read_bytes()


def prepared(path):
    """A new database is a copy of one that was made before, which is several times as quick."""
    database = Database(path)
    if not database.path.exists():
        database.path.parent.mkdir(parents=True, exist_ok=True)
        database.path.write_bytes(_empty_file())
    database.prepare()
    return database


def store(path, run, ids=None):
    """All of the run, complete, or only the examples `ids`."""
    database = prepared(path)
    with database.writing() as connection:
        writes.begin_run(connection, run.info)
        writes.append_shards(connection, run.info.run_id, [part(run, ids or run.rows.example_ids)])
        if ids is None:
            if id(run) not in _analysed:
                _analysed[id(run)] = run, analyse(run)
            _, analysis = _analysed[id(run)]
            writes.replace_table(connection, run.info.run_id, "scores", analysis.scores)
            if analysis.sentences:
                for name, table in analysis.sentences.results.tables().items():
                    writes.replace_table(connection, run.info.run_id, name, table)
            writes.finish_run(connection, run.info.run_id, analysis.metrics, analysis.summary)
    return database


def format_1(path):
    """Every kind of run, as the first release stored it."""
    packed = Path(__file__).parent / "released/files/results.duckdb.gz"
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(gzip.decompress(packed.read_bytes()))
    return Database(path)


def select(path, sql):
    """Through DuckDB alone, as a user's own client would."""
    with duckdb.connect(str(path), read_only=True) as connection:
        return connection.execute(sql).fetchall()


@contextmanager
def held_open(path):
    """By another process, as a notebook holds it."""
    script = """
import duckdb, sys, time
while True:
    try:
        held = duckdb.connect(sys.argv[1], read_only=True)
        break
    except duckdb.Error:
        time.sleep(0.02)
print(flush=True)
sys.stdin.read()
"""
    command = [sys.executable, "-c", script, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        yield reader
