"""CSV, TSV and plain text. Every field stays text, and a row of the wrong width is refused."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from reslens.core.errors import InputError
from reslens.tasks.data.cells import TOO_LONG
from reslens.tasks.data.columns import chosen_columns
from reslens.tasks.data.decoding import lines_of
from reslens.tasks.data.grid import Header, Row, find_header, grid_table
from reslens.tasks.data.limits import HEADER_ROWS, MAX_FIELD_CHARACTERS
from reslens.tasks.data.source import DataSource
from reslens.tasks.data.table import SourceTable, phrase_table, refusal

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose commas need no quotes


def read_delimited(name: str, text: str, source: DataSource, may_be_plain: bool) -> SourceTable:
    """The table in `text`. With `may_be_plain`, its lines if nothing marks it as a table."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))
    separator, header = _sniff(text, source)
    if may_be_plain and not _is_table(text, separator, header, source):
        return phrase_table(name, enumerate((line.rstrip("\n") for line in lines_of(text)), 1))
    if header is None:
        raise refusal(name, "holds no rows")
    if len(header.cells) == 1:
        separator = _NO_SEPARATOR
    text = _without_spaces_after_quotes(text, separator)
    quoted = separator not in ("\t", _NO_SEPARATOR) or _uses_quoting(text, separator)
    return grid_table(name, header, _rows(name, text, separator, quoted, header.place), separator)


def _sniff(text: str, source: DataSource) -> tuple[str, Header | None]:
    """The separator that makes the most convincing header, and that header."""
    top = [line[:100_000] for line in islice(lines_of(text), HEADER_ROWS)]
    separators = _SEPARATORS
    if declared := re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE):  # a line that Excel obeys
        separators, top[0] = declared[1].replace('"', ",").replace(" ", ","), ""
    found = []
    for separator in separators:
        # Line by line, so that a stray quote in a title cannot swallow the header.
        cells = (next(csv.reader([ln], delimiter=separator, skipinitialspace=True)) for ln in top)
        if header := find_header(list(enumerate(cells, 1)), source):
            found.append((separator, header))
    if not found:
        return ",", None
    return max(found, key=lambda f: (f[1].roles, len(f[1].cells) > 1, -f[1].place, len(f[1].cells)))


def _is_table(text: str, separator: str, header: Header | None, source: DataSource) -> bool:
    """A phrase such as "Input, output and storage" is no header: rows like it must follow."""

    def share(mark: str, start: int) -> float:
        lines = [ln for ln in islice(lines_of(text), start, start + HEADER_ROWS) if ln.strip()]
        return sum(mark in line.strip() for line in lines) / max(len(lines), 1)

    if header and header.roles and chosen_columns(source):
        return True
    if header and header.roles == 2 and share(separator, header.place) >= 0.5:
        return True
    return share("\t", 0) > 0.8


def _without_spaces_after_quotes(text: str, separator: str) -> str:
    """`"a" ,b` as `"a",b`, which the strict reader accepts."""
    end = re.escape(separator) + r"\n"
    if not re.search(rf'" ++(?![^{end}])', text):
        return text
    return re.sub(rf'(?<![^{end}])( *+"(?:[^"]++|"")*+") *+(?![^{end}])', r"\1", text)


def _uses_quoting(text: str, separator: str) -> bool:
    """Spreadsheets quote tab-separated fields. Most programs write a quote there as it is."""
    if '"' not in text or '""' in text:
        return True
    with suppress(InputError):
        return all(_rows("", text, separator, True, 1))
    return False


def _rows(name: str, text: str, separator: str, quoted: bool, header_line: int) -> Iterator[Row]:
    reader = csv.reader(
        islice(lines_of(text), header_line, None),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    start = header_line + 1
    try:
        for cells in reader:
            yield start, cells
            start = header_line + reader.line_num + 1
    except csv.Error as error:
        cause = 'a quoted field does not end at its closing quote; write a quote inside it as ""'
        if "field limit" in str(error):
            cause = TOO_LONG
        elif "end of data" in str(error):
            cause = "a quote opens a field and is never closed"
        raise refusal(name, cause, start) from error
