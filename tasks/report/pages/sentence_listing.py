"""The long answers that a run's page opens on, ranked and shaded, as long_answer.js reads them.

Texts are cut into stretches here, since a script counts neither code points nor escapes.
"""

import json
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from markupsafe import Markup

from reslens.storage.records import StoredRun
from reslens.tasks.analysis.last_analysis import answer_detections
from reslens.tasks.analysis.metrics import PROBABILITIES
from reslens.tasks.analysis.results import Analysis, SentenceAnalysis
from reslens.tasks.data.example import group_of
from reslens.tasks.report.pages.document import embed
from reslens.tasks.report.pages.example_json import StoredRow, rows_by_example
from reslens.tasks.report.pages.token_json import MAX_BYTES, MAX_CHARACTERS, MAX_EXAMPLES
from reslens.tasks.report.wording import excerpt, harmless, signal_title
from reslens.tasks.sentences.claims import Status, status_of
from reslens.tasks.stats.arrays import Floats

Unit = Literal["probability", "share", "nats"]
SentenceKey = tuple[int, int]  # example_id and sentence

# Without labels or a detector, the first that the run has ranks its answers.
_SIGNALS: dict[str, tuple[str, Unit]] = {
    "non_entailment": ("probability that the context does not entail it", "probability"),
    "negative_context_gain": ("cross-entropy with the context, less that without", "nats"),
    "novel_words": ("share of words in neither context nor question", "share"),
    "cross_entropy": ("final-layer cross-entropy", "nats"),
}
_PROBABILITY_LIMITS = [0.2, 0.5, 0.8]
_PROBABILITY_SHADES = ["up to 20%", "20–50%", "50–80%", "over 80%"]
_QUANTILES = [0.6, 0.85, 0.95]
_QUANTILE_SHADES = ["the run's lowest 60%", "next 25%", "next 10%", "highest 5%"]

MAX_CONTEXT_CHARACTERS = 400_000  # about 100,000 tokens
_MAX_COLUMNS = 50
_MAX_CELL_CHARACTERS = 2000
_MAX_NAME = 60


class ScoreJson(TypedDict):
    name: str
    label: str  # beside a value
    title: str
    unit: Unit
    limits: list[float] | None  # the highest value of each shade but the last; None shades nothing
    shades: list[str]  # their names


@dataclass(frozen=True)
class SentenceScore:
    name: str
    title: str
    unit: Unit
    of_answers: Floats  # for each of the analysis's examples
    of_sentences: dict[SentenceKey, float]  # empty for a detector of whole answers

    def as_json(self) -> ScoreJson:
        limits, shades = _PROBABILITY_LIMITS, _PROBABILITY_SHADES
        if self.of_sentences and self.unit != "probability":
            limits = np.quantile(list(self.of_sentences.values()), _QUANTILES).tolist()
            shades = _QUANTILE_SHADES
        return ScoreJson(
            name=self.name,
            label=signal_title(self.name),
            title=self.title,
            unit=self.unit,
            limits=limits if self.of_sentences else None,
            shades=shades,
        )


def sentence_scores(analysis: Analysis, sentences: SentenceAnalysis) -> list[SentenceScore]:
    """The page opens with the first."""
    offered: dict[str, tuple[str, Unit]] = {}
    for name in ("detector", sentences.summary.classifier):
        if name in PROBABILITIES:
            offered[name] = (f"probability of error, by the {signal_title(name)}", "probability")
    return [
        SentenceScore(name, title, unit, analysis.examples.scores[name], _values(sentences, name))
        for name, (title, unit) in (offered | _SIGNALS).items()
        if name in analysis.examples.scores
    ]


def _values(sentences: SentenceAnalysis, signal: str) -> dict[SentenceKey, float]:
    is_wanted = (pc.field("signal") == signal) & pc.is_finite(pc.field("value"))
    rows = sentences.results.scores.filter(is_wanted).to_pydict()
    keys = zip(rows["example_id"], rows["sentence"], strict=True)
    return dict(zip(keys, rows["value"], strict=True))


