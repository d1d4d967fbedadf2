"""The `metrics` table: one row for each signal, and for each layer where it has one."""

from typing import Any

import numpy as np

from reslens.tasks.analysis.groups import Bootstrap
from reslens.tasks.analysis.ranking import Ranking
from reslens.tasks.analysis.results import Bools, Floats, Reliability

RELIABILITY_BINS = 10


def measured(
    score: Floats, wrong: Bools, bootstrap: Bootstrap | None, is_probability: bool = False
) -> dict[str, Any]:
    """A row of `metrics`. It holds the counts alone where a class is missing, or the score."""
    counts = {"n_correct": int((~wrong).sum()), "n_wrong": int(wrong.sum())}
    if bootstrap is None or np.isnan(score).all():
        return counts
    score = np.nan_to_num(score, posinf=1e30, neginf=-1e30)
    ranking = Ranking.of(wrong, score)
    low, high = bootstrap.interval(bootstrap.aucs(score, ranking))
    areas = {"auc": ranking.auc, "auprc": ranking.auprc, "aurc": ranking.aurc}
    brier = reliability(wrong, score).brier if is_probability else None
    return counts | areas | {"auc_low": low, "auc_high": high, "brier": brier}


def reliability(wrong: Bools, probability: Floats) -> Reliability:
    """In bins of equal width."""
    bins = np.minimum((probability * RELIABILITY_BINS).astype(np.int64), RELIABILITY_BINS - 1)
    _, index, count = np.unique(bins, return_inverse=True, return_counts=True)
    predicted, observed = np.bincount(index, probability) / count, np.bincount(index, wrong) / count
    return Reliability(predicted, observed, count, float(np.mean((probability - wrong) ** 2)))
