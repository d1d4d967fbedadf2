"""The one place where a prompt and its answers become token ids."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, Self, TypeVar

import pyarrow as pa

from reslens.core.options import Settings
from reslens.tasks.data.example import Example
from reslens.tasks.prompts.chat.chat import Chat, one_of_each_shape
from reslens.tasks.prompts.chat.chat_template import DATE
from reslens.tasks.prompts.encoded import (
    Encoded,
    GivenSample,
    PassCost,
    Skipped,
    Tokens,
    shared_length,
)
from reslens.tasks.prompts.example_texts import ExampleTexts, PromptWriter, TextDemands
from reslens.tasks.prompts.reply_form import ReplyForm
from reslens.tasks.prompts.shots import Shot
from reslens.tasks.prompts.template import Template
from reslens.tasks.prompts.turns import Turns
from reslens.tasks.sentences.evidence import CONTEXT_TOO_LONG, MAX_CONTEXT_CHARACTERS, ContextParts

EMPTY_ANSWER = "the answer is empty"
# Each is raised whenever the same example could get other tokens.
_PROMPT_VERSION = 1
_TEMPLATE_PATHS_VERSION = 2  # of placeholders such as {choices[0]}
_CHECKED_THOUGHTS_VERSION = 2  # of what counts as the thought of a response with a context
_TOO_LONG = "past the model's context length"
# In a context's place, to show where that lies among the tokens. No real text holds it.
_STAND_IN_CONTEXT = "\ue000"


class Demands(TextDemands, Protocol):
    """What a method needs of its examples. tasks/methods/method.py explains each."""

    @property
    def needs_answers(self) -> bool: ...
    @property
    def new_tokens(self) -> int: ...
    @property
    def positions(self) -> int: ...
    def with_reply_form(self, form: ReplyForm) -> Self: ...


MethodT = TypeVar("MethodT", bound=Demands)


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
        self._tokenizer, self.method = tokenizer, method
        self._settings: Settings = method.settings
        self._context_length, self._vocabulary = context_length, vocabulary
        self._writer = PromptWriter(tokenizer, method, template, shots)
        self.chat: Chat | None = self._writer.chat
        self.pass_costs: Sequence[PassCost] = ()
        self.rule_versions = {"prompt": _PROMPT_VERSION}  # `check` adds those that rows call for
        if template and not set(template.placeholders()) <= set(template.roles):
            self.rule_versions["template_paths"] = _TEMPLATE_PATHS_VERSION
        if method.has_contexts and method.reads_responses:
            self.rule_versions["checked_thoughts"] = _CHECKED_THOUGHTS_VERSION

    @property
    def turn_end(self) -> str:
        return next(iter(self._writer.reply_form.turn_ends), "")

    @property
    def tokens_after_answer(self) -> int:
        return max((cost.after_answer for cost in self.pass_costs), default=0)

    @property
    def identities(self) -> dict[str, Any]:
        """For the run's id: the date that we give to a chat template which prints one."""
        if self.chat and self.chat.template.prints_date:
            return {"chat_date": f"{DATE:%Y-%m-%d}"}
        return {}

    def informing(self, method: MethodT) -> MethodT:
        """The method, with what a replica must know of the prompts' form."""
        return method.with_reply_form(self._writer.reply_form)

    def check(self, examples: pa.Table) -> None:
        """Note the chat's rules that these rows call for."""
        if self.chat:
            self.rule_versions |= self.chat.rule_versions(one_of_each_shape(examples))

    def leaving_room_for(self, pass_costs: Sequence[PassCost]) -> "PromptEncoder":
        encoder = copy.copy(self)
        encoder.pass_costs = pass_costs
        return encoder

    def follow_up(self, question: str, reply: str) -> tuple[Tokens, Tokens]:
        """The tokens that put a further question after an answer, and those of a reply to it."""
        question_text, reply_text = self._writer.follow_up(question, reply)
        with_reply = self._alone(question_text + reply_text)
        joint = shared_length(self._alone(question_text), with_reply)
        return with_reply[:joint], with_reply[joint:]

    def encode(self, examples: Sequence[Example]) -> list[Encoded | Skipped]:
        results = self._encode(examples)
        for index, (example, result) in enumerate(zip(examples, results, strict=True)):
            if isinstance(result, Skipped) and result.reason.startswith(_TOO_LONG):
                result = self._with_less_context(result)
                is_graded_reply = self.method.from_server and self.method.needs_answers
                if isinstance(result, Skipped) and is_graded_reply and example.response:
                    results[index] = self._with_reply_unread(example)
                    continue
            if isinstance(result, Encoded) and result.example.context:
                result = self._with_context_found(result)
            if isinstance(result, Encoded) and result.example.samples:
                result = replace(result, given_samples=self._given_samples(result))
            if isinstance(result, Encoded):
                result = replace(result, example=example)  # with its whole context
            results[index] = result
        return results

    def conversation(self, example: Example) -> Turns:
        """What a chat template, ours or a server's, is given for an example that is not skipped."""
        return self._writer.conversation(example)

    def _given_samples(self, encoded: Encoded) -> list[GivenSample]:
        example = encoded.example
        samples = []
        for result in self._encode([replace(example, response=text) for text in example.samples]):
            if isinstance(result, Skipped) or not result.continuation_ids:
                samples.append(GivenSample())
                continue
            own_prompt_ids = () if result.prompt_ids == encoded.prompt_ids else result.prompt_ids
            text, token_ids = result.given_text or "", result.continuation_ids[0]
            samples.append(GivenSample(text, token_ids, own_prompt_ids))
        return samples

    def _with_less_context(self, too_long: Skipped) -> Encoded | Skipped:
        """The parts that bear on the answer, where a pass checks it against the whole context."""
        example = too_long.example
        if not (example.context and any(cost.windows_context for cost in self.pass_costs)):
            return too_long
        if len(example.context) > MAX_CONTEXT_CHARACTERS:
            return Skipped(example, CONTEXT_TOO_LONG)
        parts, n_bytes = ContextParts(example.context), self._context_length or 0
        while n_bytes:
            window = parts.window(example.response or "", example.prompt, n_bytes)
            (result,) = self._encode([replace(example, context=parts.joined(window))])
            if isinstance(result, Encoded):
                return result
            n_bytes //= 4
        return too_long

    def _with_reply_unread(self, example: Example) -> Encoded | Skipped:
        """A server's reply that is too long to read is still graded, or only short ones count."""
        (result,) = self.encode([replace(example, response="", samples=[])])
        texts = self._writer.texts(example)
        if isinstance(result, Skipped) or isinstance(texts, Skipped):
            return result
        return replace(
            result, example=example, given_text=texts.given_text, thinking=texts.thinking
        )

    def _with_context_found(self, encoded: Encoded) -> Encoded | Skipped:
        """The context's tokens are those that change when another text takes its place."""
        example = encoded.example
        variants = [replace(example, context=text) for text in ("", _STAND_IN_CONTEXT)]
        bare, marked = self._encode(variants)
        if isinstance(bare, Skipped):
            return Skipped(example, f"without its context, {bare.reason}")
        if isinstance(marked, Skipped):
            return Skipped(example, marked.reason)
        prompt_ids = encoded.prompt_ids
        start = shared_length(prompt_ids, marked.prompt_ids)
        n_after = shared_length(prompt_ids[start:][::-1], marked.prompt_ids[start:][::-1])
        bounds = (start, len(prompt_ids) - n_after)
        return replace(encoded, context_bounds=bounds, bare_prompt_ids=bare.prompt_ids)

    def _encode(self, examples: Sequence[Example]) -> list[Encoded | Skipped]:
        written = [self._writer.texts(example) for example in examples]
        # The tokenizer is far quicker on one batch than on each text.
        batch = []
        for texts in written:
            if isinstance(texts, ExampleTexts):
                batch.append(texts.prompt)
                batch += [texts.prompt + ending for ending in texts.endings]
        token_ids = iter(self._ids(batch))
        results: list[Encoded | Skipped] = []
        for example, texts in zip(examples, written, strict=True):
            if isinstance(texts, Skipped):
                results.append(texts)
                continue
            prompt_ids = next(token_ids)
            joined_ids = [next(token_ids) for _ in texts.endings]
            results.append(self._encoded(example, texts, prompt_ids, joined_ids))
        return results

    def _encoded(
        self, example: Example, texts: ExampleTexts, prompt_ids: Tokens, joined_ids: list[Tokens]
    ) -> Encoded | Skipped:
        """`joined_ids` are those of the prompt together with each of `texts.endings`."""
        if self.method.reads_given_text and any(texts.continuations):
            # A token that spans the joint is the answer's, unless nothing would precede it.
            before_answer = prompt_ids[: shared_length(prompt_ids, joined_ids[-1])]
            if self._started(before_answer):
                prompt_ids = before_answer
        ending_ids = [
            self._ending_ids(prompt_ids, joined, ending)
            for joined, ending in zip(joined_ids, texts.endings, strict=True)
        ]
        prompt_ids = self._started(prompt_ids)
        n_answers, n_spellings = len(example.answers), len(texts.spellings)
        answer_ids, continuation_ids = ending_ids[:n_answers], ending_ids[n_spellings:]
        if reason := self._problem(example, prompt_ids, answer_ids, continuation_ids):
            return Skipped(example, reason)

        answer_of = list(range(n_answers))
        for index in range(n_answers, n_spellings):
            if self._fits(len(prompt_ids) + len(ending_ids[index]) - 1):
                answer_ids.append(ending_ids[index])
                answer_of.append(texts.spellings[index].answer_index)
        question_ids: Tokens = ()
        if texts.question is not None:
            question_ids = self._started(self._ids([texts.question])[0])
        return Encoded(
            example,
            prompt_ids=prompt_ids,
            answer_ids=answer_ids,
            answer_of=answer_of,
            continuation_ids=continuation_ids,
            given_text=texts.given_text,
            thinking=texts.thinking,
            open_prompt_ids=() if question_ids == prompt_ids else question_ids,
        )

    def _ids(self, texts: list[str]) -> list[Tokens]:
        if not texts:
            return []
        encodings = self._tokenizer(texts, add_special_tokens=False, verbose=False)
        return [tuple(ids) for ids in encodings["input_ids"]]

    def _started(self, ids: Tokens) -> Tokens:
        start = self._tokenizer.bos_token_id
        has_start = ids[:1] == (start,)
        if self.chat:  # the model was trained on its template just as it is
            return ids[1:] if has_start and not self._settings.bos else ids
        if self._settings.bos and start is not None and not has_start:
            return (start, *ids)
        return ids

    def _ending_ids(self, prompt_ids: Tokens, joined_ids: Tokens, ending: str) -> Tokens:
        if not ending:
            return ()
        if joined_ids[: len(prompt_ids)] == prompt_ids:
            return joined_ids[len(prompt_ids) :]
        # A token spans the joint, and the prompt's tokens must not depend on an expected answer.
        return self._alone(ending)

    def _alone(self, text: str) -> Tokens:
        """After a neutral anchor: at a text's start, SentencePiece would put a space before it."""
        anchor, anchored, alone = self._ids(["\n", "\n" + text, text])
        return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else alone

    def _fits(self, n_tokens: int) -> bool:
        return not self._context_length or n_tokens <= self._context_length

    def _problem(
        self,
        example: Example,
        prompt_ids: Tokens,
        answers: list[Tokens],
        continuations: list[Tokens],
    ) -> str | None:
        """Why the example cannot be scored."""
        method = self.method
        has_prompt = example.prompt.strip() or example.context is not None
        if not has_prompt or not prompt_ids:
            return "the prompt is empty"
        if (method.needs_answers and not answers) or not all((*answers, *continuations)):
            if not (example.response or "").strip():
                return EMPTY_ANSWER
            if all(continuations):
                return "the expected answer is empty"
            return "the response is a thought, with no answer after it"
        if any(max(ids) >= self._vocabulary for ids in (prompt_ids, *answers, *continuations)):
            return "it has a token that the tokenizer knows and the model does not"
        if self._settings.single_token and min(map(len, answers or continuations), default=1) > 1:
            return "the answer is not one token"
        answer_length = method.new_tokens or max(map(len, continuations or answers), default=1)
        after_prompt = max((cost.after_prompt for cost in self.pass_costs), default=0)
        # The last token is predicted, never read.
        needed = len(prompt_ids) + max(answer_length + self.tokens_after_answer, after_prompt) - 1
        if not self._fits(needed):
            rest = "--max-new-tokens" if method.new_tokens else "answer"
            prompt = "context, prompt" if example.context else "prompt"
            return (
                f"{_TOO_LONG} of {self._context_length}: {prompt} and {rest} take {needed} tokens"
            )
        return None
