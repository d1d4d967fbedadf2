"""A table with a row for each example of a stored run: its labels, or the user's own scores."""

import logging
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from reslens.core.escaping import visible
from reslens.storage.records import SCORES, StoredRun, table_of
from reslens.tasks.data.columns import fold
from reslens.tasks.data.formats.open_table import open_table
from reslens.tasks.data.labels import label_of
from reslens.tasks.data.source import DataSource, SourceTable, check_columns, listing, refusal
from reslens.tasks.data.values import CellError, tidy

_KEY = "example_id"
_WHOLE = re.compile(r"(\d{1,18})(?:\.0+)?")

MAX_NAME = 100  # characters of a column's name
# What pandas calls an index that has no name: after a CSV, in Parquet, and after `reset_index`.
_PANDAS_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__")
_RESET_INDEX = re.compile(r"index|level_\d+")
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_THOUSANDS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_log = logging.getLogger(__name__)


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


def read_labels(
    given: Any, means: str | None, run_id: str, known: Collection[int]
) -> dict[int, bool]:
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


def read_own_scores(
    given: Any, run: StoredRun, reserved: Collection[str], encoding: str | None = None
) -> pa.Table:
    """As `records.SCORES`. No column may have one of the `reserved` names.

    Every labelled answer needs each score, or the signals would be judged on other answers.
    """
    table = read_keyed(given, "scores", run.info.run_id, set(run.rows.example_ids), encoding)
    predictions = run.rows.predictions
    answered = set(predictions["example_id"].to_pylist())  # and not skipped
    labelled = set(predictions["example_id"].filter(predictions["correct"].is_valid()).to_pylist())
    rows = [(place, cells) for place, cells in table.rows if cells[0] in answered]

    scores = []
    columns = _score_columns(table, [cells for _, cells in rows], reserved)
    for name, column in columns.items():
        has_commas = _has_decimal_commas(column)
        for (place, (example_id, *_)), cell in zip(rows, column, strict=True):
            if cell is not None and not isinstance(cell, str):
                cause = f"{name!r} is a list or an object, where a score is one number"
                raise refusal(table.name, cause, place, table.unit)
            value = _number(cell or "", has_commas)
            if not math.isnan(value):
                scores.append({"example_id": example_id, "signal": name, "value": value})
            elif example_id in labelled:
                raise refusal(table.name, _why_no_number(name, cell or ""), place, table.unit)

    if missing := labelled - {cells[0] for _, cells in rows}:
        cause = f"has no row for {len(missing):,} labelled answers"
        raise refusal(table.name, f"{cause}, such as example_id {min(missing)}")
    return table_of(SCORES, scores)


def _score_columns(
    table: SourceTable, rows: Sequence[Sequence[Any]], reserved: Collection[str]
) -> dict[str, list[Any]]:
    """By name, the cells of each. A row starts with its example's id."""
    columns = {}
    for index, name in enumerate(table.columns, start=1):
        cells = [row[index] for row in rows]
        if _is_index(name, cells):
            notice = f"{table.name}: {listing([name])} is taken for an index, and not for a score"
            _log.warning("%s", visible(notice))
        elif name in reserved or not 0 < len(name.strip()) <= MAX_NAME:
            cause = f"of at most {MAX_NAME} characters that no signal of reslens has"
            raise refusal(table.name, f"the column {listing([name])} needs a name {cause}")
        else:
            columns[name] = cells
    if not columns:
        raise refusal(table.name, "needs a column for each score, beside example_id")
    return columns


def _is_index(name: str, cells: Sequence[Any]) -> bool:
    """A score may be called `index`, but would not number the rows."""
    if _RESET_INDEX.fullmatch(name):
        return all(str(cell).isdecimal() for cell in cells) and len(set(cells)) == len(cells)
    return _PANDAS_INDEX.fullmatch(name) is not None


def _has_decimal_commas(cells: Sequence[Any]) -> bool:
    """Not beside decimal points, nor where 1,200 and 950 would change places by it."""
    texts = [cell for cell in cells if isinstance(cell, str)]
    with_comma = [text for text in texts if _DECIMAL_COMMA.fullmatch(text)]
    if not with_comma or any("." in text for text in texts):
        return False
    return len(with_comma) == len(texts) or not all(map(_THOUSANDS_COMMA.fullmatch, with_comma))


def _number(text: str, has_commas: bool) -> float:
    """NaN if it is none."""
    try:
        return float(text.replace(",", ".") if has_commas else text)
    except ValueError:
        return math.nan


def _why_no_number(name: str, text: str) -> str:
    if _DECIMAL_COMMA.fullmatch(text):
        return (
            f"{name!r} is {text!r}, whose comma may part decimals or thousands; write the whole "
            "column with one decimal mark, and no other"
        )
    return f"{name!r} is {listing([text])}, which is not a number"
