"""The one place where a prompt and its answers become token ids."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from reslens.core.errors import InputError, first_line
from reslens.core.options import Settings
from reslens.tasks.grading.text import UNSPACED
from reslens.tasks.prompts.template import Template

Tokens = tuple[int, ...]

_ATTACHED = re.compile(rf"\s|[,.;:!?)\]]+(\s|$)|['’]s\b|[{UNSPACED}]")
# A text that the next word joins: "(", an opening quote, "$" before its amount, "state-of-the-".
_OPEN_END = re.compile(
    rf"([\s{UNSPACED}\u3000-\u303f\uff01-\uff1f]|[(\[]|(^|[\s(\[])[\"'“‘„]"
    r"|(?<!\d)(?<!\d )[$€£¥]|\w[-/])\Z"
)
_MARK = "RESLENSANSWER"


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
    def continuations(self, example: Mapping[str, Any]) -> list[str]: ...


class Encoded(NamedTuple):
    """An example as the model sees it, or the reason why it cannot."""

    context: Tokens
    answer_ids: list[Tokens]
    answer_of: list[int]  # for each of `answer_ids`, which accepted answer it spells
    continuation_ids: list[Tokens]
    reason: str | None = None


class PromptEncoder:
    """Applies the template, the chat template and the start token.

    A special token's text inside a prompt is read as that token, as tokenizers do.
    """

    def __init__(
        self,
        tokenizer: Any,
        method: Demands,
        context_length: int | None,
        vocabulary: int,
        template: Template | None = None,
    ) -> None:
        self._tokenizer, self.method, self._settings = tokenizer, method, method.settings
        self._context_length, self._vocabulary = context_length, vocabulary
        self._template = template
        self._chat_gap = self._gap_before_reply() if self._settings.chat else None

    def encode(self, examples: Sequence[Mapping[str, Any]]) -> list[Encoded]:
        texts = [self._text(example) for example in examples]
        endings = [
            [self._joined(text, answer.strip(" \t")) for answer in example["answers"]]
            + [self._joined(text, given) for given in self.method.continuations(example)]
            for text, example in zip(texts, examples, strict=True)
        ]
        wholes = iter(
            self._ids([text + e for text, own in zip(texts, endings, strict=True) for e in own])
        )
        encoded = []
        for example, context, own in zip(examples, self._ids(texts), endings, strict=True):
            ids = [self._ending_ids(context, next(wholes), ending) for ending in own]
            count = len(example["answers"])
            found = Encoded(self._started(context), ids[:count], list(range(count)), ids[count:])
            encoded.append(found._replace(reason=self._problem(example["prompt"], found)))
        return encoded

    def _ids(self, texts: list[str]) -> list[Tokens]:
        if not texts:
            return []
        found = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [tuple(ids) for ids in found]

    def _text(self, example: Mapping[str, Any]) -> str:
        # Tokenizers attach a space to the word after it, so a trailing one derails the model.
        text: str = self._template.fill(example) if self._template else example["prompt"]
        text = text.rstrip(" \t")
        return self._chat(text) if self._settings.chat else text

    def _chat(self, text: str, reply: str | None = None) -> str:
        turns = [{"role": "user", "content": text}]
        if reply:
            turns.append({"role": "assistant", "content": reply})
        return str(
            self._tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=not reply
            )
        )

    def _gap_before_reply(self) -> str:
        """The space, if any, that the chat template puts before the assistant's first word."""
        if not self._tokenizer.chat_template:
            raise InputError("--chat needs a chat template, and this model's tokenizer has none")
        try:
            asked, answered = self._chat("Hello"), self._chat("Hello", _MARK)
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"--chat: the chat template fails: {first_line(error)}") from error
        return " " if answered.startswith(f"{asked} {_MARK}") else ""

    def _started(self, ids: Tokens) -> Tokens:
        start = self._tokenizer.bos_token_id
        has_one = ids[:1] == (start,)
        if self._settings.chat:  # the model was trained on its template just as it is
            return ids[1:] if has_one and not self._settings.bos else ids
        return (start, *ids) if self._settings.bos and start is not None and not has_one else ids

    def _joined(self, text: str, ending: str) -> str:
        """`ending` as it would be written after `text`."""
        if ending.startswith(" ") and not self._settings.chat:
            return ending
        ending = ending.strip(" \t")
        if not ending or _ATTACHED.match(ending):
            return ending
        if self._chat_gap is not None:
            return self._chat_gap + ending
        return ending if _OPEN_END.search(text[-3:]) else " " + ending

    def _ending_ids(self, context: Tokens, whole: Tokens, ending: str) -> Tokens:
        if whole[: len(context)] == context:
            return whole[len(context) :]
        # A token spans the joint. The prompt's tokens must not depend on the answer, so the
        # answer is read after a neutral anchor: alone, SentencePiece would put a space before it.
        anchor, anchored, alone = self._ids(["\n", "\n" + ending, ending])
        return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else alone

    def _problem(self, prompt: str, encoded: Encoded) -> str | None:
        context, answers, _, given, _ = encoded
        if not prompt.strip() or not context:
            return "the prompt is empty"
        if (self.method.needs_answers and not answers) or not all((*answers, *given)):
            return "the answer is empty"
        if max(map(max, (context, *answers, *given))) >= self._vocabulary:
            return "it has a token that the tokenizer knows and the model does not"
        if self._settings.single_token and min(map(len, answers), default=1) > 1:
            return "the answer is not one token"
        following = self.method.new_tokens or max(map(len, given or answers), default=1)
        needed = len(context) + following - 1  # the last token is predicted, never read
        if self._context_length and needed > self._context_length:
            rest = "--max-new-tokens" if self.method.new_tokens else "answer"
            return (
                f"past the model's context length of {self._context_length}: "
                f"prompt and {rest} take {needed} tokens"
            )
        return None
