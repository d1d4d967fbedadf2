"""`--shots`: worked examples that stand before each prompt."""

from collections.abc import Sequence
from typing import NamedTuple

from reslens.core.errors import InputError
from reslens.tasks.data.example import Example
from reslens.tasks.prompts.template import Template
from reslens.tasks.prompts.turns import Turns, is_instruction, turns_of


class Shot(NamedTuple):
    """Its JSON is part of a run's id."""

    turns: Turns  # its question, after any earlier turns
    answer: str
    setting: Sequence[str] = ()  # its system turns and choices

    def repeats_in(self, turns: Turns, example: Example) -> bool:
        same_question = _without_instructions(turns) == self.turns
        return same_question and set(self.setting) <= set(_setting(turns, example))


def shots_of(
    rows: Sequence[Example], template: Template | None, verbatim: bool = False
) -> list[Shot]:
    """Each row's question, with its first accepted answer or else its response."""
    shots = []
    for row in rows:
        answer = _correct_answer(row)
        if not row.prompt.strip() or not answer.strip():
            raise InputError(f"example {row.example_id} lacks a prompt or a correct answer")
        if not verbatim:
            answer = answer.strip(" \t")
        turns = turns_of(row, template, verbatim)
        shots.append(Shot(_without_instructions(turns), answer, _setting(turns, row)))
    return shots


def _correct_answer(row: Example) -> str:
    if row.answers:
        return row.answers[0]
    if row.label is False:
        return ""
    return row.response or ""


def _without_instructions(turns: Turns) -> Turns:
    return [turn for turn in turns if not is_instruction(turn)]


def _setting(turns: Turns, example: Example) -> list[str]:
    instructions = [turn["content"] for turn in turns if is_instruction(turn)]
    return [*instructions, *example.choices]
