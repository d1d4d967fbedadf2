"""How an answer uses its context: a second reading without it, and the attention that it gets."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from reslens.storage.records import SENTENCE_ATTENTION, column_of
from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.reader import Reader
from reslens.tasks.passes.further_pass import Pass, PassResult, Setup
from reslens.tasks.passes.sentences import SentencePass
from reslens.tasks.prompts.encoded import PassCost

_UNREADABLE = (
    "this model's attention cannot be read, as it has neither torch's fused attention nor a "
    "softmax over its tokens, so {count:,} answers have no signal from attention"
)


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


class Attention(SentencePass):
    @classmethod
    def wanted(cls, setup: Setup) -> bool:
        return setup.has_contexts and setup.by_sentence

    @property
    def cost(self) -> PassCost:
        return PassCost(after_answer=1)

    def run(self, reader: Reader, answers: Sequence[Answer]) -> PassResult:
        by_token = reader.attention([answer.with_context for answer in answers])
        if by_token[0].size == 0:
            return PassResult(warnings=Counter({_UNREADABLE: len(answers)}))
        example_ids, numbers, means = [], [], []
        for answer, shares in zip(answers, by_token, strict=True):
            for number, sentence in enumerate(self.sentences_of(reader, answer)):
                example_ids.append(answer.example_id)
                numbers.append(number)
                means.append(shares[sentence.first_position :][: sentence.n_tokens].mean(0))
        columns = [example_ids, numbers, column_of(np.array(means, np.float16))]
        return PassResult({"sentence_attention": pa.table(columns, schema=SENTENCE_ATTENTION)})
