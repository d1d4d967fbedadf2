"""An inspected text by position and layer, and what each layer adds to a word's logit."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullLocator, StrMethodFormatter
from numpy.typing import NDArray

from reslens.tasks.lens.parts import Attribution, LogitParts
from reslens.tasks.lens.positions import Grid
from reslens.tasks.report.figures import fonts
from reslens.tasks.report.figures.canvas import NotebookFigure, heading, label, layer_axis, place
from reslens.tasks.report.grid_cells import Shading, colours, label_of, summary, tracked_labels
from reslens.tasks.report.palette import BANDS, MUTED, SERIES
from reslens.tasks.report.wording import short_names

MAX_LABELLED_ROWS = 60  # with more, a cell has no room for its token
# Lengths are in inches.
_COLUMN_WIDTH = 0.56
_ROW_HEIGHT = 0.21
_NARROWEST_GRID = 6.1
_UNLABELLED_GRID_HEIGHT = 7.0
_LEFT = 1.25
_TOP = 1.0
_LEGEND_HEIGHT = 0.45
_TRACKS_HEIGHT = 2.3
_DASHES = ("-", "--", "-.", ":")

MOST_WORDS = 12  # a row each
_WIDTH, _ROW, _HEADING = 7.5, 2.4, 0.55  # inches
_BAR = 0.38  # of a layer
_ATTENTION, _MLP = SERIES[0], SERIES[4]  # dark and light, so they also differ in grey


def grid_figure(grid: Grid, shading: Shading, rows: range) -> Figure:
    """The text reads downwards. Below it, the tracked words after the last of `rows`."""
    n_columns = grid.n_layers + 1
    has_tokens = len(rows) <= MAX_LABELLED_ROWS
    if has_tokens:
        title = "Each layer's top prediction after each token"
        width = max(n_columns * _COLUMN_WIDTH, _NARROWEST_GRID)
        height = len(rows) * _ROW_HEIGHT
    else:
        title = f"{shading.title}, after each token"
        width, height = _NARROWEST_GRID, _UNLABELLED_GRID_HEIGHT
    tracks_height = _TRACKS_HEIGHT if grid.tracked else 0
    figure = NotebookFigure((_LEFT + width + 0.15, _TOP + height + _LEGEND_HEIGHT + tracks_height))
    heading(figure, title, summary(grid, rows))

    axes = place(figure, _LEFT, tracks_height + _LEGEND_HEIGHT, width, height)
    nats = shading.nats(grid)
    pixels = [_backgrounds(nats[position]) for position in rows]
    extent = (-0.5, n_columns - 0.5, rows[-1] + 0.5, rows[0] - 0.5)
    axes.imshow(pixels, extent=extent, aspect="auto", interpolation="none")
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.xaxis.set_label_position("top")
    axes.set_xlabel("Layer")
    if has_tokens:
        _write_tokens(axes, grid, rows, nats, width / n_columns)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(13, integer=True))
        axes.set_ylabel("Position")

    _draw_legend(figure, shading, bottom=tracks_height + 0.15)
    if grid.tracked:
        _draw_tracks(figure, grid, rows[-1])
    return figure


def _backgrounds(nats_by_layer: NDArray[np.float32]) -> list[tuple[float, float, float]]:
    return [to_rgb(colours(nats)[0]) for nats in nats_by_layer]


def _fitted_token(grid: Grid, token_id: int, font_size: float, inches: float) -> str:
    return fonts.fit(label_of(grid, token_id).strip(), font_size, inches)


def _write_tokens(
    axes: Axes, grid: Grid, rows: range, nats: NDArray[np.float32], column_width: float
) -> None:
    layers = range(grid.n_layers + 1)
    axes.set_xticks(layers)
    axes.set_yticks([])
    axes.hlines(np.add(rows[1:], -0.5), *axes.get_xlim(), color="white", lw=0.8)
    axes.vlines(np.add(layers[1:], -0.5), *axes.get_ylim(), color="white", lw=0.8)
    # In columns, where the grid's left edge is -0.5.
    token_x = -0.5 - 0.06 / column_width
    position_x = -0.5 - (_LEFT - 0.15) / column_width
    for position in rows:
        token = _fitted_token(grid, grid.token_ids[position], 8, _LEFT - 0.45)
        axes.text(token_x, position, token, ha="right", va="center")
        axes.text(position_x, position, str(position), size=6.5, color=MUTED, va="center")
        for layer in layers:
            top = _fitted_token(grid, grid.top_ids[position, layer, 0], 6.5, column_width - 0.04)
            _, foreground = colours(nats[position, layer])
            axes.text(layer, position, top, size=6.5, color=foreground, ha="center", va="center")


def _draw_legend(figure: Figure, shading: Shading, bottom: float) -> None:
    keys = [Patch(visible=False, label=f"{shading.title}:")]
    for name, band in zip(shading.legend, BANDS, strict=True):
        keys.append(Patch(fc=band.background, ec=MUTED, lw=0.35, label=name))
    figure.legend(
        handles=keys,
        loc="lower center",
        bbox_to_anchor=(0.5, bottom / figure.get_figheight()),
        ncols=len(keys),
        handlelength=1,
        columnspacing=1,
    )


def _draw_tracks(figure: Figure, grid: Grid, position: int) -> None:
    probability_axes = place(figure, 0.7, 0.46, 2.2, _TRACKS_HEIGHT - 0.85)
    rank_axes = place(figure, 3.65, 0.46, 2.2, _TRACKS_HEIGHT - 0.85)
    token = _fitted_token(grid, grid.token_ids[position], 9, 0.9)
    label(probability_axes, f"Probability after “{token}”", "Layer", "Probability")
    label(rank_axes, f"Rank after “{token}”", "Layer", "Rank (1 is the top)")

    # (layer, tracked word), without the text's own next token
    probabilities = np.exp(-grid.nats[position, :, 1:])
    ranks = grid.ranks[position, :, 1:]
    for word in range(len(grid.tracked)):
        colour, dashes = SERIES[word % len(SERIES)], _DASHES[word % len(_DASHES)]
        probability_axes.plot(probabilities[:, word], color=colour, ls=dashes, clip_on=False)
        rank_axes.plot(ranks[:, word], color=colour, ls=dashes, clip_on=False)

    probability_axes.set_ylim(0, max(probability_axes.get_ylim()[1], 0.001))
    probability_axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    layer_axis(probability_axes, grid.n_layers)

    rank_axes.set_yscale("log")
    rank_axes.set_ylim(10 ** math.ceil(math.log10(ranks.max() + 1)), 1)
    rank_axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    rank_axes.yaxis.set_minor_locator(NullLocator())
    layer_axis(rank_axes, grid.n_layers)
    names = [_legend_entry(name) for name in tracked_labels(grid)]
    rank_axes.legend(
        rank_axes.lines, names, loc="upper left", bbox_to_anchor=(1.02, 1), handlelength=1.6
    )


def _legend_entry(tracked_label: str) -> str:
    """A word's first token, where the label gives it, goes on a line of its own."""
    parts = tracked_label.rsplit(" (as ", 1)
    return "\n(as ".join(fonts.fit(part, 7.5, 1.0) for part in parts)


def parts_figure(grid: Grid, attribution: Attribution, position: int) -> Figure:
    """A row for each word: the parts of its centred logit, and of its logit."""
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
        centred_axes = place(figure, 0.65, bottom, 3.0, _ROW - 0.8)
        logit_axes = place(figure, 4.35, bottom, 3.0, _ROW - 0.8)
        name = fonts.fit(name, 9, 1.3)
        _draw_parts(logit_axes, attribution.logit, position, word)
        _draw_parts(centred_axes, attribution.centred, position, word)
        logit = attribution.logit.total[position, word]
        centred = attribution.centred.total[position, word]
        label(logit_axes, f"{name}: logit {logit:z.2f}", "Layer", "Added to the logit")
        label(
            centred_axes,
            f"{name}: centred logit {centred:z.2f}",
            "Layer",
            "Added to the centred logit",
        )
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
