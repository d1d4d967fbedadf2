"""A scored run's figures: the poster's first three, and how far the scores can be trusted."""

from collections.abc import Collection
from itertools import cycle
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from matplotlib.transforms import offset_copy

from reslens.tasks.analysis.results import Analysis, Band, Bands, Floats
from reslens.tasks.report.figures.canvas import label, layer_axis, log_axis, nats_axis, note, panels
from reslens.tasks.report.figures.palette import CORRECT, INK, MUTED, SERIES, WRONG
from reslens.tasks.report.wording import interval, number

_QUARTERS = [0, 0.25, 0.5, 0.75, 1]
_CLASSES = (("Correct", CORRECT, "-"), ("Wrong", WRONG, "--"), ("Unlabelled", MUTED, ":"))
# The scores that have curves of their own, drawn alike everywhere.
_WITHOUT: dict[str, Any] = {"color": "#cc79a7", "ls": ":", "lw": 1.3}
_WITH: dict[str, Any] = {"color": "#009e73", "ls": "--", "lw": 1.1}
_PENS: dict[str, dict[str, Any]] = {
    "cross_entropy": {"color": INK, "ls": "-", "zorder": 3},
    "baseline": _WITHOUT,
    "trajectory": _WITH,
    "control": _WITHOUT,
    "control+trajectory": _WITH,
    "control+probe": {"color": "#e69f00", "ls": "-.", "lw": 1.1},
    "detector": {"color": "#56b4e9", "ls": "-", "lw": 1.1},
}


def first_panels(analysis: Analysis) -> dict[str, Bands | None]:
    """The titles of the first figure's panels, each with its bands or None for the AUC."""
    shown: dict[str, Bands | None] = {"To the answer's own tokens": analysis.emitted}
    if analysis.expected.correct or analysis.expected.wrong:
        shown["To the expected first token"] = analysis.expected
    if analysis.roc:  # beside the bands, which cannot show that a layer points the wrong way
        shown["Telling wrong from correct"] = None
    return shown


def cross_entropy_by_layer(analysis: Analysis) -> Figure:
    shown = first_panels(analysis)
    figure, row = panels(len(shown), 3.0 if len(shown) == 3 else 3.6, 2.8)
    highs = [band.high for bands in shown.values() if bands for band in _by_class(bands) if band]
    highest = max((float(high[np.isfinite(high)].max(initial=0)) for high in highs), default=1.0)
    for axes, (title, bands) in zip(row, shown.items(), strict=True):
        label(
            axes,
            title,
            "Layer",
            "Cross-entropy (nats, asinh scale)" if bands else "AUC, with 95% band",
        )
        if bands is None:
            _auc_by_layer(axes, analysis)
        elif highs:
            _draw_bands(axes, bands)
            nats_axis(axes, highest)
        else:
            note(axes, "No example was scored")
            continue
        layer_axis(axes, analysis.n_layers)
    return figure


def _by_class(bands: Bands) -> tuple[Band | None, ...]:
    return bands.correct, bands.wrong, bands.unlabelled


def _draw_bands(axes: Axes, bands: Bands) -> None:
    for (name, colour, dashes), band in zip(_CLASSES, _by_class(bands), strict=True):
        if band:
            layers = np.arange(len(band.median))
            axes.fill_between(layers, band.low, band.high, color=colour, alpha=0.16, lw=0)
            axes.plot(layers, band.median, dashes, color=colour, label=f"{name} ({band.count:,})")
    axes.legend(loc="best", title="Median and quartiles", title_fontsize=7, fontsize=7)


def _auc_by_layer(axes: Axes, analysis: Analysis) -> None:
    layers, auc, low, high = layer_aucs(analysis.metrics, "cross_entropy").T
    axes.axhspan(0, 0.5, color=WRONG, alpha=0.07, lw=0)
    axes.axhline(0.5, color=MUTED, lw=0.5)
    axes.text(0.03, 0.02, "Under 0.5, wrong answers look surer", size=7, transform=axes.transAxes)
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
    axes.set(ylim=(0, 1.005), yticks=_QUARTERS)
    axes.legend(loc="upper left", fontsize=7)


