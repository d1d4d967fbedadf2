"""A context, from a text, a list of passages or an object, as the text that a model sees."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from numbers import Number
from typing import Any
from uuid import UUID

from reslens.tasks.data.source import MAX_NESTING
from reslens.tasks.data.values import TOO_DEEP, CellError, JsonNumber, spelled, tidy

_LINE_CHARACTERS = 240  # a list or an object of plain values shares one line if it fits
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0")
_Scalar = str | Number | date | time | timedelta | UUID | None
# A bar with a space beside it is the passage's own, as in "Home | Prices".
_JOINING_BAR = re.compile(r"(?<![ |])\|(?![ |])")
_TABLE_RULE = re.compile(r"\| ?:?--")


def context_text(value: Any) -> str | None:
    """Passages are parted by empty lines, and an object is lines of `key: value`, in its order.

    A text is never parsed. Empty values are left out, with their keys, and None is returned if
    nothing is left. Raises CellError for a value of another type.
    """
    value = _as_texts(value)
    passages = value if isinstance(value, list) else [value]
    texts = ["\n".join(_lines(passage)) for passage in passages if passage]
    return "\n\n".join(texts) or None


def cell_context_text(cell: str, joined_by_bars: bool) -> str | None:
    """For a CSV file or a workbook, which has no lists or objects but those that a cell spells."""
    with suppress(CellError):
        value = spelled(tidy(cell) or "", "", "")
        if isinstance(value, dict) or (isinstance(value, list) and all(map(_is_passage, value))):
            return context_text(value)
    if joined_by_bars and not _TABLE_RULE.search(cell):
        return context_text(_JOINING_BAR.split(cell))
    return context_text(cell)


def _is_passage(item: Any) -> bool:
    """A number is none: "[1]" is a citation mark."""
    return isinstance(item, str | list | dict | None) and not isinstance(item, JsonNumber)


def _as_texts(value: Any, depth: int = 0) -> Any:
    """As `tidy`, but an object keeps its order, and nothing is read as its `str()`."""
    if depth > MAX_NESTING:
        raise CellError(TOO_DEEP)
    if to_python := getattr(value, "to_pylist", None) or getattr(value, "tolist", None):
        value = to_python()  # from Arrow, numpy or pandas
    if isinstance(value, JsonNumber) and (whole := _WHOLE_NUMBER.fullmatch(value)):
        return whole[1]  # as from a format that keeps numbers and not their spelling
    if isinstance(value, _Scalar):
        text = (tidy(value) or "").strip()
        if depth or isinstance(value, str) or not text:  # a lone number is no context
            return text
    elif isinstance(value, Mapping):
        members = {_key_text(key): _as_texts(item, depth + 1) for key, item in value.items()}
        return {key: item for key, item in members.items() if item}
    elif _holds_items(value):
        items = [_as_texts(item, depth + 1) for item in value]
        return [item for item in items if item]
    raise CellError(
        f"a value of type {type(value).__name__} cannot be read as a context; give a text, a list "
        "of texts or a dict, and of a file or a document give its text"
    )


def _key_text(key: Any) -> str:
    if not isinstance(key, _Scalar):
        raise CellError(f"a context has a key of type {type(key).__name__}; use texts as keys")
    return tidy(key) or ""


def _holds_items(value: Any) -> bool:
    """A data frame would give the names of its columns, and a pydantic model its fields."""
    gives_names = hasattr(value, "columns") or hasattr(value, "model_dump")
    return isinstance(value, Iterable) and not (gives_names or isinstance(value, bytes | bytearray))


def _lines(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
        return
    if isinstance(value, dict):
        members = [(f"{key}:", item) for key, item in value.items()]
    else:
        members = [("-", item) for item in value]
    for label, item in members:
        if line := _on_one_line(item):
            yield f"{label} {line}"
            continue
        first, *rest = _lines(item)
        yield from [f"- {first}"] if label == "-" else [label, f"  {first}"]
        for line in rest:
            yield f"  {line}"


def _on_one_line(value: Any) -> str | None:
    if isinstance(value, str):
        return value
    items = value.values() if isinstance(value, dict) else value
    if not all(isinstance(item, str) for item in items):
        return None
    if isinstance(value, dict):
        line = "{" + ", ".join(f"{key}: {item}" for key, item in value.items()) + "}"
    else:
        line = "[" + ", ".join(value) + "]"
    return line if len(line) <= _LINE_CHARACTERS and "\n" not in line else None
