"""Multiple choice: a row's choices, and which of them its answer names."""

import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from reslens.tasks.data.source import listing
from reslens.tasks.data.values import CellError, spelled, tidy

_MARKED = re.compile(r"\(?(\w)[.):]?")  # A, (A), A. or A)
_INDEX = re.compile(r"(\d{1,6})(?:\.0)?")
_TEXT, _LETTER = "a choice's text", "a choice's letter"
_FROM_0, _FROM_1 = "an index from 0", "an index from 1"
_WAYS = (_TEXT, _LETTER, _FROM_0, _FROM_1)


class ChoiceList(NamedTuple):
    texts: Sequence[str] = ()
    marks: Sequence[str] = ()  # the letters or numbers that the source gives them, if any


def read_choices(value: Any, column: str) -> ChoiceList:
    """From a tidied cell: texts, texts beside or with their labels, or texts by letter."""
    if isinstance(value, str):
        value = tidy(spelled(value, column, '["a", "b"]'))
    texts, labels = _texts_and_labels(value)
    if texts is None:
        return ChoiceList()
    if not isinstance(texts, list) or any(isinstance(text, list | dict) for text in texts):
        raise CellError(f'{column!r} holds no list of choices such as ["a", "b"]')
    if labels and len(labels) != len(texts):
        raise CellError(f"{column!r} holds {len(texts)} choices and {len(labels)} labels")
    while texts and texts[-1] is None:  # a question with fewer choices than the others
        texts = texts[:-1]
    if None in texts:
        raise CellError(f"choice {texts.index(None) + 1} of {column!r} is empty")
    marks = []
    if all(labels):
        marks = [_mark(str(label)) for label in labels[: len(texts)]]
    return ChoiceList([text.strip() for text in texts], marks)


def _texts_and_labels(value: Any) -> tuple[Any, Sequence[Any]]:
    if isinstance(value, dict):
        if "text" in value:
            return value["text"], value.get("label") or ()
        if all(_MARKED.fullmatch(key) for key in value):
            return list(value.values()), list(value)
    if isinstance(value, list) and all(map(_has_text, value)):
        return [choice["text"] for choice in value], [choice.get("label") for choice in value]
    return value, ()


def _has_text(choice: Any) -> bool:
    return isinstance(choice, dict) and "text" in choice


def _mark(text: str) -> str:
    match = _MARKED.fullmatch(text)
    return (match[1] if match else text).upper()


class AnswerKey:
    """Each way to read the answer column that has fitted every row so far."""

    def __init__(self, column: str) -> None:
        self._column = column
        # For each way, the choice that it expects in each row.
        self._expected: dict[str, list[int | None]] = {way: [] for way in _WAYS}

    def add(self, answers: Sequence[str], choices: ChoiceList) -> None:
        if len(answers) > 1:
            raise CellError(f"{self._column!r} holds {len(answers)} answers where one is needed")
        if not answers or not choices.texts:
            for expected in self._expected.values():
                expected.append(None)
            return
        named = _choices_named(answers[0], choices)
        fitting = {way: expected for way, expected in self._expected.items() if way in named}
        if not fitting:
            cause = (
                f"{self._column!r} holds {listing(answers)}, which is no text, letter or index of "
                f"the {len(choices.texts)} choices {listing(choices.texts, 5)}"
            )
            if named:
                cause += f", as the answers above are ({' or '.join(self._expected)})"
            raise CellError(cause)
        for way, expected in fitting.items():
            expected.append(named[way])
        self._expected = fitting

    def is_settled(self, rows: int) -> bool:
        """Whether all ways that fit agree on the first `rows` rows."""
        return len({tuple(expected[:rows]) for expected in self._expected.values()}) == 1

    def expected_choices(self, rows: int) -> list[int | None]:
        """Of the first `rows` rows."""
        if not self.is_settled(rows):
            raise CellError(
                f"every answer in {self._column!r} could be {' or '.join(self._expected)}; "
                "write the answers as letters, with A for the first choice"
            )
        return next(iter(self._expected.values()))[:rows]


def _choices_named(answer: str, choices: ChoiceList) -> dict[str, int]:
    """Which choice an answer names, in each way that it can be read."""
    texts, marks = choices
    named = {}
    if answer in texts:
        named[_TEXT] = texts.index(answer)
    else:
        folded = [text.casefold() for text in texts]
        if folded.count(answer.casefold()) == 1:
            named[_TEXT] = folded.index(answer.casefold())
    mark = _mark(answer)
    letters = marks or list(string.ascii_uppercase[: len(texts)])
    if mark in letters:
        named[_LETTER] = letters.index(mark)
    number = _INDEX.fullmatch(answer)
    if number and mark not in marks:
        index = int(number[1])
        if index < len(texts):
            named[_FROM_0] = index
        if 1 <= index <= len(texts):
            named[_FROM_1] = index - 1
    return named