class SentenceJson(TypedDict):
    before: str  # the white space between it and the sentence before
    stretches: list[tuple[str, bool]]  # each with whether it is marked as wrong
    scores: list[float | None]
    correct: bool | None
    flagged: bool | None
    status: Status | None
    evidence: NotRequired[tuple[int, int]]  # a slice of its context's stretches


class AnswerJson(TypedDict):
    id: int
    prompt: str
    expected: str
    thinking: str  # before the answer
    group: str  # empty where it only stands for the context
    correct: bool | None
    scores: list[float | None]
    sentences: list[SentenceJson]
    rest: str  # what follows the last sentence
    columns: list[tuple[str, str]]  # the user's own
    context: NotRequired[int]  # its index
    flagged: bool | None  # by a detector, or else if one of its sentences is


@dataclass(frozen=True)
class SentenceListing:
    scores: list[SentenceScore]
    n_listed: int
    has_contexts: bool
    has_marks: bool
    has_flags: bool
    data: Markup


def list_long_answers(
    run: StoredRun, analysis: Analysis, sentences: SentenceAnalysis
) -> SentenceListing:
    """From the most doubtful down, each whole, for as long as the page has room."""
    scores = sentence_scores(analysis, sentences)
    ranked = np.argsort(-scores[0].of_answers, kind="stable")[:MAX_EXAMPLES]
    example_ids = analysis.examples.example_id[ranked].tolist()
    packer = _AnswerPacker(run, example_ids, scores, sentences.results.detections)
    answers: list[AnswerJson] = []
    contexts: list[list[str]] = []
    index_of_context: dict[str, int] = {}
    size = 0
    for index in ranked.tolist():
        example_id = int(analysis.examples.example_id[index])
        answer, context = packer.answer(example_id, index), packer.context(example_id)
        stretches = []
        if context and context not in index_of_context:
            stretches = packer.context_stretches(context)
        size += len(embed([answer, stretches]).encode()) + len(',"context":9999')
        if answers and size > MAX_BYTES:
            break
        if context:
            answer["context"] = index_of_context.setdefault(context, len(contexts))
        if stretches:
            contexts.append(stretches)
        answers.append(answer)

    predictions = run.rows.predictions
    described = [score.as_json() for score in scores]
    return SentenceListing(
        scores=scores,
        n_listed=len(answers),
        has_contexts=predictions["context"].null_count < len(predictions),
        has_marks=predictions["spans"].null_count < len(predictions),
        has_flags=any(answer["flagged"] is not None for answer in answers),
        data=embed({"scores": described, "answers": answers, "contexts": contexts}),
    )


