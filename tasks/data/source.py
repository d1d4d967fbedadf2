"""What the user said about a data set, what every reader returns, and how a reader refuses."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from reslens.core.errors import InputError
from reslens.core.escaping import visible
from reslens.core.options import DataOptions

BUILT_IN = ("idioms", "epie", "epie-sentences", "epie-formal")

# Each is far above what a data set of prompts needs.
MAX_FILE_BYTES = 2**30  # of a file that is read whole, after any gzip is undone
MAX_WORKBOOK_BYTES = 2**29  # of all a workbook's parts, unpacked
MAX_FIELD_CHARACTERS = 10_000_000
MAX_NESTING = 64
MAX_COLUMNS = 2_000
HEADER_ROWS = 50  # how far down a table the header is looked for


SourceRow = tuple[int, Sequence[Any]]  # where the row starts, and a value for each column


class DataSource(DataOptions):
    """A data set and how to read it. A built-in name has its own columns and format."""

    dataset: Any = field(kw_only=False)  # a built-in name, a path, a hub id or a table
    needs_answers: bool = True  # False reads prompts alone, and a line of text is a whole prompt
    as_shots: bool = False  # worked examples: a response may be the answer, and options may not fit
    required_roles: tuple[str, ...] = ()  # "context" or "response", found by their usual names
    template: str | None = None  # the text of --template, whose columns count as used


@dataclass(frozen=True)
class SourceTable:
    """Named columns and their rows, before any column has a role."""

    name: str  # as messages show it
    columns: Sequence[str]
    rows: Iterable[SourceRow]
    unit: str = "line"  # what a row's place counts
    has_lists: bool = True  # False where a cell can only spell a list, as in CSV
    warnings: tuple[str, ...] = ()
    plain: bool = False  # one column of phrases, which the source gives no name
    pads_objects: bool = False  # an object has null for each key that only other rows have


def phrase_table(name: str, phrases: Iterable[tuple[int, Any]], unit: str = "line") -> SourceTable:
    rows = ((place, [text]) for place, text in phrases)
    return SourceTable(name, ["text"], rows, unit, plain=True)


def check_columns(table: SourceTable) -> None:
    if len(table.columns) > MAX_COLUMNS:
        raise refusal(table.name, f"has more columns than the limit of {MAX_COLUMNS:,}")
    repeated = [name for name, count in Counter(table.columns).items() if count > 1]
    if repeated:
        raise refusal(table.name, f"more than one column is named {listing(repeated)}; rename one")


def refusal(name: str, cause: str, place: int | None = None, unit: str = "line") -> InputError:
    where = name if place is None else f"{name}, {unit} {place}"
    return InputError(visible(f"{where}: {cause}"))


def listing(names: Iterable[str], most: int = 20) -> str:
    """Names in quotes, cut to what fits into a message."""
    quoted = [repr(name if len(name) <= 40 else f"{name[:40]}…") for name in names]
    if not quoted:
        return "none"
    text = ", ".join(quoted[:most])
    if len(quoted) > most:
        text += f" and {len(quoted) - most} more"
    return text


def choose(name: str, kind: str, available: Sequence[str], wanted: str | None) -> str:
    """The sheet or split that `--<kind>` asks for, or the only one."""
    if wanted is None:
        if len(available) == 1:
            return available[0]
        raise refusal(name, f"has the {kind}s {listing(available)}; choose one with --{kind}")
    if wanted in available:
        return wanted
    for candidate in available:
        if candidate.strip().casefold() == wanted.strip().casefold():
            return candidate
    raise refusal(name, f"no {kind} {wanted!r}; --{kind} may be {listing(available)}")
