"""`--rauq`: recurrent attention-based uncertainty (arXiv 2505.20045), as in LM-Polygraph."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.reader import Reader
from reslens.tasks.passes.further_pass import Pass, PassResult, Setup
from reslens.tasks.prompts.encoded import PassCost

_UNREADABLE = (
    "this model's attention cannot be read, as it has neither torch's fused attention nor a "
    "softmax over its tokens, so {count:,} answers of several tokens have no RAUQ score"
)


@dataclass(frozen=True)
class Rauq(Pass):
    option = "rauq"

    alpha: float  # the weight of a token's own probability, against the confidence before it
    rereads: bool  # a single token's score needs no attention

    @classmethod
    def prepare(cls, setup: Setup) -> Self:
        return cls(0.5 if setup.options.chat else 0.2, setup.method.whole_answers)

    @property
    def cost(self) -> PassCost:
        return PassCost(rereads=self.rereads)

    def run(self, reader: Reader, answers: Sequence[Answer]) -> PassResult:
        scores: dict[int, float | None] = {}
        longer, requests = [], []
        for answer in answers:
            *before_last, _ = answer.trace.token_ids
            if before_last:  # a token attends to the one before it from that one's position
                longer.append(answer)
                requests.append(answer.with_context._replace(continuations=[tuple(before_last)]))
            else:
                scores[answer.example_id] = 1 + float(answer.trace.cross_entropy[0])
        warnings: Counter[str] = Counter()
        for answer, shares in zip(longer, reader.own_attention(requests), strict=True):
            if shares.size:
                scores[answer.example_id] = self._score(answer.trace.cross_entropy, shares)
            else:
                warnings[_UNREADABLE] += 1
        column = [scores.get(answer.example_id) for answer in answers]
        return PassResult(columns={"rauq": column}, warnings=warnings)

    def _score(self, cross_entropy: NDArray[np.float32], shares: NDArray[np.float32]) -> float:
        """`shares` are (token, layer, head), for each token but the first."""
        n_layers = shares.shape[1]
        middle = shares[:, n_layers // 3 : math.ceil(n_layers * 2 / 3) + 1].astype(np.float64)
        heads = middle.mean(0).argmax(1)
        with np.errstate(divide="ignore"):
            log_carried = np.log((1 - self.alpha) * middle[:, range(len(heads)), heads])
        log_own = math.log(self.alpha) - cross_entropy.astype(np.float64)
        log_confidences = [np.full(len(heads), -float(cross_entropy[0]))]  # each (layer,)
        for own, carried in zip(log_own[1:], log_carried, strict=True):
            log_confidences.append(np.logaddexp(own, carried + log_confidences[-1]))
        return float(1 - np.mean(log_confidences, axis=0).min())
