"""What the analysis of a run yields: all that figures, pages and summaries are drawn from.

A wrong answer is the positive class. Arrays over layers are indexed by layer, from 0.
"""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import SentenceResults
from reslens.tasks.classify.classifiers import CLASSIFIERS
from reslens.tasks.signals.signals import SIGNAL_MEANINGS
from reslens.tasks.stats.arrays import Bools, Floats, Ints
from reslens.tasks.stats.ranking import RiskCoverage, Roc

# 1 drew the folds once, and weighed samples by their probability given their own thought.
ANALYSIS_VERSION = 2
LAYER_PROBE = "layer_probe"  # in `metrics`, the signal of a probe on one layer's states alone

MEANINGS = SIGNAL_MEANINGS | {
    "token_commonness": "a control: how often other groups' answers have the emitted token",
    **{name: classifier.meaning for name, classifier in CLASSIFIERS.items()},
    "detector": "the probability of error that a saved detector gives",
}


Outcome = Literal["gain", "no_evidence", "loss", "too_few", "no_control", "no_layers", "unlabelled"]


@dataclass(frozen=True)
class AnswerScores:
    """One entry for each example that has tokens, in order of `example_id`."""

    example_id: Ints
    labelled: Bools
    wrong: Bools  # false without a label
    final_score: Floats  # final-layer cross-entropy, the mean over the answer's tokens
    settling_depth: Floats  # likewise the mean; NaN without the inner layers
    baseline: Floats | None  # out-of-fold probability of error; None with too few examples
    trajectory: Floats | None
    scores: dict[str, Floats]  # by signal; NaN for an answer that lacks one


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
class Verdict:
    """Whether some features add anything: a classifier's AUC with them less that without."""

    outcome: Outcome
    text: str
    auc_without: float | None = None
    auc_with: float | None = None
    gain: float | None = None
    gain_low: float | None = None
    gain_high: float | None = None
    fold_draws: int | None = None  # how often the cross-validation was repeated


@dataclass(frozen=True)
class Evaluation:
    """One of the user's own scores, as the summary keeps it under `evaluated`."""

    auc: float | None
    auc_low: float | None
    auc_high: float | None
    auprc: float | None
    aurc: float | None
    prr: float | None
    gain: float | None
    gain_low: float | None
    gain_high: float | None
    outcome: Outcome
    verdict: str
    one_pass: bool  # whether it is known to cost no more than the answer itself


@dataclass(frozen=True)
class Promise:
    """How a detector did on a run's labelled answers. Without a threshold there is only an AUC."""

    auc: float | None
    message: str
    accepted: int | None = None
    share_accepted: float | None = None
    wrong_accepted: int | None = None
    share_wrong: float | None = None  # among the accepted
    max_error: float | None = None
    promise_held: bool | None = None
    recall: float | None = None  # as promised
    share_caught: float | None = None  # of the wrong answers, those that were flagged


@dataclass(frozen=True)
class Audit:
    """What in the data could mislead."""

    duplicate_prompts: int  # scored examples whose prompt an earlier one has too
    conflicting_prompts: int  # prompts that occur with no accepted answer common to all their rows
    groups: int
    largest_group: int  # in examples
    prompts_across_groups: int = 0  # prompts in several groups, which folds cannot keep apart


@dataclass(frozen=True)
class SentenceAnalysis:
    """The statistics of a run's sentences. Without sentence labels there are no verdicts."""

    results: SentenceResults
    n_correct: int
    n_wrong: int
    # The signal that gave `results.detections`: "detector", or else `best_classifier`.
    classifier: str | None
    verdicts: dict[str, Verdict]  # by classifier, such as "control+attention", against `control`
    roc: dict[str, Roc]  # by signal, of those that are worth drawing
    best_classifier: str | None = None  # by AUC; None with too few labels

    def metric(self, signal: str) -> dict[str, Any]:
        """Its row of `results.metrics`, at the final layer; all None if there is no such row."""
        metrics = self.results.metrics
        rows = [row for row in metrics.to_pylist() if row["signal"] == signal]
        return dict(rows[-1]) if rows else dict.fromkeys(metrics.column_names)

    def summary(self) -> dict[str, Any]:
        """The headline numbers, as plain JSON. The AUC is that of `classifier`."""
        row = self.metric(self.classifier or "cross_entropy")
        flags = self.results.detections["flagged"].drop_null().to_pylist()
        return {
            "n_correct": self.n_correct,
            "n_wrong": self.n_wrong,
            "classifier": self.classifier,
            "best_classifier": self.best_classifier,
            **{key: row[key] for key in ("auc", "auc_low", "auc_high")},
            "flagged": sum(flags) if flags else None,
            "verdicts": {name: asdict(verdict) for name, verdict in self.verdicts.items()},
        }


