"""From a cell's value to text, so that one table reads the same in every format."""

import ast
import datetime
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from reslens.tasks.data.source import MAX_FIELD_CHARACTERS, MAX_NESTING, listing

# Not the newline: at the end of a prompt it is meant.
_SPACES = " \t\u00a0\u2002\u2003\u2007\u2009\u200b\u202f\u3000\ufeff"
_CLOSING = ".,;:!?…\"'”’»。！？"
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_SPELLED_LIST = re.compile(rf"\[\s*+(?:{_QUOTED}\s*+,?\s*+)++\]")
# A text with no comment and no unclosed quote, either of which could hide a part of it.
_WHOLE_LITERAL = re.compile(rf"""(?:{_QUOTED}|[^'"#\\])*+""")
# What numpy's printing adds to a Python literal, and the commas that it leaves out.
_NUMPY = re.compile(rf"({_QUOTED}|\}})(\s+(?=['\"{{]))?|array\(|,\s*dtype=(?:\w+|'[<>|\w]+')\)")

TOO_LONG = f"a field is longer than the limit of {MAX_FIELD_CHARACTERS:,} characters"
TOO_DEEP = f"values are nested deeper than the limit of {MAX_NESTING} levels"


class CellError(Exception):
    """A value cannot be used. The caller knows the file and the line and adds them."""


class JsonText(str):
    """A value inside a cell that its source stored as JSON. In `extra` it stays that text."""


class JsonNumber(str):
    """A number of JSON, kept as it was written."""

    __slots__ = ()


class CellOfLines(str):
    """A cell of a text file. Its line ends are newlines now, and may have been longer there."""

    line_ends: Sequence[str]

    def __new__(cls, text: str, line_ends: Sequence[str]) -> "CellOfLines":
        cell = super().__new__(cls, text)
        cell.line_ends = line_ends
        return cell

    def as_saved(self) -> str:
        ends = [*self.line_ends, ""]
        return "".join(line + end for line, end in zip(self.split("\n"), ends, strict=True))


def is_filled(value: Any) -> bool:
    """Whether a cell, tidied or not, holds anything. A list of empty values does not."""
    if isinstance(value, list | tuple):
        return any(isinstance(item, list | tuple | dict) or is_filled(item) for item in value)
    if isinstance(value, dict):
        return bool(value)
    if isinstance(value, str):
        return bool(value.strip(_SPACES + "\r\n"))
    return tidy(value) is not None


def tidy(value: Any, depth: int = 0) -> Any:
    """None if `value` is empty, else its text. Lists and objects keep their shape."""
    if isinstance(value, str):
        if len(value) > MAX_FIELD_CHARACTERS:
            raise CellError(TOO_LONG)
        if "\r" in value:
            value = value.replace("\r\n", "\n")
        text = value.strip(_SPACES)
        if not text.isascii():  # these look like the plain text, but tokenize differently
            text = unicodedata.normalize("NFC", text).replace("\u00a0", " ")
        return text if text and not text.isspace() else None
    if value is None:
        return None
    if isinstance(value, list | tuple | dict):
        if depth >= MAX_NESTING:
            raise CellError(TOO_DEEP)
        if isinstance(value, dict):
            return {str(key): tidy(value[key], depth + 1) for key in sorted(value, key=str)} or None
        return [tidy(item, depth + 1) for item in value] or None
    return scalar_text(value) or None


