"""The wrong parts of a given answer, marked by offsets or by quotes."""

import re
from typing import Any

from reslens.tasks.data.source import listing
from reslens.tasks.data.values import CellError, JsonNumber, is_filled, scalar_text, spelled

_FORMS = '[{"start": 0, "end": 5}], [[0, 5]] or ["a quote"]'
_OFFSET = re.compile(r"(-?\d{1,18})(?:\.0+)?")


def read_spans(cell: Any, column: str, answer: str) -> list[list[int]] | None:
    """Each [start, end) in `answer`, in order. None for an empty cell, which is unlabelled."""
    if not isinstance(cell, list | tuple):
        if not is_filled(cell):
            return None
        if isinstance(cell, str):
            cell = spelled(cell.replace("\u00a0", " "), column, _FORMS)
    if not isinstance(cell, list | tuple):
        raise CellError(f"{column!r} holds no list; write it as {_FORMS}")
    spans = set()
    for mark in cell:
        spans.update(_places(mark, column, answer))
    return [list(span) for span in sorted(spans)]


def _places(mark: Any, column: str, answer: str) -> list[tuple[int, int]]:
    match mark:
        case {"start": start, "end": end} | [start, end] if (start, end) != (None, None):
            return [_checked(_offset(start, column), _offset(end, column), column, answer)]
        case {"text": str(quote)} | str(quote) if not isinstance(mark, JsonNumber):
            return _quoted(quote, column, answer)
    raise CellError(f"{column!r} holds {listing([str(mark)])}, which is no span; write {_FORMS}")


def _offset(value: Any, column: str) -> int:
    written = scalar_text(value)
    number = _OFFSET.fullmatch(written)
    if not number:
        raise CellError(f"{column!r} has the offset {listing([written])}, which is no whole number")
    return int(number[1])


def _checked(start: int, end: int, column: str, answer: str) -> tuple[int, int]:
    span = f"{column!r} has a span from {start} to {end}"
    if start >= end:
        raise CellError(f"{span}, which holds nothing; its end is the first character after it")
    if start < 0 or end > len(answer):
        raise CellError(
            f"{span}, outside its answer of {len(answer):,} characters; "
            "offsets count the answer's code points from 0"
        )
    return start, end


def _quoted(quote: str, column: str, answer: str) -> list[tuple[int, int]]:
    """Wherever the quote stands as whole words, or else at all. White space may differ."""
    if not quote.strip():
        raise CellError(f"{column!r} holds an empty quote")
    words = r"\s+".join(re.escape(word) for word in quote.split())
    for pattern in (rf"(?<!\w){words}(?!\w)", words):
        if places := [occurrence.span() for occurrence in re.finditer(pattern, answer)]:
            return places
    raise CellError(f"{column!r} quotes {listing([quote])}, which is not in its answer")
