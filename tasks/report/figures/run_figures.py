"""A scored run's figures: the poster's first three, and how far the scores can be trusted."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from reslens.tasks.analysis.results import Analysis, Bands, Floats
from reslens.tasks.report.figures.canvas import label, layer_axis, nats_axis, note, panels
from reslens.tasks.report.figures.palette import CORRECT, INK, MUTED, SERIES, WRONG

_QUARTERS = [0, 0.25, 0.5, 0.75, 1]


class Curve(NamedTuple):
    name: str
    title: str
    line: dict[str, Any]


CURVES = (
    Curve("cross_entropy", "Final layer", {"color": INK, "ls": "-", "zorder": 3}),
    Curve("baseline", "Baseline", {"color": "#cc79a7", "ls": ":", "lw": 1.3}),
    Curve("trajectory", "Trajectory", {"color": "#009e73", "ls": "--", "lw": 1.1}),
)


def cross_entropy_by_layer(analysis: Analysis) -> Figure:
    figure, (left, right) = panels(2, 3.6, 2.9)
    both = (analysis.emitted, analysis.expected)
    highs = [band.high for bands in both for band in (bands.correct, bands.wrong) if band]
    highest = max((float(high[np.isfinite(high)].max(initial=0)) for high in highs), default=1.0)
    for axes, bands, token in zip((left, right), both, ("emitted", "expected"), strict=True):
        label(axes, f"To the {token} token", "Layer", "Cross-entropy (nats, asinh scale)")
        if bands.correct or bands.wrong:
            _draw_bands(axes, bands)
            layer_axis(axes, analysis.n_layers)
            nats_axis(axes, highest)
        else:
            note(axes, "No such token was scored")
    return figure


def _draw_bands(axes: Axes, bands: Bands) -> None:
    classes = (("Correct", bands.correct, CORRECT, "-"), ("Wrong", bands.wrong, WRONG, "--"))
    for name, band, colour, dashes in classes:
        if band:
            layers = np.arange(len(band.median))
            axes.fill_between(layers, band.low, band.high, color=colour, alpha=0.16, lw=0)
            axes.plot(layers, band.median, dashes, color=colour, label=f"{name} ({band.count:,})")
    axes.legend(loc="upper right", title="Median and quartiles", title_fontsize=7.5)


def final_distribution(analysis: Analysis) -> Figure:
    figure, (axes,) = panels(1, 3.6, 3.2)
    label(axes, "The final layer", "Final-layer cross-entropy (nats)", "Share of the class")
    scores, wrong = analysis.examples.final_score, analysis.examples.wrong
    if not len(scores):
        note(axes, "No example was scored")
        return figure
    count = int(np.clip(np.sqrt(len(scores)), 8, 50))
    edges = np.linspace(0, max(float(scores.max()), 0.01), count + 1)
    classes = (("Correct", scores[~wrong], CORRECT, "-"), ("Wrong", scores[wrong], WRONG, "--"))
    for name, values, colour, dashes in classes:
        if len(values):
            shares = np.histogram(np.maximum(values, 0), edges)[0] / len(values)
            steps = axes.stairs(shares, edges, fill=True, label=f"{name} ({len(values):,})")
            steps.set(facecolor=(colour, 0.2), edgecolor=colour, linestyle=dashes, linewidth=1.2)
    axes.set(xlim=(0, edges[-1] * 1.01), ylim=(0, min(axes.get_ylim()[1] * 1.15, 1.02)))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(loc="upper right")
    return figure


def roc_curve(analysis: Analysis) -> Figure:
    figure, (axes,) = panels(1, 3.6, 3.2)
    title = "Detecting wrong answers"
    label(
        axes, title, "False positive rate (correct, flagged)", "True positive rate (wrong, flagged)"
    )
    if not analysis.roc:
        note(axes, why_no_auc(analysis))
        return figure
    axes.plot([0, 1], [0, 1], color=MUTED, lw=0.5)
    for signal in CURVES:
        if curve := analysis.roc.get(signal.name):
            row = signal_metric(analysis, signal.name)
            text = f"{signal.title} {row['auc']:.3f}"
            if row["auc_low"] is not None:
                text += f" ({row['auc_low']:.2f}–{row['auc_high']:.2f})"
            rates = curve.false_positive_rate, curve.true_positive_rate
            axes.plot(*rates, label=text, clip_on=False, **signal.line)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    title = f"AUC, {analysis.n_correct:,} correct and {analysis.n_wrong:,} wrong"
    axes.legend(loc="lower right", title=title, title_fontsize=7, fontsize=7, alignment="left")
    return figure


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
    for signal in CURVES:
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
    for signal, marker in zip(CURVES[1:], "so", strict=True):
        if bins := analysis.reliability.get(signal.name):
            text = f"{signal.title}, Brier {bins.brier:.3f}"
            style = {"marker": marker, "ms": 3, "clip_on": False, **signal.line}
            axes.plot(bins.predicted, bins.observed, label=text, **style)
    axes.set(xlim=(0, 1), ylim=(0, 1), xticks=_QUARTERS, yticks=_QUARTERS)
    axes.legend(loc="upper left", fontsize=7)


def signal_metric(analysis: Analysis, name: str) -> dict[str, Any]:
    return analysis.metric(name, analysis.n_layers if name == "cross_entropy" else None)


def why_no_auc(analysis: Analysis) -> str:
    """A few words that fit into an empty panel."""
    if not analysis.scored:
        return "No example was scored"
    if analysis.n_wrong and analysis.n_correct:
        return "Too few examples"
    return f"Undefined: every answer\nis {'wrong' if analysis.n_wrong else 'correct'}"
