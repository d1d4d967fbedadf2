"""Rows of cells under a header: CSV, TSV, plain text, and the grid of a worksheet.

Every field stays text, and a row of the wrong width is refused.
"""

import csv
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from reslens.core.errors import InputError
from reslens.tasks.data.columns import (
    COLUMN_NUMBER,
    LABEL_ROLES,
    chosen_columns,
    is_rag_log,
    roles_named,
)
from reslens.tasks.data.source import (
    HEADER_ROWS,
    MAX_FIELD_CHARACTERS,
    DataSource,
    SourceTable,
    listing,
    phrase_table,
    refusal,
)
from reslens.tasks.data.values import TOO_LONG, CellOfLines

_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"-?\d[\d.,]*")
_NUMBERS = re.compile(rf"{COLUMN_NUMBER.pattern}(,{COLUMN_NUMBER.pattern})*", re.ASCII)
_NO_SEPARATOR = "\x1f"  # for a single column, whose commas need no quotes

Row = tuple[int, list[str]]  # the line or row number, and the cells


@dataclass(frozen=True)
class Header:
    place: int  # its row, or its last line
    cells: list[str]
    roles: int  # for how many roles it has a name; 0 marks a guess, good only for a message
    rows_above: int  # how many rows of its own width lie right above it
    numbered: bool = False  # the source has none, and these are the columns' numbers


