"""A model's chat template: conversations as text, and what it shows of how a turn ends."""

import datetime
import re
from collections.abc import Mapping, Sequence
from typing import Any

from reslens.core.errors import InputError, first_line
from reslens.core.options import Settings

Turns = Sequence[Mapping[str, str]]

THINK, THOUGHT = "<think>", "</think>"
# Some templates print today's date, which would give other numbers under one run id each day.
DATE = datetime.datetime(2025, 1, 1)
_FIXED_DATE = (
    "{%- macro strftime_now(form) -%}{{ form"
    + "".join(
        f" | replace('%{code}', '{DATE.strftime(f'%{code}')}')"
        for code in [*"aAbBdDeFHIjmMpSTyYzZ", "-d", "-m", "-H", "-I"]
    )
    + " }}{%- endmacro -%}"
)
# Not one that is quoted, or stands as a word inside a sentence.
_BARE_END = re.compile(rf"(?:{THOUGHT}(?= *\n)|(?<![ `'\"]){THOUGHT})\s*")
_MARK = "RESLENSANSWER"
_HELLO = [{"role": "user", "content": "Hello"}]


class ChatError(InputError):
    """The template rejects a conversation."""


class Chat:
    def __init__(self, tokenizer: Any, settings: Settings, shots: Turns = ()) -> None:
        if not tokenizer.chat_template:
            raise InputError("--chat needs a chat template, and this model's tokenizer has none")
        self._tokenizer, self._settings, self._shots = tokenizer, settings, shots
        self._template: str = tokenizer.get_chat_template()
        if "strftime_now" in self._template:
            self._template = _FIXED_DATE + self._template
        asked, (head, tail) = self.asking(_HELLO), self.around(_HELLO)
        if settings.system and settings.system.strip() not in asked:
            raise InputError("--system: this model's chat template leaves a system turn out")
        self.gap = " " if head == f"{asked} " else ""  # before the assistant's first word
        self.turn_end = self._turn_end(tail)

    @property
    def recorded(self) -> dict[str, Any]:
        """What we decide for this template, and so belongs to a run's id."""
        found: dict[str, Any] = {}
        if self._template.startswith(_FIXED_DATE):
            found["chat_date"] = f"{DATE:%Y-%m-%d}"
        if self.asking(_HELLO) != self._render(_HELLO, True, thinking=True):
            found["thinking"] = False
        return found

    def asking(self, turns: Turns, may_think: bool = True) -> str:
        """The text that the assistant's answer follows."""
        thinking = may_think and self._settings.thinking
        text = self._render(turns, True, thinking)
        if not thinking and text.rstrip().endswith(THINK):
            return f"{text}\n{THOUGHT}\n\n"  # a template that always opens the block
        return text

    def around(self, turns: Turns, thought: str = "") -> tuple[str, str]:
        """The texts before and after an answer that closes the conversation."""
        head, found, tail = self._render([*turns, said(thought + _MARK)], False).rpartition(_MARK)
        if not found:
            raise ChatError("the chat template leaves the assistant's answer out")
        return head, tail

    def answered(self, turns: Turns, thought: str, answer: str) -> tuple[str, str]:
        """The text before `answer`, and `answer` as the template writes it."""
        head, tail = self.around(turns, thought)
        whole = self._render([*turns, said(thought + answer)], False)
        fits = whole.startswith(head) and whole.endswith(tail)
        return head, whole[len(head) : len(whole) - len(tail)] if fits else answer

    def follow_up(self, question: str) -> str:
        """What stands between an answer and the reply to a further question."""
        turns = [*_HELLO, said(_MARK), {"role": "user", "content": question}]
        return self.asking(turns, may_think=False).rpartition(_MARK)[2]

    def _turn_end(self, tail: str) -> str:
        """The mark that closes the assistant's turn or, without one, the next turn's opening."""
        if not tail.strip():
            return self.follow_up("Hello").partition("Hello")[0].rstrip()
        marks = [mark for mark in self._tokenizer.get_added_vocab() if mark.strip()]
        opening = [mark for mark in marks if tail.lstrip().startswith(mark)]
        return str(max(opening, key=len, default=tail.split()[0]))

    def _render(self, turns: Turns, asking: bool, thinking: bool = False) -> str:
        own = next((at for at, t in enumerate(turns) if t["role"] != "system"), len(turns))
        given = self._settings.system
        system = [{"role": "system", "content": given}] if given else turns[:own]
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    [*system, *self._shots, *turns[own:]],
                    tokenize=False,
                    add_generation_prompt=asking,
                    chat_template=self._template,
                    enable_thinking=thinking,
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ChatError(f"the chat template fails: {first_line(error)}") from error


def user_turn(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def said(text: str) -> dict[str, str]:
    return {"role": "assistant", "content": text}


def split_thought(response: str) -> tuple[str, str]:
    """A logged response as its thinking, with the white space after it, and its answer."""
    if response.lstrip().startswith(THINK):
        answer = response.partition(THOUGHT)[2].lstrip()
    else:  # where the template opens the block, a log has only its end
        answer = response[end.end() :] if (end := _BARE_END.search(response)) else response
    return response[: len(response) - len(answer)], answer


def plain_thought(text: str) -> str:
    return text.strip().removeprefix(THINK).partition(THOUGHT)[0].strip()
