"""How far the scores can be trusted: AUC by layer, risk against coverage, and reliability."""

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reslens.tasks.analysis.results import Analysis, Floats
from reslens.tasks.report.figures.canvas import label, layer_axis, note, panels
from reslens.tasks.report.figures.curves import SIGNALS, signal_metric, why_no_auc
from reslens.tasks.report.figures.palette import INK, MUTED, SERIES

_QUARTERS = [0, 0.25, 0.5, 0.75, 1]


def diagnostics(analysis: Analysis) -> Figure:
    figure, (by_layer, risk, reliability) = panels(3, 3.0, 2.8)
    _auc_by_layer(by_layer, analysis)
    _risk_coverage(risk, analysis)
    _reliability(reliability, analysis)
    return figure


def layer_aucs(metrics: pa.Table, signal: str) -> Floats:
    """Rows of layer, AUC and the two ends of its interval, for the layers that have an AUC."""
    rows = [
        (row["layer"], row["auc"], row["auc_low"], row["auc_high"])
        for row in metrics.to_pylist()
        if row["signal"] == signal and row["layer"] is not None and row["auc"] is not None
    ]
    return np.array(sorted(rows), dtype=np.float64).reshape(-1, 4)


def _auc_by_layer(axes: Axes, analysis: Analysis) -> None:
    label(axes, "AUC by layer", "Layer", "AUC, with 95% band")
    layers, auc, low, high = layer_aucs(analysis.metrics, "cross_entropy").T
    if not len(layers):
        note(axes, why_no_auc(analysis))
        return
    axes.axhline(0.5, color=MUTED, lw=0.5)
    axes.fill_between(layers, low, high, color=INK, alpha=0.13, lw=0)
    axes.plot(layers, auc, color=INK, label="Cross-entropy", zorder=3)
    others = (
        ("entropy", "Entropy", SERIES[4], "--"),
        ("kl_to_final", "KL to final", SERIES[5], ":"),
    )
    for signal, title, colour, dashes in others:
        layers, auc, _, _ = layer_aucs(analysis.metrics, signal).T
        before_last = layers < analysis.n_layers + (signal != "kl_to_final")  # there it is always 0
        axes.plot(layers[before_last], auc[before_last], dashes, color=colour, lw=1.2, label=title)
    layer_axis(axes, analysis.n_layers)
    axes.set(ylim=(0, 1.005), yticks=_QUARTERS)
    axes.legend(loc="best", fontsize=7)


def _risk_coverage(axes: Axes, analysis: Analysis) -> None:
    label(axes, "Risk and coverage", "Share kept, surest first", "Share wrong among those kept")
    if not analysis.risk_coverage:
        note(axes, why_no_auc(analysis))
        return
    for signal in SIGNALS:
        if curve := analysis.risk_coverage.get(signal.name):
            area = signal_metric(analysis, signal.name)["aurc"]
            text = signal.title if area is None else f"{signal.title}, area {area:.3f}"
            axes.plot(curve.coverage, curve.risk, label=text, clip_on=False, **signal.line)
    axes.set(xlim=(0, 1), ylim=(0, 1), xticks=_QUARTERS, yticks=_QUARTERS)
    mostly_wrong = analysis.n_wrong > 0.85 * analysis.scored
    axes.legend(loc="lower right" if mostly_wrong else "upper left", fontsize=7)


def _reliability(axes: Axes, analysis: Analysis) -> None:
    label(axes, "Reliability", "Predicted probability of error", "Observed share wrong")
    if not analysis.reliability:
        note(axes, why_no_auc(analysis))
        return
    axes.plot([0, 1], [0, 1], color=MUTED, lw=0.5)
    for signal, marker in zip(SIGNALS[1:], "so", strict=True):
        if bins := analysis.reliability.get(signal.name):
            text = f"{signal.title}, Brier {bins.brier:.3f}"
            style = {"marker": marker, "ms": 3, "clip_on": False, **signal.line}
            axes.plot(bins.predicted, bins.observed, label=text, **style)
    axes.set(xlim=(0, 1), ylim=(0, 1), xticks=_QUARTERS, yticks=_QUARTERS)
    axes.legend(loc="upper left", fontsize=7)
