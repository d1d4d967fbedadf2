"""A probe's AUC at each stored layer."""

from matplotlib.figure import Figure

from reslens.tasks.analysis.results import LAYER_PROBE, Analysis
from reslens.tasks.report.figures.canvas import (
    label,
    layer_axis,
    legend_below,
    legend_height,
    panels,
)
from reslens.tasks.report.palette import INK, MUTED, SERIES
from reslens.tasks.report.signal_metrics import auc_by_layer
from reslens.tasks.report.wording import number

_PROBE, _CONTROL = SERIES[0], SERIES[3]
_PLACES = {
    "last": "the answer's last token",
    "prompt": "the prompt's last token",
    "mean": "the mean over the answer",
}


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

    final = analysis.metric("cross_entropy", analysis.n_layers)["auc"]
    axes.axhline(final, color=INK, lw=1, ls="--", label=f"Final layer, {number(final)}")
    if (control := analysis.metric("control")["auc"]) is not None:
        axes.axhline(control, color=_CONTROL, lw=1.3, ls=":", label=f"control, {number(control)}")
    axes.axhline(0.5, color=MUTED, lw=0.5)
    axes.set_ylim(top=min(axes.get_ylim()[1] + 0.02, 1.005))
    layer_axis(axes, analysis.n_layers)
    legend_below(axes)
    return figure
