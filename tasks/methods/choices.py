"""Multiple choice: the question is read once, and the choice that scores highest is the answer."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from reslens.core.errors import InputError
from reslens.core.options import Options
from reslens.tasks.data.example import Example
from reslens.tasks.methods.answer import Answer, WeighedChoice
from reslens.tasks.methods.method import Method, request_for
from reslens.tasks.methods.reader import Completion, Reader, Request, Selection
from reslens.tasks.prompts.encoded import Encoded


class MultipleChoice(Method):
    name = "choices"
    description = (
        "The model scored every choice, and the highest is its answer. The layers are read at "
        "every token of that choice, and an answer's score is the mean over them."
    )
    refuses: ClassVar[tuple[str, ...]] = (
        "extract",
        "grader",
        "thinking",
        "single_token",
        "entailment_model",
    )

    @classmethod
    def wanted(cls, options: Options, has_responses: bool) -> bool:
        return options.choices_column is not None

    @classmethod
    def defaults(cls, options: Options, context_length: int | None) -> dict[str, Any]:
        if options.match not in (None, "exact"):
            raise InputError("--match grades replies; among choices the expected one is correct")
        return super().defaults(options, context_length)

    @property
    def rules_name(self) -> str:
        return self.name

    def continuations(self, example: Example) -> list[str]:
        return list(example.choices) or [""]

    def answer(self, reader: Reader, examples: Sequence[Encoded]) -> list[Answer]:
        requests = [_request(encoded) for encoded in examples]
        selections = reader.select(requests, [self._lengths(encoded) for encoded in examples])
        return [
            _answer(encoded, selection)
            for encoded, selection in zip(examples, selections, strict=True)
            if all(map(math.isfinite, selection.log_probabilities))
        ]

    def draw(self, reader: Reader, answers: Sequence[Answer]) -> Sequence[Sequence[Completion]]:
        return [self._draw_choices(answer) for answer in answers]

    def _draw_choices(self, answer: Answer) -> list[Completion]:
        """By the scores that pick among them, with the Gumbel-max trick."""
        encoded, settings = answer.encoded, self.settings
        log_probabilities = [choice.log_probability for choice in answer.choices]
        scores = np.divide(log_probabilities, self._lengths(encoded)) / settings.sample_temperature
        generator = np.random.default_rng(answer.example_id)
        noise = generator.gumbel(size=(settings.samples, len(scores)))
        return [
            Completion(
                encoded.continuation_ids[drawn],
                encoded.example.choices[drawn],
                cross_entropy=-log_probabilities[drawn],
            )
            for drawn in (scores + noise).argmax(axis=1)
        ]

    def _lengths(self, encoded: Encoded) -> list[int]:
        """What each choice's log-probability is divided by."""
        match self.settings.choice_score:
            case "per-character":
                return [len(choice) for choice in encoded.example.choices]
            case "per-token":
                return [len(token_ids) for token_ids in encoded.continuation_ids]
            case "sum":
                return [1] * len(encoded.continuation_ids)


def _single_tokens(encoded: Encoded) -> list[int]:
    """Each choice's token, if none has more than one, as where the choices are letters."""
    if any(len(token_ids) > 1 for token_ids in encoded.continuation_ids):
        return []
    return [token_ids[0] for token_ids in encoded.continuation_ids]


def _request(encoded: Encoded) -> Request:
    request = request_for(encoded, encoded.continuation_ids)
    return request._replace(tracked_ids=[*request.tracked_ids, *_single_tokens(encoded)])


def _answer(encoded: Encoded, selection: Selection) -> Answer:
    trace, tokens = selection.trace, _single_tokens(encoded)
    choices = []
    for index, log_probability in enumerate(selection.log_probabilities):
        by_layer = np.exp(-trace.tracked[tokens[index]].cross_entropy).tolist() if tokens else None
        choices.append(WeighedChoice(log_probability, index == selection.winner, by_layer))
    return Answer(encoded, trace, encoded.example.choices[selection.winner], choices=choices)
