"""`--probe` on long answers: the mean hidden state of each sentence's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from reslens.storage.records import SENTENCE_STATES, column_of
from reslens.tasks.forward.spans import Span
from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.reader import Reader
from reslens.tasks.passes.further_pass import Pass, PassResult, Setup
from reslens.tasks.passes.sentences import sentences_of
from reslens.tasks.passes.states import BYTES_OF_A_NUMBER, probe_layers
from reslens.tasks.prompts.encoded import PassCost


@dataclass(frozen=True)
class SentenceStates(Pass):
    option = "probe"

    layers: Sequence[int]
    width: int

    @classmethod
    def wanted(cls, setup: Setup) -> bool:
        return super().wanted(setup) and setup.by_sentence

    @classmethod
    def prepare(cls, setup: Setup) -> Self:
        return cls(probe_layers(setup), setup.facts.width)

    @property
    def cost(self) -> PassCost:
        size = len(self.layers) * self.width * BYTES_OF_A_NUMBER
        return PassCost(rereads=True, after_answer=1, sentence_bytes=size)

    def run(self, reader: Reader, answers: Sequence[Answer]) -> PassResult:
        example_ids, numbers, spans = [], [], []
        for answer in answers:
            before, token_ids = answer.with_context.prompt_ids, answer.trace.token_ids
            for number, sentence in enumerate(sentences_of(reader, answer)):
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
