"""Multiple choice: the question is read once, and the choice that scores highest is the answer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from reslens.core.errors import InputError
from reslens.core.options import Options
from reslens.storage.records import CHOICES, table_of
from reslens.tasks.methods.method import Answer, Example, Method

if TYPE_CHECKING:
    from reslens.tasks.lens.reading import Reading
    from reslens.tasks.methods.reader import Reader


@dataclass(eq=False)
class _Choice(Answer):
    chosen: int = 0
    log_probabilities: list[float] = field(default_factory=list)

    @property
    def letters(self) -> list[int]:
        """Each choice's token, if none has more than one."""
        ids = self.example["continuation_ids"]
        return [own[0] for own in ids] if all(len(own) == 1 for own in ids) else []

    @property
    def tracked(self) -> list[int]:
        return [*super().tracked, *self.letters]


class Choices(Method):
    name = "choices"
    description = (
        "The model scored every choice, and the highest is its answer. The layers are read at "
        "every token of that choice, and an answer's score is the mean over them."
    )
    refuses: ClassVar[tuple[str, ...]] = ("extract", "thinking", "single_token", "entailment_model")

    @classmethod
    def wanted(cls, options: Options) -> bool:
        return options.choices_column is not None

    @classmethod
    def settle(cls, options: Options, context_length: int | None = None) -> Options:
        if options.match not in (None, "exact"):
            raise InputError("--match grades replies; among choices the expected one is correct")
        return super().settle(options)

    @property
    def grading(self) -> str | None:
        return self.name if self.needs_answers else None

    def continuations(self, example: Mapping[str, Any]) -> list[str]:
        return example["choices"] or [""]

    def read(self, reader: "Reader", examples: list[Example]) -> list[Answer]:
        answers: list[Answer] = []
        asked = [(example["context"], example["continuation_ids"]) for example in examples]
        for example, (sums, vectors) in zip(examples, reader.weigh(asked), strict=True):
            if not all(map(math.isfinite, sums)):
                continue
            at = int(np.argmax(self._scores(example, sums)))
            tokens, text = example["continuation_ids"][at], example["choices"][at]
            answers.append(answer := _Choice(example, tokens, text, chosen=at))
            answer.log_probabilities = sums
            for position, own in enumerate(vectors[at]):
                reader.add(answer, position, own.clone())  # a view would keep every choice's
        return answers

    def draw(self, reader: "Reader", answers: list[Answer]) -> None:
        """Each sample is a choice, drawn by the scores that pick among them."""
        for answer in (answer for answer in answers if isinstance(answer, _Choice)):
            example, sums = answer.example, answer.log_probabilities
            noise = np.random.default_rng(example["example_id"]).gumbel
            scores = np.array(self._scores(example, sums)) / self.settings.sample_temperature
            for at in (scores + noise(size=(self.settings.samples, len(sums)))).argmax(1):
                drawn = Answer(example, example["continuation_ids"][at], example["choices"][at])
                answer.samples.append(replace(drawn, surprise=-sums[at]))

    def tables(self, answers: list[Answer], reading: "Reading") -> dict[str, pa.Table]:
        rows = []
        for answer in (answer for answer in answers if isinstance(answer, _Choice)):
            example, expected = answer.example, answer.example["expected_choice"]
            places = [answer.row(0, letter) for letter in answer.letters]
            by_layer = (-reading.expected_cross_entropy[places]).exp().tolist()
            rows += [
                {
                    "example_id": example["example_id"],
                    "choice": at,
                    "text": text,
                    "log_probability": answer.log_probabilities[at],
                    "n_tokens": len(example["continuation_ids"][at]),
                    "chosen": at == answer.chosen,
                    "expected": None if expected is None else at == expected,
                    "layer_probabilities": by_layer[at] if by_layer else None,
                }
                for at, text in enumerate(example["choices"])
            ]
        return {"choices": table_of(CHOICES, rows)}

    def _scores(self, example: Example, sums: list[float]) -> list[float]:
        lengths = {
            "sum": [1] * len(sums),
            "per-character": [len(choice) for choice in example["choices"]],
            "per-token": [len(ids) for ids in example["continuation_ids"]],
        }[self.settings.choice_score]
        return [total / length for total, length in zip(sums, lengths, strict=True)]
