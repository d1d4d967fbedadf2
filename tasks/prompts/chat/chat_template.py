"""A model's chat template as a function from turns to text, and short conversations to try it."""

import datetime
import re
from typing import Any, NamedTuple

from reslens.core.errors import InputError, first_line
from reslens.tasks.prompts.reply_form import KNOWN_THOUGHTS
from reslens.tasks.prompts.turns import (
    Turn,
    Turns,
    assistant_turn,
    tools_of,
    user_turn,
    without_tools,
)

# Some templates print today's date, which would give other numbers under one run id each day.
DATE = datetime.datetime(2025, 1, 1)
_DATE_CODES = [*"aAbBdDeFHIjmMpSTyYzZ", "-d", "-m", "-H", "-I"]

QUESTION, THOUGHT, ANSWER = "RESLENSQUESTION", "RESLENSTHOUGHT", "RESLENSANSWER"
_NEXT_QUESTION = "RESLENSNEXT"
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\n]+\]")
_LAST_TAG = re.compile(rf"(?:{TAG.pattern})\w*\s*\Z")


class ChatError(InputError):
    """The template rejects a conversation."""


class _Switch(NamedTuple):
    """A template's variable that turns thinking on and off."""

    name: str
    on: bool | str = True
    off: bool | str = False

    def variables(self, thinking: bool) -> dict[str, Any]:
        return {"enable_thinking": thinking, self.name: self.on if thinking else self.off}


_SWITCHES = (_Switch("enable_thinking"), _Switch("thinking"))


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise InputError("--chat needs a chat template, and this model's tokenizer has none")
        self.tokenizer = tokenizer
        self.source: str = tokenizer.get_chat_template()
        self.prints_date = "strftime_now" in self.source
        if self.prints_date:
            self.source = _fixed_date_macro() + self.source
        self._switch = self._thinking_switch()

    def prompt(self, turns: Turns, thinking: bool = False) -> str:
        """The turns and the generation prompt: what a server gives the model."""
        return self.render(turns, True, self._switch.variables(thinking))

    def transcript(self, turns: Turns, thinking: bool = False) -> str:
        return self.render(turns, False, self._switch.variables(thinking))

    def render(self, turns: Turns, generation_prompt: bool, variables: dict[str, Any]) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                without_tools(turns),
                tools=tools_of(turns) or None,
                tokenize=False,
                add_generation_prompt=generation_prompt,
                chat_template=self.source,
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ChatError(f"the chat template fails: {first_line(error)}") from error
        return str(text)

    def _thinking_switch(self) -> _Switch:
        for switch in _SWITCHES:
            off = self._probe(switch.variables(thinking=False))
            on = self._probe(switch.variables(thinking=True))
            if on and off and on != off:
                return switch
        # Where a template reasons by default, as gpt-oss's does, its effort is left as it is.
        default = self._probe({})
        for no_effort in ("none", "no_think"):
            switch = _Switch("reasoning_effort", on="high", off=no_effort)
            off = self._probe(switch.variables(thinking=False))
            on = self._probe(switch.variables(thinking=True))
            if on and on != off and off == default and no_effort in self.source:
                return switch
        return _SWITCHES[0]

    def _probe(self, variables: dict[str, Any]) -> str:
        """Empty where the template rejects the variables, or wants a system turn."""
        try:
            return self.render([user_turn("Hello")], True, variables)
        except ChatError:
            return ""


def _fixed_date_macro() -> str:
    filters = [f" | replace('%{code}', '{DATE.strftime('%' + code)}')" for code in _DATE_CODES]
    return "{%- macro strftime_now(form) -%}{{ form" + "".join(filters) + " }}{%- endmacro -%}"


class Probes:
    """Each text starts just after the user's question."""

    def __init__(self, template: ChatTemplate, instructions: Turns) -> None:
        self.template = template
        self.question = [*instructions, user_turn(QUESTION)]
        self.plain_prompt = _after_question(template.prompt(self.question))
        self.thinking_prompt = _after_question(template.prompt(self.question, thinking=True))
        answered = [*self.question, assistant_turn(ANSWER)]
        # What stands before and after an answer in the last turn, and in an earlier one.
        self.last_head, self.last_tail = _around_answer(template.transcript(answered))
        try:
            continued = template.prompt([*answered, user_turn(_NEXT_QUESTION)])
            self.earlier_head, rest = _around_answer(continued)
            self.earlier_tail = rest.partition(_NEXT_QUESTION)[0]
        except InputError:  # a template for one question alone
            self.earlier_head, self.earlier_tail = self.last_head, self.last_tail

    def has_assistant_turn(self) -> bool:
        """False for a template that writes an answer just as it writes a question."""
        return self.answered(assistant_turn(ANSWER)) != self.answered(user_turn(ANSWER))

    def answered(self, turn: Turn, thinking: bool = True) -> str:
        """Empty where the template rejects the turn."""
        try:
            text = self.template.transcript([*self.question, turn], thinking)
        except ChatError:
            return ""
        return text.partition(QUESTION)[2]


def last_mark(text: str) -> str:
    """The tag that ends `text`, or else its last line, with the white space after it."""
    for marks in KNOWN_THOUGHTS:  # some are several tags
        if marks.is_open_in(text):
            return text[text.rindex(marks.start) :]
    if match := _LAST_TAG.search(text):
        return match[0]
    return text[text.rstrip().rfind("\n") + 1 :]


def _after_question(text: str) -> str:
    if QUESTION not in text:
        raise InputError("the chat template leaves the user's turn out")
    return text.rpartition(QUESTION)[2]


def _around_answer(text: str) -> tuple[str, str]:
    head, answer, tail = _after_question(text).rpartition(ANSWER)
    if not answer:
        raise InputError("the chat template leaves the assistant's answer out")
    return head, tail
