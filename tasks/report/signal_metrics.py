"""The rows of `metrics` that figures, pages and tables show."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from reslens.tasks.analysis.results import LAYER_PROBE, MetricsRow


@dataclass(frozen=True)
class AucByLayer:
    """One entry for each layer that has an AUC. The ends of a missing interval are NaN."""

    layers: NDArray[np.int64]
    auc: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


def answer_metrics(metrics: pa.Table, n_layers: int) -> dict[str, MetricsRow]:
    """By signal. Of a measure that is taken at each layer, the final layer's row."""
    by_signal = {}
    for row in _rows(metrics):
        if row.signal == "kl_to_final":  # which is 0 at the final layer
            continue
        if row.signal == LAYER_PROBE and row.layer is not None:  # which has a figure of its own
            continue
        if row.layer in (None, n_layers):
            by_signal[row.signal] = row
    return by_signal


def ranked_signals(metrics: pa.Table, n_layers: int) -> list[MetricsRow]:
    """Those of `answer_metrics` that have an AUC, the highest first."""
    measured = [row for row in answer_metrics(metrics, n_layers).values() if row.auc is not None]
    return sorted(measured, key=lambda row: row.auc or 0, reverse=True)


def auc_by_layer(metrics: pa.Table, signal: str) -> AucByLayer:
    rows = [
        row
        for row in _rows(metrics)
        if row.signal == signal and row.layer is not None and row.auc is not None
    ]
    rows.sort(key=lambda row: row.layer or 0)
    return AucByLayer(
        layers=np.array([row.layer for row in rows], np.int64),
        auc=np.array([row.auc for row in rows], np.float64),
        low=np.array([row.auc_low for row in rows], np.float64),
        high=np.array([row.auc_high for row in rows], np.float64),
    )


def _rows(metrics: pa.Table) -> list[MetricsRow]:
    return [MetricsRow(**row) for row in metrics.to_pylist()]
