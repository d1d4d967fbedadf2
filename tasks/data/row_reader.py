"""From one row of a source to one example."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from reslens.tasks.data.answer_key import ChoiceList, read_choices
from reslens.tasks.data.cell_paths import object_at, value_at
from reslens.tasks.data.column_layout import ColumnLayout
from reslens.tasks.data.columns import fold, joins_passages_by_bars, wants_answers
from reslens.tasks.data.contexts import cell_context_text, context_text
from reslens.tasks.data.example import Example, group_of
from reslens.tasks.data.labels import is_truth_value, label_of, true_label_means
from reslens.tasks.data.logs.conversations import (
    SYSTEM_KEYS,
    Conversation,
    conversation_of,
    read_response,
)
from reslens.tasks.data.logs.logged_turns import LoggedTurn
from reslens.tasks.data.marked_spans import read_spans
from reslens.tasks.data.source import DataSource
from reslens.tasks.data.values import (
    TOO_DEEP,
    CellError,
    CellOfLines,
    UnreadableRowError,
    accepted_answers,
    logged_value,
    single_text,
    split_last_word,
    tidy,
)

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode

_WORDS_IN_A_NAME = 4  # at most, as in "Claude 3.5 Sonnet v2"
_HALF_A_PAIR = "a text holds half of a Unicode surrogate pair, as from a cut emoji"


@dataclass(frozen=True, slots=True)
class ReadRow:
    """An example, with what only loading needs of its row."""

    example: Example
    place: int  # the line or row
    extra_values: Sequence[str] = ()  # those in `example.extra`, each as JSON
    choice_marks: Sequence[str] = ()


@dataclass
class RowCounts:
    """How many rows have something that their examples no longer show."""

    hosted_tools: int = 0  # that the API ran itself


class RowReader:
    def __init__(self, layout: ColumnLayout, source: DataSource) -> None:
        self._layout, self._source = layout, source
        self._table, self._roles = layout.table, layout.roles
        self._index = {column: index for index, column in enumerate(layout.table.columns)}
        self._extra_indices = [self._index[column] for column in layout.extra_columns]
        self._extra_keys = [to_json(column) for column in layout.extra_columns]
        self._is_log = "messages" in self._roles or "response" in self._roles
        self._joins_passages = joins_passages_by_bars(layout.table.columns)
        self.counts = RowCounts()

    def read(self, example_id: int, place: int, row: Sequence[Any]) -> ReadRow | None:
        """None for an empty row. Raises CellError for a fault that shows a wrong column."""
        tidied = [tidy(value) for value in row]
        if not any(tidied):
            return None
        cells = {role: tidied[self._index[column]] for role, column in self._roles.items()}
        prompt, answers = self._prompt_and_answers(cells, tidied)
        choices = ChoiceList()
        if cells.get("choices"):
            choices = read_choices(cells["choices"], self._roles["choices"])
        # The encoder is far quicker on single texts than on objects.
        extra_values = [to_json(tidied[index]) for index in self._extra_indices]
        members = zip(self._extra_keys, extra_values, strict=True)
        given_group = single_text(cells.get("group"), self._roles.get("group", ""))
        example = Example(
            example_id=example_id,
            prompt=prompt,
            answers=answers,
            group_id=given_group or group_of(prompt),
            extra="{" + ",".join([f"{key}:{value}" for key, value in members]) + "}",
            label=self._label(cells.get("label")),
            choices=choices.texts,
        )
        if self._is_log:
            example = self._with_log(example, place, row, cells)
        if cells.get("context") or ("context" in cells and example.response):
            example = self._with_context(example, row, bool(given_group))
        if not _is_unicode(example):
            if not self._is_log:
                raise CellError(_HALF_A_PAIR)
            blank = Example(example_id=example_id, prompt="")
            return ReadRow(self._skipped(blank, place, f"not valid Unicode: {_HALF_A_PAIR}"), place)
        return ReadRow(example, place, extra_values, choices.marks)

    def _prompt_and_answers(
        self, cells: Mapping[str, Any], tidied: Sequence[Any]
    ) -> tuple[str, list[str]]:
        prompt = ""
        answers: list[str] = []
        if cells.get("text"):
            prompt, answers = split_last_word(single_text(cells["text"], self._roles["text"]))
        elif cells.get("prompt"):
            prompt = single_text(cells["prompt"], self._roles["prompt"])
        elif self._layout.prompt_fields:
            prompt = self._joined_fields(tidied)
        if not wants_answers(self._source):
            return prompt, []
        if cells.get("answer"):
            answers = self._answers(cells["answer"])
        return prompt, answers

    def _joined_fields(self, tidied: Sequence[Any]) -> str:
        """What the template fills in, without its own words: all that tells this row apart."""
        lines = []
        for path in self._layout.prompt_fields:
            value = tidy(value_at(tidied[self._index[path.column]], path.steps))
            if value:
                lines.append(value if isinstance(value, str) else to_json(value))
        return "\n".join(lines)

    def _answers(self, cell: Any) -> list[str]:
        answers = accepted_answers(cell, self._roles["answer"], self._table.has_lists)
        separator = self._source.answer_separator
        if not separator:
            return answers
        parts = []
        for answer in answers:
            parts += [part.strip() for part in answer.split(separator)]
        return list(dict.fromkeys(part for part in parts if part))

    def _label(self, cell: Any) -> bool | None:
        if not cell:
            return None
        column = self._roles["label"]
        means: str | None = self._source.label_means
        if means is None and is_truth_value(single_text(cell, column)):
            means = true_label_means(column)
        return label_of(cell, column, means)

    def _with_log(
        self, example: Example, place: int, row: Sequence[Any], cells: Mapping[str, Any]
    ) -> Example:
        """With its conversation and given answer, or else with the reason to skip it."""
        conversation = None
        try:
            if cells.get("messages"):
                conversation = conversation_of(self._request(row), self._roles["messages"])
                example = _with_conversation(example, conversation, bool(cells.get("group")))
            answer = self._answer(row, cells, conversation.answer if conversation else None)
        except UnreadableRowError as error:
            return self._skipped(example, place, str(error))
        except RecursionError:  # in JSON that a cell spells, which `tidy` has not measured
            return self._skipped(example, place, f"nested too deeply: {TOO_DEEP}")
        self._count_hosted_tools(conversation, answer)
        response = answer.as_response() if answer else None
        if conversation and not response:
            return example
        example = replace(example, response=response)
        if "spans" in self._roles and answer and response:
            return self._with_spans(example, row, answer.text)
        return example

    def _with_context(self, example: Example, row: Sequence[Any], has_group: bool) -> Example:
        cell = self._logged(row, self._roles["context"])
        if isinstance(cell, str) and not self._table.has_lists:
            context = cell_context_text(cell, self._joins_passages) or ""
        else:
            context = context_text(cell) or ""
        if has_group or not context:
            return replace(example, context=context)
        return replace(example, context=context, group_id=group_of(context))

    def _with_spans(self, example: Example, row: Sequence[Any], answer: str) -> Example:
        """Marks count from the start of `answer`, which a logged thought may now stand before."""
        column = self._roles["spans"]
        cell = row[self._index[self._roles["response"]]] if "response" in self._roles else None
        as_saved = cell.as_saved() if isinstance(cell, CellOfLines) and cell == answer else answer
        spans = read_spans(self._logged(row, column), column, answer, as_saved)
        if spans is None:
            return example
        is_correct = not spans
        if example.label not in (None, is_correct):
            verdict, marked = ("wrong", "nothing") if is_correct else ("correct", "a wrong part")
            label = self._roles["label"]
            raise CellError(f"{label!r} calls this answer {verdict}, but {column!r} marks {marked}")
        shift = len(example.response or "") - len(answer)
        shifted = [[start + shift, end + shift] for start, end in spans]
        return replace(example, spans=shifted, label=is_correct)

    def _count_hosted_tools(
        self, conversation: Conversation | None, answer: LoggedTurn | None
    ) -> None:
        turns = [answer] if answer else []
        if conversation:
            turns += conversation.turns
        if any(turn.used_hosted_tool for turn in turns):
            self.counts.hosted_tools += 1

    def _answer(
        self, row: Sequence[Any], cells: Mapping[str, Any], closing: LoggedTurn | None
    ) -> LoggedTurn | None:
        """From the response's column, or the conversation's closing turn. Both must agree."""
        given = None
        if cells.get("response"):
            column = self._roles["response"]
            given = read_response(self._logged(row, column), column, self._table.has_lists)
        if closing is None or not closing.as_response():
            return given
        ending = f"{self._roles['messages']!r} ends with an answer"
        if "choices" in self._roles:
            raise CellError(f"{ending}, so no choice can be scored")
        if given is None or not given.as_response():
            return closing
        if given.as_response().strip() == closing.as_response().strip():
            return given
        if given.text.strip() != closing.text.strip():
            detail = f"{ending}, and {self._roles['response']!r} holds another"
            raise UnreadableRowError("two answers", detail)
        return given if given.thoughts else closing

    def _request(self, row: Sequence[Any]) -> Any:
        """The conversation, with the request around it if it has one: that has a system prompt."""
        column = self._roles["messages"]
        path = self._layout.paths.get(column)
        if path:
            key = path.steps[-1]
            around = object_at(self._logged(row, path.column), path.steps[:-1])
        else:
            key = fold(column)
            around = {fold(name): self._logged(row, name) for name in self._table.columns}
            system = SYSTEM_KEYS.get(key, "system")
            if not holds_system_prompt(around.get(system), self._table.columns):
                around.pop(system, None)
        turns = self._logged(row, column)
        if not around or isinstance(turns, dict) or _spells_an_object(turns):
            return turns
        key = key if key in SYSTEM_KEYS else "messages"
        request = {key: turns}
        for name in (SYSTEM_KEYS[key], "tools", "functions", "previous_response_id"):
            if tidy(around.get(name)):
                request[name] = around[name]
        return request

    def _logged(self, row: Sequence[Any], column: str) -> Any:
        return logged_value(row[self._index[column]], self._table.pads_objects)

    def _skipped(self, example: Example, place: int, reason: str) -> Example:
        return replace(example, skip_reason=f"{reason} ({self._table.unit} {place})")


def holds_system_prompt(cell: Any, columns: Sequence[str]) -> bool:
    """In a request to an API it does. Elsewhere, `system` may name who wrote the answer."""
    text = cell.strip() if isinstance(cell, str) else ""
    is_prose = text.endswith((".", "!", "?", "。")) or len(text.split()) > _WORDS_IN_A_NAME
    return is_prose or "model" in columns


def _spells_an_object(cell: Any) -> bool:
    return isinstance(cell, str) and cell.lstrip().startswith("{")


def _with_conversation(example: Example, conversation: Conversation, has_group: bool) -> Example:
    prompt, messages = conversation.question, to_json(conversation.for_template())
    group_id = example.group_id
    if not has_group:
        group_id = group_of(prompt, messages if len(conversation.turns) > 1 else None)
    return replace(example, prompt=prompt, messages=messages, group_id=group_id)


def _is_unicode(example: Example) -> bool:
    texts = [example.prompt, example.group_id, example.extra, *example.answers, *example.choices]
    texts += [example.messages or "", example.response or "", example.skip_reason or ""]
    texts.append(example.context or "")
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        return False
    return True
