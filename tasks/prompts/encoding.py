"""The one place where a prompt and its answers become token ids."""

import copy
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

from reslens.core.errors import InputError
from reslens.core.options import Settings
from reslens.tasks.data.example import Example
from reslens.tasks.grading.text import UNSPACED
from reslens.tasks.prompts.chat import Chat, ChatError, Turns, plain_thought, said, split_thought
from reslens.tasks.prompts.encoded import Encoded, PassCost, Skipped, Tokens, shared_length
from reslens.tasks.prompts.template import Template, UnfilledError

M = TypeVar("M")

_ATTACHED = re.compile(rf"\s|[,.;:!?)\]]+(\s|$)|['’]s\b|[{UNSPACED}]")
# A text that the next word joins: "(", an opening quote, "$" before its amount, "state-of-the-".
_OPEN_END = re.compile(
    rf"([\s{UNSPACED}\u3000-\u303f\uff01-\uff1f]|[(\[]|(^|[\s(\[])[\"'“‘„]"
    r"|(?<!\d)(?<!\d )[$€£¥]|\w[-/])\Z"
)


class Demands(Protocol):
    """What a method needs of its examples. tasks/methods/method.py explains each."""

    @property
    def settings(self) -> Settings: ...
    @property
    def needs_answers(self) -> bool: ...
    @property
    def new_tokens(self) -> int: ...
    @property
    def positions(self) -> int: ...
    def continuations(self, example: Example) -> list[str]: ...
    def response(self, example: Example) -> str | None: ...


class Shot(NamedTuple):
    turns: Turns  # its question, after any earlier turns
    answer: str
    setting: Sequence[str] = ()  # its system turns and choices

    def repeats_in(self, turns: Turns, example: Example) -> bool:
        same_question = _without_system(turns) == self.turns
        return same_question and {*self.setting} <= {*_setting(turns, example)}


class _Texts(NamedTuple):
    context: str
    answers: list[tuple[int, str]]
    continuations: list[str]
    thought: str = ""
    said: str | None = None
    asking: str | None = None
    reason: str | None = None

    @property
    def endings(self) -> list[str]:
        return [*(answer for _, answer in self.answers), *self.continuations]


