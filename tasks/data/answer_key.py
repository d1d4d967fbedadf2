"""Multiple choice: a row's choices, and which of them its answer names."""

import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from reslens.tasks.data.table import listing
from reslens.tasks.data.values import CellError, spelled, tidy

_MARKED = re.compile(r"\(?(\w)[.):]?")  # A, (A), A. or A)
_INDEX = re.compile(r"(\d{1,6})(?:\.0)?")
_TEXT, _LETTER = "a choice's text", "a choice's letter"
_FROM = ("an index from 0", "an index from 1")


class ChoiceList(NamedTuple):
    texts: Sequence[str] = ()
    marks: Sequence[str] = ()  # the letters or numbers that the source gives them, if any


def read_choices(value: Any, column: str) -> ChoiceList:
    """From a tidied cell: texts, texts beside or with their labels, or texts by letter."""
    if isinstance(value, str):
        value = tidy(spelled(value, column, '["a", "b"]'))
    marks: Any = ()
    if isinstance(value, dict) and "text" in value:
        value, marks = value["text"], value.get("label") or ()
    elif isinstance(value, dict) and all(map(_MARKED.fullmatch, value)):
        value, marks = list(value.values()), list(value)
    elif isinstance(value, list) and all(isinstance(one, dict) and "text" in one for one in value):
        value, marks = [one["text"] for one in value], [one.get("label") for one in value]
    if value is None:
        return ChoiceList()
    if not isinstance(value, list) or any(isinstance(one, list | dict) for one in value):
        raise CellError(f'{column!r} holds no list of choices such as ["a", "b"]')
    if marks and len(marks) != len(value):
        raise CellError(f"{column!r} holds {len(value)} choices and {len(marks)} labels")
    while value and value[-1] is None:  # a question with fewer choices than the others
        value = value[:-1]
    if None in value:
        raise CellError(f"choice {value.index(None) + 1} of {column!r} is empty")
    marks = [_mark(str(mark)) for mark in marks[: len(value)]] if all(marks) else ()
    return ChoiceList([text.strip() for text in value], marks)


def _mark(text: str) -> str:
    found = _MARKED.fullmatch(text)
    return (found[1] if found else text).upper()


class AnswerKey:
    """Each way to read the answer column that has fitted every row so far."""

    def __init__(self, column: str) -> None:
        self._column = column
        self._readings: dict[str, list[int | None]] = {way: [] for way in (_TEXT, _LETTER, *_FROM)}

    def add(self, answers: Sequence[str], choices: ChoiceList) -> None:
        if len(answers) > 1:
            raise CellError(f"{self._column!r} holds {len(answers)} answers where one is needed")
        ways = list(self._readings)
        found = _places(answers[0], choices) if answers and choices.texts else dict.fromkeys(ways)
        self._readings = {way: self._readings[way] for way in ways if way in found}
        if not self._readings:
            above = f", as the answers above are ({' or '.join(ways)})" if found else ""
            raise CellError(
                f"{self._column!r} holds {listing(answers)}, which is no text, letter or index of "
                f"the {len(choices.texts)} choices {listing(choices.texts, 5)}{above}"
            )
        for way, places in self._readings.items():
            places.append(found[way])

    def is_settled(self, rows: int) -> bool:
        return len({tuple(places[:rows]) for places in self._readings.values()}) == 1

    def expected_choices(self, rows: int) -> list[int | None]:
        """The expected choice of each of the first `rows` rows."""
        if not self.is_settled(rows):
            raise CellError(
                f"every answer in {self._column!r} could be {' or '.join(self._readings)}; "
                "write the answers as letters, with A for the first choice"
            )
        return next(iter(self._readings.values()))[:rows]


def _places(answer: str, choices: ChoiceList) -> dict[str, int | None]:
    """Which choice an answer names, in each way that it can be read."""
    texts, marks = choices
    found: dict[str, int | None] = {}
    if answer in texts:
        found[_TEXT] = texts.index(answer)
    elif (folded := [text.casefold() for text in texts]).count(answer.casefold()) == 1:
        found[_TEXT] = folded.index(answer.casefold())
    letters = marks or list(string.ascii_uppercase[: len(texts)])
    if _mark(answer) in letters:
        found[_LETTER] = letters.index(_mark(answer))
    if (index := _INDEX.fullmatch(answer)) and _mark(answer) not in marks:
        for first, way in enumerate(_FROM):
            if 0 <= int(index[1]) - first < len(texts):
                found[way] = int(index[1]) - first
    return found
