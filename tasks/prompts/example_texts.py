"""An example as texts: all that the model is given, and each ending as it would be written."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol

from reslens.core.options import Settings
from reslens.tasks.data.example import Example
from reslens.tasks.grading.numbers import UNSPACED
from reslens.tasks.prompts.chat.chat import Chat
from reslens.tasks.prompts.chat.chat_template import ChatError
from reslens.tasks.prompts.encoded import Skipped
from reslens.tasks.prompts.reply_form import ReplyForm
from reslens.tasks.prompts.shots import Shot
from reslens.tasks.prompts.template import Template, UnfilledError
from reslens.tasks.prompts.turns import (
    Turn,
    Turns,
    assistant_turn,
    turns_of,
    with_system_and_shots,
    with_tools_in_text,
)

_BETWEEN_SHOTS = "\n\n"
_log = logging.getLogger(__name__)

# A start that joins the text before it: white space, closing punctuation, "'s", Chinese.
_ATTACHED = re.compile(rf"\s|[,.;:!?)\]]+(\s|$)|['’]s\b|[{UNSPACED}]")
# An end that the next word joins: "(", an opening quote, "$" before its amount, "state-of-the-".
_OPEN_END = re.compile(
    rf"([\s{UNSPACED}\u3000-\u303f\uff01-\uff1f]|[(\[]|(^|[\s(\[])[\"'“‘„]"
    r"|(?<!\d)(?<!\d )[$€£¥]|\w[-/])\Z"
)
_OPEN_END_CHARACTERS = 3


class TextDemands(Protocol):
    """Which texts a method reads. tasks/methods/method.py explains each."""

    reads_responses: ClassVar[bool]
    reads_given_text: ClassVar[bool]
    from_server: ClassVar[bool]

    @property
    def settings(self) -> Settings: ...
    @property
    def has_contexts(self) -> bool: ...
    def continuations(self, example: Example) -> list[str]: ...


class Spelling(NamedTuple):
    answer_index: int
    text: str


@dataclass(frozen=True)
class ExampleTexts:
    prompt: str  # all that the answer follows
    spellings: Sequence[Spelling] = ()  # each accepted answer, then their other spellings
    continuations: Sequence[str] = ()
    given_text: str | None = None
    thinking: str | None = None
    question: str | None = None  # the prompt alone, without anything of a given answer

    @property
    def endings(self) -> list[str]:
        return [*(spelling.text for spelling in self.spellings), *self.continuations]


class PromptWriter:
    def __init__(
        self, tokenizer: Any, method: TextDemands, template: Template | None, shots: Sequence[Shot]
    ) -> None:
        self._method, self._settings = method, method.settings
        self._template, self._shots = template, shots
        self.chat: Chat | None = None
        self._preamble = ""
        self._shot_turns: list[Turn] = []
        for shot in shots:
            self._shot_turns += [*shot.turns, assistant_turn(shot.answer)]
        if self._settings.chat:
            self.chat = Chat(tokenizer, self._settings, self._shot_turns)
            self.reply_form = self.chat.form.reply
            if method.reads_responses and self.chat.form.moves_given_answers:
                _log.warning(
                    "the chat template writes the assistant's turns as the user's, so a given "
                    "answer is scored after %r, and a written one after %r",
                    self.chat.probes.last_head,
                    self.chat.probes.plain_prompt,
                )
        else:
            for shot in shots:
                question = shot.turns[-1]["content"]
                self._preamble += question + self._joined(question, shot.answer) + _BETWEEN_SHOTS
            self.reply_form = _form_without_chat(template, shots)

    def texts(self, example: Example) -> ExampleTexts | Skipped:
        if example.skip_reason:
            return Skipped(example, example.skip_reason)
        try:
            turns = self._turns(example)
            if any(shot.repeats_in(turns, example) for shot in self._shots):
                return Skipped(example, "it is one of the shots")
            if self._method.reads_responses:
                texts = self._with_response(turns, example.response or "")
            else:
                prompt = self._asking(turns)
                join = self._joined_as_given if self._method.reads_given_text else self._joined
                endings = [join(prompt, text) for text in self._method.continuations(example)]
                texts = ExampleTexts(prompt, continuations=endings)
        except (UnfilledError, ChatError) as error:
            return Skipped(example, str(error))
        return replace(texts, spellings=self._spellings(texts.prompt, example.answers))

    def conversation(self, example: Example) -> Turns:
        return with_system_and_shots(self._turns(example), self._settings.system, self._shot_turns)

    def follow_up(self, question: str, reply: str) -> tuple[str, str]:
        """The text that puts a further question after an answer, and a reply as it follows."""
        if self.chat:
            return self.chat.follow_up(question), spaced_in_chat(self.chat.form.gap, reply)
        text = f"\n{question}\nAnswer:"
        return text, spaced_in_prose(text, reply)

    def _turns(self, example: Example) -> Turns:
        turns = turns_of(example, self._template, self._settings.verbatim)
        # A server that was given tools as such could answer with a call, which cannot be graded.
        return with_tools_in_text(turns) if self._method.from_server else turns

    def _asking(self, turns: Turns) -> str:
        if self.chat:
            return self.chat.asking(turns)
        question: str = turns[-1]["content"]
        return self._preamble + question

    def _with_response(self, turns: Turns, response: str) -> ExampleTexts:
        """The response's thought is part of the prompt."""
        is_checked = self._method.has_contexts and not self._method.from_server
        if self.chat:
            prompt, parts = self.chat.answered(turns, response, is_checked)
            answer = self.chat.as_written(parts.answer)
            if not prompt.endswith(" "):
                answer = self.chat.form.gap + answer
        else:
            prompt, parts = self._asking(turns), self.reply_form.split(response, is_checked)
            prompt += self._joined_as_given(prompt, parts.before)
            answer = self._joined_as_given(prompt, parts.answer)
        continuations = [answer]
        if not parts.answer.strip():  # a given answer is then skipped, and a server's is recorded
            continuations = [] if self._method.from_server else [""]
        reads_question = self._settings.samples or self._settings.probe_at == "prompt"
        return ExampleTexts(
            prompt,
            continuations=continuations,
            given_text=parts.answer,
            thinking=parts.thought.strip() or None,
            question=self._asking(turns) if reads_question else None,
        )

    def _spellings(self, prompt: str, answers: Sequence[str]) -> list[Spelling]:
        if self._settings.verbatim:
            return [Spelling(index, self._joined(prompt, a)) for index, a in enumerate(answers)]
        as_written, spaced = [], []
        for index, answer in enumerate(answers):
            text = self._joined(prompt, answer.strip(" \t"))
            as_written.append(Spelling(index, text))
            if text and not text[0].isspace():  # a model may still put a space there
                spaced.append(Spelling(index, " " + text))
        return as_written + spaced

    def _joined(self, text: str, ending: str) -> str:
        """`ending` as it would be written after `text`."""
        if self.chat:
            gap = "" if text.endswith(" ") else self.chat.form.gap
            return gap + ending if self._settings.verbatim else spaced_in_chat(gap, ending)
        return ending if self._settings.verbatim else spaced_in_prose(text, ending)

    def _joined_as_given(self, text: str, ending: str) -> str:
        """A text that was written has its own white space, such as the tab before code."""
        if ending.startswith("\t") and not self.chat:
            return ending
        return self._joined(text, ending)


