"""How well one score ranks wrong answers above correct ones: AUROC and selective prediction."""

from dataclasses import dataclass

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from reslens.tasks.stats.arrays import Bools, Floats, Ints

MAX_POINTS = 2_000  # of a curve that is to be drawn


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
    # The place of each score among the distinct ones, from the lowest. scikit-learn is given
    # these, since it refuses an infinite score.
    level: Ints
    auc: float

    @staticmethod
    def of(wrong: Bools, score: Floats) -> "Ranking":
        _, level = np.unique(score, return_inverse=True)
        return Ranking(wrong, level, float(roc_auc_score(wrong, level)))

    @property
    def auprc(self) -> float:
        """Average precision, whose chance level is the share of wrong answers."""
        return float(average_precision_score(self.wrong, self.level))

    @property
    def aurc(self) -> float:
        return float(self._risks().mean())

    @property
    def prr(self) -> float | None:
        """What rejecting up to half of the answers gains in accuracy, as a share of an oracle's."""
        risks = self._risks()
        n_answers, n_correct = len(risks), (~self.wrong).sum()
        n_kept = np.arange(n_answers - n_answers // 2, n_answers) + 1
        if len(n_kept) < 2:  # only "all of them", where an oracle gains nothing either
            return None
        chance_risk = risks[-1]
        oracle_risk = np.mean(np.maximum(n_kept - n_correct, 0) / n_kept)
        return float((chance_risk - risks[n_kept - 1].mean()) / (chance_risk - oracle_risk))

    def roc(self) -> Roc:
        false_positives, true_positives, _ = roc_curve(self.wrong, self.level)
        return Roc(_thinned(false_positives), _thinned(true_positives))

    def risk_coverage(self) -> RiskCoverage:
        risks = self._risks()
        coverage = np.arange(1, len(risks) + 1) / len(risks)
        return RiskCoverage(_thinned(coverage), _thinned(risks))

    def _risks(self) -> Floats:
        """The share wrong among the 1, 2, ... most certain answers. Ties share their errors."""
        n_tied = np.bincount(self.level)
        errors = np.repeat(np.bincount(self.level, self.wrong) / n_tied, n_tied)
        return np.asarray(errors.cumsum() / np.arange(1, len(errors) + 1))


def _thinned(curve: Floats) -> Floats:
    kept = np.linspace(0, len(curve) - 1, min(len(curve), MAX_POINTS))
    return np.asarray(curve[np.rint(kept).astype(np.int64)])
