"""The value that each stored answer has in a column of the user's data."""

import json
import re
import shlex
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import pyarrow as pa

from reslens.core.errors import InputError
from reslens.storage.records import RunInfo
from reslens.tasks.data.columns import ColumnError, fold, named_path
from reslens.tasks.data.paths import value_at
from reslens.tasks.data.table import listing
from reslens.tasks.data.values import scalar_text

EMPTY = "(empty)"
# A column that has a role is not in `extra`. This is where `predictions` keeps it.
_STORED_AS = {"group": "group_id", "prompt": "prompt", "answer": "expected", "response": "emitted"}
_ALSO_STORED = ("group_id", "expected", "emitted", "n_tokens", "finish_reason")
_ROLE_OPTION = re.compile(r"--(\w+)-column")


def column_values(info: RunInfo, predictions: pa.Table, by: Sequence[str]) -> tuple[str, list[str]]:
    """The name as the data spells it, and a text for each row of `predictions`.

    Each of `by` is a column, a path into one such as `meta.source`, or several with commas between
    them. Several are crossed.
    """
    extras = [json.loads(extra or "{}") for extra in predictions["extra"].to_pylist()]
    extra_names = list(dict.fromkeys(name for extra in extras for name in extra))
    stored = _stored_columns(info, extra_names)
    columns = [*extra_names, *stored]
    names, cells_by_column = [], []
    try:
        for name in _single_names(",".join(by), columns):
            path = named_path(columns, name, "--by")
            if path.column in stored:
                cells = predictions[stored[path.column]].to_pylist()
            else:
                cells = [extra.get(path.column) for extra in extras]
            names.append(name if path.steps else path.column)
            cells_by_column.append([_text(value_at(cell, path.steps)) for cell in cells])
    except ColumnError as error:
        raise InputError(f"run {info.run_id}: {error}") from None
    return ",".join(names), [", ".join(row) for row in zip(*cells_by_column, strict=True)]


def in_reading_order(values: Sequence[str]) -> list[str]:
    """Numbers by their size, also inside a text, and the empty value last."""

    def key(value: str) -> tuple[bool, list[Any]]:
        parts: list[Any] = re.split(r"([0-9]+(?:\.[0-9]+)?)", value.casefold())
        parts[1::2] = map(float, parts[1::2])
        return value == EMPTY, parts

    return sorted(sorted(values), key=key)


def _stored_columns(info: RunInfo, own: Sequence[str]) -> dict[str, str]:
    """By each name that the user may give, the column of `predictions`. Theirs hide ours."""
    candidates = {}
    for option, name in pairwise(shlex.split(info.command or "")):
        role = _ROLE_OPTION.fullmatch(option)
        if role and role[1] in _STORED_AS:
            candidates[name] = _STORED_AS[role[1]]
    for name, column in (*_STORED_AS.items(), *zip(_ALSO_STORED, _ALSO_STORED, strict=True)):
        candidates.setdefault(name, column)
    taken = {fold(name) for name in own}
    stored = {}
    for name, column in candidates.items():
        if fold(name) not in taken:
            taken.add(fold(name))
            stored[name] = column
    return stored


def _single_names(joined: str, columns: Sequence[str]) -> list[str]:
    is_one_name = fold(joined) in map(fold, columns)
    names = [joined] if is_one_name else [name.strip() for name in joined.split(",")]
    for name in names:
        if name.isdecimal() and name not in columns:  # the data's order of columns is not stored
            raise ColumnError(f"--by takes a column's name; the columns are {listing(columns)}")
    return list(dict.fromkeys(names))


def _text(cell: Any) -> str:
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False)
    return EMPTY if cell is None else scalar_text(cell).strip() or EMPTY
