"""A run's stored scores on the same bootstrap resamples, so that differences get intervals."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from reslens.tasks.analysis.results import MEANINGS
from reslens.tasks.classify.units import groups_by_content
from reslens.tasks.stats.arrays import Bools, Floats, Ints
from reslens.tasks.stats.bootstrap import Bootstrap, bootstrap_of
from reslens.tasks.stats.estimates import Estimate
from reslens.tasks.stats.ranking import Metric, Ranking, auc_within, auprc, aurc, prr

_WEIGHTED: dict[str, Metric] = {"auprc": auprc, "aurc": aurc, "prr": prr}
METRICS = ("auc", *_WEIGHTED)
_LOWER_IS_BETTER = ("aurc",)
_CELLS_AT_ONCE = 2**20  # levels times resamples


@dataclass(frozen=True)
class LabelledScores:
    example_ids: Ints
    wrong: Bools
    groups: Ints  # numbered as for `metrics`, so that the same resamples give the same intervals
    scores: dict[str, Floats]  # by signal; NaN for an answer that lacks one

    @staticmethod
    def of(predictions: pa.Table, scores: pa.Table, metrics: pa.Table) -> "LabelledScores":
        """Of the signals that have a row in `metrics`."""
        is_scored = pc.field("example_id").isin(scores["example_id"].unique())
        answers = predictions.select(["example_id", "correct"])
        answers = answers.append_column("group", pa.array(groups_by_content(predictions)))
        answers = answers.filter(is_scored & pc.field("correct").is_valid()).sort_by("example_id")

        measured = set(metrics["signal"].to_pylist()) & set(scores["signal"].unique().to_pylist())
        by_signal = {}
        for signal in in_usual_order(measured):
            of_signal = scores.filter(pc.field("signal") == signal)
            rows = pc.index_in(answers["example_id"], of_signal["example_id"])
            by_signal[signal] = of_signal["value"].take(rows).to_numpy()
        return LabelledScores(
            example_ids=answers["example_id"].to_numpy(),
            wrong=~answers["correct"].to_numpy(),
            groups=answers["group"].to_numpy(),
            scores=by_signal,
        )

    def __len__(self) -> int:
        return len(self.wrong)

    def take(self, rows: Bools | Ints) -> "LabelledScores":
        scores = {signal: score[rows] for signal, score in self.scores.items()}
        return LabelledScores(self.example_ids[rows], self.wrong[rows], self.groups[rows], scores)


def in_usual_order(signals: Iterable[str]) -> list[str]:
    """The built-in signals first, then the user's own by name."""
    present = set(signals)
    return [name for name in MEANINGS if name in present] + sorted(present - set(MEANINGS))


class Counts(NamedTuple):
    n_correct: int
    n_wrong: int


class _Draws(NamedTuple):
    value: float
    resampled: Floats
    bootstrap: Bootstrap


class Paired:
    """One metric of some answers' signals. Nothing is computed until it is asked for.

    With `strata` it is the AUC over the pairs of a wrong and a correct answer that share a stratum.
    An estimate is None where a class is missing.
    """

    def __init__(
        self, answers: LabelledScores, metric: str = "auc", strata: Ints | None = None
    ) -> None:
        assert metric == "auc" or strata is None
        self.answers, self.metric, self._strata = answers, metric, strata
        # By the answers that are measured, since a signal may lack a score for some.
        self._bootstraps: dict[bytes, Bootstrap | None] = {}
        self._draws: dict[tuple[str, bytes], _Draws | None] = {}

    def counts(self, *signals: str) -> Counts:
        """Of the answers that these signals are measured on."""
        wrong = self.answers.wrong[self._measured(*signals)]
        return Counts(int((~wrong).sum()), int(wrong.sum()))

    def estimate(self, signal: str) -> Estimate | None:
        draws = self._draws_of(signal, self._measured(signal))
        return None if draws is None else draws.bootstrap.estimate(draws.value, draws.resampled)

    def difference(self, signal: str, other: str) -> Estimate | None:
        """`signal` less `other`, on the answers that have both."""
        measured = self._measured(signal, other)
        first, second = self._draws_of(signal, measured), self._draws_of(other, measured)
        if first is None or second is None:
            return None
        resampled = first.resampled - second.resampled
        return first.bootstrap.estimate(first.value - second.value, resampled)

    def best(self, signals: Sequence[str]) -> set[str]:
        """The best and those that cannot be told from it. None, where there are no intervals."""
        values = {}
        for signal in signals:
            estimate = self.estimate(signal)
            if estimate and estimate.low is not None:
                values[signal] = estimate.value
        if len(values) < 2:
            return set()
        pick = min if self.metric in _LOWER_IS_BETTER else max
        leader = pick(values, key=lambda signal: values[signal])
        differences = {signal: self.difference(signal, leader) for signal in values}
        return {signal for signal, gap in differences.items() if gap and not gap.excludes_zero}

    def _measured(self, *signals: str) -> Bools:
        measured = np.ones(len(self.answers), bool)
        for signal in signals:
            score = self.answers.scores.get(signal, np.nan)
            measured &= ~np.isnan(score)
        if self._strata is not None:  # a stratum of one class holds no pair
            wrong = self.answers.wrong
            measured &= np.isin(self._strata, self._strata[measured & wrong])
            measured &= np.isin(self._strata, self._strata[measured & ~wrong])
        return measured

    def _draws_of(self, signal: str, measured: Bools) -> _Draws | None:
        answers, key = self.answers, measured.tobytes()
        if key not in self._bootstraps:
            self._bootstraps[key] = bootstrap_of(answers.wrong[measured], answers.groups[measured])
        bootstrap = self._bootstraps[key]
        if bootstrap is None:
            return None
        if (signal, key) not in self._draws:
            strata = None if self._strata is None else self._strata[measured]
            draws = _resample(answers.scores[signal][measured], self.metric, strata, bootstrap)
            self._draws[signal, key] = None if math.isnan(draws.value) else draws
        return self._draws[signal, key]


def _resample(score: Floats, metric: str, strata: Ints | None, bootstrap: Bootstrap) -> _Draws:
    if metric == "auc" and strata is None:
        ranking = Ranking.of(bootstrap.wrong, score)
        return _Draws(ranking.auc, bootstrap.aucs(ranking), bootstrap)
    _, level = np.unique(score, return_inverse=True)
    if strata is None:
        return _by_weights(_WEIGHTED[metric], level, bootstrap)
    keys, level = np.unique(strata * len(score) + level, return_inverse=True)
    _, starts = np.unique(keys // len(score), return_index=True)
    return _by_weights(partial(auc_within, starts=starts), level, bootstrap)


def _by_weights(metric: Metric, level: Ints, bootstrap: Bootstrap) -> _Draws:
    n_levels, (n_pools, n_resamples) = int(level.max()) + 1, bootstrap.weights.shape
    class_and_level = np.where(bootstrap.wrong, n_levels + level, level)
    counts = sparse.csr_array(
        (np.ones(len(level)), (class_and_level, bootstrap.pool)), shape=(2 * n_levels, n_pools)
    )

    def measure(weights: Floats) -> Floats:
        correct, wrong = np.split(counts @ weights, 2)
        return metric(correct, wrong)

    n_blocks = min(math.ceil(n_levels * n_resamples / _CELLS_AT_ONCE), n_resamples)
    blocks = np.array_split(bootstrap.weights, n_blocks, axis=1)
    resampled = np.concatenate([measure(block.astype(np.float64)) for block in blocks])
    return _Draws(float(measure(np.ones((n_pools, 1)))[0]), resampled, bootstrap)
