"""What a fitted lens gains over the logit lens."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from reslens.tasks.report.figures.canvas import label, layer_axis, nats_axis, panels
from reslens.tasks.report.palette import CORRECT, MUTED


def kl_by_layer(before: Sequence[float], after: Sequence[float]) -> Figure:
    figure, (axes,) = panels(1, 4.2, 3.0)
    label(axes, "KL to the final layer, on held-out text", "Layer", "KL (nats, asinh scale)")
    axes.plot(before, "--", color=MUTED, label="Logit lens", clip_on=False)
    axes.plot(after, color=CORRECT, label="Fitted lens", clip_on=False)
    layer_axis(axes, len(before) - 1)
    nats_axis(axes, max(*before, *after))
    axes.legend(loc="upper right")
    return figure