def final_distribution(analysis: Analysis) -> Figure:
    figure, (axes,) = panels(1, 3.6, 3.2)
    label(axes, "The final layer", "Final-layer cross-entropy (nats)", "Share of the class")
    scores, wrong = analysis.examples.final_score, analysis.examples.wrong
    if not len(scores):
        note(axes, "No example was scored")
        return figure
    count = int(np.clip(np.sqrt(len(scores)), 8, 50))
    edges = np.linspace(0, max(float(scores.max()), 0.01), count + 1)
    labelled = analysis.examples.labelled
    members = (labelled & ~wrong, wrong, ~labelled)
    for (name, colour, dashes), member in zip(_CLASSES, members, strict=True):
        if len(values := scores[member]):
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
        note(axes, _why_no_auc(analysis))
        return figure
    axes.plot([0, 1], [0, 1], color=MUTED, lw=0.5)
    for name, row in _drawn(analysis, analysis.roc).items():
        text = f"{_title(name)} {number(row['auc'])}"
        if row["auc_low"] is not None:
            text += f" ({interval(row['auc_low'], row['auc_high'])})"
        rates = analysis.roc[name].false_positive_rate, analysis.roc[name].true_positive_rate
        axes.plot(*rates, label=text, clip_on=False, **_PENS[name])
    axes.set(xlim=(0, 1), ylim=(0, 1))
    title = f"AUC, {analysis.n_correct:,} correct and {analysis.n_wrong:,} wrong"
    axes.legend(loc="lower right", title=title, title_fontsize=7, fontsize=7, alignment="left")
    return figure


def diagnostics(analysis: Analysis) -> Figure:
    figure, (cost, risk, reliability) = panels(3, 3.0, 2.8)
    label(cost, "AUC against cost", "Tokens computed for an answer", "AUC, with 95% interval")
    label(risk, "Risk and coverage", "Share kept, surest first", "Share wrong among those kept")
    label(reliability, "Reliability", "Predicted probability of error", "Observed share wrong")
    for axes, draw, curves in (
        (cost, _cost, analysis.roc),
        (risk, _risk_coverage, analysis.risk_coverage),
        (reliability, _reliability, analysis.reliability),
    ):
        if curves:
            draw(axes, analysis)
        else:
            note(axes, _why_no_auc(analysis))
    return figure


def _cost(axes: Axes, analysis: Analysis) -> None:
    """Most signals cost one pass. Of those it names the final layer's and the best."""
    rows = [row for row in ranked_signals(analysis) if row["cost"]]
    one_pass = analysis.metric("cross_entropy", analysis.n_layers)["cost"]
    best = next(row for row in rows if row["cost"] <= one_pass)
    named = [r for r in rows if r is best or r["signal"] == "cross_entropy" or r["cost"] > one_pass]
    named.sort(key=lambda row: (row["cost"], row["signal"]))
    others_colours = cycle([CORRECT, WRONG, "#7b4fa3", "#8c6d31", MUTED])
    for row, marker in zip(named, cycle("osD^vPX")):
        colour = _PENS[row["signal"]]["color"] if row["signal"] in _PENS else next(others_colours)
        beside = [other for other in named if 0.9 < other["cost"] / row["cost"] < 1.1]
        points = 4 * (beside.index(row) - (len(beside) - 1) / 2)  # or their intervals overprint
        moved = offset_copy(axes.transData, axes.get_figure(True), points, units="points")
        pen: dict[str, Any] = {"color": colour, "transform": moved, "clip_on": False}
        axes.plot(row["cost"], row["auc"], marker, label=_title(row["signal"]), ms=4, **pen)
        if row["auc_low"] is not None:
            axes.plot([row["cost"]] * 2, [row["auc_low"], row["auc_high"]], lw=0.8, **pen)
    others = np.array([(row["cost"], row["auc"]) for row in rows if row not in named])
    axes.plot(*others.T, "_", color=MUTED, ms=7, mew=0.7, label="Other signals")
    axes.axhline(0.5, color=MUTED, lw=0.5)
    costs = [row["cost"] for row in rows]
    log_axis(axes, min(costs) / 1.5, max(max(costs) * 1.5, min(costs) * 10))
    axes.set(ylim=(0, 1.005), yticks=_QUARTERS)
    axes.legend(loc="lower right", fontsize=7, labelspacing=0.3, handletextpad=0.2)


