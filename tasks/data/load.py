"""Loading any data set as examples."""

import os
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from reslens.core.errors import InputError
from reslens.core.escaping import visible
from reslens.tasks.data.built_in import built_in_table
from reslens.tasks.data.columns import (
    ColumnError,
    assign_roles,
    chosen_columns,
    column_warnings,
    fold,
    named_column,
    wants_answers,
)
from reslens.tasks.data.examples import build_examples, other_columns
from reslens.tasks.data.formats import open_table
from reslens.tasks.data.source import BUILT_IN, DataSource
from reslens.tasks.data.table import SourceTable, check_columns, refusal
from reslens.tasks.data.values import tidy


@dataclass(frozen=True)
class Examples:
    """A loaded data set. Rows with an empty prompt or no answer are still in it."""

    name: str  # the built-in name, hub id or path as given; "dataset" for one from memory
    table: pa.Table  # records.EXAMPLES
    digest: str  # SHA-256 of the content, whatever form it was saved in
    single_token: bool  # whether the data set calls for the poster's filter
    columns: dict[str, str]  # for each role that a column plays, that column's name
    extra_columns: tuple[str, ...]  # the keys of every row's `extra`
    has_responses: bool  # from their own column, or as the closing turns of conversations
    warnings: list[str]
    number_hint: str | None  # a further warning, unless the run is graded by --match number


def load_examples(source: DataSource) -> Examples:
    """Raises InputError for input that cannot be used, and ReslensError if a download fails."""
    if source.limit is not None and source.limit < 1:
        raise InputError(f"--limit must be at least 1, not {source.limit}")
    given = source.dataset
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else "dataset"
    built_in = isinstance(given, str) and given in BUILT_IN
    if built_in:
        if (source.response_column or source.choices_column) and not source.as_shots:
            raise refusal(name, "has no given answers and no choices")
        source = DataSource(dataset=name, limit=source.limit, needs_answers=wants_answers(source))
        # Without answers the phrases are still cut, or the prompt would give its ending away.
        table, roles = _with_roles(built_in_table(name), DataSource(dataset=name))
    else:
        table = open_table(source)
        source = _fitted_to(table, source) if source.as_shots else source
        table, roles = _with_roles(table, source)
    rows, digest = build_examples(table, roles, source)
    has_responses = "response" in roles or rows["response"].null_count < len(rows)
    if "label" in roles and not (has_responses or source.as_shots):
        options = "--response-column, or conversations that end with them with --messages-column"
        raise refusal(table.name, f"--label-column judges given answers; name them with {options}")
    warnings = column_warnings(table.columns, roles, source) + _row_warnings(rows, roles, source)
    hint = "its answers look like worked solutions; --match number grades by their last number"
    return Examples(
        name=name,
        table=rows,
        digest=digest,
        single_token=built_in and name == "epie" and source.needs_answers,
        columns={} if table.plain or built_in else roles,
        extra_columns=other_columns(table, roles),
        has_responses=has_responses,
        warnings=[*map(visible, [*table.warnings, *(f"{name}: {one}" for one in warnings)])],
        number_hint=visible(f"{name}: {hint}")
        if _share(rows, r"####\s*\S+\s*$|\S.*\\boxed\{") > 0.5
        else None,
    )


def _fitted_to(table: SourceTable, source: DataSource) -> DataSource:
    """Shots need not be logged, labelled or grouped, whatever the examples after them are."""
    present = {fold(column) for column in table.columns}
    if fold(source.response_column or "") not in present:
        source = replace(source, response_column=None)
    if fold(source.label_column or "") not in present:
        source = replace(source, label_column=None, label_means="correct")
    return replace(source, group_column=None)


def _with_roles(table: SourceTable, source: DataSource) -> tuple[SourceTable, dict[str, str]]:
    check_columns(table)
    if table.plain:
        for role, column in chosen_columns(source).items():
            if (role, column) != ("text", "text"):
                cause = f"is a list of phrases, with no column {column!r} for --{role}-column"
                raise refusal(table.name, cause)
    try:
        if (names := source.choices_column) and "," in names and names not in table.columns:
            table = _with_joined_column(table, names)
        return table, assign_roles(table.columns, source)
    except ColumnError as error:
        raise refusal(table.name, str(error)) from error


def _with_joined_column(table: SourceTable, names: str) -> SourceTable:
    """`--choices-column A,B,C,D`: one more column, which lists the cells of those."""
    columns = [named_column(table.columns, name, "--choices-column") for name in names.split(",")]
    places = [table.columns.index(column) for column in columns]
    rows = ((place, [*row, _listed([row[at] for at in places])]) for place, row in table.rows)
    return replace(table, columns=[*table.columns, names], rows=rows)


def _listed(cells: list[object]) -> list[object] | None:
    return cells if any(map(tidy, cells)) else None


def _row_warnings(rows: pa.Table, roles: dict[str, str], source: DataSource) -> list[str]:
    found = []
    unanswered = rows["response"].null_count
    if "response" not in roles and 0 < unanswered < len(rows):
        found.append(
            f"{len(rows) - unanswered:,} conversations end with the assistant's answer, which is "
            f"read as given; the other {unanswered:,} have none to read"
        )
    if "answer" in roles and "choices" not in roles and not source.answer_separator:
        found += [
            f"many answers hold {mark!r}; --answer-separator {mark!r} accepts each part"
            for mark in ";|"
            if _share(rows, rf"^[^\n]{{1,60}}[{mark}] ?\S") > 0.3
        ]
    return found


def _share(rows: pa.Table, pattern: str) -> float:
    """Of the accepted answers, those that hold `pattern`."""
    found = pc.match_substring_regex(pc.list_flatten(rows["answers"]), pattern)
    return float(pc.mean(found).as_py() or 0)
