"""Random queries over the views give what they give on plain tables, with no optimizer."""

import random
from collections import Counter
from dataclasses import replace

import duckdb
import pytest

from reslens.storage import writes
from reslens.storage.database import Database
from reslens.storage.query import run_query
from reslens.storage.records import CHOICES, DETECTIONS, METRICS, SCORES, table_of
from reslens.storage.tables import VIEWS
from tests.stored import a_run, format_1, store

A = "a" * 12
QUERIES = 80
PARTS = {
    "answer detections": ("detections", DETECTIONS, {"error_probability": 0.25, "flagged": True}),
    "token detections": ("detections", DETECTIONS, {"position": 0, "error_probability": 0.5}),
    "choices": ("choices", CHOICES, {"choice": 0, "text": "x", "chosen": True}),
    "scores": ("scores", SCORES, {"signal": "entropy", "value": 0.5}),
    "metrics": ("metrics", METRICS, {"signal": "entropy", "auc": 0.5}),
}


def make(path, kind):
    if kind.startswith("format 1"):
        database = format_1(path)
        if kind.endswith("no detector"):
            with duckdb.connect(str(path)) as connection:
                connection.execute("TRUNCATE stored_detections")
        return database
    if kind == "no runs":
        Database(path).prepare()
        return Database(path)
    full = {"skipped": 3, "states": (1,), "samples": 2, "width": 2} if kind == "all" else {}
    run = a_run(12, max_tokens=2, **full)
    database = store(path, run, run.rows.example_ids)
    with database.writing() as connection:
        writes.begin_run(connection, replace(run.info, run_id="b" * 12))  # and has no rows yet
        for part, (name, schema, row) in PARTS.items():
            if kind in (part, "all"):
                rows = (row | {"example_id": n} for n in range(8))
                writes.replace_table(connection, A, name, table_of(schema, rows))
    return database


def random_query(rng, columns, joins):
    """A query, and the LIMIT and OFFSET that it takes with no order."""
    left, right = rng.choices(list(columns), [4, 6, 1, 4, *[1] * (len(columns) - 4)], k=2)
    source, names = f"{left} a", [f'a."{name}"' for name in columns[left]]
    if rng.random() < 0.4:
        keys = [key for key in ("run_id", "example_id") if key in columns[left]]
        on = " AND ".join(f"a.{key} = b.{key}" for key in keys if key in columns[right])
        join = rng.choice(joins)
        source += f" {join} JOIN {right} b ON {on}"
        names += [f'b."{name}"' for name in columns[right] if join not in ("SEMI", "ANTI")]
    one, other = rng.choices(names, k=2)
    filters = [f"{one} IS NULL", f"{one} IS NOT NULL", f"a.run_id = '{A}'", f"a.run_id != '{A}'"]
    filters += [f"{other}::VARCHAR < '3'", "a.run_id = 'none'"]
    where = f"WHERE {rng.choice(filters)}" if rng.random() < 0.4 else ""
    shapes = [f"{one}", f"{one}, {other}", f"DISTINCT {one}", "a.run_id", "1", ", ".join(names)]
    shapes += [f"count(*), count({one}), max({other})", f"{one}, count({other})"]
    shape = rng.choice(shapes)
    query = f"SELECT {shape} FROM {source} {where} {'GROUP BY ALL' if 'count' in shape else ''}"
    limit, offset = rng.choice([0, 1, 1, 3, 3, 10**6]), rng.choice([0, 0, 1, 5])
    if rng.random() < 0.3:
        return f"{query} ORDER BY ALL LIMIT {limit} OFFSET {offset}", None
    return query, (limit, offset)


@pytest.mark.parametrize(
    "kind", ["no runs", "bare", "all", *list(PARTS)[:2], "format 1", "format 1, no detector"]
)
def test_a_view_answers_as_a_table_would(tmp_path, kind):
    database, rng, columns = make(tmp_path / "r.duckdb", kind), random.Random(kind), {}
    plain = duckdb.connect()
    plain.execute("PRAGMA disable_optimizer")
    with database.reading() as connection:
        for view in VIEWS:
            plain.from_arrow(rows := connection.sql(f"FROM {view}").to_arrow_table()).create(view)
            kinds = zip(rows.column_names, connection.sql(f"FROM {view}").types, strict=True)
            columns[view] = [name for name, kind in kinds if kind != "JSON"]

    def check(connection, joins):
        plainest = [(f"SELECT {columns[view][1]} FROM {view}", (1, 0)) for view in VIEWS]
        drawn = [random_query(rng, columns, joins) for _ in range(QUERIES // 2)]
        for query, window in plainest + drawn:
            wanted = plain.execute(query).fetchall()
            if not window:
                assert connection.execute(query).fetchall() == wanted, query
                continue
            limit, offset = window
            query += f" LIMIT {limit} OFFSET {offset}" if offset else f" LIMIT {limit}"
            found = connection.execute(query).fetchall()
            assert len(found) == len(wanted[offset : offset + limit]), query
            assert Counter(map(repr, found)) <= Counter(map(repr, wanted)), query

    with database.reading() as connection:
        check(connection, ["INNER", "LEFT", "LEFT", "FULL", "SEMI", "ANTI"])
    with database.writing():
        pass
    with duckdb.connect(str(database.path), read_only=True) as client:
        check(client, ["INNER", "SEMI", "ANTI"])  # no view can mend a client's own LEFT JOIN


def test_reslens_sql_keeps_the_limit_over_a_users_own_left_join_to_nothing(tmp_path):
    query = "SELECT emitted FROM predictions LEFT JOIN skipped USING (run_id, example_id) LIMIT 3"
    with run_query(make(tmp_path / "r.duckdb", "bare"), query) as (_, rows):
        assert len(list(rows)) == 3
