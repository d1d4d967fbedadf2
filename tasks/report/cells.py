"""An inspected text's cells, as its figure, its page and the terminal all show them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from reslens.core.errors import InputError
from reslens.core.escaping import visible
from reslens.tasks.lens.positions import Grid
from reslens.tasks.report.figures.palette import BANDS, GRID, INK, shade
from reslens.tasks.report.pieces import PART, token_label
from reslens.tasks.report.wording import MISSING, counted, percent, short_names
from reslens.tasks.report.wording import nats as two_places

ROWS = 24  # positions in one view
_CELL, _TOKEN = 8, 14  # columns of a terminal


class Shading(NamedTuple):
    title: str
    meaning: str
    nats: Callable[[Grid], NDArray[np.float32]]
    legend: list[str]  # for each of the palette's bands


_IN_NATS = [*(f"to {band.limit:.1f}" for band in BANDS[:-1]), f"over {BANDS[-2].limit:.1f}"]
SHADINGS = {
    "probability": Shading(
        "Probability of the top token",
        "A dark cell is a layer that gives even its top token little probability.",
        lambda grid: grid.top_nats[..., 0],
        [band.label for band in BANDS],
    ),
    "entropy": Shading(
        "Entropy (nats)",
        "Entropy is how widely a layer spreads its probability: 0 nats is all on one token, and "
        "4.6 is like a hundred equally likely ones.",
        lambda grid: grid.entropy,
        _IN_NATS,
    ),
    "cross_entropy": Shading(
        "Cross-entropy of the next token (nats)",
        "Cross-entropy is −log of the probability that a layer gives the token which really "
        "comes next: 0 nats is certainty, and 4.6 is 1%. The last row has no next token.",
        lambda grid: grid.nats[..., 0],
        _IN_NATS,
    ),
}


def shading_of(name: str) -> Shading:
    if (found := SHADINGS.get(str(name).replace("-", "_"))) is None:
        raise InputError(f"--shade {name} is not one of {', '.join(SHADINGS)}")
    return found


def colours(nats: float) -> tuple[str, str]:
    return (GRID, INK) if math.isnan(nats) else shade(nats)


def label_of(grid: Grid, token: int) -> str:
    """The token on one line. The tables keep a character's loose bytes, as `\\xe6`."""
    text = grid.texts[token]
    return PART if any(f"\\x{digit}" in text for digit in "89abcdef") else token_label(text)


def tracked_labels(grid: Grid) -> list[str]:
    """Each word, and its first token if that is not all of it."""
    firsts = {visible(word): label_of(grid, token).strip() for word, token in grid.tracked.items()}
    return [w if w.strip() == first else f"{w} (as “{first}”)" for w, first in firsts.items()]


def summary(grid: Grid, shown: range | None = None) -> str:
    (model,) = short_names([grid.model])
    lens = f"the fitted lens {grid.lens}" if grid.lens else "the logit lens"
    count = len(grid.token_ids)
    length = counted(count, "token")
    if shown is not None and len(shown) < count:
        length = f"Positions {shown[0]:,} to {shown[-1]:,} of {length}"
    return f"{length}, read by {model} through {lens}."


def rows_of(count: int, positions: slice | range | None, most: int | None = None) -> range:
    """The positions asked for, or else the last `most`."""
    every = range(count)
    if positions is None:
        return every[-most:] if most else every
    if not isinstance(positions, slice | range) or positions.step not in (None, 1):
        raise InputError(f"positions must be like range(100, 120), unlike {positions!r}")
    if not (rows := every[positions.start : positions.stop]):
        raise InputError(f"no such positions: the text has 0 to {every[-1]}")
    return rows


def terminal_grid(grid: Grid, shading: Shading, rows: range, console: Console) -> Text:
    """Where there is no colour, a line of numbers under each row stands in for it."""
    coloured = console.color_system is not None and not console.no_color
    room = max(2, (console.width - _TOKEN - 6) // (_CELL + 1)) if console.is_terminal else math.inf
    layers = range(grid.n_layers, -1, -max(1, math.ceil(grid.n_layers / (room - 1))))[::-1]
    nats, text = shading.nats(grid), Text(visible(summary(grid, rows)) + "\n")

    def line(head: str, cells: list[str], shades: NDArray[np.float32] | None = None) -> None:
        text.append("\n" + _cut(head, _TOKEN + 5) + " ")
        for layer in layers:
            style = _style(shades[layer]) if coloured and shades is not None else None
            text.append(_cut(cells[layer], _CELL) + " ", style)

    line("layer".rjust(_TOKEN + 4), [str(layer) for layer in range(grid.n_layers + 1)])
    for at in rows:
        tops = [label_of(grid, token).strip() for token in grid.top_ids[at, :, 0]]
        line(f"{at:>4} {label_of(grid, grid.token_ids[at]).strip()}", tops, nats[at])
        if not coloured:
            line("", [_number(value, shading is SHADINGS["probability"]) for value in nats[at]])
    text.append(f"\n\n{shading.title}" + (": " if coloured else ", under each layer's top token."))
    for name, band in zip(shading.legend, BANDS, strict=True) if coloured else ():
        text.append(f" {name} ", _style(band.typical))
    if layers.step > 1:
        text.append(f"\nOne layer in {layers.step} fits this terminal; the page has them all.")
    for index, word in enumerate(tracked_labels(grid), 1):
        own, ranks = grid.nats[rows[-1], :, index], grid.ranks[rows[-1], :, index]
        text.append(f"\n\n{word}, after position {rows[-1]}:")
        line("     probability", [_number(value, True) for value in own], own)
        line("     rank", [f"{rank:,}" for rank in ranks])
    return text


def _number(nats: float, as_probability: bool) -> str:
    if math.isnan(nats):
        return MISSING
    return percent(math.exp(-nats)) if as_probability else two_places(nats)


def _cut(text: str, width: int) -> str:
    return (
        set_cell_size(text, width - 1) + "…"
        if cell_len(text) > width
        else set_cell_size(text, width)
    )


def _style(nats: float) -> str:
    return "{1} on {0}".format(*colours(nats))
