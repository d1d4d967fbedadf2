"""Checking answers with a detector, in this process: what `verify` and `serve` run on."""

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from reslens.core.errors import InputError
from reslens.core.option_parsing import parse_options, taking
from reslens.core.options import VERIFIER_OPTIONS, Options
from reslens.storage.records import Rows
from reslens.tasks.data.contexts import context_text
from reslens.tasks.data.example import Example
from reslens.tasks.data.values import CellError, tidy
from reslens.tasks.detector.detector import READY_DETECTOR, Detector, DetectorLike
from reslens.tasks.models.model_files import locate_model
from reslens.tasks.prompts.template import Template
from reslens.workflows.job.in_process import InProcess
from reslens.workflows.job.job import Data
from reslens.workflows.job.job_data import given_data
from reslens.workflows.job.option_defaults import with_options_of
from reslens.workflows.job.preparation import detector_for

_BATCH_TOKENS = 8192

Row = Mapping[str, Any]  # `response`, `context`, `question`, and any column that a template names


@dataclass(frozen=True)
class CheckedSentence:
    start: int  # in the response, in code points
    end: int
    text: str
    error_probability: float
    flagged: bool | None  # None if the detector has no threshold
    evidence: str | None  # the part of the context that shares most of its words


@dataclass(frozen=True)
class Verification:
    error_probability: float  # that some part of the answer is wrong
    flagged: bool | None
    sentences: list[CheckedSentence]  # empty if the detector scores only whole answers


class Verifier:
    """Checks answers with a detector, and loads the model that the detector names.

    The default is the ready detector, for English answers that should rest on a context.
    """

    @taking(VERIFIER_OPTIONS)
    def __init__(self, detector: DetectorLike = None, **options: Any) -> None:
        fitted = load_detector(detector)
        chosen = verifying_options(fitted, parse_options(VERIFIER_OPTIONS, **options))
        files = locate_model(fitted.model, chosen.revision, chosen.trust_remote_code)
        self._executor = InProcess.load(files, chosen)
        self._job = self._executor.job("score", _outline(fitted), chosen)
        self.detector = detector_for(self._job, fitted, warnings.warn) or fitted

    def verify(
        self, response: str, context: Any = None, question: str | None = None, **columns: Any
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
        data = replace(self._job.data, table=given_data(examples).table)
        rows = self._executor.collect(replace(self._job, data=data), warnings.warn)
        outcomes: dict[int, Verification | InputError] = {}
        for skipped in rows.skipped.to_pylist():
            outcomes[skipped["example_id"]] = InputError(skipped["reason"])
        if len(rows.predictions):
            outcomes |= self._verifications(rows, examples)
        return [outcomes[example_id] for example_id in range(len(examples))]

    def _verifications(self, rows: Rows, examples: Sequence[Example]) -> dict[int, Verification]:
        detections = self.detector.detect(rows)
        verifications = {
            answer["example_id"]: Verification(answer["error_probability"], answer["flagged"], [])
            for answer in detections.answers.to_pylist()
        }
        answers = rows.predictions.select(["example_id", "emitted"]).to_pylist()
        emitted = {answer["example_id"]: answer["emitted"] for answer in answers}
        stored = {(row["example_id"], row["sentence"]): row for row in rows.sentences.to_pylist()}
        for detection in detections.sentences.to_pylist():
            example_id = detection["example_id"]
            sentence = stored[example_id, detection["sentence"]]
            n_before = examples[example_id].offset_of(emitted[example_id])
            checked = CheckedSentence(
                start=n_before + sentence["start_char"],
                end=n_before + sentence["end_char"],
                text=sentence["text"],
                error_probability=detection["error_probability"],
                flagged=detection["flagged"],
                evidence=sentence["evidence"],
            )
            verifications[example_id].sentences.append(checked)
        return verifications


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
        shard_tokens=_BATCH_TOKENS,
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
    columns = _other_columns(detector)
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


def _roles(detector: Detector) -> dict[str, str]:
    """The columns that a request always has, by the names that the template knows them by."""
    roles = {"prompt": "prompt", "response": "response"}
    if detector.needs_context:
        roles["context"] = "context"
    names = detector.settings.get("template_columns") or {}
    return {role: names.get(role, default) for role, default in roles.items()}


def _other_columns(detector: Detector) -> list[str]:
    template = Template.of(detector.settings.get("template") or "", _roles(detector), ())
    return template.unknown_columns()


def _outline(detector: Detector) -> Data:
    """The columns of all requests, without a row. The job is made from it once."""
    return replace(
        given_data([]),
        columns=_roles(detector),
        extra_columns=_other_columns(detector),
        by_sentence=detector.of_sentences is not None,
    )
