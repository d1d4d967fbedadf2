"""What a method hands back for one example."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reslens.tasks.methods.reader import Completion, Request, Trace
from reslens.tasks.prompts.encoded import Encoded, Tokens


class WeighedChoice(NamedTuple):
    log_probability: float
    chosen: bool
    layer_probabilities: list[float] | None  # where every choice is one token


@dataclass(frozen=True)
class Answer:
    """What the model said, before it is graded."""

    encoded: Encoded
    trace: Trace
    text: str
    finish_reason: str | None = None
    thinking: str | None = None
    thought_ids: Tokens = ()  # the tokens that the model wrote before `trace.token_ids`
    n_closing: int = 0  # how many of the last tokens only end the answer
    # The part of `text` that was predicted without teacher forcing, where that is not all of it.
    unforced_text: str | None = None
    # What the grader is to accept for each of `encoded.answer_ids`, if not the answers as given.
    accepted_spellings: Sequence[str] | None = None
    choices: Sequence[WeighedChoice] = ()
    samples: Sequence[Completion] = ()  # those that were written beside it

    @property
    def example_id(self) -> int:
        return self.encoded.example.example_id

    @property
    def sequence(self) -> Tokens:
        """The prompt and all that was said, without the tokens that end it."""
        token_ids = self.trace.token_ids
        n_said = max(1, len(token_ids) - self.n_closing)
        return (*self.encoded.prompt_ids, *self.thought_ids, *token_ids[:n_said])

    @property
    def with_context(self) -> Request:
        """To read its tokens again, after all that they followed."""
        prompt_ids = (*self.encoded.prompt_ids, *self.thought_ids)
        context = self.encoded.context_range
        return Request(self.example_id, prompt_ids, [self.trace.token_ids], context=context)

    @property
    def without_context(self) -> Request:
        bare_prompt_ids = self.encoded.bare_prompt_ids or self.encoded.prompt_ids
        prompt_ids = (*bare_prompt_ids, *self.thought_ids)
        return Request(self.example_id, prompt_ids, [self.trace.token_ids])

    @property
    def wrong_spans(self) -> list[tuple[int, int]] | None:
        """The parts of `text` that are marked as wrong. A thought before it shifts them."""
        example = self.encoded.example
        if example.spans is None:
            return None
        shift = example.offset_of(self.text)
        shifted = [(start - shift, end - shift) for start, end in example.spans]
        return [(max(0, start), min(end, len(self.text))) for start, end in shifted if end > 0]
