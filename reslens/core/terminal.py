"""Results to standard output, all else to standard error, and users' text as text."""

import json
import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reslens.core.escaping import visible


def say(text: str = "") -> None:
    print(visible(text, keep="\n"), flush=True)


def note(text: str) -> None:
    print(visible(text, keep="\n"), file=sys.stderr, flush=True)


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def unescape(typed: str) -> str:
    r"""In a template on the command line, `\n`, `\t` and `\\` are escapes."""
    return re.sub(r"\\([nt\\])", lambda found: {"n": "\n", "t": "\t"}.get(found[1], "\\"), typed)


def escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n").replace("\t", "\\t")


def short_path(path: Path) -> str:
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def say_table(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Aligned and never cut, so that it reads the same in a terminal and in a log."""
    from rich.cells import cell_len

    cells = [[visible(_cell(value)) for value in row] for row in (names, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    numeric = [any(type(row[at]) in (int, float) for row in rows) for at in range(len(names))]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        padded = zip(row, gaps, numeric, strict=True)
        print(
            "  ".join(gap + cell if right else cell + gap for cell, gap, right in padded).rstrip()
        )


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1e5 else f"{value:.1f}"
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "NULL" if value is None else str(value)


class StandardErrorHandler(logging.Handler):
    """Looks the stream up each time, since a progress bar stands in for it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.lower()}: {self.format(record)}")