@dataclass(frozen=True)
class Analysis:
    """The statistics of one run.

    The three dictionaries of curves are keyed by signal and lack a curve that is undefined.
    `reliability` has the classifiers and the detector. `roc` and `risk_coverage` also have
    "cross_entropy", the final layer's, and the user's own scores.
    """

    n_layers: int
    scored: int
    skipped: int
    labels: Counter[bool | None]  # of `correct`, with the replies that have no token to be read
    metrics: pa.Table  # records.METRICS
    scores: pa.Table  # records.SCORES
    examples: AnswerScores
    emitted: Bands  # cross-entropy to the emitted token
    expected: Bands  # and to the expected answer's first token
    roc: dict[str, Roc]
    risk_coverage: dict[str, RiskCoverage]
    reliability: dict[str, Reliability]
    verdict: Verdict  # `control+trajectory` against `control`
    baseline_verdict: Verdict  # `trajectory` against `baseline`, which proves less
    probe_verdict: Verdict | None  # `control+probe` against `control`
    evaluated: dict[str, Verdict]  # the control with each of the user's own scores against it
    promise: Promise | None
    audit: Audit
    auc_note: str | None  # why the AUC is null
    interval_note: str | None = None  # why an AUC's interval is null, or not to be trusted
    one_pass_scores: frozenset[str] = frozenset()  # those of the user's own that have a cost
    version: int = ANALYSIS_VERSION  # of the method behind the scores and verdicts
    attention_verdict: Verdict | None = None  # `control+attention` against `control`, by answer
    sentences: SentenceAnalysis | None = None
    inner_layers: bool = True  # false under --lens-layers final
    notes: tuple[str, ...] = ()  # how an analysis by an earlier release bears on this one

    @property
    def n_wrong(self) -> int:
        return int(self.examples.wrong.sum())

    @property
    def n_correct(self) -> int:
        return int(self.examples.labelled.sum()) - self.n_wrong

    @property
    def n_unlabelled(self) -> int:
        return int((~self.examples.labelled).sum())

    def metric(self, signal: str, layer: int | None = None) -> dict[str, Any]:
        """One row of `metrics`; all None if there is no such row."""
        for row in self.metrics.to_pylist():
            if row["signal"] == signal and row["layer"] == layer:
                return dict(row)
        return dict.fromkeys(self.metrics.column_names)

    def summary(self) -> dict[str, Any]:
        """The headline numbers, as plain JSON."""
        n_correct, n_wrong = self.labels[True], self.labels[False]
        n_labelled = n_correct + n_wrong
        return {
            "scored": self.scored,
            "skipped": self.skipped,
            "n_correct": n_correct,
            "n_wrong": n_wrong,
            "unlabelled": self.labels[None],
            "accuracy": n_correct / n_labelled if n_labelled else None,
            **self._areas("cross_entropy", self.n_layers),
            "auc_note": self.auc_note,
            "interval_note": self.interval_note,
            "baseline_auc": self.metric("baseline")["auc"],
            "trajectory_auc": self.metric("trajectory")["auc"],
            "baseline_gain": self.baseline_verdict.gain,
            "baseline_gain_low": self.baseline_verdict.gain_low,
            "baseline_gain_high": self.baseline_verdict.gain_high,
            "control_auc": self.metric("control")["auc"],
            "control_trajectory_auc": self.verdict.auc_with,
            **_verdict_keys(self.verdict),
            "probe_auc": self.metric("control+probe")["auc"],
            **_verdict_keys(self.probe_verdict, "probe_"),
            "probe_by_layer": self._probe_by_layer(),
            "attention_auc": self.metric("control+attention")["auc"],
            **_verdict_keys(self.attention_verdict, "attention_"),
            "sentences": self.sentences.summary() if self.sentences else None,
            "fold_draws": self._fold_draws(),
            "analysis_version": self.version,
            "analysis_notes": list(self.notes),
            "evaluated": {name: asdict(self._evaluation(name)) for name in self.evaluated},
            "detector": asdict(self.promise) if self.promise else None,
            "audit": asdict(self.audit),
        }

    def _probe_by_layer(self) -> list[dict[str, Any]]:
        rows = self.metrics.filter((pc.field("signal") == LAYER_PROBE) & (pc.field("layer") >= 0))
        return list(rows.drop_columns(["signal", "brier", "ece", "cost"]).to_pylist())

    def _fold_draws(self) -> int | None:
        verdicts = (self.baseline_verdict, self.probe_verdict, self.attention_verdict)
        return next((one.fold_draws for one in verdicts if one and one.fold_draws), None)

    def _areas(self, signal: str, layer: int | None = None) -> dict[str, Any]:
        row = self.metric(signal, layer)
        return {key: row[key] for key in ("auc", "auc_low", "auc_high", "auprc", "aurc", "prr")}

    def _evaluation(self, name: str) -> Evaluation:
        return Evaluation(
            **self._areas(name),
            **_verdict_keys(self.evaluated[name]),
            one_pass=name in self.one_pass_scores,
        )


def _verdict_keys(verdict: Verdict | None, prefix: str = "") -> dict[str, Any]:
    return {
        f"{prefix}gain": verdict.gain if verdict else None,
        f"{prefix}gain_low": verdict.gain_low if verdict else None,
        f"{prefix}gain_high": verdict.gain_high if verdict else None,
        f"{prefix}outcome": verdict.outcome if verdict else None,
        f"{prefix}verdict": verdict.text if verdict else None,
    }
