"""How well one score ranks wrong answers above correct ones: AUROC and selective prediction."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import digamma
from sklearn.metrics import roc_curve

from reslens.tasks.stats.arrays import Bools, Floats, Ints

MAX_POINTS = 2_000  # of a curve that is to be drawn

# It takes two arrays of (level, resample): how many correct and how many wrong answers have each
# distinct score, from the lowest. It returns (resample,).
Metric = Callable[[Floats, Floats], Floats]


@dataclass(frozen=True)
class Roc:
    """From (0, 0) to (1, 1)."""

    false_positive_rate: Floats
    true_positive_rate: Floats


@dataclass(frozen=True)
class RiskCoverage:
    """The share wrong (risk) among the most certain share of the answers (coverage)."""

    coverage: Floats
    risk: Floats


@dataclass(frozen=True)
class Ranking:
    """Both classes must occur."""

    wrong: Bools
    level: Ints  # the place of each score among the distinct ones, from the lowest

    @staticmethod
    def of(wrong: Bools, score: Floats) -> "Ranking":
        return Ranking(wrong, np.unique(score, return_inverse=True)[1])

    @cached_property
    def auc(self) -> float:
        return self._measure(auc)

    @property
    def auprc(self) -> float:
        return self._measure(auprc)

    @property
    def aurc(self) -> float:
        return self._measure(aurc)

    @property
    def prr(self) -> float | None:
        ratio = self._measure(prr)
        return None if math.isnan(ratio) else ratio

    def roc(self) -> Roc:
        false_positives, true_positives, _ = roc_curve(self.wrong, self.level)
        return Roc(_thinned(false_positives), _thinned(true_positives))

    def risk_coverage(self) -> RiskCoverage:
        """Ties share their errors."""
        n_tied = np.bincount(self.level)
        errors = np.repeat(np.bincount(self.level, self.wrong) / n_tied, n_tied)
        n_kept = np.arange(1, len(errors) + 1)
        return RiskCoverage(_thinned(n_kept / len(errors)), _thinned(errors.cumsum() / n_kept))

    def _measure(self, metric: Metric) -> float:
        correct, wrong = (
            np.bincount(self.level, of_class) for of_class in (~self.wrong, self.wrong)
        )
        return float(metric(np.c_[correct], np.c_[wrong])[0])


def _thinned(curve: Floats) -> Floats:
    kept = np.linspace(0, len(curve) - 1, min(len(curve), MAX_POINTS))
    return np.asarray(curve[np.rint(kept).astype(np.int64)])


def auc(correct: Floats, wrong: Floats) -> Floats:
    beaten = correct.cumsum(axis=0) - correct / 2  # a tie counts half
    in_order = np.einsum("lr,lr->r", wrong, beaten, dtype=np.float64)
    return np.asarray(in_order / wrong.sum(axis=0) / correct.sum(axis=0))


def auprc(correct: Floats, wrong: Floats) -> Floats:
    """Average precision, whose chance level is the share of wrong answers."""
    flagged_wrong = wrong[::-1].cumsum(axis=0)
    flagged = flagged_wrong + correct[::-1].cumsum(axis=0)
    precision = flagged_wrong / np.maximum(flagged, 1)
    return np.asarray((precision * wrong[::-1]).sum(axis=0) / flagged_wrong[-1])


def aurc(correct: Floats, wrong: Floats) -> Floats:
    """The area under the curve of risk against coverage."""
    return _mean_risk(correct, wrong, fewest_kept=np.ones(correct.shape[1]))


def prr(correct: Floats, wrong: Floats) -> Floats:
    """What rejecting up to half of the answers gains in accuracy, as a share of an oracle's gain.

    NaN with fewer than four answers, where an oracle gains nothing.
    """
    n_correct, n_wrong = correct.sum(axis=0), wrong.sum(axis=0)
    n_answers = n_correct + n_wrong
    fewest_kept = n_answers - n_answers // 2 + 1
    none = np.zeros_like(n_answers)
    chance = n_wrong / n_answers
    oracle = _mean_risk(np.array([n_correct, none]), np.array([none, n_wrong]), fewest_kept)
    gain = chance - _mean_risk(correct, wrong, fewest_kept)
    return np.asarray(gain / np.where(n_answers < 4, np.nan, chance - oracle))


def auc_within(correct: Floats, wrong: Floats, starts: Ints) -> Floats:
    """The AUC over the pairs that lie in one stratum. NaN for a resample that has no such pair.

    Levels are sorted by stratum first, and `starts` are those at which the strata begin.
    """
    beaten = correct.cumsum(axis=0) - correct / 2  # a tie counts half
    correct_of_stratum = np.add.reduceat(correct, starts)
    wrong_of_stratum = np.add.reduceat(wrong, starts)
    in_earlier_strata = correct_of_stratum.cumsum(axis=0) - correct_of_stratum
    in_order = (wrong * beaten).sum(axis=0) - (wrong_of_stratum * in_earlier_strata).sum(axis=0)
    n_pairs = (wrong_of_stratum * correct_of_stratum).sum(axis=0)
    return np.asarray(in_order / np.where(n_pairs > 0, n_pairs, np.nan))


def _mean_risk(correct: Floats, wrong: Floats, fewest_kept: Floats) -> Floats:
    """The share wrong among the k surest answers, averaged over k from `fewest_kept` to all.

    Ties share their errors. So inside a level the errors are a line in k, `offset + rate * k`, and
    the sum of the risks there is `offset` times a stretch of the harmonic series, plus the rates.
    """
    size = correct + wrong
    up_to, errors_up_to = size.cumsum(axis=0), wrong.cumsum(axis=0)
    rate = wrong / np.maximum(size, 1)
    offset = errors_up_to - rate * up_to
    ends = np.maximum(np.vstack([np.zeros_like(fewest_kept), up_to]), fewest_kept - 1)
    harmonic = digamma(np.arange(ends.max() + 1) + 1)[ends.astype(np.int64)]
    risks = offset * np.diff(harmonic, axis=0) + rate * np.diff(ends, axis=0)
    return np.asarray(risks.sum(axis=0) / (up_to[-1] - fewest_kept + 1))
