"""Conversations as the text that an answer follows, by the model's chat template."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from reslens.core.errors import InputError
from reslens.core.options import Settings
from reslens.tasks.prompts.chat.chat_form import learn_form
from reslens.tasks.prompts.chat.chat_roles import Roles, Shape, shape_of
from reslens.tasks.prompts.chat.chat_template import ANSWER, ChatTemplate, Probes
from reslens.tasks.prompts.reply_form import ReplyForm, SplitResponse
from reslens.tasks.prompts.turns import (
    Turns,
    assistant_turn,
    system_turn,
    user_turn,
    with_system_and_shots,
)

# Each is raised whenever the same conversation could get another text.
_CHAT_VERSION = 1
_ANSWER_START_VERSION = 2  # where the template thinks, or its generation prompt stops short
_DEVELOPER_TURNS_VERSION = 2
_DROPPED_TURNS_VERSION = 2  # of how turns that the template would drop are kept


class Chat:
    """An answer follows the generation prompt: the model saw that when it wrote."""

    def __init__(self, tokenizer: Any, settings: Settings, shots: Turns = ()) -> None:
        self.template, self.shots = ChatTemplate(tokenizer), shots
        self._thinking = settings.thinking
        self._system = settings.system
        self.probes = Probes(self.template, [system_turn(self._system)] if self._system else [])
        self.roles = Roles(self.template)
        self.form = learn_form(self.probes)
        self.asking([user_turn("Hello")])  # the template may reject the shots
        if "system turns" in self.roles.dropped(self.probes.question):
            raise InputError("--system: this model's chat template leaves a system turn out")

    def rule_versions(self, conversations: Sequence[Turns]) -> dict[str, int]:
        """Of the rules by which these conversations become text."""
        versions = {"chat": _CHAT_VERSION}
        question = [user_turn("Hello")]
        untouched = self.template.render(self.conversation(question), True, {})
        if self.form.thought or self.asking(question) != untouched:
            versions["answer_start"] = _ANSWER_START_VERSION
        if any(turn["role"] == "developer" for turns in conversations for turn in turns):
            versions["developer_turns"] = _DEVELOPER_TURNS_VERSION
        if any(self.roles.dropped(self.conversation(turns)) for turns in conversations):
            versions["dropped_turns"] = _DROPPED_TURNS_VERSION
        return versions

    def conversation(self, turns: Turns) -> Turns:
        return with_system_and_shots(turns, self._system, self.shots)

    def asking(self, turns: Turns, may_think: bool = True) -> str:
        """The text after which the model thinks, under `--thinking`, or else answers."""
        thinking = may_think and self._thinking
        prompt = self._prompt(turns, thinking)
        if thinking and self.form.thought:
            return prompt
        return self.form.before_answer(prompt)

    def answered(
        self, turns: Turns, response: str, is_checked: bool = False
    ) -> tuple[str, SplitResponse]:
        """The text before a given response's answer, with its thought, and the response's parts."""
        form = self.form
        for turn_end in form.reply.turn_ends:
            if response.rstrip().endswith(turn_end):  # as some logs have it
                response = response.rstrip().removesuffix(turn_end)
        parts = form.reply.split(response, is_checked)
        if form.moves_given_answers:
            closed = [*self._adapted(turns), assistant_turn(parts.before + ANSWER)]
            return self.template.transcript(closed).rpartition(ANSWER)[0], parts
        if form.thought and parts.thought.strip():
            return form.with_thought(self._prompt(turns, True), parts.thought), parts
        prompt = self.asking(turns, may_think=False)
        if parts.before and not form.thought:  # it is context, in the marks that it came with
            before = self.as_written(parts.before + ANSWER).removesuffix(ANSWER)
            return prompt + form.gap + before, parts
        return prompt, parts

    def as_written(self, answer: str) -> str:
        """Without the white space around it that the template trims."""
        if answer == answer.strip():
            return answer
        text = self.probes.answered(assistant_turn(answer), thinking=False)
        written = text.removeprefix(self.probes.last_head).removesuffix(self.probes.last_tail)
        return written if written.strip() == answer.strip() else answer

    def follow_up(self, question: str) -> str:
        """What stands between an answer and the reply to a further question."""
        turns = [user_turn("Hello"), assistant_turn(ANSWER), user_turn(question)]
        return self.asking(turns, may_think=False).rpartition(ANSWER)[2]

    def _prompt(self, turns: Turns, thinking: bool) -> str:
        return self.template.prompt(self._adapted(turns), thinking)

    def _adapted(self, turns: Turns) -> Turns:
        return self.roles.adapted(self.conversation(turns))


def split_thought(response: str) -> SplitResponse:
    """By the known marks, where no chat template is at hand."""
    return ReplyForm().split(response)


def one_of_each_shape(examples: pa.Table) -> list[Turns]:
    """A template treats conversations of one shape alike."""
    first: dict[Shape, Turns] = {}
    for chunk in examples["messages"].chunks:
        for messages in chunk.to_pylist():
            turns = json.loads(messages) if messages else [user_turn("Hello")]
            first.setdefault(shape_of(turns), turns)
    return list(first.values())
