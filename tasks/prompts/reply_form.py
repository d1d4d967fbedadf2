"""The marks in a reply: what sets its thought apart, what opens its answer and what ends it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class ThoughtMarks(NamedTuple):
    """What stands before a thought, and between it and the answer, with their white space."""

    opening: str
    closing: str

    @property
    def start(self) -> str:
        return self.opening.strip()

    @property
    def end(self) -> str:
        return self.closing.strip()

    def is_open_in(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.start)

    def reopened(self, prompt: str) -> str:
        """Without the end of an empty thought with which the prompt closes, if it does."""
        before, start, rest = prompt.rpartition(self.start)
        if start and rest.strip() == self.end:
            return before + start
        return prompt


THINK_TAGS = ThoughtMarks("<think>\n", "\n</think>\n\n")
_FINAL_CHANNEL = "<|channel|>final<|message|>"
# The last resort, for a text without a chat template, or one that another model wrote.
KNOWN_THOUGHTS = (
    THINK_TAGS,  # Qwen, DeepSeek, GLM and most others
    ThoughtMarks("[THINK]", "[/THINK]"),  # Mistral
    ThoughtMarks(  # gpt-oss
        "<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{_FINAL_CHANNEL}"
    ),
    ThoughtMarks("<|channel>thought\n", "<channel|>"),  # Gemma 4
    ThoughtMarks("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
    ThoughtMarks("<seed:think>", "</seed:think>"),  # Seed-OSS
    ThoughtMarks("◁think▷", "◁/think▷"),  # Kimi-VL
    ThoughtMarks("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
)
KNOWN_ANSWER_OPENINGS = (_FINAL_CHANNEL, "<|START_RESPONSE|>")


class SplitResponse(NamedTuple):
    before: str  # all that precedes the answer: the thought, its marks and white space
    answer: str
    thought: str = ""


@dataclass(frozen=True)
class ReplyForm:
    """Where marks have the same start, the first counts."""

    thoughts: Sequence[ThoughtMarks] = KNOWN_THOUGHTS
    answer_openings: Sequence[str] = KNOWN_ANSWER_OPENINGS
    turn_ends: Sequence[str] = ()  # texts that close the reply, and are scored with it
    restart: str = ""  # how `--template` starts again. Only its first token is scored.

    def opened_by(self, text: str) -> ThoughtMarks | None:
        """The marks of the thought with which `text` starts."""
        text = text.lstrip()
        return next((marks for marks in self.thoughts if text.startswith(marks.start)), None)

    def answer_opening_of(self, text: str) -> str:
        text = text.lstrip()
        return next((mark for mark in self.answer_openings if text.startswith(mark)), "")

    def ends_in_restart(self, text: str) -> bool:
        """Whether a text that was cut short ends with words of the template's start."""
        for length in range(len(self.restart), 0, -1):
            begun = self.restart[:length]
            if text.endswith(begun):
                return len(begun.split()) > 1  # one word of it could be the answer's own
        return False

    def split(self, response: str, is_checked: bool = False) -> SplitResponse:
        """A whole response. One that ends while thinking has no answer.

        In one that `is_checked` against a context, only a thought that opens with its mark counts.
        Otherwise a stray closing mark would hide the claims before it.
        """
        thought, answer = "", response
        if marks := self.opened_by(response):
            thought, _, answer = response.lstrip().removeprefix(marks.start).partition(marks.end)
            answer = answer.lstrip()
        elif not is_checked and (end := self._bare_end(response)):
            thought, answer = response[: end.start()], response[end.end() :].lstrip()
        if opening := self.answer_opening_of(answer):
            answer = answer.lstrip().removeprefix(opening).lstrip()
        return SplitResponse(response[: len(response) - len(answer)], answer, thought)

    def _bare_end(self, response: str) -> re.Match[str] | None:
        """Where the template opens the thought, a log has only its end.

        A mark that is quoted, or stands as a word inside a sentence, ends nothing.
        """
        for marks in self.thoughts:
            if marks.end in response:
                end = re.escape(marks.end)
                if match := re.search(rf"{end}(?= *\n)|(?<![ `'\"]){end}", response):
                    return match
        return None
