"""Turning a source's rows into the table that every run starts from."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pyarrow as pa

from reslens.storage.records import EXAMPLES
from reslens.tasks.data.answer_key import AnswerKey, Choices, read_choices
from reslens.tasks.data.columns import fold, wants_answers
from reslens.tasks.data.conversations import read_conversation, read_response
from reslens.tasks.data.example import group_of as group_of
from reslens.tasks.data.source import DataSource
from reslens.tasks.data.table import SourceTable, refusal
from reslens.tasks.data.values import (
    CellError,
    accepted_answers,
    label_of,
    single_text,
    split_last_word,
    tidy,
)

_BATCH_ROWS = 8192
_FURTHER_ROLES = ("messages", "response", "label", "choices")
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@dataclass(slots=True)
class _Example:
    place: int
    others: list[str]  # as JSON
    prompt: str = ""
    answers: list[str] = field(default_factory=list)
    group: str = ""
    messages: str | None = None
    response: str | None = None
    label: bool | None = None
    choices: Choices = Choices()  # noqa: RUF009 (a tuple)
    expected_choice: int | None = None


def other_columns(table: SourceTable, roles: Mapping[str, str]) -> tuple[str, ...]:
    """The columns without a role, in an order that does not depend on the source's."""
    others = (column for column in table.columns if column not in roles.values())
    return tuple(sorted(others, key=lambda column: (fold(column), column)))


def build_examples(
    table: SourceTable, roles: Mapping[str, str], source: DataSource
) -> tuple[pa.Table, str]:
    """The first `source.limit` non-empty rows as EXAMPLES, and the SHA-256 of their content."""
    others = other_columns(table, roles)
    # A run's id rests on this digest, so these roles count only where a source has them.
    further = [role for role in _FURTHER_ROLES if role in roles]
    digest = hashlib.sha256(json.dumps([fold(column) for column in others]).encode())
    digest.update(",".join(further).encode())
    # The encoder is far quicker on single texts than on objects, so rows are put together here.
    keys = [f"{_to_json(column)}:" for column in others]

    def rows(examples: Iterable[_Example]) -> Iterator[tuple[Any, ...]]:
        for example_id, one in enumerate(examples):
            rest = one.messages, one.response, one.label, one.choices.texts, one.expected_choice
            content = [*map(_to_json, (one.prompt, one.group, *one.answers)), *one.others]
            content += [_to_json(rest)] if further else []
            try:
                digest.update(f"{','.join(content)}\n".encode())
            except UnicodeEncodeError as error:
                cause = "a text holds half of a Unicode surrogate pair, as from a cut emoji"
                raise refusal(table.name, cause, one.place, table.unit) from error
            extra = "{" + ",".join(map(str.__add__, keys, one.others)) + "}"
            yield example_id, one.prompt, one.answers, one.group, extra, *rest, None

    examples = _examples(table, roles, source)
    if "choices" in roles and "answer" in roles:
        examples = _with_expected_choices(table, examples, roles["answer"], source.limit)
    kept, batches = rows(islice(examples, source.limit)), []
    while batch := list(islice(kept, _BATCH_ROWS)):
        columns = zip(EXAMPLES, zip(*batch, strict=True), strict=True)
        batches.append(
            pa.table([pa.array(values, f.type) for f, values in columns], schema=EXAMPLES)
        )
    if not batches:
        raise refusal(table.name, "holds no rows")
    return pa.concat_tables(batches), digest.hexdigest()


def _examples(
    table: SourceTable, roles: Mapping[str, str], source: DataSource
) -> Iterator[_Example]:
    index = {column: position for position, column in enumerate(table.columns)}
    others = [index[column] for column in other_columns(table, roles)]
    places = {role: index[column] for role, column in roles.items()}
    for place, row in table.rows:
        try:
            tidied = [tidy(value) for value in row]
            if not any(tidied):
                continue
            example = _Example(place, [_to_json(tidied[at]) for at in others])
            cells = {role: tidied[at] for role, at in places.items() if tidied[at]}
            _read_question(example, cells, roles, source, table.has_lists)
            if "messages" in cells or "response" in cells:
                logged = {role: row[places[role]] for role in cells}
                _read_log(example, logged, roles, table.has_lists)
        except CellError as error:
            raise refusal(table.name, str(error), place, table.unit) from error
        example.group = example.group or group_of(example.prompt)
        yield example


def _read_question(
    example: _Example,
    cells: dict[str, Any],
    roles: Mapping[str, str],
    source: DataSource,
    has_lists: bool,
) -> None:
    if "text" in cells:
        example.prompt, answers = split_last_word(single_text(cells["text"], roles["text"]))
        example.answers = answers if wants_answers(source) else []
    if "prompt" in cells:
        example.prompt = single_text(cells["prompt"], roles["prompt"])
    if "answer" in cells and wants_answers(source):
        example.answers = accepted_answers(cells["answer"], roles["answer"], has_lists)
        if separator := source.answer_separator:
            parts = (part.strip() for one in example.answers for part in one.split(separator))
            example.answers = list(dict.fromkeys(filter(None, parts)))
    if "group" in cells:
        example.group = single_text(cells["group"], roles["group"])
    if "label" in cells:
        example.label = label_of(cells["label"], roles["label"], source.label_means)
    if "choices" in cells:
        example.choices = read_choices(cells["choices"], roles["choices"])


def _read_log(
    example: _Example, logged: dict[str, Any], roles: Mapping[str, str], has_lists: bool
) -> None:
    if "response" in logged:
        example.response = read_response(logged["response"], roles["response"], has_lists)
    if "messages" not in logged:
        return
    turns, closing = read_conversation(logged["messages"], roles["messages"])
    example.messages = _to_json(turns)
    example.prompt = next(turn["content"] for turn in reversed(turns) if turn["role"] == "user")
    if len(turns) > 1:
        example.group = example.group or group_of(example.prompt, example.messages)
    if closing and "choices" in roles:
        raise CellError(f"{roles['messages']!r} ends with an answer, so no choice can be scored")
    if closing and (example.response or closing).strip() != closing.strip():
        raise CellError(
            f"{roles['messages']!r} ends with an answer, and {roles['response']!r} holds another"
        )
    example.response = example.response or closing or None


def _with_expected_choices(
    table: SourceTable, examples: Iterator[_Example], column: str, limit: int | None
) -> Iterator[_Example]:
    """Rows past `limit` are read only until they tell how the answers are meant."""
    key, kept = AnswerKey(column), list[_Example]()
    place = None
    try:
        for example in examples:
            place = example.place
            key.add(example.answers, example.choices)
            if len(kept) != limit:
                kept.append(example)
            if len(kept) == limit and key.is_settled(limit):
                break
        place = None
        expected = key.places(len(kept))
    except CellError as error:
        raise refusal(table.name, str(error), place, table.unit) from error
    for example, at in zip(kept, expected, strict=True):
        example.expected_choice = at
        example.answers = [] if at is None else [example.choices.texts[at]]
        yield example
