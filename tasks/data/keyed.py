"""A table with a row for each example of a stored run, such as its labels or a user's scores."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from reslens.tasks.data.columns import fold
from reslens.tasks.data.formats import open_table
from reslens.tasks.data.source import DataSource
from reslens.tasks.data.table import SourceTable, check_columns, listing, refusal
from reslens.tasks.data.values import CellError, label_of, tidy

_KEY = "example_id"
_WHOLE = re.compile(r"(\d{1,18})(?:\.0+)?")


def read_keyed(given: Any, what: str, run_id: str, known: Collection[int]) -> SourceTable:
    """A file or a table in memory, which is then called `what`.

    The columns are all but example_id and run_id. A row is its example's id, then its tidied
    cells: each is a text, None where it is empty, or a list or an object. An unknown or repeated
    id is refused.
    """
    is_file = isinstance(given, str | Path)
    table = open_table(DataSource(dataset=Path(given) if is_file else given, prompt_column=_KEY))
    table = table if is_file else replace(table, name=what)
    check_columns(table)
    key = _place(table, _KEY)
    of_run = [at for at, column in enumerate(table.columns) if fold(column) == "run_id"]
    others = [at for at in range(len(table.columns)) if at not in (key, *of_run)]

    def rows() -> Iterator[tuple[int, list[Any]]]:
        seen = set()
        for place, row in table.rows:
            try:
                cells = [tidy(value) for value in row]
            except CellError as error:
                raise refusal(table.name, str(error), place, table.unit) from error
            if not any(cells):
                continue
            if named := [str(cells[at]) for at in of_run if cells[at] not in (None, run_id)]:
                cause = f"its run_id is {listing(named)}, not {run_id}; drop that column to use it"
                raise refusal(table.name, cause, place, table.unit)
            written = str(cells[key] or "")
            example_id = int(found[1]) if (found := _WHOLE.fullmatch(written)) else None
            if example_id in seen or example_id not in known:
                cause = "comes twice" if example_id in seen else f"is not in run {run_id}"
                raise refusal(table.name, f"{_KEY} {listing([written])} {cause}", place, table.unit)
            seen.add(example_id)
            yield place, [example_id, *(cells[at] for at in others)]

    return replace(table, columns=[table.columns[at] for at in others], rows=rows())


def read_labels(given: Any, means: str, run_id: str, known: Collection[int]) -> dict[int, bool]:
    """Whether each example's answer is correct. One with an empty label is left out."""
    table = read_keyed(given, "labels", run_id, known)
    at, labels = _place(table, "label"), {}
    for place, (example_id, *cells) in table.rows:
        try:
            if (label := label_of(cells[at], table.columns[at], means)) is not None:
                labels[example_id] = label
        except CellError as error:
            raise refusal(table.name, str(error), place, table.unit) from error
    return labels


def _place(table: SourceTable, name: str) -> int:
    places = [at for at, column in enumerate(table.columns) if fold(column) == name]
    if len(places) != 1:
        raise refusal(table.name, f"needs one column {name!r}, and has {listing(table.columns)}")
    return places[0]
