"""The sentences of long answers, each with its label, its claim and its evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from reslens.storage.records import SENTENCES, table_of
from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.reader import Reader
from reslens.tasks.models.entailment import entailment_bytes, locate_entailment_model
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.passes.claim_support import (
    SplitAnswer,
    Support,
    support_of,
    whole_sentence_support,
)
from reslens.tasks.passes.further_pass import Pass, PassResult, Setup
from reslens.tasks.prompts.encoded import PassCost
from reslens.tasks.sentences.alignment import SENTENCE_RULE, Sentence, sentences_with_tokens
from reslens.tasks.sentences.splitting import TextSpan


@dataclass(frozen=True)
class SentencePass(Pass):
    """One that works sentence by sentence."""

    rule: int = field(default=SENTENCE_RULE, kw_only=True)

    @classmethod
    def prepare(cls, setup: Setup) -> Self:
        return cls(rule=setup.sentence_rule)

    def sentences_of(self, reader: Reader, answer: Answer) -> list[Sentence]:
        return sentences_with_tokens(reader.pieces(answer.trace.token_ids), answer.text, self.rule)


@dataclass(frozen=True)
class Sentences(SentencePass):
    """With a context and `--entailment-model`, it also judges them."""

    has_contexts: bool
    model: ModelFiles | None

    @classmethod
    def wanted(cls, setup: Setup) -> bool:
        return setup.by_sentence

    @classmethod
    def prepare(cls, setup: Setup) -> Self:
        options, model = setup.options, None
        if setup.has_contexts and options.entailment_model:
            model = locate_entailment_model(options.entailment_model, options.trust_remote_code)
        return cls(setup.has_contexts, model, rule=setup.sentence_rule)

    @property
    def cost(self) -> PassCost:
        return PassCost(windows_context=self.model is not None and self.rule > 1)

    @property
    def model_bytes(self) -> int:
        return entailment_bytes(self.model) if self.model else 0

    @property
    def identities(self) -> Mapping[str, Any]:
        return {"entailment_model": self.model.revision} if self.model else {}

    @property
    def rule_versions(self) -> dict[str, int]:
        return super().rule_versions | {"sentences": self.rule}

    def run(self, reader: Reader, answers: Sequence[Answer]) -> PassResult:
        rows, split_answers = [], []
        for answer in answers:
            example, sentences = answer.encoded.example, self.sentences_of(reader, answer)
            rows += [_row(answer, number, one) for number, one in enumerate(sentences)]
            spans = [TextSpan(one.start_char, one.end_char) for one in sentences]
            context = example.context or ""
            split_answers.append(SplitAnswer(answer.text, spans, context, example.prompt))
        if not self.has_contexts:
            return PassResult({"sentences": table_of(SENTENCES, rows)})
        supports = self._supports(reader, split_answers)
        rows = [row | support.columns for row, support in zip(rows, supports, strict=True)]
        return PassResult({"sentences": table_of(SENTENCES, rows)})

    def _supports(self, reader: Reader, answers: Sequence[SplitAnswer]) -> list[Support]:
        model = reader.entailment_model(self.model) if self.model else None
        return (support_of if self.rule > 1 else whole_sentence_support)(answers, model)


def _row(answer: Answer, number: int, sentence: Sentence) -> dict[str, Any]:
    start, end = sentence.start_char, sentence.end_char
    row = {"example_id": answer.example_id, "sentence": number, "text": answer.text[start:end]}
    if answer.wrong_spans is not None:
        row["correct"] = not any(first < end and last > start for first, last in answer.wrong_spans)
    return row | sentence._asdict()
