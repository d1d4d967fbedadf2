"""`--entailment-model` with a context: whether the context entails each sentence."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.reader import Reader
from reslens.tasks.models.entailment import TextPair, entailment_bytes, locate_entailment_model
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.passes.further_pass import Pass, PassResult, Setup
from reslens.tasks.passes.sentences import sentences_of
from reslens.tasks.sentences.evidence import ContextParts

_TRUNCATED = (
    "{count:,} sentences were longer, with their part of the context, than --entailment-model "
    "reads, and were cut short"
)


@dataclass(frozen=True)
class Entailment(Pass):
    option = "entailment_model"

    model: ModelFiles

    @classmethod
    def wanted(cls, setup: Setup) -> bool:
        return super().wanted(setup) and setup.has_contexts and setup.by_sentence

    @classmethod
    def prepare(cls, setup: Setup) -> Self:
        options = setup.options
        return cls(
            locate_entailment_model(str(options.entailment_model), options.trust_remote_code)
        )

    @property
    def model_bytes(self) -> int:
        return entailment_bytes(self.model)

    @property
    def identities(self) -> Mapping[str, Any]:
        return {"entailment_model": self.model.revision}

    def run(self, reader: Reader, answers: Sequence[Answer]) -> PassResult:
        parts_of = lru_cache(1)(ContextParts)  # a context's answers come together
        pairs = []
        for answer in answers:
            parts = parts_of(answer.encoded.example.context or "")
            for sentence in sentences_of(reader, answer):
                claim = answer.text[sentence.start_char : sentence.end_char]
                pairs.append(TextPair(parts.premise(claim), claim))
        results = reader.entails(self.model, pairs)
        return PassResult(
            sentence_columns={"non_entailment": [1 - result.probability for result in results]},
            warnings=Counter({_TRUNCATED: sum(result.truncated for result in results)}),
        )
