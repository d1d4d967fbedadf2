"""Figures over the layers: cross-entropy by class, a probe's AUC, and a fitted lens's gain."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from reslens.tasks.analysis.results import LAYER_PROBE, Analysis, Bands, Quartiles
from reslens.tasks.report.figures.canvas import (
    QUARTERS,
    label,
    layer_axis,
    legend_below,
    legend_height,
    nats_axis,
    note,
    panels,
)
from reslens.tasks.report.palette import CORRECT, INK, MUTED, SERIES, WRONG
from reslens.tasks.report.signal_metrics import auc_by_layer
from reslens.tasks.report.wording import number

_PROBE, _CONTROL = SERIES[0], SERIES[3]
_PLACES = {
    "last": "the answer's last token",
    "prompt": "the prompt's last token",
    "mean": "the mean over the answer",
}


class ClassStyle(NamedTuple):
    name: str
    colour: str
    dashes: str


_CORRECT = ClassStyle("Correct", CORRECT, "-")
_WRONG = ClassStyle("Wrong", WRONG, "--")
_UNLABELLED = ClassStyle("Unlabelled", MUTED, ":")


def noting_layers_read(axis_name: str, layers: Sequence[int]) -> str:
    if len(layers) > layers[-1]:
        return axis_name
    return f"{axis_name} (only {len(layers)} layers were read)"


def count_layer_panels(analysis: Analysis) -> int:
    """Of `cross_entropy_by_layer`."""
    count = len(_bands_by_title(analysis))
    return count + 1 if analysis.roc else count


def cross_entropy_by_layer(analysis: Analysis) -> Figure:
    """Each layer's AUC stands beside the bands, which cannot show that it points the wrong way."""
    count = count_layer_panels(analysis)
    figure, row = panels(count, 3.0 if count == 3 else 3.6, 2.8)
    bands_by_title = _bands_by_title(analysis)
    x_label = noting_layers_read("Layer", analysis.layers_read)
    highest = max(_highest_quartile(bands) for bands in bands_by_title.values())
    for axes, (title, bands) in zip(row, bands_by_title.items(), strict=False):
        label(axes, title, x_label, "Cross-entropy (nats, asinh scale)")
        if _bands_by_class(bands):
            _draw_bands(axes, bands)
            nats_axis(axes, highest)
            layer_axis(axes, analysis.n_layers)
        else:
            note(axes, "No example was scored")
    if analysis.roc:
        _draw_aucs(row[-1], analysis)
    return figure


def _bands_by_title(analysis: Analysis) -> dict[str, Bands]:
    by_title = {"To the answer's own tokens": analysis.emitted}
    if analysis.expected.correct or analysis.expected.wrong:
        by_title["To the expected first token"] = analysis.expected
    return by_title


def _bands_by_class(bands: Bands) -> dict[ClassStyle, Quartiles]:
    """Of the classes that have examples."""
    by_class = {_CORRECT: bands.correct, _WRONG: bands.wrong, _UNLABELLED: bands.unlabelled}
    return {style: band for style, band in by_class.items() if band}


def _highest_quartile(bands: Bands) -> float:
    highest = 0.0
    for band in _bands_by_class(bands).values():
        highest = float(band.high[np.isfinite(band.high)].max(initial=highest))
    return highest


def _draw_bands(axes: Axes, bands: Bands) -> None:
    for style, band in _bands_by_class(bands).items():
        layers = np.flatnonzero(np.isfinite(band.median))  # those that were read
        low, median, high = band.low[layers], band.median[layers], band.high[layers]
        axes.fill_between(layers, low, high, color=style.colour, alpha=0.16, lw=0)
        name = f"{style.name} ({band.count:,})"
        axes.plot(layers, median, style.dashes, color=style.colour, label=name)
    axes.legend(loc="best", title="Median and quartiles", title_fontsize=7, fontsize=7)