class _AnswerPacker:
    def __init__(
        self,
        run: StoredRun,
        example_ids: Sequence[int],
        scores: Sequence[SentenceScore],
        sentence_detections: pa.Table,
    ) -> None:
        self._scores = scores
        predictions = rows_by_example(run.rows.predictions, example_ids)
        self._predictions = {example_id: rows[0] for example_id, rows in predictions.items()}
        detected = run.rows.sentences.join(sentence_detections, ["example_id", "sentence"])
        self._sentences = rows_by_example(detected.sort_by("sentence"), example_ids)
        self._detections = rows_by_example(answer_detections(run), example_ids)
        evidence_ends: dict[str | None, list[int]] = defaultdict(list)
        for example_id, prediction in self._predictions.items():
            for sentence in self._sentences[example_id]:
                evidence_ends[prediction["context"]] += _evidence_span(sentence)
        self._cuts = {
            context: _cuts(0, min(len(context), MAX_CONTEXT_CHARACTERS), evidence_ends[context])
            for context in {prediction["context"] for prediction in self._predictions.values()}
            if context
        }

    def context(self, example_id: int) -> str:
        return self._predictions[example_id]["context"] or ""

    def context_stretches(self, context: str) -> list[str]:
        cuts = self._cuts[context]
        stretches = [harmless(context[start:end]) for start, end in pairwise(cuts)]
        if cuts[-1] < len(context):
            stretches.append(_left_out(len(context) - cuts[-1]))
        return stretches

    def answer(self, example_id: int, index: int) -> AnswerJson:
        """`index` is its place among the analysis's examples."""
        prediction = self._predictions[example_id]
        text = prediction["emitted"]
        sentences, position = [], 0
        for row in self._sentences[example_id]:
            if row["end_char"] > MAX_CHARACTERS:
                break
            sentences.append(self._sentence(prediction, row, text[position : row["start_char"]]))
            position = row["end_char"]
        rest = harmless(text[position:MAX_CHARACTERS])
        if len(text) > MAX_CHARACTERS:
            rest += _left_out(len(text) - MAX_CHARACTERS)
        detections = self._detections[example_id] or self._sentences[example_id]
        flags = [row["flagged"] for row in detections if row["flagged"] is not None]
        is_by_context = prediction["group_id"] == group_of(prediction["context"] or "")
        return AnswerJson(
            id=example_id,
            prompt=excerpt(prediction["prompt"], MAX_CHARACTERS),
            expected=excerpt(prediction["expected"], _MAX_CELL_CHARACTERS),
            thinking=excerpt(prediction["thinking"], _MAX_CELL_CHARACTERS),
            group="" if is_by_context else excerpt(prediction["group_id"], _MAX_NAME),
            correct=prediction["correct"],
            scores=[_rounded(score.of_answers[index]) for score in self._scores],
            sentences=sentences,
            rest=rest,
            columns=_own_columns(prediction["extra"]),
            flagged=any(flags) if flags else None,
        )

    def _sentence(self, prediction: StoredRow, row: StoredRow, before: str) -> SentenceJson:
        marks = json.loads(prediction["spans"] or "[]")
        mark_ends = [offset for mark in marks for offset in mark]
        stretches = []
        for start, end in pairwise(_cuts(row["start_char"], row["end_char"], mark_ends)):
            is_marked = any(mark_start <= start < mark_end for mark_start, mark_end in marks)
            stretches.append((harmless(prediction["emitted"][start:end]), is_marked))
        key = (row["example_id"], row["sentence"])
        sentence = SentenceJson(
            before=harmless(before),
            stretches=stretches,
            scores=[_rounded(score.of_sentences.get(key)) for score in self._scores],
            correct=row["correct"],
            flagged=row["flagged"],
            status=status_of(row["claim"], row["contradiction"], row["flagged"]),
        )
        if span := _evidence_span(row):
            cuts = self._cuts[prediction["context"]]
            sentence["evidence"] = (bisect_left(cuts, span[0]), bisect_left(cuts, span[1]))
        return sentence


def _evidence_span(sentence: StoredRow) -> list[int]:
    """Its start and end, or nothing."""
    if sentence["evidence_start_char"] is None:
        return []
    return [sentence["evidence_start_char"], sentence["evidence_end_char"]]


def _cuts(start: int, end: int, offsets: Iterable[int]) -> list[int]:
    return [start, *sorted({offset for offset in offsets if start < offset < end}), end]


def _left_out(n_characters: int) -> str:
    return f" ⟨the page has no room for the last {n_characters:,} characters⟩"


def _own_columns(extra: str | None) -> list[tuple[str, str]]:
    columns = []
    for name, value in json.loads(extra or "{}").items():
        if value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            columns.append((excerpt(name, _MAX_NAME), excerpt(text, _MAX_CELL_CHARACTERS)))
    if len(columns) > _MAX_COLUMNS:
        return [*columns[:_MAX_COLUMNS], ("…", f"and {len(columns) - _MAX_COLUMNS:,} more")]
    return columns


def _rounded(value: float | None) -> float | None:
    if value is None or not math.isfinite(value):
        return None
    return round(float(value), 6)
