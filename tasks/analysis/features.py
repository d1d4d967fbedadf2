"""The classifiers' inputs that depend on no training set. Saved detectors name them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from reslens.tasks.analysis.results import Floats
from reslens.tasks.analysis.signals import MEASURES, SIGNALS
from reslens.tasks.analysis.traces import Traces

Features = dict[str, NDArray[np.floating[Any]]]  # by name, each (unit,)


def features_of(traces: Traces) -> dict[str, Features]:
    """By the set that they belong to."""
    return {
        "baseline": _final_layer(traces) | _signals_feeding("baseline", traces),
        "control": _emitted_tokens(traces),
        "trajectory": _signals_feeding("trajectory", traces) | _every_layer(traces),
    }


def _final_layer(traces: Traces) -> Features:
    # Each measure comes on two scales. Otherwise late layers, which are curved functions of the
    # last, would be credited with what is only a better fit to the last.
    features = {}
    for column in ("cross_entropy", "entropy"):
        final = np.maximum(traces.by_layer(column)[:, -1], 0)
        features[f"final_{column}"] = _as_feature(traces.mean(final))
        features[f"final_log_{column}"] = _as_feature(traces.mean(np.log(final + 1e-3)))
    return features


def _emitted_tokens(traces: Traces) -> Features:
    # A given or chosen answer need not be on top, and a long one is mostly decided by its first
    # token. Layers would be credited with telling what the final one knows of these.
    cross_entropy = np.maximum(traces.by_token("cross_entropy"), 0)
    rank = traces.by_layer("rank")[:, -1]
    return {
        "final_log_rank": _as_feature(traces.mean(np.log(rank))),
        "final_on_top": _as_feature(traces.mean((rank == 1).astype(np.float64))),
        "first_log_rank": _as_feature(np.log(rank[traces.starts])),
        "first_cross_entropy": _as_feature(cross_entropy[traces.starts]),
        "total_cross_entropy": _as_feature(traces.mean(cross_entropy) * traces.lengths),
    }


def _signals_feeding(feature_set: str, traces: Traces) -> Features:
    return {
        name: _as_feature(signal.score(traces))
        for name, signal in SIGNALS.items()
        if signal.feeds == feature_set and traces.has(signal.needs)
    }


def _every_layer(traces: Traces) -> Features:
    features = {}
    for column, measure in MEASURES.items():
        if not traces.has(f"layers.{column}"):
            continue
        # These span orders of magnitude, and a linear model would fit their tails alone.
        values = traces.mean(np.log1p(traces.by_layer(column)[:, measure.read_at]))  # (unit, layer)
        layers = range(traces.n_layers + 1)[measure.read_at]
        for layer, at_layer in zip(layers, values.T, strict=True):
            features[f"{column}@{layer}"] = _as_feature(at_layer)
    return features


def _as_feature(values: Floats) -> NDArray[np.floating[Any]]:
    return np.where(np.isfinite(values), values, 0).astype(np.float32)
