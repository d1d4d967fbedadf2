"""From a cell's value to text, so that one table reads the same in every format."""

import ast
import datetime
import json
import math
import re
import unicodedata
import warnings
from typing import Any

from reslens.tasks.data.table import MAX_FIELD_CHARACTERS, MAX_NESTING

# Not the newline: at the end of a prompt it is meant.
_SPACES = " \t\u00a0\u2002\u2003\u2007\u2009\u200b\u202f\u3000\ufeff"
_CLOSING = ".,;:!?…\"'”’»。！？"
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_SPELLED_LIST = re.compile(rf"\[\s*+(?:{_QUOTED}\s*+,?\s*+)++\]")

TOO_LONG = f"a field is longer than the limit of {MAX_FIELD_CHARACTERS:,} characters"
TOO_DEEP = f"values are nested deeper than the limit of {MAX_NESTING} levels"


class CellError(Exception):
    """A value cannot be used. The caller knows the file and the line and adds them."""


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
            return {str(key): tidy(value[key], depth + 1) for key in sorted(value)} or None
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
    raise CellError(f"{column!r} holds {kind} where one text is needed")


def accepted_answers(value: Any, column: str, has_lists: bool) -> list[str]:
    """The distinct answers in a tidied cell, in their order."""
    if isinstance(value, str):
        if has_lists or not _SPELLED_LIST.fullmatch(value):
            return [value.strip()]
        value = tidy(_read_spelled_list(value))
    if isinstance(value, dict):
        # The shapes of SQuAD and of TriviaQA.
        keys = [key for key in ("text", "value", "aliases") if key in value]
        if not keys:
            raise CellError(f"{column!r} holds an object where a text or a list of texts is needed")
        value = [text for key in keys for text in accepted_answers(value[key], column, True)]
    answers: list[str] = []
    for item in value or ():
        if isinstance(item, list):
            raise CellError(f"{column!r} holds a list of lists where a list of texts is needed")
        answers += accepted_answers(item, column, True)
    return list(dict.fromkeys(answers))


def _read_spelled_list(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        pass
    # One by one: numpy writes no commas, and Python would join such strings into one.
    try:
        with warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
    except (SyntaxError, ValueError) as error:
        raise CellError('the list of answers cannot be read; write it as ["a", "b"]') from error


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
    return prompt if prompt.strip() else "", [words[-1]]