def scalar_text(value: Any) -> str:
    """A number, truth value or date as a person would type it."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return "" if math.isnan(value) else repr(value).removesuffix(".0")
    if isinstance(value, datetime.datetime):
        return value.isoformat(sep=" ").removesuffix(" 00:00:00")
    return str(value)


def single_text(value: Any, column: str) -> str:
    """A tidied cell that must hold one text."""
    if value is None or isinstance(value, str):
        return value or ""
    kind = "a list" if isinstance(value, list) else "an object"
    hint = ""
    if "'role':" in str(value):
        hint = "; name a conversation with --messages-column"
    elif isinstance(value, dict):
        hint = f"; name it by a path such as {column}.KEY, with one of {listing(value, 8)}"
    raise CellError(f"{column!r} holds {kind} where one text is needed{hint}")


def accepted_answers(value: Any, column: str, has_lists: bool) -> list[str]:
    """The distinct answers in a tidied cell, in their order."""
    if isinstance(value, str):
        if has_lists or not _SPELLED_LIST.fullmatch(value):
            return [value.strip()]
        value = tidy(spelled(value, column, '["a", "b"]'))
    if isinstance(value, dict):
        # The shapes of SQuAD and of TriviaQA.
        keys = [key for key in ("text", "value", "aliases") if key in value]
        if not keys:
            raise CellError(f"{column!r} holds an object where a text or a list of texts is needed")
        return _distinct_answers([value[key] for key in keys], column)
    items = value or []
    if any(isinstance(item, list) for item in items):
        raise CellError(f"{column!r} holds a list of lists where a list of texts is needed")
    return _distinct_answers(items, column)


def _distinct_answers(values: list[Any], column: str) -> list[str]:
    answers = []
    for value in values:
        answers += accepted_answers(value, column, has_lists=True)
    return list(dict.fromkeys(answers))


def spelled(text: str, column: str, example: str) -> Any:
    """The list or object that a whole cell spells, as JSON or as Python and numpy print it."""
    if text.lstrip().startswith(("[", "{", "(")):
        with suppress(ValueError, RecursionError):
            return json.loads(text, parse_int=JsonNumber, parse_float=JsonNumber, strict=False)
        if _WHOLE_LITERAL.fullmatch(text):
            literal = _NUMPY.sub(_as_python, text)
            unreadable = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
            with suppress(*unreadable), warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(literal.strip())
    raise CellError(f"{column!r} cannot be read as a list; write it as {example}")


def _as_python(printed: re.Match[str]) -> str:
    """What a Python literal has in place of a piece of numpy's printing."""
    item_end, gap = printed.groups()
    if item_end is None:
        return ""
    return f"{item_end}," if gap else item_end


def split_last_word(text: str) -> tuple[str, list[str]]:
    """The prompt and the answer in a whole text. Closing punctuation is part of neither."""
    closing = _CLOSING + _SPACES + "\n"
    body = text.rstrip(closing)
    words = body.rsplit(None, 1)
    if words and "(" not in words[-1]:
        body = body.rstrip(closing + ")")
        words = body.rsplit(None, 1)
    if not words:
        return text, []
    prompt = body.rstrip().removesuffix(words[-1]).rstrip(_SPACES)
    if not prompt.strip():
        prompt = ""
    return prompt, [words[-1]]


class UnreadableRowError(CellError):
    """One row of a log cannot be scored, though the others may be.

    Skipped rows are counted by `cause`, so that names nothing particular to the row.
    """

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(f"{cause}: {detail}")


def logged_value(value: Any, drop_nulls: bool = False) -> Any:
    """`value` as plain lists, dicts and scalars, whichever library held it.

    Arrow gives each object the keys of all the others, with null; `drop_nulls` undoes that.
    """
    if isinstance(value, JsonText):
        with suppress(ValueError):
            return json.loads(value)
    if hasattr(value, "model_dump"):  # what the APIs' own Python clients return
        return value.model_dump(mode="json")
    if isinstance(value, list | tuple):
        return [logged_value(item, drop_nulls) for item in value]
    if isinstance(value, dict):
        return {
            key: logged_value(item, drop_nulls)
            for key, item in value.items()
            if not (drop_nulls and item is None)
        }
    return value


def with_numbers(value: Any) -> Any:
    """With the numbers that were read as text turned back, as a tool's arguments need them."""
    if isinstance(value, JsonNumber):
        return json.loads(value)
    if isinstance(value, list | tuple):
        return [with_numbers(item) for item in value]
    if isinstance(value, dict):
        return {str(key): with_numbers(item) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    return str(value)
