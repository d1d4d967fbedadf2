"""What each layer's attention and MLP add to the tracked words' logits."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from reslens.tasks.lens.parts import Attribution, LogitParts
from reslens.tasks.lens.positions import Grid
from reslens.tasks.report.cells import label_of, tracked_labels
from reslens.tasks.report.figures import fonts
from reslens.tasks.report.figures.canvas import NotebookFigure, heading, label, place
from reslens.tasks.report.palette import MUTED, SERIES
from reslens.tasks.report.wording import short_names

MOST_WORDS = 12  # a row each
_WIDTH, _ROW, _HEADING = 7.5, 2.4, 0.55  # inches
_BAR = 0.38  # of a layer
_ATTENTION, _MLP = SERIES[0], SERIES[4]  # dark and light, so they also differ in grey


def parts_figure(grid: Grid, attribution: Attribution, position: int) -> Figure:
    """A row for each word: the parts of its logit, and of its centred logit."""
    names = tracked_labels(grid)[:MOST_WORDS]
    figure = NotebookFigure((_WIDTH, _HEADING + _ROW * len(names)))
    (model,) = short_names([grid.model])
    after = label_of(grid, grid.token_ids[position]).strip()
    subtitle = f"{model}, after “{after}” at position {position}. "
    subtitle += "Centred is less the mean of all tokens."
    if len(names) < len(grid.tracked):
        subtitle += f" The first {len(names)} of {len(grid.tracked)} words."
    heading(figure, "What each layer's attention and MLP add to a word's logit", subtitle)

    for word, name in enumerate(names):
        bottom = _ROW * (len(names) - 1 - word) + 0.46
        left = place(figure, 0.65, bottom, 3.0, _ROW - 0.8)
        right = place(figure, 4.35, bottom, 3.0, _ROW - 0.8)
        name = fonts.fit(name, 9, 1.3)
        _draw_parts(left, attribution.logit, position, word)
        _draw_parts(right, attribution.centred, position, word)
        logit = attribution.logit.total[position, word]
        centred = attribution.centred.total[position, word]
        label(left, f"{name}: logit {logit:z.2f}", "Layer", "Added to the logit")
        label(right, f"{name}: centred logit {centred:z.2f}", "Layer", "Added to the centred logit")
    return figure


def _draw_parts(axes: Axes, parts: LogitParts, position: int, word: int) -> None:
    attention, mlp = parts.attention[position, :, word], parts.mlp[position, :, word]
    layers = np.arange(1, len(attention) + 1)
    rest = parts.embedding[position, word] + parts.bias[word]
    attention_label = f"Attention, {attention.sum():+z.2f} in all"
    keys = [
        axes.bar(layers - _BAR / 2, attention, _BAR, color=_ATTENTION, label=attention_label),
        axes.bar(layers + _BAR / 2, mlp, _BAR, color=_MLP, label=f"MLP, {mlp.sum():+z.2f}"),
        Patch(visible=False, label=f"Embedding and bias, {rest:+z.2f}"),
    ]
    axes.legend(handles=keys, loc="best", handlelength=1)
    axes.axhline(0, color=MUTED, lw=0.6)
    axes.set_xlim(0.4, len(layers) + 0.6)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 5, 10]))