def _form_without_chat(template: Template | None, shots: Sequence[Shot]) -> ReplyForm:
    """A model that has answered goes on to invent the next question."""
    label = template.label() if template else ""
    turn_ends = []
    if label:
        turn_ends.append(f"\n{label}")
    elif shots and not any(_BETWEEN_SHOTS in shot.answer for shot in shots):
        turn_ends.append(_BETWEEN_SHOTS)

    restart = ""
    if template and template.first_line():
        restart = f"\n{template.first_line()}"
    elif template and shots and not label:
        restart = _restart_by_first_words(template.first_words(), shots)
    if restart in turn_ends:
        restart = ""
    return ReplyForm(turn_ends=tuple(turn_ends), restart=restart)


def _restart_by_first_words(words: str, shots: Sequence[Shot]) -> str:
    """Empty where a paragraph of an answer could start with them too."""
    restart = _BETWEEN_SHOTS + words
    if not words or words.isalpha() or any(restart in shot.answer for shot in shots):
        return ""
    return restart


def spaced_in_prose(text: str, ending: str) -> str:
    """`ending` as it would be written after `text`."""
    if ending.startswith(" "):
        return ending
    ending = ending.strip(" \t")
    if not ending or _ATTACHED.match(ending) or _OPEN_END.search(text[-_OPEN_END_CHARACTERS:]):
        return ending
    return " " + ending


def spaced_in_chat(gap: str, ending: str) -> str:
    """`ending` as the start of the assistant's turn, where the chat template writes `gap`."""
    ending = ending.strip(" \t")
    if not ending or _ATTACHED.match(ending):
        return ending
    return gap + ending
