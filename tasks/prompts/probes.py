"""Short conversations that show how a chat template writes the assistant's turn."""

import re

from reslens.core.errors import InputError
from reslens.tasks.prompts.chat_template import ChatError, ChatTemplate
from reslens.tasks.prompts.reply_form import KNOWN_THOUGHTS
from reslens.tasks.prompts.turns import Turn, Turns, assistant_turn, user_turn

QUESTION, THOUGHT, ANSWER = "RESLENSQUESTION", "RESLENSTHOUGHT", "RESLENSANSWER"
_NEXT_QUESTION = "RESLENSNEXT"
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\n]+\]")
_LAST_TAG = re.compile(rf"(?:{TAG.pattern})\w*\s*\Z")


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
