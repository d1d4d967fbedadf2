"""A context, from a text, a list of passages or an object, as the text that a model sees."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from reslens.tasks.data.source import MAX_NESTING
from reslens.tasks.data.values import TOO_DEEP, CellError, JsonNumber, logged_value, spelled, tidy

_LINE_CHARACTERS = 240  # a list or an object of plain values shares one line if it fits
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0")


def context_text(value: Any) -> str | None:
    """Passages are parted by empty lines, and an object is lines of `key: value`, in its order.

    Empty values are left out, with their keys. None if nothing is left. Raises CellError.
    """
    value = logged_value(value)
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(CellError):  # a passage may as well begin with "[1]"
            container = spelled(tidy(value), "", "")
            value = container if isinstance(container, list | dict) else value
    value = _as_texts(value)
    passages = value if isinstance(value, list) else [value]
    texts = ["\n".join(_lines(passage)) for passage in passages if passage]
    return "\n\n".join(texts) or None


def _as_texts(value: Any, depth: int = 0) -> Any:
    """As `tidy`, but an object keeps its order."""
    if depth > MAX_NESTING:
        raise CellError(TOO_DEEP)
    if isinstance(value, dict):
        members = {tidy(key) or "": _as_texts(item, depth + 1) for key, item in value.items()}
        return {key: item for key, item in members.items() if item}
    if isinstance(value, list | tuple):
        items = [_as_texts(item, depth + 1) for item in value]
        return [item for item in items if item]
    if isinstance(value, JsonNumber) and (whole := _WHOLE_NUMBER.fullmatch(value)):
        return whole[1]  # as from a format that keeps numbers and not their spelling
    return (tidy(value) or "").strip()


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
