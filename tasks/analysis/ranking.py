"""How well one score ranks wrong answers above correct ones, all from one ROC curve."""

from dataclasses import dataclass

import numpy as np

from reslens.tasks.analysis.results import Bools, Floats, RiskCoverage, Roc

MAX_POINTS = 2_000  # of a curve that is to be drawn


@dataclass(frozen=True)
class Ranking:
    """One entry for each distinct score, from the highest down. Both classes must occur."""

    scores: Floats
    wrong: Floats  # how many wrong answers have that score
    correct: Floats
    auc: float

    @staticmethod
    def of(wrong: Bools, score: Floats) -> "Ranking":
        scores, step = np.unique(score, return_inverse=True)
        n_wrong, n_correct = (
            np.bincount(step, each).astype(np.float64) for each in (wrong, ~wrong)
        )
        beaten = n_correct.cumsum() - n_correct / 2  # a tie counts half
        auc = float(n_wrong @ beaten / n_wrong.sum() / n_correct.sum())
        return Ranking(scores[::-1], n_wrong[::-1], n_correct[::-1], auc)

    @property
    def auprc(self) -> float:
        """Average precision, whose chance level is the share of wrong answers."""
        precision = self.wrong.cumsum() / (self.wrong + self.correct).cumsum()
        return float(precision @ self.wrong / self.wrong.sum())

    @property
    def aurc(self) -> float:
        return float(self._risks().mean())

    @property
    def prr(self) -> float | None:
        """What rejecting up to half of the answers gains in accuracy, as a share of an oracle's."""
        risks, n_correct = self._risks(), self.correct.sum()
        kept = np.arange(len(risks) - len(risks) // 2, len(risks)) + 1
        if len(kept) < 2:  # only "all of them", where an oracle gains nothing either
            return None
        random, oracle = risks[-1], np.mean(np.maximum(kept - n_correct, 0) / kept)
        return float((random - risks[kept - 1].mean()) / (random - oracle))

    def roc(self) -> Roc:
        rates = (np.append(0, n.cumsum() / n.sum()) for n in (self.correct, self.wrong))
        return Roc(*(_thinned(rate) for rate in rates))

    def risk_coverage(self) -> RiskCoverage:
        risks = self._risks()
        return RiskCoverage(_thinned(np.arange(1, len(risks) + 1) / len(risks)), _thinned(risks))

    def _risks(self) -> Floats:
        """The share wrong among the 1, 2, ... most certain answers. Ties share their errors."""
        tied = self.wrong + self.correct
        errors = np.repeat(self.wrong / tied, tied.astype(np.int64))[::-1]
        return np.asarray(errors.cumsum() / np.arange(1, len(errors) + 1))


def _thinned(curve: Floats) -> Floats:
    kept = np.linspace(0, len(curve) - 1, min(len(curve), MAX_POINTS))
    return np.asarray(curve[np.rint(kept).astype(np.int64)])
