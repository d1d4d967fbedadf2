"""The wrong parts of a given answer, marked by offsets or by quotes."""

import re
from bisect import bisect_left
from typing import Any
from unicodedata import normalize

from reslens.tasks.data.source import listing
from reslens.tasks.data.values import CellError, JsonNumber, is_filled, scalar_text, spelled

_FORMS = '[{"start": 0, "end": 5}], [[0, 5]] or ["a quote"]'
_OFFSET = re.compile(r"(-?\d{1,18})(?:\.0+)?")


def read_spans(cell: Any, column: str, answer: str, as_saved: str) -> list[list[int]] | None:
    """Each [start, end) in `answer`, in order. None for an empty cell, which is unlabelled.

    Offsets count `as_saved`, which is the answer with the line ends that it had in its file.
    """
    if not isinstance(cell, list | tuple):
        if not is_filled(cell):
            return None
        if isinstance(cell, str):
            cell = spelled(cell.replace("\u00a0", " "), column, _FORMS)
    if not isinstance(cell, list | tuple):
        raise CellError(f"{column!r} holds no list; write it as {_FORMS}")
    spans = set()
    for mark in cell:
        spans.update(_places(mark, column, answer, as_saved))
    return [list(span) for span in sorted(spans)]


def _places(mark: Any, column: str, answer: str, as_saved: str) -> list[tuple[int, int]]:
    match mark:
        case {"start": start, "end": end} | [start, end] if (start, end) != (None, None):
            span = _offset(start, column), _offset(end, column)
            text = mark.get("text") if isinstance(mark, dict) else None
            if text and _stands_at(str(text), span, answer):
                return [span]  # also where the file's line ends grew after it was marked
            _check(span, text, column, as_saved)
            return [span if as_saved == answer else _without_returns(span, as_saved)]
        case {"text": str(quote)} | str(quote) if not isinstance(mark, JsonNumber):
            return _quoted(quote, column, answer)
    raise CellError(f"{column!r} holds {listing([str(mark)])}, which is no span; write {_FORMS}")


def _offset(value: Any, column: str) -> int:
    written = scalar_text(value)
    number = _OFFSET.fullmatch(written)
    if not number:
        raise CellError(f"{column!r} has the offset {listing([written])}, which is no whole number")
    return int(number[1])


def _stands_at(text: str, span: tuple[int, int], answer: str) -> bool:
    """White space may differ, and how accents are composed."""
    start, end = span
    if not 0 <= start < end <= len(answer):
        return False
    return normalize("NFC", text).split() == normalize("NFC", answer[start:end]).split()


def _check(span: tuple[int, int], text: Any, column: str, answer: str) -> None:
    start, end = span
    cause = f"{column!r} has a span from {start} to {end}"
    rule = "offsets count the answer's code points from 0, so an emoji is one and not two"
    if start >= end:
        raise CellError(f"{cause}, which holds nothing; its end is the first character after it")
    if start < 0 or end > len(answer):
        raise CellError(f"{cause}, outside its answer of {len(answer):,} characters; {rule}")
    if text and not _stands_at(str(text), span, answer):
        said, found = listing([str(text)]), listing([answer[start:end]])
        raise CellError(f"{cause} with the text {said}, but its answer has {found} there; {rule}")


def _without_returns(span: tuple[int, int], as_saved: str) -> tuple[int, int]:
    returns = [found.start() for found in re.finditer(r"\r(?=\r?\n)", as_saved)]
    start, end = (offset - bisect_left(returns, offset) for offset in span)
    return start, max(end, start + 1)


def _quoted(quote: str, column: str, answer: str) -> list[tuple[int, int]]:
    """Wherever the quote stands as whole words, or else at all. White space may differ."""
    if not quote.strip():
        raise CellError(f"{column!r} holds an empty quote")
    words = r"\s+".join(re.escape(word) for word in quote.split())
    for pattern in (rf"(?<!\w){words}(?!\w)", words):
        if places := [occurrence.span() for occurrence in re.finditer(pattern, answer)]:
            return places
    raise CellError(f"{column!r} quotes {listing([quote])}, which is not in its answer")
