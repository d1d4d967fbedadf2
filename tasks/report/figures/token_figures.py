"""A text's figures: a bar over each token, as on the poster, and each token by each layer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import AsinhNorm, LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from reslens.tasks.report.figures import fonts
from reslens.tasks.report.figures.canvas import heading, place
from reslens.tasks.report.palette import BANDS, GRID, MUTED, shade
from reslens.tasks.report.shown_examples import Piece
from reslens.tasks.report.wording import token_label

# Lengths are in inches.
_PAGE_WIDTH = 7.5
_LINE_WIDTH = 6.77
_BARS_LEFT = 0.58
_BARS_TOP = 0.68
_BARS_BOTTOM = 0.36
_TEXT_HEIGHT = 0.22  # under each line of bars
_MAP_TOP = 0.62
_MAP_BOTTOM = 1.0
_DARKEST_NATS = 20.0


class TokenPlace(NamedTuple):
    line: int
    centre: float


def token_bars(pieces: Sequence[Piece], title: str, subtitle: str) -> Figure:
    """The text runs in lines, as prose does, so it reads at any length."""
    font_size = 8.5 if len(pieces) <= 100 else 7.0
    bar_width = font_size / 60
    gap = font_size / 130
    labels = [fonts.fit(token_label(piece.text).strip(), font_size, 1.6) for piece in pieces]
    places = _flow([max(fonts.width(text, font_size), bar_width) + gap for text in labels])
    n_lines = places[-1].line + 1
    tallest_bar = max(2.0 / n_lines, 0.3)
    line_height = tallest_bar + _TEXT_HEIGHT
    height = n_lines * line_height

    figure = Figure((_PAGE_WIDTH, _BARS_TOP + height + _BARS_BOTTOM))
    heading(figure, title, subtitle)
    axes = place(figure, _BARS_LEFT, _BARS_BOTTOM, _LINE_WIDTH, height)
    axes.set(xlim=(0, _LINE_WIDTH), ylim=(0, height))  # so its data are in inches
    axes.set_axis_off()
    floors = _TEXT_HEIGHT + line_height * np.arange(n_lines)[::-1]  # of each line's bars
    ticks = _ticks_in_nats(pieces, n_lines)
    top_nats = ticks[-1]
    for nats in ticks:
        _draw_tick(axes, nats, floors + tallest_bar * nats / top_nats, font_size - 1)
    caption = "Final-layer cross-entropy (nats)"
    axes.text(-0.36, height / 2, caption, rotation=90, ha="center", va="center")

    outlines = []
    for piece, text, (line, centre) in zip(pieces, labels, places, strict=True):
        bottom = floors[line]
        top = bottom + tallest_bar * min(piece.cross_entropy, top_nats) / top_nats
        left, right = centre - bar_width / 2, centre + bar_width / 2
        outlines.append([(left, bottom), (left, top), (right, top), (right, bottom)])
        axes.text(centre, bottom - font_size / 65, text, size=font_size, ha="center")
    colours = [shade(piece.cross_entropy)[0] for piece in pieces]
    axes.add_collection(
        PolyCollection(outlines, facecolors=colours, edgecolors=MUTED, lw=0.35, clip_on=False)
    )

    keys: list[Artist] = [Patch(visible=False, label="Probability:")]
    keys += [Patch(fc=band.background, ec=MUTED, lw=0.35, label=band.label) for band in BANDS]
    figure.legend(handles=keys, loc="lower center", ncols=8, handlelength=1, columnspacing=1.2)
    return figure


def _flow(widths: Sequence[float]) -> list[TokenPlace]:
    """A short text is spread out to fill the lines that it takes."""
    n_lines = math.ceil(sum(widths) / _LINE_WIDTH)
    lost_at_line_ends = (n_lines - 1) * 1.5 * max(widths)
    room = 0.999 * n_lines * _LINE_WIDTH - lost_at_line_ends
    stretch = max(1.0, room / sum(widths))
    places = []
    line, left = 0, 0.0
    for width in widths:
        if left + width * stretch > _LINE_WIDTH:
            line, left = line + 1, 0.0
        places.append(TokenPlace(line, left + width * stretch / 2))
        left += width * stretch
    return places


def _ticks_in_nats(pieces: Sequence[Piece], n_lines: int) -> range:
    """From 0 to over the tallest bar. Many lines have room for the two ends alone."""
    finite = [piece.cross_entropy for piece in pieces if math.isfinite(piece.cross_entropy)]
    highest = max(1, math.ceil(max(finite, default=1)))
    step = math.ceil(highest / 4) if n_lines <= 3 else highest
    return range(0, highest + step, step)


def _draw_tick(axes: Axes, nats: int, heights: NDArray[np.float64], font_size: float) -> None:
    """On every line of the text."""
    axes.hlines(heights, 0, _LINE_WIDTH, color=GRID if nats else MUTED, lw=0.5, zorder=0)
    for height in heights:
        axes.text(-0.05, height, str(nats), size=font_size, color=MUTED, ha="right", va="center")


def heat_map(pieces: Sequence[Piece], title: str, subtitle: str) -> Figure:
    """The text reads downwards, in columns."""
    if len(pieces) <= 150:
        n_columns, page_width = min(math.ceil(len(pieces) / 25), 3), _PAGE_WIDTH
    else:
        n_columns, page_width = 5, 9.5
    n_rows = math.ceil(len(pieces) / n_columns)
    font_size, row_height = (8.0, 0.18) if n_rows <= 25 else (6.5, 0.108)
    column_width = (page_width - 0.25) / n_columns
    labels = [token_label(piece.text).strip() for piece in pieces]
    widest = max(fonts.width(text, font_size) for text in labels)
    label_width = min(widest + 0.12, column_width / 2, 1.8)
    map_width = column_width - label_width
    labels = [fonts.fit(text, font_size, label_width - 0.05) for text in labels]

    figure = Figure((page_width, _MAP_TOP + n_rows * row_height + _MAP_BOTTOM))
    heading(figure, title, subtitle)
    norm = AsinhNorm(1, vmin=0, vmax=_DARKEST_NATS)
    colours = _colour_map(norm)
    for column, start in enumerate(range(0, len(pieces), n_rows)):
        in_column = slice(start, start + n_rows)
        nats = np.array([piece.by_layer for piece in pieces[in_column]])  # (token, layer)
        left = 0.1 + column * column_width + label_width
        bottom = _MAP_BOTTOM + (n_rows - len(nats)) * row_height
        axes = place(figure, left, bottom, map_width, len(nats) * row_height)
        axes.imshow(nats, cmap=colours, norm=norm, aspect="auto", interpolation="none")
        axes.xaxis.set_major_locator(MaxNLocator(12 // n_columns + 1, integer=True))
        axes.set(yticks=[], xlabel="Layer")
        axes.spines[:].set_visible(False)
        for row, text in enumerate(labels[in_column]):
            label = axes.text(-0.04 / map_width, row, text, size=font_size)
            label.set(ha="right", va="center_baseline", transform=axes.get_yaxis_transform())

    key = place(figure, page_width - 2.85, 0.36, 2.6, 0.09)
    colour_bar = figure.colorbar(
        ScalarMappable(norm, colours), key, orientation="horizontal", extend="max", format="{x:g}"
    )
    colour_bar.set_ticks([0, 1, 2, 5, 10, 20])
    colour_bar.minorticks_off()
    key.text(-0.04, 0.5, "Cross-entropy (nats)", ha="right", va="center", transform=key.transAxes)
    return figure


def _colour_map(norm: AsinhNorm) -> LinearSegmentedColormap:
    """The palette's bands, made continuous and carried on to the early layers' high values."""
    stops = [(0.0, BANDS[0].background)]
    stops += [(float(norm(band.typical)), band.background) for band in BANDS[1:]]
    stops.append((1.0, "#25101c"))
    return LinearSegmentedColormap.from_list("uncertainty", stops)
