"""The format: the migrations that lead to it, its public views, and older files shown in it."""

from collections.abc import Iterator
from pathlib import Path

import duckdb

from reslens.storage.tables import HALVES, SHARED_TABLES, TABLES, VIEWS

Connection = duckdb.DuckDBPyConnection

MIGRATIONS = [
    path.read_text() for path in sorted(Path(__file__).with_name("migrations").glob("*.sql"))
]

_SAME_EXAMPLE = "token.run_id = stored_row.run_id AND token.example_id = stored_row.example_id"
# Columns that an older file lacks, but that follow from what it holds. Any other is NULL there.
_IMPLIED = {
    ("runs", "grading"): "CASE WHEN kind = 'score' THEN (settings ->> 'match') || ' 1' END",
    ("predictions", "n_tokens"): f"(SELECT count(*) FROM {{tokens}} token WHERE {_SAME_EXAMPLE})",
    ("predictions", "sequence_cross_entropy"): (
        f"(SELECT sum(token.cross_entropy) FROM {{tokens}} token WHERE {_SAME_EXAMPLE})"
    ),
}

# Each right side is grouped by the join's keys. Over a plain table or a correlated subquery that
# has no rows, DuckDB 2.0.1 loses a query's LIMIT.
_DETECTED = """LEFT JOIN (
    SELECT {0}, any_value(error_probability) AS error_probability, any_value(flagged) AS flagged
    FROM stored_detections WHERE position IS {1} GROUP BY {0}) USING ({0})"""
_JOINS = {
    "runs": """LEFT JOIN (
        SELECT run_id, array_to_string(list_sort(list_distinct(flatten(list(forward_paths)))), '+')
            AS forward_path
        FROM stored_ledger GROUP BY run_id) USING (run_id)""",
    "predictions": _DETECTED.format("run_id, example_id", "NULL"),
    "tokens": _DETECTED.format("run_id, example_id, position", "NOT NULL"),
    "sentences": """LEFT JOIN (
        SELECT run_id, example_id, sentence, any_value(error_probability) AS error_probability,
            any_value(flagged) AS flagged
        FROM stored_sentence_detections GROUP BY run_id, example_id, sentence
        ) USING (run_id, example_id, sentence)""",
}
# Where each view's joined columns are. They stay there, for those who read `SELECT *` by position.
_JOINED_AFTER = {
    "runs": "examples",
    "predictions": "extra",
    "tokens": "alternatives",
    "sentences": "correct",
}
# Columns that follow from a view's others, and come last. Each has its value and its comment.
_DERIVED = {
    "sentences": {
        "status": (
            """CASE WHEN claim = '' THEN 'no_claim' WHEN claim IS NULL THEN NULL
                WHEN flagged AND contradiction > 0.5 THEN 'contradicted'
                WHEN flagged THEN 'unsupported' WHEN NOT flagged THEN 'supported' END""",
            "supported, contradicted, unsupported or no_claim; NULL without a context or a flag.",
        )
    }
}
# The 16-bit float that `bits` spells: a sign, 5 bits of exponent and 10 of fraction.
_HALF = """(CASE (bits >> 10) & 31 WHEN 0 THEN (bits & 1023) * pow(2, -24)
    WHEN 31 THEN (CASE bits & 1023 WHEN 0 THEN 'inf' ELSE 'nan' END)::DOUBLE
    ELSE (1024 + (bits & 1023)) * pow(2, ((bits >> 10) & 31)::INTEGER - 25)
    END * CASE bits >> 15 WHEN 0 THEN 1 ELSE -1 END)::FLOAT"""


def literal(text: str) -> str:
    """`text` as an SQL string, for the few statements that take no parameters."""
    return "'" + text.replace("'", "''") + "'"


def format_version(connection: Connection, catalog: str) -> int | None:
    """None for a database that reslens did not make."""
    try:
        rows = connection.execute(f"SELECT max(version) FROM {catalog}.stored_format").fetchall()
    except duckdb.CatalogException:
        return None
    version: int | None = rows[0][0]
    return version


