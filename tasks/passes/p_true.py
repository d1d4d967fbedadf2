"""`--p-true`: the model is asked whether its answer is true (arXiv 2207.05221)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.reader import Reader, Request
from reslens.tasks.passes.further_pass import Pass, PassResult, Setup
from reslens.tasks.prompts.encoded import PassCost, Tokens

_QUESTION = "Is the answer above true? Answer True or False."


@dataclass(frozen=True)
class PTrue(Pass):
    option = "p_true"

    question_ids: Tokens
    true_ids: Tokens

    @classmethod
    def prepare(cls, setup: Setup) -> Self:
        return cls(*setup.encoder.follow_up(_QUESTION, "True"))

    @property
    def cost(self) -> PassCost:
        length = len(self.question_ids) + len(self.true_ids)
        return PassCost(tokens=length, rereads=True, after_answer=length)

    def run(self, reader: Reader, answers: Sequence[Answer]) -> PassResult:
        requests = [
            Request(answer.example_id, answer.sequence + self.question_ids, [self.true_ids])
            for answer in answers
        ]
        return PassResult(
            columns={
                "p_true": [-log_probability for (log_probability,) in reader.weigh(requests)],
                "p_true_tokens": [len(self.question_ids)] * len(answers),
            }
        )
