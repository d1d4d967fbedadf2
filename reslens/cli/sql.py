"""`reslens sql`"""

import decimal
import itertools
import json as jsonlib
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Annotated, Any

from typer import Argument, Option, get_text_stream

from reslens.cli import signature as o
from reslens.core.errors import InputError
from reslens.core.escaping import csv_lines, visible
from reslens.core.terminal import note, say, say_table

_TABLE_ROWS = 1000


def sql(
    query: Annotated[str, Argument(help="SQL, or - to read it from standard input.")],
    db: o.Db = None,
    format: Annotated[str, Option(metavar="table|csv|json")] = "table",
    json: Annotated[bool, Option("--json", help="The same as --format json.")] = False,
) -> None:
    """Query the results, read-only.

    The main views are runs, predictions, layers, tokens, sentences, scores and metrics.
    `reslens sql "SHOW TABLES"` lists all.
    """
    from reslens.storage.database import Database
    from reslens.storage.query import run_query, stream_query

    format = "json" if json else format
    if format not in ("table", "csv", "json"):
        raise InputError(f"--format {format} is not one of table, csv and json")
    try:
        query = get_text_stream("stdin", "utf-8-sig").read() if query == "-" else query
    except UnicodeDecodeError as error:
        raise InputError("the query is not valid UTF-8") from error
    if format != "table":
        as_text = _as_csv if format == "csv" else _as_json
        with closing(stream_query(Database(db), query, as_text)) as chunks:
            for chunk in chunks:
                sys.stdout.buffer.write(chunk.encode(errors="backslashreplace"))
                sys.stdout.buffer.flush()
        return
    with run_query(Database(db), query) as (names, rows):
        shown = list(itertools.islice(rows, _TABLE_ROWS + 1))
    if names == ["explain_key", "explain_value"]:
        say("".join(plan for _, plan in shown))
    else:
        say_table(names, shown[:_TABLE_ROWS])
        _explain_spacing(names, shown[:_TABLE_ROWS])
        if len(shown) > _TABLE_ROWS:
            note(f"only the first {_TABLE_ROWS:,} rows are shown; --format csv gives all")


def _explain_spacing(names: list[str], rows: Iterable[Sequence[Any]]) -> None:
    """`expected` is stored without the space before it, so a wrong answer can read the same."""
    for row in (dict(zip(names, values, strict=True)) for values in rows):
        word = row.get("expected")
        if row.get("correct") is False and isinstance(word, str) and word == row.get("emitted"):
            note(f"“{word:.60}” is not “␣{word:.60}”: --match exact counts the space before a word")
            return


def _as_csv(names: list[str], rows: Iterable[list[Any]]) -> Iterator[str]:
    on_terminal = sys.stdout.isatty()

    def cell(value: Any) -> Any:
        if isinstance(value, bool | dict | list):
            value = jsonlib.dumps(_plain(value), ensure_ascii=False)
        return visible(value) if isinstance(value, str) and on_terminal else value

    return csv_lines(map(cell, row) for row in itertools.chain([names], rows))


def _as_json(names: list[str], rows: Iterable[list[Any]]) -> Iterator[str]:
    keys: list[str] = []
    for name in names:  # an object cannot hold two columns of one name
        options = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
        keys.append(next(key for key in options if key not in keys))
    yield "["
    for at, row in enumerate(rows):
        yield (",\n " if at else "") + jsonlib.dumps(_plain(dict(zip(keys, row, strict=True))))
    yield "]\n"


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, float | decimal.Decimal):
        return float(value) if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)
