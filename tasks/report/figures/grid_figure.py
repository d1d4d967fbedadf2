"""An inspected text by position and layer."""

import io
import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullLocator, StrMethodFormatter
from numpy.typing import NDArray

from reslens.tasks.lens.positions import Grid
from reslens.tasks.report.cells import Shading, colours, label_of, summary, tracked_labels
from reslens.tasks.report.figures import fonts
from reslens.tasks.report.figures.canvas import heading, label, layer_axis, place
from reslens.tasks.report.figures.palette import BANDS, MUTED, SERIES

MOST_ROWS = 60  # with more, a cell has no room for its token
_COLUMN, _ROW, _LEFT, _TOP, _LEGEND, _TRACKS = 0.56, 0.21, 1.25, 1.0, 0.45, 2.3  # inches
_DASHES = ("-", "--", "-.", ":")


class _Displayed(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has been used."""
        self.savefig(png := io.BytesIO(), format="png", dpi=130)
        return png.getvalue()


def grid_figure(grid: Grid, shading: Shading, rows: range) -> Figure:
    """The text reads downwards. Below it, the tracked words after the last of `rows`."""
    layers, worded = grid.n_layers + 1, len(rows) <= MOST_ROWS
    across = max(layers * _COLUMN if worded else 0, 6.1)
    up = len(rows) * _ROW if worded else 7.0
    floor = _TRACKS if grid.tracked else 0
    figure = _Displayed((_LEFT + across + 0.15, _TOP + up + _LEGEND + floor))
    title = "Each layer's top prediction after each token"
    heading(figure, title if worded else f"{shading.title}, after each token", summary(grid, rows))

    axes = place(figure, _LEFT, floor + _LEGEND, across, up)
    nats = shading.nats(grid)
    pixels = [[to_rgb(colours(value)[0]) for value in nats[at]] for at in rows]
    extent = (-0.5, layers - 0.5, rows[-1] + 0.5, rows[0] - 0.5)
    axes.imshow(pixels, extent=extent, aspect="auto", interpolation="none")
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.xaxis.set_label_position("top")
    axes.set_xlabel("Layer")
    if worded:
        _write_tokens(axes, grid, rows, nats, across / layers)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(13, integer=True))
        axes.set_ylabel("Position")

    keys = [Patch(visible=False, label=f"{shading.title}:")]
    keys += [
        Patch(fc=band.background, ec=MUTED, lw=0.35, label=name)
        for name, band in zip(shading.legend, BANDS, strict=True)
    ]
    anchor = (0.5, (floor + 0.15) / figure.get_figheight())
    figure.legend(
        handles=keys,
        loc="lower center",
        bbox_to_anchor=anchor,
        ncols=7,
        handlelength=1,
        columnspacing=1,
    )
    if grid.tracked:
        _draw_tracks(figure, grid, rows[-1])
    return figure


def _write_tokens(
    axes: Axes, grid: Grid, rows: range, nats: NDArray[np.float32], column: float
) -> None:
    layers = range(grid.n_layers + 1)
    own = (fonts.fit(label_of(grid, grid.token_ids[at]).strip(), 8, _LEFT - 0.45) for at in rows)
    axes.set_xticks(layers)
    axes.set_yticks([])
    axes.hlines(np.add(rows[1:], -0.5), *axes.get_xlim(), color="white", lw=0.8)
    axes.vlines(np.add(layers[1:], -0.5), *axes.get_ylim(), color="white", lw=0.8)
    for at, token in zip(rows, own, strict=True):
        axes.text(-0.5 - 0.06 / column, at, token, ha="right", va="center")
        axes.text(-0.5 - (_LEFT - 0.15) / column, at, str(at), size=6.5, color=MUTED, va="center")
        for layer in layers:
            top = fonts.fit(label_of(grid, grid.top_ids[at, layer, 0]).strip(), 6.5, column - 0.04)
            ink = colours(nats[at, layer])[1]
            axes.text(layer, at, top, size=6.5, color=ink, ha="center", va="center")


def _draw_tracks(figure: Figure, grid: Grid, at: int) -> None:
    left, right = (place(figure, start, 0.46, 2.2, _TRACKS - 0.85) for start in (0.7, 3.65))
    after = fonts.fit(label_of(grid, grid.token_ids[at]).strip(), 9, 0.9)
    label(left, f"Probability after “{after}”", "Layer", "Probability")
    label(right, f"Rank after “{after}”", "Layer", "Rank (1 is the top)")
    names = [
        "\n(as ".join(fonts.fit(part, 7.5, 1.0) for part in name.rsplit(" (as ", 1))
        for name in tracked_labels(grid)
    ]
    for index in range(len(names)):
        line: dict[str, Any] = {"color": SERIES[index % len(SERIES)]}
        line["ls"] = _DASHES[index % len(_DASHES)]
        left.plot(np.exp(-grid.nats[at, :, index + 1]), clip_on=False, **line)
        right.plot(grid.ranks[at, :, index + 1], clip_on=False, **line)
    left.set_ylim(0, max(left.get_ylim()[1], 0.001))
    left.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    right.set_yscale("log")
    right.set_ylim(10 ** math.ceil(math.log10(grid.ranks[at, :, 1:].max() + 1)), 1)
    right.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    right.yaxis.set_minor_locator(NullLocator())
    right.legend(right.lines, names, loc="upper left", bbox_to_anchor=(1.02, 1), handlelength=1.6)
    for axes in (left, right):
        layer_axis(axes, grid.n_layers)
