"""What the analysis of a run yields: all that figures, pages and summaries are drawn from.

A wrong answer is the positive class. Arrays over layers are indexed by layer, from 0.
"""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import SentenceResults
from reslens.storage.run_summary import Areas, RunSummary, SentenceSummary
from reslens.tasks.analysis.early_exit import ExitCurves
from reslens.tasks.classify.classifiers import CLASSIFIERS
from reslens.tasks.signals.signals import SIGNAL_MEANINGS
from reslens.tasks.stats.arrays import Bools, Floats, Ints
from reslens.tasks.stats.ranking import RiskCoverage, Roc

LAYER_PROBE = "layer_probe"  # in `metrics`, the signal of a probe on one layer's states alone

MEANINGS = SIGNAL_MEANINGS | {
    "token_commonness": "a control: how often other groups' answers have the emitted token",
    **{name: classifier.meaning for name, classifier in CLASSIFIERS.items()},
    "detector": "the probability of error that a saved detector gives",
}


@dataclass(frozen=True, kw_only=True)
class MetricsRow(Areas):
    """`storage/tables.py` says what each column of `metrics` means."""

    signal: str
    layer: int | None = None
    n_correct: int = 0
    n_wrong: int = 0
    cost: float | None = None
    brier: float | None = None
    ece: float | None = None

    @staticmethod
    def find(metrics: pa.Table, signal: str, layer: int | None = None) -> "MetricsRow":
        """Without `layer`, the signal's last row. Where there is none, one without numbers."""
        rows = metrics.filter(pc.equal(metrics["signal"], signal)).to_pylist()
        matching = [row for row in rows if layer in (None, row["layer"])]
        return MetricsRow(**matching[-1]) if matching else MetricsRow(signal=signal, layer=layer)


@dataclass(frozen=True)
class AnswerScores:
    """One entry for each example that has tokens, in order of `example_id`."""

    example_id: Ints
    labelled: Bools
    wrong: Bools  # false without a label
    scores: dict[str, Floats]  # by signal; NaN for an answer that lacks one

    @property
    def final_score(self) -> Floats:
        """The final layer's cross-entropy, as the mean over the answer's tokens."""
        return self.scores["cross_entropy"]


@dataclass(frozen=True)
class Quartiles:
    """The quartiles of a cross-entropy at each layer, over `count` examples.

    They are NaN at a layer that the run left out.
    """

    low: Floats
    median: Floats
    high: Floats
    count: int


@dataclass(frozen=True)
class Bands:
    """Cross-entropy by layer by class. None for a class without examples."""

    correct: Quartiles | None
    wrong: Quartiles | None
    unlabelled: Quartiles | None = None


@dataclass(frozen=True)
class Reliability:
    """One entry for each non-empty bin of predicted probability of error."""

    predicted: Floats
    observed: Floats
    count: Ints
    brier: float
    ece: float


@dataclass(frozen=True)
class SentenceAnalysis:
    """The statistics of a run's sentences."""

    summary: SentenceSummary
    results: SentenceResults
    roc: dict[str, Roc]  # by signal, of those that are worth drawing

    def metric(self, signal: str) -> MetricsRow:
        return MetricsRow.find(self.results.metrics, signal)


@dataclass(frozen=True)
class Analysis:
    """The statistics of one run.

    The three dictionaries of curves are keyed by signal and lack a curve that is undefined.
    `reliability` has the classifiers and the detector. `roc` and `risk_coverage` also have
    "cross_entropy", the final layer's, and the user's own scores.
    """

    summary: RunSummary
    n_layers: int
    layers_read: tuple[int, ...]
    metrics: pa.Table  # records.METRICS
    scores: pa.Table  # records.SCORES
    examples: AnswerScores
    emitted: Bands  # cross-entropy to the emitted token
    expected: Bands  # and to the expected answer's first token
    roc: dict[str, Roc]
    risk_coverage: dict[str, RiskCoverage]
    reliability: dict[str, Reliability]
    exits: ExitCurves | None
    sentences: SentenceAnalysis | None
    control_reads: str  # in the verdicts' words

    @property
    def inner_layers(self) -> bool:
        """False under --lens-layers final."""
        return len(self.layers_read) > 1

    @property
    def n_wrong(self) -> int:
        """Of the answers that have tokens."""
        return int(self.examples.wrong.sum())

    @property
    def n_correct(self) -> int:
        return int(self.examples.labelled.sum()) - self.n_wrong

    def metric(self, signal: str, layer: int | None = None) -> MetricsRow:
        return MetricsRow.find(self.metrics, signal, layer)
