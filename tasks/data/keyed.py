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


def read_keyed(
    given: Any, what: str, run_id: str, known: Collection[int], encoding: str | None = None
) -> SourceTable:
    """A file or a table in memory, which is then called `what`.

    The columns are all but example_id and run_id. A row is its example's id, then its tidied
    cells: each is a text, None where it is empty, or a list or an object. An unknown or repeated
    id is refused.
    """
    is_file = isinstance(given, str | Path)
    dataset = Path(given) if is_file else given
    table = open_table(DataSource(dataset=dataset, prompt_column=_KEY, encoding=encoding))
    if not is_file:
        table = replace(table, name=what)
    check_columns(table)
    key_index = _only_index(table, _KEY)
    run_indices = _indices(table, "run_id")
    left_out = {key_index, *run_indices}
    kept = [index for index in range(len(table.columns)) if index not in left_out]

    def rows() -> Iterator[tuple[int, list[Any]]]:
        seen: set[int] = set()
        for place, row in table.rows:
            try:
                cells = [tidy(value) for value in row]
                if not any(cells):
                    continue
                for index in run_indices:
                    _check_run(cells[index], run_id)
                example_id = _example_id(cells[key_index], run_id, known, seen)
            except CellError as error:
                raise refusal(table.name, str(error), place, table.unit) from error
            seen.add(example_id)
            yield place, [example_id, *(cells[index] for index in kept)]

    return replace(table, columns=[table.columns[index] for index in kept], rows=rows())


def read_labels(given: Any, means: str, run_id: str, known: Collection[int]) -> dict[int, bool]:
    """Whether each example's answer is correct. One with an empty label is left out."""
    table = read_keyed(given, "labels", run_id, known)
    index = _only_index(table, "label")
    labels = {}
    for place, (example_id, *cells) in table.rows:
        try:
            label = label_of(cells[index], table.columns[index], means)
        except CellError as error:
            raise refusal(table.name, str(error), place, table.unit) from error
        if label is not None:
            labels[example_id] = label
    return labels


def _check_run(cell: Any, run_id: str) -> None:
    if cell not in (None, run_id):
        named = listing([str(cell)])
        raise CellError(f"its run_id is {named}, not {run_id}; drop that column to use it")


def _example_id(cell: Any, run_id: str, known: Collection[int], seen: Collection[int]) -> int:
    written = str(cell or "")
    number = _WHOLE.fullmatch(written)
    if not number or int(number[1]) not in known:
        raise CellError(f"{_KEY} {listing([written])} is not in run {run_id}")
    example_id = int(number[1])
    if example_id in seen:
        raise CellError(f"{_KEY} {listing([written])} comes twice")
    return example_id


def _indices(table: SourceTable, name: str) -> list[int]:
    return [index for index, column in enumerate(table.columns) if fold(column) == name]


def _only_index(table: SourceTable, name: str) -> int:
    indices = _indices(table, name)
    if len(indices) != 1:
        raise refusal(table.name, f"needs one column {name!r}, and has {listing(table.columns)}")
    return indices[0]
