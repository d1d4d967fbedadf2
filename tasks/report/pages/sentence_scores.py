"""The scores by which a page ranks long answers and shades their sentences."""

from dataclasses import dataclass
from typing import Literal, TypedDict

import numpy as np
import pyarrow.compute as pc

from reslens.tasks.analysis.metrics import PROBABILITIES
from reslens.tasks.analysis.results import Analysis, Floats, SentenceAnalysis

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


class ScoreJson(TypedDict):
    name: str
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
            title=self.title,
            unit=self.unit,
            limits=limits if self.of_sentences else None,
            shades=shades,
        )


def sentence_scores(analysis: Analysis, sentences: SentenceAnalysis) -> list[SentenceScore]:
    """The page opens with the first."""
    offered: dict[str, tuple[str, Unit]] = {}
    for name in ("detector", sentences.classifier):
        if name in PROBABILITIES:
            offered[name] = (f"probability of error, by {name}", "probability")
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
