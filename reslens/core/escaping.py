"""Showing users' and models' text without letting it act."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace

# Control codes, and the overrides that reorder the text around them.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Read by both Python and DuckDB, whose `\s` differ. A lone sign is a common token, and no formula.
_INVISIBLE = "\\x00-\\x20\\x7f-\\xa0\u1680\u2000-\u200f\u2028-\u202f\u205f\u2060\u3000\ufeff"
FORMULA_START = f"(?s)^[{_INVISIBLE}]*[-=+@]."
_MARKDOWN_SIGN = re.compile(
    r"""[\\`*\[\]<>|~&$]
    | (?<![^\W_])_ | _(?![^\W_])  # inside a word, an underscore is no emphasis
    | ^[-+#](?![\w.])              # a list or a heading
    | :(?=//) | (?<=www)\.        # an address, which would become a link
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LIST_NUMBER = re.compile(r"^(\d+)([.)](?= |$))")
# GitHub notifies a person, or links an issue or a mail address, even if the sign is escaped.
_MENTION = re.compile(r"(?<![a-z0-9])@(?=\w)|@(?=[\w-]+\.\w)|(#|GH-)(?=\d)", re.I | re.A)


def visible(text: str, keep: str = "") -> str:
    """`text` with every control character, but those in `keep`, written as its escape."""
    return _ACTIVE.sub(
        lambda found: found[0] if found[0] in keep else found[0].encode("unicode_escape").decode(),
        text,
    )


def csv_lines(rows: Iterable[Iterable[object]]) -> Iterator[str]:
    """A line for each row. A text that a spreadsheet would run as a formula gets an apostrophe."""
    # It returns each line, and quotes a cell for either character of its line end.
    writer = csv.writer(SimpleNamespace(write=str), lineterminator="\r\n")
    for row in rows:
        yield writer.writerow(map(_without_formula, row)).removesuffix("\r\n") + "\n"


def _without_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and re.match(FORMULA_START, cell) else cell


def markdown_text(text: str) -> str:
    """`text` on one line, such that it formats nothing, links nowhere and notifies nobody."""
    text = _MENTION.sub("\\g<0>\N{WORD JOINER}", visible(text).strip(" "))
    return _LIST_NUMBER.sub(r"\1\\\2", _MARKDOWN_SIGN.sub(r"\\\g<0>", text))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Its cells are Markdown already."""
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
