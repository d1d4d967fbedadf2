"""The values in a log's cells, which are never tidied, and the error for one that is unusable."""

import json
from contextlib import suppress
from typing import Any

from reslens.tasks.data.values import CellError, JsonNumber, JsonText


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
