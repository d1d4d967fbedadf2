"""A text's figures: a bar over each token, as on the poster, and each token by each layer."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import AsinhNorm, LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from reslens.tasks.report.figures import fonts
from reslens.tasks.report.figures.canvas import heading, place
from reslens.tasks.report.figures.palette import BANDS, GRID, INK, MUTED, shade
from reslens.tasks.report.pieces import Piece, token_label

# In inches.
_PAGE, _LEFT, _LINE, _TOP, _BOTTOM, _TEXT_ROOM = 7.5, 0.58, 6.77, 0.68, 0.36, 0.22
_MAP_TOP, _MAP_BOTTOM = 0.62, 1.0
_DARKEST = 20.0  # nats


def token_bars(pieces: Sequence[Piece], title: str, subtitle: str) -> Figure:
    """The text runs in lines, as prose does, so it reads at any length."""
    size = 8.5 if len(pieces) <= 100 else 7.0
    bar = size / 60
    labels = [fonts.fit(token_label(piece.text).strip(), size, 1.6) for piece in pieces]
    widths = {text: max(fonts.width(text, size), bar) + size / 130 for text in set(labels)}
    centres, lines = _flow([widths[text] for text in labels])
    count = max(lines, default=0) + 1
    tallest = max(2.0 / count, 0.3)
    pitch = tallest + _TEXT_ROOM

    figure = Figure((_PAGE, _TOP + count * pitch + _BOTTOM))
    heading(figure, title, subtitle)
    axes = place(figure, _LEFT, _BOTTOM, _LINE, count * pitch)  # its data are in inches
    axes.set(xlim=(0, _LINE), ylim=(0, count * pitch))
    axes.set_axis_off()
    floors = _TEXT_ROOM + pitch * np.arange(count)[::-1]
    scores = [piece.cross_entropy for piece in pieces]
    top = max(1, math.ceil(max(filter(math.isfinite, scores), default=1)))

    step = math.ceil(top / 4) if count <= 3 else top
    top = step * math.ceil(top / step)
    for nats in range(0, top + 1, step):
        heights = floors + tallest * nats / top
        axes.hlines(heights, 0, _LINE, color=GRID if nats else MUTED, lw=0.5, zorder=0)
        for y in heights:
            axes.text(-0.05, y, str(nats), size=size - 1, color=MUTED, ha="right", va="center")
    caption = "Final-layer cross-entropy (nats)"
    axes.text(-0.36, axes.get_ylim()[1] / 2, caption, rotation=90, ha="center", va="center")

    outlines = []
    for piece, text, x, line in zip(pieces, labels, centres, lines, strict=True):
        low, high = floors[line], floors[line] + tallest * min(piece.cross_entropy, top) / top
        left, right = x - bar / 2, x + bar / 2
        outlines.append([(left, low), (left, high), (right, high), (right, low)])
        axes.text(x, low - size / 65, text, size=size, ha="center")
    colours = [shade(score)[0] for score in scores]
    axes.add_collection(
        PolyCollection(outlines, facecolors=colours, edgecolors=MUTED, lw=0.35, clip_on=False)
    )

    keys = [Patch(visible=False, label="Probability:")]
    keys += [Patch(fc=band.background, ec=MUTED, lw=0.35, label=band.label) for band in BANDS]
    marks = []
    if flagged := [box for box, piece in zip(outlines, pieces, strict=True) if piece.flagged]:
        xs, ys = [box[1][0] + bar / 2 for box in flagged], [box[1][1] + 0.04 for box in flagged]
        marks = axes.plot(xs, ys, "v", color=INK, ms=3, clip_on=False, label="flagged")
    figure.legend(
        handles=[*keys, *marks], loc="lower center", ncols=8, handlelength=1, columnspacing=1.2
    )
    return figure


def _flow(widths: Sequence[float]) -> tuple[list[float], list[int]]:
    """Each token's centre and line. A short text is spread out to fill the lines that it takes."""
    count = math.ceil(sum(widths) / _LINE)
    room = 0.999 * count * _LINE - (count - 1) * 1.5 * max(widths)  # a line's end may stay empty
    stretch = max(1.0, room / sum(widths))
    centres, lines, x, line = [], [], 0.0, 0
    for width in widths:
        if x + width * stretch > _LINE:
            x, line = 0.0, line + 1
        centres.append(x + width * stretch / 2)
        lines.append(line)
        x += width * stretch
    return centres, lines


def heat_map(pieces: Sequence[Piece], title: str, subtitle: str) -> Figure:
    """The text reads downwards, in columns."""
    columns = min(math.ceil(len(pieces) / 25), 3) if len(pieces) <= 150 else 5
    rows = math.ceil(len(pieces) / columns)
    size, pitch = (8.0, 0.18) if rows <= 25 else (6.5, 0.108)
    page = 7.5 if columns <= 3 else 9.5
    column_width = (page - 0.25) / columns
    labels = [token_label(piece.text).strip() for piece in pieces]
    widest = max(fonts.width(text, size) for text in set(labels))
    margin = min(widest + 0.12, column_width / 2, 1.8)
    labels = [fonts.fit(text, size, margin - 0.05) for text in labels]
    figure = Figure((page, _MAP_TOP + rows * pitch + _MAP_BOTTOM))
    heading(figure, title, subtitle)
    norm = AsinhNorm(1, vmin=0, vmax=_DARKEST)
    colours = _colours(norm)

    for column, start in enumerate(range(0, len(pieces), rows)):
        shown = pieces[start : start + rows]
        grid = np.array([piece.by_layer for piece in shown])  # (token, layer)
        left, bottom = (
            0.1 + column * column_width + margin,
            _MAP_BOTTOM + (rows - len(shown)) * pitch,
        )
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