def read_delimited(
    name: str, text: str, source: DataSource, may_be_plain: bool, line_ends: Sequence[str] = ()
) -> SourceTable:
    """The table in `text`. With `may_be_plain`, its lines if nothing marks it as a table.

    With the file's own `line_ends`, a cell of several lines knows those that it had.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))
    separator, header = _sniff(text, source)
    if may_be_plain and not _is_table(text, separator, header, source):
        phrases = (line.rstrip("\n") for line in _lines_of(text))
        return phrase_table(name, enumerate(phrases, 1))
    if header is None:
        raise refusal(name, "holds no rows")
    if len(header.cells) == 1:
        separator = _NO_SEPARATOR
    text = _without_spaces_after_quotes(text, separator)
    quoted = separator not in ("\t", _NO_SEPARATOR) or _uses_quoting(text, separator)
    # A response keeps a space at its start, unless the writer puts one after every separator.
    header_line = next(islice(_lines_of(text), max(header.place - 1, 0), None))
    of_responses = {"response", *LABEL_ROLES} & chosen_columns(source).keys()
    has_responses = of_responses or is_rag_log(header.cells, source)
    padded = not has_responses or f"{separator} " in header_line
    rows = _rows(name, text, separator, quoted, header.place, padded)
    if line_ends:
        rows = _with_line_ends(rows, line_ends)
    return grid_table(name, header, rows, separator, source)


def _with_line_ends(rows: Iterable[Row], line_ends: Sequence[str]) -> Iterator[Row]:
    for place, cells in rows:
        line = place - 1
        for index, cell in enumerate(cells):
            if n_breaks := cell.count("\n"):
                cells[index] = CellOfLines(cell, line_ends[line : line + n_breaks])
                line += n_breaks
        yield place, cells


def _sniff(text: str, source: DataSource) -> tuple[str, Header | None]:
    """The separator that makes the most convincing header, and that header."""
    lines = [line[:100_000] for line in islice(_lines_of(text), HEADER_ROWS)]
    separators = _SEPARATORS
    declared = re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE)  # a line that Excel obeys
    if declared:
        separators = "," if declared[1] in '" ' else declared[1]
        lines[0] = ""
    best_separator, best_header, best_rank = ",", None, None
    for separator in separators:
        rows = _rows_line_by_line(lines, separator)
        header = find_header(rows, source)
        if header is None:
            continue
        header = _header_over_several_lines(header, lines, separator, source) or header
        width = len(header.cells)
        fitting_rows = 0 if header.roles else sum(len(cells) == width for _, cells in rows)
        rank = (header.roles, width > 1, fitting_rows, -header.place, width)
        if best_rank is None or rank > best_rank:
            best_separator, best_header, best_rank = separator, header, rank
    return best_separator, best_header


def _rows_line_by_line(lines: Sequence[str], separator: str) -> list[Row]:
    """So that a stray quote in a title cannot swallow the header."""
    rows = []
    for number, line in enumerate(lines, 1):
        rows.append((number, next(csv.reader([line], delimiter=separator, skipinitialspace=True))))
    return rows


def _header_over_several_lines(
    on_one_line: Header, lines: Sequence[str], separator: str, source: DataSource
) -> Header | None:
    """A header with a line break in a quoted heading, if it is as good as the best single line."""
    if on_one_line.numbered:
        return None
    rows: list[Row] = []
    start = 0
    while start < len(lines):
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
        with suppress(csv.Error):  # a stray quote costs only its own line
            cells = next(reader)
            rows.append((start + reader.line_num, cells))
            start += reader.line_num - 1
        start += 1
    header = find_header(rows, source)
    if header is None or not any("\n" in cell for cell in dict(rows).get(header.place, ())):
        return None
    if (header.roles, len(header.cells)) < (on_one_line.roles, len(on_one_line.cells)):
        return None
    return header


def _is_table(text: str, separator: str, header: Header | None, source: DataSource) -> bool:
    """A phrase such as "Input, output and storage" is no header: rows like it must follow."""
    if header and (header.roles or header.numbered) and chosen_columns(source):
        return True
    if header and header.roles == 2 and _share_of_lines(text, separator, header.place) >= 0.5:
        return True
    return _share_of_lines(text, "\t", 0) > 0.8


def _share_of_lines(text: str, separator: str, start: int) -> float:
    """Of the first filled lines after `start`, those that hold `separator`."""
    lines = [line.strip() for line in islice(_lines_of(text), start, start + HEADER_ROWS)]
    filled = [line for line in lines if line]
    return sum(separator in line for line in filled) / max(len(filled), 1)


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


def _rows(
    name: str, text: str, separator: str, quoted: bool, header_line: int, padded: bool = True
) -> Iterator[Row]:
    reader = csv.reader(
        islice(_lines_of(text), header_line, None),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=padded,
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


def _lines_of(text: str) -> Iterator[str]:
    """Lines with their ends. Unlike `splitlines`, it is lazy and breaks at newlines alone."""
    return (line[0] for line in re.finditer(r"[^\n]+\n?|\n", text))


def find_header(top: Sequence[Row], source: DataSource) -> Header | None:
    """The row of `top` that names the columns, below any title. None if all are empty."""
    chosen = chosen_columns(source)
    header = _best_header(top, chosen)
    numbered = {role for role, name in chosen.items() if _NUMBERS.fullmatch(name)}
    by_name = {role: name for role, name in chosen.items() if role not in numbered}
    if header is None or not numbered:
        return header
    names = set(by_name.values())
    for role in numbered:
        names.update(chosen[role].split(","))
    if names <= set(header.cells) and not (len(names) == 1 and _is_prose(header)):
        return header  # the numbers are the columns' names
    named_header = _best_header(top, by_name)
    if named_header and (named_header.roles or by_name):
        return named_header
    filled = [(place, cells) for place, cells in top if _has_text(cells)]
    first_place = filled[0][0]
    width = statistics.mode(len(cells) for _, cells in filled)
    numbers = [str(number) for number in range(1, width + 1)]
    return Header(first_place - 1, numbers, roles=0, rows_above=0, numbered=True)


def _has_text(cells: Sequence[str]) -> bool:
    return bool("".join(cells).strip())


def _is_prose(header: Header) -> bool:
    return any(len(cell.split()) > 2 or cell.endswith("?") for cell in header.cells)


def _best_header(top: Sequence[Row], chosen: Mapping[str, str]) -> Header | None:
    best, best_rank = None, (-1, 0)
    above: list[int] = []  # the widths since the last empty row
    for place, cells in top:
        width = sum(bool(cell.strip()) for cell in cells)
        if not width:
            above = []
            continue
        roles = min(roles_named(cells, chosen), 2)
        if roles == 1 and width <= max(above, default=0) and not chosen:
            roles = 0  # a lone "sentence" or "answer" inside a table is data
        rank = (roles, 0 if roles else min(width, 2))
        if rank > best_rank:
            best = Header(place, [cell.strip() for cell in cells], roles, above.count(width))
            best_rank = rank
        above.append(width)
    return best


def grid_table(
    name: str, header: Header, rows: Iterable[Row], separator: str | None, source: DataSource
) -> SourceTable:
    """The rows below `header`, without unnamed columns. A worksheet has no `separator`."""
    unit = "line" if separator else "row"
    if header.rows_above >= 3:  # more than a title: perhaps the header was sorted with the data
        cause = "the header lies below rows that look like data; move it up, or delete them"
        raise refusal(name, cause, header.place, unit)
    is_data = _is_prose(header) or any(_NUMBER.fullmatch(cell) for cell in header.cells)
    if is_data and not (header.roles or header.numbered or chosen_columns(source)):
        cause = (
            f"a header seems to be missing, as this holds {listing(header.cells, 3)}; add one that "
            "names prompt and answer, or choose by number: --prompt-column 1 --answer-column 2"
        )
        raise refusal(name, cause, header.place, unit)
    named = [index for index, cell in enumerate(header.cells) if cell]
    width = named[-1] + 1

    def data() -> Iterator[Row]:
        for place, cells in rows:
            # Files that were joined repeat their header.
            repeats_header = width > 1 and cells == header.cells and not header.numbered
            if place <= header.place or repeats_header:
                continue
            if len(cells) != width:
                if not _has_text(cells):
                    continue
                if cause := _misfit(cells, len(header.cells), width, separator):
                    raise refusal(name, cause, place, unit)
                cells = cells + [""] * (width - len(cells))
            yield place, [cells[index] for index in named]

    warnings = []
    if header.numbered:
        first = f"{unit} {header.place + 1}"
        warnings.append(f"{name} has no header that reslens knows, so {first} is read as data")
    columns = [header.cells[index] for index in named]
    return SourceTable(name, columns, data(), unit, has_lists=False, warnings=tuple(warnings))


def _misfit(cells: list[str], header_fields: int, width: int, separator: str | None) -> str | None:
    """What is wrong with a row, if anything. `width` reaches to the last named column."""
    spills = _has_text(cells[width:])
    if separator is None:
        return "a value lies right of the last named column; name its column" if spills else None
    fields = "1 field" if len(cells) == 1 else f"{len(cells)} fields"
    count = f"{fields} where the header has {width}"
    if spills or len(cells) > header_fields:
        word = {",": "comma", ";": "semicolon", "\t": "tab"}.get(separator, repr(separator))
        return f"{count}; quote a prompt that holds a {word}"
    if len(cells) < width:
        return f"{count}; add the missing field, or quote a prompt that holds a line break"
    return None
