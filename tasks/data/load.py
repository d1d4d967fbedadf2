"""Loading any data set as examples."""

import os
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from reslens.core.errors import InputError
from reslens.core.escaping import visible
from reslens.tasks.data.built_in import built_in_table
from reslens.tasks.data.cell_paths import parse_path
from reslens.tasks.data.column_layout import needs_values, settle_layout
from reslens.tasks.data.columns import LABEL_ROLES, fold, wants_answers
from reslens.tasks.data.example import Data
from reslens.tasks.data.formats.open_table import open_table
from reslens.tasks.data.misreadings import loading_warnings, refuse_misreadings, rule_for_solutions
from reslens.tasks.data.source import BUILT_IN, DataSource, SourceTable, refusal
from reslens.tasks.data.table_reader import build_examples


def load_examples(source: DataSource) -> Data:
    """Raises InputError for input that cannot be used, and ReslensError if a download fails."""
    if source.limit is not None and source.limit < 1:
        raise InputError(f"--limit must be at least 1, not {source.limit}")
    dataset = source.dataset
    name = os.fspath(dataset) if isinstance(dataset, str | os.PathLike) else "dataset"
    is_built_in = isinstance(dataset, str) and dataset in BUILT_IN
    if is_built_in:
        if (source.response_column or source.choices_column) and not source.as_shots:
            raise refusal(name, "has no given answers and no choices")
        if (source.context_column or source.spans_column) and not source.as_shots:
            raise refusal(name, "has no contexts and no marked spans")
        source = DataSource(dataset=name, limit=source.limit, needs_answers=wants_answers(source))
        # Without answers the phrases are still cut, or the prompt would give its ending away.
        layout = settle_layout(built_in_table(name), DataSource(dataset=name))
    else:
        table = open_table(source)
        if source.as_shots:
            source = _for_shots(table, source)
        layout = settle_layout(table, source)

    built = build_examples(layout, source)
    table, roles, examples = layout.table, layout.roles, built.table
    has_responses = "response" in roles or examples["response"].null_count < len(examples)
    label_roles = LABEL_ROLES & roles.keys()
    if label_roles and not (has_responses or source.as_shots):
        option = f"--{min(label_roles)}-column"
        options = "--response-column, or conversations that end with them with --messages-column"
        raise refusal(table.name, f"{option} judges given answers; name them with {options}")
    if "answer" in roles and needs_values("answer", roles, source) and source.limit is None:
        _check_answers(table.name, examples, roles["answer"])
    refuse_misreadings(layout, examples, source)
    warnings = list(table.warnings)
    warnings += [f"{name}: {warning}" for warning in loading_warnings(layout, built, source)]
    return Data(
        name=name,
        table=examples,
        digest=built.digest,
        single_token=is_built_in and name == "epie" and source.needs_answers,
        columns={} if table.plain or is_built_in else roles,
        extra_columns=layout.extra_columns,
        source_columns=() if table.plain or is_built_in else tuple(table.columns),
        warnings=[visible(warning) for warning in warnings],
        match=rule_for_solutions(examples),
    )


def _check_answers(name: str, examples: pa.Table, column: str) -> None:
    """A column can be filled with objects that hold no answer, as in a hidden test split."""
    if not len(pc.list_flatten(examples["answers"])):
        raise refusal(name, f"no row has an answer in {column!r}; --unlabelled runs without any")


def _for_shots(table: SourceTable, source: DataSource) -> DataSource:
    """Shots need not be logged, labelled or grouped, whatever the examples after them are."""
    if not _has_column(table, source.response_column):
        source = replace(source, response_column=None)
    if not _has_column(table, source.label_column):
        source = replace(source, label_column=None, label_means=None)
    if not _has_column(table, source.context_column):
        source = replace(source, context_column=None)
    return replace(source, group_column=None, spans_column=None)


def _has_column(table: SourceTable, name: str | None) -> bool:
    if name is None:
        return False
    present = {fold(column) for column in table.columns}
    path = parse_path(name)
    return fold(name) in present or (path is not None and fold(path.column) in present)