class PromptEncoder:
    """Applies the template, the shots, the chat template and the start token.

    A special token's text inside a prompt is read as that token, as tokenizers do.
    """

    def __init__(
        self,
        tokenizer: Any,
        method: Demands,
        context_length: int | None,
        vocabulary: int,
        template: Template | None = None,
        shots: Sequence[Shot] = (),
    ) -> None:
        self._tokenizer, self.method, self._settings = tokenizer, method, method.settings
        self._context_length, self._vocabulary = context_length, vocabulary
        self._template, self._shots = template, shots
        self.chat: Chat | None = None
        asked = [(shot.turns[-1]["content"], shot.answer) for shot in shots]
        self._preamble = "".join(f"{q}{self._joined(q, answer)}\n\n" for q, answer in asked)
        if self._settings.chat:
            turns = [turn for shot in shots for turn in (*shot.turns, said(shot.answer))]
            self.chat = Chat(tokenizer, self._settings, turns)
        self.turn_end = self.chat.turn_end if self.chat else _next_question(template, shots)
        self.pass_costs: Sequence[PassCost] = ()

    @property
    def identities(self) -> dict[str, Any]:
        """For the run's id: what we decide for the chat template."""
        return self.chat.recorded if self.chat else {}

    def informing(self, method: M) -> M:
        """The method, with what a replica must know of the prompts' form."""
        changes: Any = {"turn_end": self.turn_end}
        return replace(method, **changes)  # type: ignore[type-var]

    def check(self, examples: Any) -> None:
        """Refuse, or warn of, what concerns the whole run."""

    def leaving_room_for(self, pass_costs: Sequence[PassCost]) -> "PromptEncoder":
        encoder = copy.copy(self)
        encoder.pass_costs = pass_costs
        return encoder

    def follow_up(self, question: str, reply: str) -> tuple[Tokens, Tokens]:
        """The tokens that put a further question after an answer, and those of a reply to it."""
        text = self.chat.follow_up(question) if self.chat else f"\n{question}\nAnswer:"
        with_reply = self._alone(text + self._joined(text, reply))
        joint = shared_length(self._alone(text), with_reply)
        return with_reply[:joint], with_reply[joint:]

    def encode(self, examples: Sequence[Example]) -> list[Encoded | Skipped]:
        texts = [self._texts(example) for example in examples]
        contexts = self._ids([own.context for own in texts])
        wholes = iter(self._ids([own.context + end for own in texts for end in own.endings]))
        return [
            self._encoded(example, own, context, [next(wholes) for _ in own.endings])
            for example, own, context in zip(examples, texts, contexts, strict=True)
        ]

    def _texts(self, example: Example) -> _Texts:
        if example.skip_reason:
            return _Texts("", [], [], reason=example.skip_reason)
        try:
            turns = turns_of(example, self._template)
            if any(shot.repeats_in(turns, example) for shot in self._shots):
                return _Texts("", [], [], reason="it is one of the shots")
            text = self.chat.asking(turns) if self.chat else self._preamble + turns[-1]["content"]
            response = self.method.response(example)
            found = _Texts(text, [], []) if response is None else self._given(text, turns, response)
        except (UnfilledError, ChatError) as error:
            return _Texts("", [], [], reason=str(error))
        text = found.context
        answers = [self._joined(text, answer.strip(" \t")) for answer in example.answers]
        # Where writing has no space before the answer, a model may still put one.
        spaced = [(at, f" {a}") for at, a in enumerate(answers) if a and not a[0].isspace()]
        others = [self._joined(text, ending) for ending in self.method.continuations(example)]
        return found._replace(
            answers=[*enumerate(answers), *spaced], continuations=found.continuations + others
        )

    def _given(self, asking: str, turns: Turns, response: str) -> _Texts:
        """A response as it is written after its prompt, with its thinking as context."""
        thought, answer = split_thought(response)
        if self.chat:
            if (end := self.chat.turn_end) and answer.rstrip().endswith(end):  # as some logs have
                answer = answer.rstrip().removesuffix(end)
            text, written = self.chat.answered(turns, thought, answer)
        else:
            text = asking + self._joined(asking, thought)
            written = self._joined(text, answer)
        apart = asking if self._settings.samples and asking != text else None
        return _Texts(text, [], [written if answer.strip() else ""], thought, answer, apart)

    def _encoded(
        self, example: Example, texts: _Texts, context: Tokens, wholes: list[Tokens]
    ) -> Encoded | Skipped:
        if texts.reason:
            return Skipped(example, texts.reason)
        if self.chat and texts.said:  # the tokens are the template's own
            context = context[: shared_length(context, wholes[-1])]
        ids = [self._ending_ids(context, *pair) for pair in zip(wholes, texts.endings, strict=True)]
        context, count = self._started(context), len(example.answers)
        answers, given = ids[: len(texts.answers)], ids[len(texts.answers) :]
        if reason := self._problem(example.prompt, context, answers[:count], given):
            return Skipped(example, reason)
        room = (self._context_length or 2**31) - len(context) + 1
        kept = [at for at, own in enumerate(answers) if at < count or len(own) <= room]
        return Encoded(
            example,
            context,
            [answers[at] for at in kept],
            [texts.answers[at][0] for at in kept],
            given,
            texts.said,
            plain_thought(texts.thought) if texts.thought else None,
            self._started(*self._ids([texts.asking])) if texts.asking else (),
        )

    def _ids(self, texts: list[str]) -> list[Tokens]:
        if not texts:
            return []
        found = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [tuple(ids) for ids in found]

    def _started(self, ids: Tokens) -> Tokens:
        start = self._tokenizer.bos_token_id
        has_one = ids[:1] == (start,)
        if self.chat:  # the model was trained on its template just as it is
            return ids[1:] if has_one and not self._settings.bos else ids
        return (start, *ids) if self._settings.bos and start is not None and not has_one else ids

    def _joined(self, text: str, ending: str) -> str:
        """`ending` as it would be written after `text`."""
        if ending.startswith(" ") and not self.chat:
            return ending
        ending = ending.strip(" \t")
        if not ending or _ATTACHED.match(ending):
            return ending
        if self.chat:
            return ending if text.endswith(" ") else self.chat.gap + ending
        return ending if _OPEN_END.search(text[-3:]) else " " + ending

    def _ending_ids(self, context: Tokens, whole: Tokens, ending: str) -> Tokens:
        if not ending:
            return ()
        # Where a token spans the joint, the prompt's tokens must not depend on the answer.
        return whole[len(context) :] if whole[: len(context)] == context else self._alone(ending)

    def _alone(self, text: str) -> Tokens:
        """After a neutral anchor: at a text's start, SentencePiece would put a space before it."""
        anchor, anchored, alone = self._ids(["\n", "\n" + text, text])
        return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else alone

    def _problem(
        self, prompt: str, context: Tokens, answers: list[Tokens], given: list[Tokens]
    ) -> str | None:
        method, settings = self.method, self._settings
        if not prompt.strip() or not context:
            return "the prompt is empty"
        if (method.needs_answers and not answers) or not all((*answers, *given)):
            return "the answer is empty"
        if max(map(max, (context, *answers, *given))) >= self._vocabulary:
            return "it has a token that the tokenizer knows and the model does not"
        if settings.single_token and min(map(len, answers or given), default=1) > 1:
            return "the answer is not one token"
        following = method.new_tokens or max(map(len, given or answers), default=1)
        after_answer = max((cost.after_answer for cost in self.pass_costs), default=0)
        after_prompt = max((cost.after_prompt for cost in self.pass_costs), default=0)
        # The last token is predicted, never read.
        needed = len(context) + max(following + after_answer, after_prompt) - 1
        if self._context_length and needed > self._context_length:
            rest = "--max-new-tokens" if method.new_tokens else "answer"
            return (
                f"past the model's context length of {self._context_length}: "
                f"prompt and {rest} take {needed} tokens"
            )
        return None


