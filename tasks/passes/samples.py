"""`--samples`: more answers to the same question, in clusters of one meaning (arXiv 2302.09664)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from reslens.storage.records import SAMPLES, table_of
from reslens.tasks.grading.meaning import Meaning, meanings_by_key
from reslens.tasks.methods.answer import Answer
from reslens.tasks.methods.method import Method
from reslens.tasks.methods.reader import Reader
from reslens.tasks.models.entailment import TextPair, entailment_bytes, locate_entailment_model
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.passes.further_pass import Pass, PassResult, Setup
from reslens.tasks.prompts.encoded import PassCost

# Of the rule that clusters samples which need not be equal texts to mean the same.
CLUSTERING_VERSION = {"sample_clusters": 2}
_QUESTION_CHARACTERS = 400  # from its end; an entailment model reads a few hundred tokens
_BYTES_OF_A_ROW, _BYTES_OF_A_TOKEN = 20, 4
_LEFT_OUT = (
    "{count:,} samples are left out: they were cut off while thinking, or hold no text that the "
    "model can read"
)


@dataclass(frozen=True)
class Samples(Pass):
    option = "samples"

    method: Method  # it knows how to draw them
    entailment_model: ModelFiles | None  # without one, the rules of --match tell their meaning

    @classmethod
    def prepare(cls, setup: Setup) -> Self:
        options = setup.options
        if options.entailment_model is None:
            return cls(setup.method, None)
        files = locate_entailment_model(options.entailment_model, options.trust_remote_code)
        return cls(setup.method, files)

    @property
    def cost(self) -> PassCost:
        count, length = self.method.decoding.samples, self.method.decoding.planned_tokens
        size = count * (_BYTES_OF_A_ROW + length * _BYTES_OF_A_TOKEN)
        room = 0 if self.method.from_server else length  # a server's sample has its own length
        return PassCost(tokens=count * length, after_prompt=room, rows=count, bytes=size)

    @property
    def model_bytes(self) -> int:
        return entailment_bytes(self.entailment_model) if self.entailment_model else 0

    @property
    def identities(self) -> Mapping[str, Any]:
        return {"entailment_model": self.entailment_model.revision} if self.entailment_model else {}

    @property
    def rule_versions(self) -> dict[str, int]:
        if self.method.settings.match == "exact" and not self.entailment_model:
            return super().rule_versions
        return super().rule_versions | CLUSTERING_VERSION

    def run(self, reader: Reader, answers: Sequence[Answer]) -> PassResult:
        rows = []
        warnings: Counter[str] = Counter()
        for answer, drawn in zip(answers, self.method.draw(reader, answers), strict=True):
            samples = {number: sample for number, sample in enumerate(drawn) if sample.token_ids}
            warnings[_LEFT_OUT] += len(drawn) - len(samples)
            answer_text = answer.unforced_text or answer.text
            texts = [sample.text for sample in samples.values()]
            if self.entailment_model:
                judge = _Entailment(reader, self.entailment_model, answer.encoded.example.prompt)
                meanings = judge.meanings(answer_text, texts)
            else:
                meanings = self.method.rules.meanings(answer_text, texts)
            for (number, sample), meaning in zip(samples.items(), meanings, strict=True):
                rows.append(
                    {
                        "example_id": answer.example_id,
                        "sample": number,
                        "text": sample.text,
                        "sequence_cross_entropy": sample.cross_entropy,
                        "n_tokens": len(sample.token_ids),
                        **meaning._asdict(),
                    }
                )
        return PassResult({"samples": table_of(SAMPLES, rows)}, warnings=warnings)


class _Entailment:
    """Two answers to one question mean the same if, after that question, each entails the other."""

    def __init__(self, reader: Reader, model: ModelFiles, question: str) -> None:
        self._reader, self._model = reader, model
        self._lead = question[-_QUESTION_CHARACTERS:]

    def meanings(self, answer: str, samples: Sequence[str]) -> list[Meaning]:
        """Entailment is not transitive, so the texts are clustered in an order of their own.

        Each round takes the first text that is left, with all that mean the same as it.
        """
        answer, texts = answer.strip(), [sample.strip() for sample in samples]
        left = sorted(set(texts) - {answer})
        representative_of: dict[str, str] = {}
        similarity = {answer: 1.0}
        left.insert(0, answer)
        while left:
            representative, *others = left
            representative_of[representative] = representative
            for other, (same, probability) in zip(
                others, self._compare(representative, others), strict=True
            ):
                similarity.setdefault(other, probability)  # the first round is the answer's
                if same:
                    representative_of[other] = representative
            left = [text for text in others if text not in representative_of]
        meanings = meanings_by_key(answer, [representative_of[text] for text in texts])
        return [
            meaning._replace(similarity=similarity[text])
            for text, meaning in zip(texts, meanings, strict=True)
        ]

    def _compare(self, text: str, others: Sequence[str]) -> list[tuple[bool, float]]:
        """Whether each means the same as `text`, and the mean probability of the two ways."""
        forth = [TextPair(f"{self._lead} {text}", f"{self._lead} {other}") for other in others]
        back = [TextPair(pair.hypothesis, pair.premise) for pair in forth]
        results = self._reader.entailment_model(self._model)(forth + back)
        compared = []
        for one_way, other_way in zip(results[: len(forth)], results[len(forth) :], strict=True):
            probability = (one_way.probability + other_way.probability) / 2
            compared.append((one_way.holds and other_way.holds, probability))
        return compared
