"""The poster's fourth figure: final-layer cross-entropy for each token of a text.

The text runs in lines, as prose does, with a bar over each token, so it reads at any length.
"""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from reslens.tasks.report.figures import fonts
from reslens.tasks.report.figures.canvas import heading, place
from reslens.tasks.report.figures.palette import BANDS, GRID, INK, MUTED, shade
from reslens.tasks.report.figures.pieces import Piece, token_label

# In inches.
_PAGE, _LEFT, _LINE, _TOP, _BOTTOM, _TEXT_ROOM = 7.5, 0.58, 6.77, 0.68, 0.36, 0.22


def token_bars(pieces: Sequence[Piece], title: str, subtitle: str) -> Figure:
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
