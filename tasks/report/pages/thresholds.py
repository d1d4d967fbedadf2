"""The stops of a run page's slider, counted over all examples however few the page lists."""

from typing import Any

import numpy as np

from reslens.tasks.analysis.results import Bools, Floats

MAX_STOPS = 1000


def stops(scores: Floats, wrong: Bools) -> dict[str, Any]:
    """For rising thresholds, how many answers score at most that, and how many of them are wrong.

    The slider starts where about as many answers are kept as are correct.
    """
    order = np.argsort(scores, kind="stable")
    ranked = scores[order]
    thresholds = np.unique(ranked)
    if len(thresholds) > MAX_STOPS:
        thresholds = np.unique(ranked[np.linspace(0, len(ranked) - 1, MAX_STOPS).astype(int)])
    kept = np.searchsorted(ranked, thresholds, side="right")
    n_correct = int((~wrong).sum())
    start = n_correct if 0 < n_correct < len(scores) else len(scores) // 2
    return {
        "thresholds": thresholds.tolist(),
        "kept": kept.tolist(),
        "wrong": np.cumsum(wrong[order])[kept - 1].tolist(),
        "start": int(np.searchsorted(kept, start)),
    }
