"""Loading any data set as examples."""

import os
from dataclasses import dataclass, replace

import datasets
import pyarrow as pa

from reslens.core.errors import InputError
from reslens.tasks.data.built_in import built_in_table
from reslens.tasks.data.columns import ColumnError, assign_roles, chosen_columns
from reslens.tasks.data.examples import build_examples, check_columns, other_columns
from reslens.tasks.data.formats import open_table
from reslens.tasks.data.source import BUILT_IN, DataSource
from reslens.tasks.data.table import SourceTable, refusal


@dataclass(frozen=True)
class Examples:
    """A loaded data set. Rows with an empty prompt or no answer are still in it."""

    name: str  # the built-in name, hub id or path as given; "dataset" for one from memory
    dataset: datasets.Dataset  # in memory, with the columns of records.EXAMPLES
    digest: str  # SHA-256 of the content, whatever form it was saved in
    single_token: bool  # whether the data set calls for the poster's filter
    columns: dict[str, str]  # for each role that a column plays, that column's name
    extra_columns: tuple[str, ...]  # the keys of every row's `extra`

    @property
    def table(self) -> pa.Table:
        return self.dataset.data.table.replace_schema_metadata(None)


def load_examples(source: DataSource) -> Examples:
    """Raises InputError for input that cannot be used, and ReslensError if a download fails."""
    if source.limit is not None and source.limit < 1:
        raise InputError(f"--limit must be at least 1, not {source.limit}")
    given = source.dataset
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else "dataset"
    built_in = isinstance(given, str) and given in BUILT_IN
    if built_in:
        source = DataSource(name, limit=source.limit, needs_answers=source.needs_answers)
        # Without answers the phrases are still cut, or the prompt would give its ending away.
        table = built_in_table(name)
        roles = _roles(table, replace(source, needs_answers=True))
    else:
        if source.text_column and (source.prompt_column or source.answer_column):
            raise InputError("give --text-column or --prompt-column and --answer-column, not both")
        table = open_table(source)
        roles = _roles(table, source)
    rows, digest = build_examples(table, roles, source.limit, source.needs_answers)
    return Examples(
        name=name,
        dataset=datasets.Dataset(rows, fingerprint=digest),
        digest=digest,
        single_token=built_in and name == "epie",
        columns={} if table.plain or built_in else roles,
        extra_columns=other_columns(table, roles),
    )


def _roles(table: SourceTable, source: DataSource) -> dict[str, str]:
    check_columns(table)
    if table.plain:
        for role, column in chosen_columns(source).items():
            if (role, column) != ("text", "text"):
                cause = f"is a list of phrases, with no column {column!r} for --{role}-column"
                raise refusal(table.name, cause)
    try:
        return assign_roles(table.columns, source)
    except ColumnError as error:
        raise refusal(table.name, str(error)) from error
