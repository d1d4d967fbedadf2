"""Cross-entropy for each token and layer. The text reads downwards, in columns."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import AsinhNorm, LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from reslens.tasks.report.figures import fonts
from reslens.tasks.report.figures.canvas import heading, place
from reslens.tasks.report.figures.palette import BANDS
from reslens.tasks.report.figures.pieces import Piece, token_label

_DARKEST = 20.0  # nats
_TOP, _BOTTOM = 0.62, 1.0  # inches


def heat_map(pieces: Sequence[Piece], title: str, subtitle: str) -> Figure:
    columns = min(math.ceil(len(pieces) / 25), 3) if len(pieces) <= 150 else 5
    rows = math.ceil(len(pieces) / columns)
    size, pitch = (8.0, 0.18) if rows <= 25 else (6.5, 0.108)
    page = 7.5 if columns <= 3 else 9.5
    column_width = (page - 0.25) / columns
    labels = [token_label(piece.text).strip() for piece in pieces]
    widest = max(fonts.width(text, size) for text in set(labels))
    margin = min(widest + 0.12, column_width / 2, 1.8)
    labels = [fonts.fit(text, size, margin - 0.05) for text in labels]
    figure = Figure((page, _TOP + rows * pitch + _BOTTOM))
    heading(figure, title, subtitle)
    norm = AsinhNorm(1, vmin=0, vmax=_DARKEST)
    colours = _colours(norm)

    for column, start in enumerate(range(0, len(pieces), rows)):
        shown = pieces[start : start + rows]
        grid = np.array([piece.by_layer for piece in shown])  # (token, layer)
        left, bottom = 0.1 + column * column_width + margin, _BOTTOM + (rows - len(shown)) * pitch
        axes = place(figure, left, bottom, column_width - margin, len(shown) * pitch)
        axes.imshow(grid, cmap=colours, norm=norm, aspect="auto", interpolation="none")
        axes.xaxis.set_major_locator(MaxNLocator(12 // columns + 1, integer=True))
        axes.set(yticks=[], xlabel="Layer")
        axes.spines[:].set_visible(False)
        beside = axes.get_yaxis_transform()
        x = -0.04 / (column_width - margin)
        for row, text in enumerate(labels[start : start + rows]):
            axes.text(x, row, text, size=size, ha="right", va="center_baseline", transform=beside)

    key = place(figure, page - 2.85, 0.36, 2.6, 0.09)
    bar = figure.colorbar(
        ScalarMappable(norm, colours), key, orientation="horizontal", extend="max", format="{x:g}"
    )
    bar.set_ticks([0, 1, 2, 5, 10, 20])
    bar.minorticks_off()
    key.text(-0.04, 0.5, "Cross-entropy (nats)", ha="right", va="center", transform=key.transAxes)
    return figure


def _colours(norm: AsinhNorm) -> LinearSegmentedColormap:
    """The palette's bands, made continuous and carried on to the early layers' high values."""
    stops = [(float(norm(band.typical)), band.background) for band in BANDS[1:]]
    stops = [(0.0, BANDS[0].background), *stops, (1.0, "#25101c")]
    return LinearSegmentedColormap.from_list("uncertainty", stops)
