"""`reslens sql`"""

import csv
import decimal
import itertools
import json as jsonlib
import math
import shutil
import sys
import tempfile
from collections.abc import Iterable
from typing import IO, Annotated, Any

from typer import Argument, Option

from reslens.cli import signature as o
from reslens.core.errors import InputError
from reslens.core.escaping import spreadsheet_text, visible
from reslens.core.terminal import note, say, say_table

_TABLE_ROWS = 1000


def sql(
    query: Annotated[str, Argument(help="SQL, or - to read it from standard input.")],
    db: o.Db = None,
    format: Annotated[str, Option(metavar="table|csv|json")] = "table",
    json: Annotated[bool, Option("--json", help="The same as --format json.")] = False,
) -> None:
    """Query the results, read-only.

    The views are runs, predictions, layers, tokens, skipped and metrics.
    """
    from reslens.storage.database import Database
    from reslens.storage.query import run_query

    format = "json" if json else format
    if format not in ("table", "csv", "json"):
        raise InputError(f"--format {format} is not one of table, csv and json")
    query = sys.stdin.read().removeprefix("\ufeff") if query == "-" else query
    # Gathered first, so that a pager or a slow pipe does not keep a run from writing.
    with tempfile.SpooledTemporaryFile(2**24, "w+", encoding="utf-8", newline="") as gathered:
        with run_query(Database(db), query) as (names, rows):
            if format == "table":
                shown = list(itertools.islice(rows, _TABLE_ROWS + 1))
            else:
                (_write_csv if format == "csv" else _write_json)(gathered, names, rows)
        gathered.seek(0)
        shutil.copyfileobj(gathered, sys.stdout)
    if format == "table" and names == ["explain_key", "explain_value"]:
        say("".join(plan for _, plan in shown))
    elif format == "table":
        say_table(names, shown[:_TABLE_ROWS])
        if len(shown) > _TABLE_ROWS:
            note(f"only the first {_TABLE_ROWS:,} rows are shown; --format csv gives all")


def _write_csv(out: IO[str], names: list[str], rows: Iterable[list[Any]]) -> None:
    on_terminal = sys.stdout.isatty()

    def cell(value: Any) -> Any:
        if isinstance(value, bool | dict | list):
            value = jsonlib.dumps(_plain(value), ensure_ascii=False)
        if not isinstance(value, str):
            return value
        return spreadsheet_text(visible(value) if on_terminal else value)

    writer = csv.writer(out, lineterminator="\n")
    writer.writerows(map(cell, row) for row in itertools.chain([names], rows))


def _write_json(out: IO[str], names: list[str], rows: Iterable[list[Any]]) -> None:
    keys: list[str] = []
    for name in names:  # an object cannot hold two columns of one name
        options = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
        keys.append(next(key for key in options if key not in keys))
    out.write("[")
    for at, row in enumerate(rows):
        out.write((",\n " if at else "") + jsonlib.dumps(_plain(dict(zip(keys, row, strict=True)))))
    out.write("]\n")


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, float | decimal.Decimal):
        return float(value) if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)
