"""Each answer is read once more without its context, to see which tokens the context supports."""

from collections.abc import Sequence

import numpy as np

from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.reader import Reader
from reslens.tasks.passes.further_pass import Pass, PassResult, Setup
from reslens.tasks.prompts.encoded import PassCost


class WithoutContext(Pass):
    @classmethod
    def wanted(cls, setup: Setup) -> bool:
        return setup.has_contexts

    @property
    def cost(self) -> PassCost:
        return PassCost(rereads_answer=True, after_answer=1)

    def run(self, reader: Reader, answers: Sequence[Answer]) -> PassResult:
        contrasts = reader.contrast(
            [answer.with_context for answer in answers],
            [answer.without_context for answer in answers],
        )
        cross_entropies, divergences = zip(*contrasts, strict=True)
        return PassResult(
            token_columns={
                "cross_entropy_without_context": np.concatenate(cross_entropies),
                "context_kl": np.concatenate(divergences),
            }
        )
