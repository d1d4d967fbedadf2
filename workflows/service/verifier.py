"""Checking answers with a detector, in this process: what `verify` and `serve` run on."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from reslens.core.errors import InputError
from reslens.core.option_parsing import parse_options, taking
from reslens.core.options import VERIFIER_OPTIONS, Options
from reslens.tasks.data.contexts import context_text
from reslens.tasks.data.example import Example
from reslens.tasks.data.values import CellError, tidy
from reslens.tasks.detector.detector import READY_DETECTOR, Detector, DetectorLike
from reslens.tasks.sentences.claims import Status, status_of
from reslens.workflows.job.job_data import given_data
from reslens.workflows.job.option_defaults import with_options_of
from reslens.workflows.service.answer_rows import ClaimRows, ModelRows, other_columns

Row = Mapping[str, Any]  # `response`, `context`, `question`, and any column that a template names


@dataclass(frozen=True)
class CheckedSentence:
    start: int  # in the response, in code points
    end: int
    text: str
    error_probability: float
    flagged: bool | None  # None if the detector has no threshold
    evidence: str | None  # the part of the context that bears most on it
    evidence_start: int | None = None  # in the context as one text, in code points
    evidence_end: int | None = None
    status: Status | None = None  # None without a context, or for a claim without a flag
    claim: str | None = None  # what was judged: without markup, and empty if it claims nothing


@dataclass(frozen=True)
class Verification:
    error_probability: float  # that some part of the answer is wrong
    flagged: bool | None
    sentences: list[CheckedSentence]  # empty if the detector scores only whole answers
    thinking: str | None = None  # a thought that opens the response, which is not checked


class Verifier:
    """Checks answers with a detector, and loads the model that the detector names.

    The default is the ready detector, for English answers that should rest on a context.
    """

    @taking(VERIFIER_OPTIONS)
    def __init__(self, detector: DetectorLike = None, **options: Any) -> None:
        self.detector = load_detector(detector)
        chosen = verifying_options(self.detector, parse_options(VERIFIER_OPTIONS, **options))
        reads_model = self.detector.reads_model
        self._rows_of = ModelRows(self.detector, chosen) if reads_model else ClaimRows(chosen)

    def verify(
        self, /, response: str, context: Any = None, question: str | None = None, **columns: Any
    ) -> Verification:
        """`context` is a text, a list of passages or an object.

        `columns` fill a template that names other columns than the question and the context.
        """
        row = columns | {"response": response, "context": context, "question": question}
        (outcome,) = self.outcomes([row])
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def verify_many(self, rows: Iterable[Row]) -> list[Verification]:
        """For dicts with `verify`'s arguments. Answers that share a context read it once."""
        verifications = []
        for number, outcome in enumerate(self.outcomes(list(rows))):
            if isinstance(outcome, InputError):
                raise InputError(f"row {number}: {outcome}")
            verifications.append(outcome)
        return verifications

    def outcomes(self, rows: Sequence[Row]) -> list[Verification | InputError]:
        """As `verify_many`, but a row that cannot be checked gets its error in its place."""
        outcomes: dict[int, Verification | InputError] = {}
        examples: dict[int, Example] = {}
        for number, row in enumerate(rows):
            try:
                examples[number] = example_to_verify(self.detector, row)
            except InputError as error:
                outcomes[number] = error
        if examples:
            outcomes.update(zip(examples, self._check(list(examples.values())), strict=True))
        return [outcomes[number] for number in range(len(rows))]

    def _check(self, examples: Sequence[Example]) -> list[Verification | InputError]:
        rows = self._rows_of(examples)
        detections = self.detector.detect(rows)
        outcomes: dict[int, Verification | InputError] = {
            skipped["example_id"]: InputError(skipped["reason"])
            for skipped in rows.skipped.to_pylist()
        }
        answers = rows.predictions.select(["example_id", "emitted", "thinking"]).to_pylist()
        by_id = {answer["example_id"]: answer for answer in answers}
        sentences = _sentences_by_answer(rows.sentences, detections.sentences)
        for detection in detections.answers.to_pylist():
            answer = by_id[example_id := detection["example_id"]]
            n_before = examples[example_id].offset_of(answer["emitted"])
            checked = [_checked(sentence, n_before) for sentence in sentences[example_id]]
            outcomes[example_id] = Verification(
                detection["error_probability"], detection["flagged"], checked, answer["thinking"]
            )
        return [outcomes[example_id] for example_id in range(len(examples))]


def _sentences_by_answer(sentences: pa.Table, detections: pa.Table) -> dict[int, list[Row]]:
    stored = {(row["example_id"], row["sentence"]): row for row in sentences.to_pylist()}
    by_answer = defaultdict(list)
    for row in detections.to_pylist():
        by_answer[row["example_id"]].append(stored[row["example_id"], row["sentence"]] | row)
    return by_answer


def _checked(sentence: Row, n_before: int) -> CheckedSentence:
    """`n_before` characters of the response come before its answer."""
    return CheckedSentence(
        start=n_before + sentence["start_char"],
        end=n_before + sentence["end_char"],
        text=sentence["text"],
        error_probability=sentence["error_probability"],
        flagged=sentence["flagged"],
        evidence=sentence["evidence"],
        evidence_start=sentence["evidence_start_char"],
        evidence_end=sentence["evidence_end_char"],
        status=status_of(sentence["claim"], sentence["contradiction"], sentence["flagged"]),
        claim=sentence["claim"],
    )


def load_detector(detector: DetectorLike) -> Detector:
    if isinstance(detector, Detector):
        return detector
    return Detector.load(READY_DETECTOR if detector is None else detector)


def verifying_options(detector: Detector, given: Options) -> Options:
    return replace(
        with_options_of(detector, given),
        unlabelled=True,
        response_column="response",
        context_column="context" if detector.needs_context else None,
    )


def example_to_verify(detector: Detector, row: Row) -> Example:
    """Read as a data set's row is. It needs no model, so that bad input is refused at once."""
    if not isinstance(row, Mapping):
        raise InputError("give a dict with a response, a context and a question")
    response, context, question = row.get("response"), row.get("context"), row.get("question")
    if not isinstance(response, str) or not response.strip():
        raise InputError("the response must be a text that is not empty")
    if not isinstance(question, str | None):
        raise InputError("the question must be a text")
    if detector.needs_context and context is None:
        raise InputError("the detector checks an answer against its context; give one")
    if not detector.needs_context and context:
        raise InputError("the detector was fitted to answers without a context; give none")
    columns = other_columns(detector)
    if missing := [name for name in columns if name not in row]:
        raise InputError(f"the detector's template needs {missing[0]!r}")
    try:
        extra = {name: tidy(row[name]) for name in columns}
        example = Example(
            example_id=0,
            prompt=tidy(question) or "",
            response=response,
            context=(context_text(context) or "") if detector.needs_context else None,
            extra=json.dumps(extra, ensure_ascii=False),
        )
    except CellError as error:
        raise InputError(str(error)) from None
    given_data([example])  # refuses what is no valid Unicode
    return example
