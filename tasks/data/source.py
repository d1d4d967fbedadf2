"""What the user said about a data set. Importing this loads no other library."""

from dataclasses import field
from typing import Any

from reslens.core.options import DataOptions

BUILT_IN = ("idioms", "epie", "epie-sentences", "epie-formal")


class DataSource(DataOptions):
    """A data set and how to read it. A built-in name has its own columns and format."""

    dataset: Any = field(kw_only=False)  # a built-in name, a path, a hub id or a table
    needs_answers: bool = True  # False reads prompts alone, and a line of text is a whole prompt
    as_shots: bool = False  # worked examples: a response may be the answer, and options may not fit
    template: str | None = None  # the text of --template, whose columns count as used
