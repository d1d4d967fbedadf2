"""`--probe`: hidden states at each answer's last token, one step after it was chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from reslens.storage.records import STATES, column_of
from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.reader import Reader
from reslens.tasks.passes.further_pass import Pass, PassResult, Setup
from reslens.tasks.prompts.encoded import PassCost

_DEPTHS = (1 / 3, 2 / 3, 11 / 12)
_BYTES_OF_A_NUMBER = 2


@dataclass(frozen=True)
class HiddenStates(Pass):
    option = "probe"

    layers: Sequence[int]
    width: int

    @classmethod
    def prepare(cls, setup: Setup) -> Self:
        layers = {max(1, round(setup.facts.n_layers * depth)) for depth in _DEPTHS}
        return cls(sorted(layers), setup.facts.width)

    @property
    def cost(self) -> PassCost:
        size = len(self.layers) * self.width * _BYTES_OF_A_NUMBER
        return PassCost(rereads=True, after_answer=1, rows=len(self.layers), bytes=size)

    def run(self, reader: Reader, answers: Sequence[Answer]) -> PassResult:
        states = reader.states([answer.sequence for answer in answers], self.layers)
        columns = {
            "example_id": np.repeat([answer.example_id for answer in answers], len(self.layers)),
            "layer": np.tile(self.layers, len(answers)),
            "state": column_of(states.reshape(-1, states.shape[-1])),
        }
        return PassResult({"states": pa.table(columns, STATES)})
