"""A model's chat template as a function from turns to text."""

import datetime
from typing import Any

from reslens.core.errors import InputError, first_line
from reslens.tasks.prompts.turns import Turns, user_turn

# Some templates print today's date, which would give other numbers under one run id each day.
DATE = datetime.datetime(2025, 1, 1)
_DATE_CODES = [*"aAbBdDeFHIjmMpSTyYzZ", "-d", "-m", "-H", "-I"]


class ChatError(InputError):
    """The template rejects a conversation."""


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise InputError("--chat needs a chat template, and this model's tokenizer has none")
        self.tokenizer = tokenizer
        self.source: str = tokenizer.get_chat_template()
        self.prints_date = "strftime_now" in self.source
        if self.prints_date:
            self.source = _fixed_date_macro() + self.source
        self._switches = ["enable_thinking"]
        if not self._obeys("enable_thinking") and self._obeys("thinking"):
            self._switches.append("thinking")

    def prompt(self, turns: Turns, thinking: bool = False) -> str:
        """The turns and the generation prompt: what a server gives the model."""
        return self.render(turns, True, dict.fromkeys(self._switches, thinking))

    def transcript(self, turns: Turns, thinking: bool = False) -> str:
        return self.render(turns, False, dict.fromkeys(self._switches, thinking))

    def render(self, turns: Turns, generation_prompt: bool, variables: dict[str, bool]) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                list(turns),
                tokenize=False,
                add_generation_prompt=generation_prompt,
                chat_template=self.source,
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ChatError(f"the chat template fails: {first_line(error)}") from error
        return str(text)

    def _obeys(self, switch: str) -> bool:
        turns = [user_turn("Hello")]
        try:
            switched_on = self.render(turns, True, {switch: True})
            return switched_on != self.render(turns, True, {switch: False})
        except ChatError:  # it may want a system turn
            return False


def _fixed_date_macro() -> str:
    filters = [f" | replace('%{code}', '{DATE.strftime('%' + code)}')" for code in _DATE_CODES]
    return "{%- macro strftime_now(form) -%}{{ form" + "".join(filters) + " }}{%- endmacro -%}"