def turns_of(example: Example, template: Template | None) -> Turns:
    """The example as a conversation, with the template around the user's last turn."""
    if not example.messages:
        # Tokenizers attach a space to the word after it, so a trailing one derails the model.
        text = template.fill(example) if template else example.prompt
        return [{"role": "user", "content": text.rstrip(" \t")}]
    turns: list[dict[str, str]] = json.loads(example.messages)
    if template:
        last = next(turn for turn in reversed(turns) if turn["role"] == "user")
        last["content"] = template.fill(example).rstrip(" \t")
    return turns


def shots_of(rows: Sequence[Example], template: Template | None) -> list[Shot]:
    """Each row's question, with its first accepted answer or else its response."""
    shots = []
    for row in rows:
        response = row.response if row.label is not False else None
        answer = next(iter(row.answers), response) or ""
        if not row.prompt.strip() or not answer.strip():
            raise InputError(f"example {row.example_id} lacks a prompt or a correct answer")
        turns = turns_of(row, template)
        shots.append(Shot(_without_system(turns), answer.strip(" \t"), _setting(turns, row)))
    return shots


def _without_system(turns: Turns) -> Turns:
    return [turn for turn in turns if turn["role"] != "system"]


def _setting(turns: Turns, example: Example) -> list[str]:
    system = [turn["content"] for turn in turns if turn["role"] == "system"]
    return [*system, *example.choices]


def _next_question(template: Template | None, shots: Sequence[Shot]) -> str:
    """Without a chat template, how a model that has answered goes on to invent a question."""
    if template and (opening := template.opening()):
        return f"\n{opening}"
    return "\n\n" if shots and not any("\n\n" in shot.answer for shot in shots) else ""
