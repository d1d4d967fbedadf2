"""`--probe`: the hidden states of each answer or sentence, where the options pick them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from reslens.core.errors import InputError
from reslens.storage.records import SENTENCE_STATES, STATES, column_of
from reslens.tasks.forward.spans import Span
from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.reader import Reader
from reslens.tasks.passes.further_pass import Pass, PassResult, Setup
from reslens.tasks.passes.sentences import SentencePass
from reslens.tasks.prompts.encoded import PassCost

_DEPTHS = (1 / 3, 2 / 3, 11 / 12)
BYTES_OF_A_NUMBER = 2


def usual_layers(n_layers: int) -> list[int]:
    return sorted({max(1, round(n_layers * depth)) for depth in _DEPTHS})


def probe_layers(setup: Setup) -> list[int]:
    """The layers whose states a run stores, in order. Layer 0 is the embedding."""
    asked, n_layers = setup.options.probe_layers, setup.facts.n_layers
    if asked is None:
        return usual_layers(n_layers)
    if asked == "all":
        return list(range(n_layers + 1))
    layers = [int(layer) for layer in asked.split(",")]
    if max(layers) > n_layers:
        raise InputError(
            f"--probe-layers {max(layers)}: the model's layers are 0 (the embedding) to {n_layers}"
        )
    return layers


@dataclass(frozen=True)
class HiddenStates(Pass):
    option = "probe"

    layers: Sequence[int]
    width: int
    place: str = "last"  # `--probe-at`

    @classmethod
    def prepare(cls, setup: Setup) -> Self:
        return cls(probe_layers(setup), setup.facts.width, setup.options.probe_at)

    @property
    def cost(self) -> PassCost:
        return PassCost(
            rereads=True,
            after_answer=0 if self.place == "prompt" else 1,
            rows=len(self.layers),
            bytes=len(self.layers) * self.width * BYTES_OF_A_NUMBER,
        )

    def run(self, reader: Reader, answers: Sequence[Answer]) -> PassResult:
        states = reader.states([self._span(answer) for answer in answers], self.layers)
        columns = {
            "example_id": np.repeat([answer.example_id for answer in answers], len(self.layers)),
            "layer": np.tile(self.layers, len(answers)),
            "state": column_of(states.reshape(-1, states.shape[-1])),
        }
        return PassResult({"states": pa.table(columns, STATES)})

    def _span(self, answer: Answer) -> Span:
        """An answer's token is read one step after it was chosen, when it is the model's input."""
        if self.place == "prompt":
            return Span(answer.encoded.question_ids)
        if self.place == "mean":
            n_before = len(answer.encoded.prompt_ids) + len(answer.thought_ids)
            return Span(answer.sequence, len(answer.sequence) - n_before)
        return Span(answer.sequence)


@dataclass(frozen=True)
class SentenceStates(SentencePass):
    option = "probe"

    layers: Sequence[int]
    width: int

    @classmethod
    def wanted(cls, setup: Setup) -> bool:
        return super().wanted(setup) and setup.by_sentence

    @classmethod
    def prepare(cls, setup: Setup) -> Self:
        return cls(probe_layers(setup), setup.facts.width, rule=setup.sentence_rule)

    @property
    def cost(self) -> PassCost:
        size = len(self.layers) * self.width * BYTES_OF_A_NUMBER
        return PassCost(rereads=True, after_answer=1, sentence_bytes=size)

    def run(self, reader: Reader, answers: Sequence[Answer]) -> PassResult:
        example_ids, numbers, spans = [], [], []
        for answer in answers:
            before, token_ids = answer.with_context.prompt_ids, answer.trace.token_ids
            for number, sentence in enumerate(self.sentences_of(reader, answer)):
                example_ids.append(answer.example_id)
                numbers.append(number)
                so_far = token_ids[: sentence.first_position + sentence.n_tokens]
                spans.append(Span((*before, *so_far), sentence.n_tokens))
        states = reader.states(spans, self.layers)  # (sentence, layer, width)
        columns = {
            "example_id": np.repeat(example_ids, len(self.layers)),
            "sentence": np.repeat(numbers, len(self.layers)),
            "layer": np.tile(self.layers, len(states)),
            "state": column_of(states.reshape(-1, states.shape[-1])),
        }
        return PassResult({"sentence_states": pa.table(columns, SENTENCE_STATES)})