def _risk_coverage(axes: Axes, analysis: Analysis) -> None:
    for name, row in _drawn(analysis, analysis.risk_coverage).items():
        curve, text = analysis.risk_coverage[name], f"{_title(name)}, area {number(row['aurc'])}"
        axes.plot(curve.coverage, curve.risk, label=text, clip_on=False, **_PENS[name])
    axes.set(xlim=(0, 1), ylim=(0, 1), xticks=_QUARTERS, yticks=_QUARTERS)
    axes.legend(loc="best", fontsize=7)


def _reliability(axes: Axes, analysis: Analysis) -> None:
    axes.plot([0, 1], [0, 1], color=MUTED, lw=0.5)
    for name, marker in zip(_drawn(analysis, analysis.reliability), cycle("soD^")):
        bins = analysis.reliability[name]
        style = {"marker": marker, "ms": 3, "clip_on": False, **_PENS[name]}
        axes.plot(bins.predicted, bins.observed, label=f"{name} {number(bins.brier)}", **style)
    axes.set(xlim=(0, 1), ylim=(0, 1), xticks=_QUARTERS, yticks=_QUARTERS)
    small: dict[str, Any] = {"fontsize": 6.5, "title_fontsize": 6.5, "labelspacing": 0.2}
    axes.legend(loc="upper left", title="Brier score", alignment="left", handlelength=1, **small)


def layer_aucs(metrics: pa.Table, signal: str) -> Floats:
    """Rows of layer, AUC and the two ends of its interval, for the layers that have an AUC."""
    rows = [
        (row["layer"], row["auc"], row["auc_low"], row["auc_high"])
        for row in metrics.to_pylist()
        if row["signal"] == signal and row["layer"] is not None and row["auc"] is not None
    ]
    return np.array(sorted(rows), dtype=np.float64).reshape(-1, 4)


def ranked_signals(analysis: Analysis) -> list[dict[str, Any]]:
    """The metrics of the final layer and of whole answers, highest AUC first."""
    rows = [
        row
        for row in analysis.metrics.to_pylist()
        if row["auc"] is not None and row["layer"] in (None, analysis.n_layers)
        if row["signal"] != "kl_to_final"  # which is 0 at the final layer
    ]
    return sorted(rows, key=lambda row: -row["auc"])


def _drawn(analysis: Analysis, curves: Collection[str]) -> dict[str, dict[str, Any]]:
    """The metrics of the curves to draw. The pair with the control replaces the pair without."""
    hidden = ("baseline", "trajectory") if "control" in curves else ()
    rows = {row["signal"]: row for row in ranked_signals(analysis)}
    return {name: rows[name] for name in _PENS if name in curves and name not in hidden}


def _title(signal: str) -> str:
    return "Final layer" if signal == "cross_entropy" else signal


def _why_no_auc(analysis: Analysis) -> str:
    """A few words that fit into an empty panel."""
    if not analysis.n_wrong + analysis.n_correct:
        return "No answer has a label" if analysis.scored else "No example was scored"
    if analysis.n_wrong and analysis.n_correct:
        return "Too few examples"
    return f"Undefined: every answer\nis {'wrong' if analysis.n_wrong else 'correct'}"
