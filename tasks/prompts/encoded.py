"""An example as token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reslens.tasks.data.example import Example

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class PassCost:
    """What a further pass takes for one example, at most."""

    tokens: int = 0  # that it adds to the prompt or the answer
    rereads: bool = False  # whether it runs the prompt and the answer once more
    rereads_answer: bool = False  # whether it runs the answer once more, after a short prompt
    # How far it reaches beyond each, which the model's context length must hold.
    after_prompt: int = 0
    after_answer: int = 0
    # Whether it reads a context of any length itself, so that the model may be shown only a part.
    windows_context: bool = False
    # What it stores.
    rows: int = 0
    bytes: int = 0
    sentence_bytes: int = 0  # for each sentence of the answer


class GivenSample(NamedTuple):
    """One of `Example.samples`, read as a given response is."""

    text: str = ""  # without its thinking
    token_ids: Tokens = ()  # none where it is empty, or too long for the model
    prompt_ids: Tokens = ()  # all that it follows, where that is not its answer's prompt


@dataclass(frozen=True, slots=True)
class Encoded:
    """An example as the model sees it."""

    example: Example
    prompt_ids: Tokens  # all that the answer follows
    answer_ids: Sequence[Tokens] = ()  # each accepted answer, then their other spellings
    answer_of: Sequence[int] = ()  # for each of those, which accepted answer it spells
    continuation_ids: Sequence[Tokens] = ()
    given_text: str | None = None  # a given response, without its thinking and its end of turn
    thinking: str | None = None  # of that response; it is part of `prompt_ids`
    open_prompt_ids: Tokens = ()  # the prompt without that thinking, where it differs
    context_bounds: Sequence[int] = ()  # where the context starts and stops in `prompt_ids`
    bare_prompt_ids: Tokens = ()  # the prompt without its context
    given_samples: Sequence[GivenSample] = ()

    @property
    def context_range(self) -> range | None:
        return range(*self.context_bounds) if self.context_bounds else None

    @property
    def question_ids(self) -> Tokens:
        """What a new answer to the same question would follow."""
        return self.open_prompt_ids or self.prompt_ids


class Skipped(NamedTuple):
    """An example that the model cannot be given."""

    example: Example
    reason: str


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens two sequences have in common."""
    shortest = min(len(first), len(second))
    if first[:shortest] == second[:shortest]:
        return shortest
    return next((at for at in range(shortest) if first[at] != second[at]), shortest)
