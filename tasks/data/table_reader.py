"""Reading all of a table's rows as examples, and the digest of their content."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import pyarrow as pa

from reslens.tasks.data.answer_key import AnswerKey, ChoiceList
from reslens.tasks.data.column_layout import ColumnLayout
from reslens.tasks.data.columns import fold
from reslens.tasks.data.example import Example, examples_table
from reslens.tasks.data.row_reader import ReadRow, RowCounts, RowReader, to_json
from reslens.tasks.data.source import DataSource, SourceTable, refusal
from reslens.tasks.data.values import CellError

_BATCH_ROWS = 8192
_OPTIONAL_ROLES = ("messages", "response", "label", "choices", "context", "spans")


@dataclass(frozen=True)
class BuiltExamples:
    table: pa.Table  # records.EXAMPLES
    digest: str
    counts: RowCounts


class _Digest:
    """A run's id rests on this, so what it takes from an example must never change."""

    def __init__(self, layout: ColumnLayout) -> None:
        self._optional_roles = [role for role in _OPTIONAL_ROLES if role in layout.roles]
        extra_names = [fold(column) for column in layout.extra_columns]
        self.sha256 = hashlib.sha256(json.dumps(extra_names).encode())
        self.sha256.update(",".join(self._optional_roles).encode())

    def add(self, row: ReadRow) -> None:
        example = row.example
        content = [to_json(text) for text in (example.prompt, example.group_id, *example.answers)]
        content += row.extra_values
        if self._optional_roles:
            logged = (example.messages, example.response, example.label)
            content.append(to_json([*logged, example.choices, example.expected_choice]))
        if "context" in self._optional_roles or "spans" in self._optional_roles:
            content.append(to_json([example.context, example.spans]))
        if example.skip_reason:  # not its wording, which names a line
            content.append("skipped")
        self.sha256.update(f"{','.join(content)}\n".encode())


def build_examples(layout: ColumnLayout, source: DataSource) -> BuiltExamples:
    """The first `source.limit` non-empty rows."""
    table, roles = layout.table, layout.roles
    reader = RowReader(layout, source)
    rows = _read_rows(table, reader)
    if "choices" in roles and "answer" in roles:
        rows = _with_expected_choices(table, rows, roles["answer"], source.limit)
    rows = islice(rows, source.limit)

    digest = _Digest(layout)
    batches = []
    first_skip_reason = None
    any_usable = False
    while batch := list(islice(rows, _BATCH_ROWS)):
        for row in batch:
            digest.add(row)
            first_skip_reason = first_skip_reason or row.example.skip_reason
            any_usable = any_usable or _is_usable(row.example, "response" in roles)
        batches.append(examples_table(row.example for row in batch))
    if not batches:
        raise refusal(table.name, "holds no rows")
    if first_skip_reason and not any_usable:
        raise refusal(table.name, f"no row can be read; {first_skip_reason}")
    if first_skip_reason and source.as_shots:
        raise refusal(table.name, f"a shot cannot be read; {first_skip_reason}")
    return BuiltExamples(pa.concat_tables(batches), digest.sha256.hexdigest(), reader.counts)


def _is_usable(example: Example, needs_response: bool) -> bool:
    if example.skip_reason or not (example.prompt or example.context):
        return False
    return example.response is not None or not needs_response


def _read_rows(table: SourceTable, reader: RowReader) -> Iterator[ReadRow]:
    example_id = 0
    for place, cells in table.rows:
        try:
            row = reader.read(example_id, place, cells)
        except CellError as error:
            raise refusal(table.name, str(error), place, table.unit) from error
        if row:
            yield row
            example_id += 1


def _with_expected_choices(
    table: SourceTable, rows: Iterator[ReadRow], column: str, limit: int | None
) -> Iterator[ReadRow]:
    """Rows past `limit` are read only until they tell how the answers are meant."""
    key = AnswerKey(column)
    kept: list[ReadRow] = []
    for row in rows:
        try:
            key.add(row.example.answers, ChoiceList(row.example.choices, row.choice_marks))
        except CellError as error:
            raise refusal(table.name, str(error), row.place, table.unit) from error
        if limit is None or len(kept) < limit:
            kept.append(row)
        if len(kept) == limit and key.is_settled(limit):
            break
    try:
        expected_choices = key.expected_choices(len(kept))
    except CellError as error:
        raise refusal(table.name, str(error)) from error
    for row, expected in zip(kept, expected_choices, strict=True):
        answers = [] if expected is None else [row.example.choices[expected]]
        yield replace(row, example=replace(row.example, answers=answers, expected_choice=expected))
