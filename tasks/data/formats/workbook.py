"""Excel workbooks, read as their cells show."""

import io
import re
import shlex
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import openpyxl

from reslens.core.errors import InputError, first_line
from reslens.tasks.data.formats.delimited import Row, find_header, grid_table
from reslens.tasks.data.source import (
    HEADER_ROWS,
    MAX_WORKBOOK_BYTES,
    DataSource,
    SourceTable,
    choose,
    refusal,
)
from reslens.tasks.data.values import scalar_text

_LAST_ROW = 1_048_576  # of Excel's grid
_INSPECT_PARTS = ("header.json", "_journal/start.json")  # an .eval log is a zip archive too
_DIGITS = re.compile(r"0+(?:\.(0+))?(%?)")  # number formats such as 000, 0.00 and 0%


def read_workbook(name: str, data: bytes, source: DataSource) -> SourceTable:
    """The sheet that `--sheet` names, or the one visible sheet with known columns."""
    with _reading(name):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            parts = archive.infolist()
        if any(part.filename in _INSPECT_PARTS for part in parts):
            convert = f"inspect log convert --to json --output-dir json {shlex.quote(name)}"
            raise refusal(name, f"is a log of inspect_ai; give the file that `{convert}` writes")
        if not any(part.filename.startswith("xl/") for part in parts):
            raise refusal(name, "is a zip archive but no xlsx workbook; unpack it, or save as xlsx")
        if sum(part.file_size for part in parts) > MAX_WORKBOOK_BYTES:
            raise refusal(name, f"unpacks to more than the limit of {MAX_WORKBOOK_BYTES >> 20} MiB")
        book = openpyxl.load_workbook(
            io.BytesIO(data), read_only=True, data_only=True, keep_links=False
        )
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if source.sheet is not None:
        titles = [choose(name, "sheet", list(sheets), source.sheet)]
    else:
        titles = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
    headers = {}
    for title in titles:
        top = list(islice(_rows(name, sheets[title]), HEADER_ROWS))
        if header := find_header(top, source):
            headers[title] = header
    if not headers:
        raise refusal(name, "holds no rows")
    most_roles = max(header.roles for header in headers.values())
    best_titles = [title for title, header in headers.items() if header.roles == most_roles]
    title = choose(name, "sheet", best_titles, None)
    shown = f"{name}, sheet {title!r}" if len(sheets) > 1 else name
    return grid_table(shown, headers[title], _rows(shown, sheets[title]), None, source)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, not values
            yield
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise refusal(name, f"not a readable xlsx workbook ({first_line(error)})") from error


def _rows(name: str, sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs record a size that leaves rows out
    rows = enumerate(islice(sheet.iter_rows(), _LAST_ROW), 1)
    while True:
        batch = []
        with _reading(name):
            for number, cells in islice(rows, HEADER_ROWS):
                batch.append((number, [_shown(cell) for cell in cells]))
        if not batch:
            return
        yield from batch


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # an error such as #N/A is no answer
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r")  # how Excel stores a carriage return
    if type(value) not in (int, float):
        return scalar_text(value)
    if digits := _DIGITS.fullmatch(cell.number_format):
        decimal_zeros, percent_sign = digits.groups("")
        width = len(digits[0].removesuffix("%"))
        if percent_sign:
            value *= 100
        return f"{value:0{width}.{len(decimal_zeros)}f}{percent_sign}"
    return f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel shows 15 digits
