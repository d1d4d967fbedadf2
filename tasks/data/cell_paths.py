"""Paths into a cell, such as `body.messages` or `choices[0]`, in options and in templates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from reslens.tasks.data.values import CellError, JsonText, logged_value, spelled

_STEP = re.compile(r"\.(\w+)|\[['\"]?([^\[\]'\"]+)['\"]?\]")
_PATH = re.compile(rf"\s*([^\W\d][\w -]*?)((?:{_STEP.pattern})*)\s*")
_TEMPLATE_FIELD = re.compile(r"\{\{[^{}]+\}\}|\{([^{}]+)\}")


@dataclass(frozen=True)
class CellPath:
    column: str
    steps: tuple[str, ...] = ()  # keys and indices


def parse_path(text: str) -> CellPath | None:
    match = _PATH.fullmatch(text)
    if not match:
        return None
    steps = [key or index for key, index in _STEP.findall(match[2])]
    return CellPath(match[1], tuple(steps))


def template_paths(template: str | None, columns: Sequence[str] = ()) -> list[CellPath]:
    """What a template's placeholders name, each once. A name among `columns` is not split."""
    paths = []
    for field in _TEMPLATE_FIELD.findall(template or ""):
        path = CellPath(field) if field in columns else parse_path(field)
        if path and path not in paths:
            paths.append(path)
    return paths


def value_at(cell: Any, steps: Sequence[str]) -> Any:
    """None where the cell has nothing there. A text on the way may spell a list or an object."""
    try:
        for step in steps:
            cell = _container(cell)
            cell = cell[int(step)] if isinstance(cell, list | tuple) else cell[step]
    except (LookupError, TypeError, ValueError, CellError):
        return None
    return cell


def object_at(cell: Any, steps: Sequence[str]) -> dict[str, Any]:
    """Empty where the cell has no object there."""
    try:
        value = _container(value_at(cell, steps))
    except CellError:
        return {}
    return value if isinstance(value, dict) else {}


def _container(cell: Any) -> Any:
    if isinstance(cell, JsonText) or hasattr(cell, "model_dump"):
        cell = logged_value(cell)
    return spelled(cell, "", "") if isinstance(cell, str) else cell
