"""Showing users' and models' text without letting it act."""

import re

# Control codes, and the overrides that reorder the text around them.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Read by both Python and DuckDB. A lone sign is a common token, and no formula.
FORMULA_START = r"(?s)^\s*[-=+@]."


def visible(text: str, keep: str = "") -> str:
    """`text` with every control character, but those in `keep`, written as its escape."""
    return _ACTIVE.sub(
        lambda found: found[0] if found[0] in keep else found[0].encode("unicode_escape").decode(),
        text,
    )


def spreadsheet_text(text: str) -> str:
    """`text`, behind an apostrophe if a spreadsheet would run it as a formula."""
    return "'" + text if re.match(FORMULA_START, text) else text
