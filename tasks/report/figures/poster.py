"""The first three figures of the poster: cross-entropy by layer, its distribution, its ROC."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from reslens.tasks.analysis.results import Analysis, Bands
from reslens.tasks.report.figures.canvas import label, layer_axis, nats_axis, note, panels
from reslens.tasks.report.figures.curves import SIGNALS, signal_metric, why_no_auc
from reslens.tasks.report.figures.palette import CORRECT, MUTED, WRONG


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
    for signal in SIGNALS:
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
