"""What a method or a pass may ask of a model, and the records that it gets back.

tasks/replica/model_reader.py does the work. Results come in the order of the requests.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from reslens.tasks.forward.spans import Span
from reslens.tasks.models.entailment import EntailmentModel
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.prompts.encoded import Tokens
from reslens.tasks.prompts.reply_form import ReplyForm

if TYPE_CHECKING:
    from reslens.tasks.lens.reading import Reading


@dataclass(frozen=True)
class Decoding:
    max_tokens: int
    one_line: bool
    form: ReplyForm
    chat: bool = False
    seed: int = 0
    temperature: float | None = None  # of the reply; None is greedy
    top_p: float | None = None
    samples: int = 0
    sample_temperature: float = 1.0
    # Where the model is left to end its own text: the length that memory is first planned for.
    usual_tokens: int | None = None
    longest_text: int | None = None  # in tokens, of a prompt and what is written after it

    @property
    def planned_tokens(self) -> int:
        return self.usual_tokens or self.max_tokens

    def limit_after(self, prompt_ids: Tokens) -> int:
        if self.longest_text is None:
            return self.max_tokens
        return max(1, min(self.max_tokens, self.longest_text - len(prompt_ids)))


class Request(NamedTuple):
    """A prompt, and the texts after it that a call is about."""

    example_id: int
    prompt_ids: Tokens
    continuations: Sequence[Tokens] = ()
    tracked_ids: Sequence[int] = ()  # tokens to measure at the first position
    context: range | None = None  # of `prompt_ids`, where the answer should rest on a context


class Tracked(NamedTuple):
    """A token at an answer's first position, at each layer that was read."""

    cross_entropy: NDArray[np.float32]
    rank: NDArray[np.int64]


@dataclass(frozen=True)
class Trace:
    """What the lens read at each token of one answer."""

    token_ids: Tokens
    reading: "Reading | None"  # shared with other answers; None if none of them has a token
    rows: Sequence[int]  # of `reading`, one for each token
    tracked: Mapping[int, Tracked]  # by token
    finite: bool  # false if the model's numbers overflowed
    coe_r: float | None = None
    coe_c: float | None = None

    @property
    def cross_entropy(self) -> NDArray[np.float32]:
        """(token,), of the final layer. It needs a token."""
        assert self.reading is not None
        values: NDArray[np.float32] = self.reading.cross_entropy[:, -1].numpy()[list(self.rows)]
        return values


class Prediction(NamedTuple):
    trace: Trace  # of the first token
    token_ids: Tokens | None  # all that greedy decoding spelled; None if it overflowed


class Selection(NamedTuple):
    trace: Trace  # of the continuation that won
    winner: int
    log_probabilities: Sequence[float]  # of every continuation


@dataclass(frozen=True)
class Completion:
    """A text that the model wrote."""

    token_ids: Tokens  # after any thought, and with those that end it
    text: str
    finish_reason: str | None = None
    n_closing: int = 0  # how many of the last tokens only end it
    thought_ids: Tokens = ()
    thinking: str | None = None
    cross_entropy: float = 0.0  # the sum over `token_ids`, for a sample: no lens reads those


class Written(NamedTuple):
    trace: Trace
    reply: Completion
    samples: Sequence[Completion]


class ContextEffect(NamedTuple):
    """For each token of a continuation, at the final layer."""

    cross_entropy: NDArray[np.float32]  # without the context
    kl: NDArray[np.float32]  # KL(with the context || without it)


class Reader(Protocol):
    @property
    def n_layers(self) -> int: ...

    def spell(self, token_ids: Sequence[int]) -> str: ...

    def pieces(self, token_ids: Sequence[int]) -> list[str]:
        """Each token's part of their text."""

    def predict(self, requests: Sequence[Request]) -> list[Prediction]:
        """Decode greedily until one continuation is spelled or all are left, in one pass."""

    def follow(self, requests: Sequence[Request]) -> list[Trace]:
        """Read every layer at each token of the one continuation, by teacher forcing."""

    def weigh(self, requests: Sequence[Request]) -> list[list[float]]:
        """Each continuation's log-probability."""

    def select(
        self, requests: Sequence[Request], lengths: Sequence[Sequence[int]]
    ) -> list[Selection]:
        """Read the continuation whose log-probability, divided by its length, is highest."""

    def write(self, requests: Sequence[Request], decoding: Decoding) -> list[Written]:
        """Write a reply and read its layers. Its samples share the prompt's cache."""

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        """Write the samples alone."""

    def states(self, spans: Sequence[Span], layers: Sequence[int]) -> NDArray[np.float16]:
        """The mean of the residual vectors at each span's positions: (span, layer, width)."""

    def attention(self, requests: Sequence[Request]) -> list[NDArray[np.float32]]:
        """(token, head): the share on the context, at each token of the one continuation.

        The heads are those of all layers, or none if the model's attention cannot be read.
        """

    def own_attention(self, requests: Sequence[Request]) -> list[NDArray[np.float32]]:
        """(token, layer, head): the share on itself, at each token of the one continuation.

        The layers are those that attend, or none if the model's attention cannot be read.
        """

    def contrast(self, requests: Sequence[Request], bare: Sequence[Request]) -> list[ContextEffect]:
        """Compare each continuation with itself after the `bare` prompt, which has no context."""

    def embeddings(self, token_ids: Sequence[int]) -> NDArray[np.float16]:
        """The input embeddings: (token, width)."""

    def entailment_model(self, files: ModelFiles) -> EntailmentModel:
        """It stays loaded beside the language model."""