def migrate(connection: Connection, version: int) -> None:
    """From `version`, 0 for an empty file, to the current one: wholly or not at all."""
    present = _stored_columns(connection, "results")
    connection.begin()
    connection.execute("CREATE TABLE IF NOT EXISTS stored_format (version INTEGER NOT NULL)")
    for statement in MIGRATIONS[version:]:
        connection.execute(statement)
    for (name, column), value in _IMPLIED.items():
        if version and (name, column) not in present:
            value = value.format(tokens="stored_tokens")
            connection.execute(f"UPDATE stored_{name} stored_row SET {column} = {value}")
    connection.execute(";".join(_view_statements()))
    comment_on_views(connection)
    connection.execute(f"INSERT INTO stored_format VALUES ({len(MIGRATIONS)})")
    connection.commit()


def show_migrated(connection: Connection, older: str, catalog: str) -> None:
    """Make `catalog`, in memory, read as the file `older` would once it was migrated.

    Its views get no comments, which would take longer than all the rest.
    """
    present = _stored_columns(connection, older)
    statements = [f"ATTACH ':memory:' AS {catalog}", f"USE {catalog}"]
    older_tables = {name for name, _ in present}
    for name, table in (TABLES | SHARED_TABLES).items():
        run_id = {"run_id": ("VARCHAR", "")} if name in TABLES else {}
        values = []
        for column, (sql_type, _) in (run_id | table.columns).items():
            if (name, column) in present:
                value = f'stored_row."{column}"'
            else:
                implied = _IMPLIED.get((name, column), "NULL")
                value = f"({implied.format(tokens=f'{older}.stored_tokens')})::{sql_type}"
            values.append(f'{value} AS "{column}"')
        has_table = name in older_tables
        source = f"FROM {older}.stored_{name} stored_row" if has_table else "WHERE false"
        statements.append(f"CREATE VIEW stored_{name} AS SELECT {', '.join(values)} {source}")
    connection.execute(";".join((*statements, *_view_statements())))


def _stored_columns(connection: Connection, catalog: str) -> set[tuple[str, str]]:
    query = f"""SELECT replace(table_name, 'stored_', ''), column_name FROM duckdb_columns()
                WHERE database_name = {literal(catalog)} AND starts_with(table_name, 'stored_')"""
    return set(connection.execute(query).fetchall())


def view_columns(name: str) -> dict[str, tuple[str, str]]:
    """In order, each with its value in SQL and its comment."""
    shown = {"run_id": ("run_id", "The run: a hash of the weights, the data and the settings.")}
    for column, (kind, comment) in VIEWS[name].columns.items():
        value = f'[{_HALF} FOR bits IN "{column}"]' if kind == HALVES else f'stored_row."{column}"'
        shown[column] = value, comment
        if column == _JOINED_AFTER.get(name):
            for joined, (_, about) in VIEWS[name].joined.items():
                shown[joined] = joined, about
    return shown | _DERIVED.get(name, {})


def _view_statements() -> Iterator[str]:
    for name, view in VIEWS.items():
        values = (f'{value} AS "{column}"' for column, (value, _) in view_columns(name).items())
        rows = f"({view.query})" if view.query else f"stored_{name}"
        source = f"{rows} stored_row {_JOINS.get(name, '')}"
        yield f"CREATE OR REPLACE VIEW {name} AS SELECT {', '.join(values)} FROM {source}"


def comment_on_views(connection: Connection) -> None:
    statements = []
    for name, table in VIEWS.items():
        statements.append(f"COMMENT ON VIEW {name} IS {literal(table.comment or '')}")
        for column, (_, comment) in view_columns(name).items():
            statements.append(f'COMMENT ON COLUMN {name}."{column}" IS {literal(comment)}')
    connection.execute(";".join(statements))