def _draw_aucs(axes: Axes, analysis: Analysis) -> None:
    label(
        axes,
        "Telling wrong from correct",
        noting_layers_read("Layer", analysis.layers_read),
        "AUC, with 95% band",
    )
    axes.axhspan(0, 0.5, color=WRONG, alpha=0.07, lw=0)
    axes.axhline(0.5, color=MUTED, lw=0.5)
    axes.text(0.03, 0.02, "Under 0.5, wrong answers look surer", size=7, transform=axes.transAxes)

    curve = auc_by_layer(analysis.metrics, "cross_entropy")
    axes.fill_between(curve.layers, curve.low, curve.high, color=INK, alpha=0.13, lw=0)
    axes.plot(curve.layers, curve.auc, color=INK, label="Cross-entropy", zorder=3)

    curve = auc_by_layer(analysis.metrics, "entropy")
    axes.plot(curve.layers, curve.auc, "--", color=SERIES[4], lw=1.2, label="Entropy")

    curve = auc_by_layer(analysis.metrics, "kl_to_final")
    inner = curve.layers < analysis.n_layers  # at the final layer it is always 0
    layers, auc = curve.layers[inner], curve.auc[inner]
    axes.plot(layers, auc, ":", color=SERIES[5], lw=1.2, label="KL to final")

    axes.set(ylim=(0, 1.005), yticks=QUARTERS)
    axes.legend(loc="upper left", fontsize=7)
    layer_axis(axes, analysis.n_layers)


def final_distribution(analysis: Analysis) -> Figure:
    figure, (axes,) = panels(1, 3.6, 3.2)
    label(axes, "The final layer", "Final-layer cross-entropy (nats)", "Share of the class")
    examples = analysis.examples
    scores = examples.final_score
    if not len(scores):
        note(axes, "No example was scored")
        return figure
    n_bins = int(np.clip(np.sqrt(len(scores)), 8, 50))
    edges = np.linspace(0, max(float(scores.max()), 0.01), n_bins + 1)
    scores_by_class = {
        _CORRECT: scores[examples.labelled & ~examples.wrong],
        _WRONG: scores[examples.wrong],
        _UNLABELLED: scores[~examples.labelled],
    }
    for style, values in scores_by_class.items():
        if not len(values):
            continue
        counts, _ = np.histogram(np.maximum(values, 0), edges)
        name = f"{style.name} ({len(values):,})"
        steps = axes.stairs(counts / len(values), edges, fill=True, label=name)
        steps.set(facecolor=(style.colour, 0.2), edgecolor=style.colour)
        steps.set(linestyle=style.dashes, linewidth=1.2)
    axes.set(xlim=(0, edges[-1] * 1.01), ylim=(0, min(axes.get_ylim()[1] * 1.15, 1.02)))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(loc="upper right")
    return figure


def has_layer_probes(analysis: Analysis) -> bool:
    return len(auc_by_layer(analysis.metrics, LAYER_PROBE).layers) > 0


def probe_by_layer(analysis: Analysis, place: str) -> Figure:
    """Beside what needs no hidden state: the final layer's cross-entropy, and the control."""
    figure, (axes,) = panels(1, 3.6, 2.9, legend_height(3))
    label(axes, "A probe on one layer", "Layer", "AUC, with 95% interval")
    curve = auc_by_layer(analysis.metrics, LAYER_PROBE)
    has_every_layer = len(curve.layers) == analysis.n_layers + 1
    if has_every_layer:
        axes.fill_between(curve.layers, curve.low, curve.high, color=_PROBE, alpha=0.15, lw=0)
    else:  # a line would show layers that were not measured
        axes.vlines(curve.layers, curve.low, curve.high, color=_PROBE, lw=0.9, clip_on=False)
    name = f"Probe on {_PLACES[place]}"
    pattern = "o-" if has_every_layer else "o"
    axes.plot(curve.layers, curve.auc, pattern, color=_PROBE, ms=3, label=name, clip_on=False)

    final = analysis.summary.auc or 0.5
    axes.axhline(final, color=INK, lw=1, ls="--", label=f"Final layer, {number(final)}")
    if (control := analysis.metric("control").auc) is not None:
        axes.axhline(control, color=_CONTROL, lw=1.3, ls=":", label=f"control, {number(control)}")
    axes.axhline(0.5, color=MUTED, lw=0.5)
    axes.set_ylim(top=min(axes.get_ylim()[1] + 0.02, 1.005))
    layer_axis(axes, analysis.n_layers)
    legend_below(axes)
    return figure


def kl_by_layer(before: Sequence[float], after: Sequence[float]) -> Figure:
    figure, (axes,) = panels(1, 4.2, 3.0)
    label(axes, "KL to the final layer, on held-out text", "Layer", "KL (nats, asinh scale)")
    axes.plot(before, "--", color=MUTED, label="Logit lens", clip_on=False)
    axes.plot(after, color=CORRECT, label="Fitted lens", clip_on=False)
    layer_axis(axes, len(before) - 1)
    nats_axis(axes, max(*before, *after))
    axes.legend(loc="upper right")
    return figure
