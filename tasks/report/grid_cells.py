"""An inspected text's cells, as its figure, its page and the terminal all show them."""

import math
import re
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
from reslens.tasks.report import wording
from reslens.tasks.report.palette import BANDS, GRID, INK, shade

ROWS = 24  # positions in one view
# In columns of a terminal. A line starts with a position and its token.
_CELL_WIDTH = 8
_HEAD_WIDTH = 19
_LOOSE_BYTE = re.compile(r"\\x[89a-f]")  # how the tables keep part of a character, as `\xe6`


class Shading(NamedTuple):
    title: str
    meaning: str
    nats: Callable[[Grid], NDArray[np.float32]]  # (position, layer)
    legend: list[str]  # for each of the palette's bands


_LEGEND_IN_NATS = [f"to {band.limit:.1f}" for band in BANDS[:-1]] + [f"over {BANDS[-2].limit:.1f}"]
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
        _LEGEND_IN_NATS,
    ),
    "cross_entropy": Shading(
        "Cross-entropy of the next token (nats)",
        "Cross-entropy is −log of the probability that a layer gives the token which really "
        "comes next: 0 nats is certainty, and 4.6 is 1%. The last row has no next token.",
        lambda grid: grid.nats[..., 0],
        _LEGEND_IN_NATS,
    ),
}


def shading_of(name: str) -> Shading:
    key = str(name).replace("-", "_")
    if key not in SHADINGS:
        raise InputError(f"--shade {name} is not one of {', '.join(SHADINGS)}")
    return SHADINGS[key]


def colours(nats: float) -> tuple[str, str]:
    """Background and foreground. A cell without a value is grey."""
    if math.isnan(nats):
        return GRID, INK
    return shade(nats)


def label_of(grid: Grid, token_id: int) -> str:
    """The token on one line."""
    text = grid.texts[token_id]
    if _LOOSE_BYTE.search(text):
        return wording.PARTIAL_CHARACTER
    return wording.token_label(text)


def tracked_labels(grid: Grid) -> list[str]:
    """Each word, and its first token if that is not all of it."""
    labels = []
    for word, token_id in grid.tracked.items():
        label = visible(word)
        first_token = label_of(grid, token_id).strip()
        if label.strip() != first_token:
            label += f" (as “{first_token}”)"
        labels.append(label)
    return labels


def summary(grid: Grid, shown: range) -> str:
    lens = f"the fitted lens {grid.lens}" if grid.lens else "the logit lens"
    length = wording.counted(len(grid.token_ids), "token")
    if len(shown) < len(grid.token_ids):
        length = f"Positions {shown[0]:,} to {shown[-1]:,} of {length}"
    return f"{length}, read by {wording.last_part(grid.model)} through {lens}."


def finding(grid: Grid, position: int) -> str:
    """What the model predicts there and from which layer on, and how the tracked words fare."""
    tops = grid.top_ids[position, :, 0]
    settles_at = int(np.flatnonzero(tops != tops[-1]).max(initial=-1)) + 1
    since = f"from layer {settles_at} of {grid.n_layers} on"
    if settles_at in (0, grid.n_layers):
        since = "only at the last layer" if settles_at else "at every layer"
    after, top = (label_of(grid, token).strip() for token in (grid.token_ids[position], tops[-1]))
    probability = _probability_text(grid.top_nats[position, -1, 0])
    sentences = [
        f"After “{after}” the model predicts “{top}” ({probability}), which leads {since}."
    ]
    for index, word in enumerate(tracked_labels(grid), 1):  # 0 is the text's next token
        by_layer = [_probability_text(nats) for nats in grid.nats[position, :, index]]
        peak = int(grid.nats[position, :, index].argmin())
        fall = f", down from {by_layer[peak]} at layer {peak}" * (by_layer[peak] != by_layer[-1])
        rank = grid.ranks[position, -1, index]
        sentences.append(f"“{word}” ends at rank {rank:,}, with {by_layer[-1]}{fall}.")
    return " ".join(sentences)


def rows_of(count: int, positions: slice | range | None, most: int | None = None) -> range:
    """The positions asked for, or else the last `most`."""
    all_rows = range(count)
    if positions is None:
        return all_rows[-most:] if most else all_rows
    if not isinstance(positions, slice | range) or positions.step not in (None, 1):
        raise InputError(f"positions must be like range(100, 120), unlike {positions!r}")
    rows = all_rows[positions.start : positions.stop]
    if not rows:
        raise InputError(f"no such positions: the text has 0 to {all_rows[-1]}")
    return rows


def terminal_grid(grid: Grid, shading: Shading, rows: range, console: Console) -> Text:
    """Where there is no colour, a line of numbers under each row stands in for it."""
    coloured = console.color_system is not None and not console.no_color
    layers = _layers_that_fit(grid.n_layers, console)
    nats = shading.nats(grid)
    as_text = _probability_text if shading is SHADINGS["probability"] else _nats_text
    text = Text(f"{visible(finding(grid, rows[-1]))}\n{visible(summary(grid, rows))}\n")

    def add_line(head: str, cells: list[str], shades: NDArray[np.float32] | None = None) -> None:
        text.append("\n" + _to_width(head, _HEAD_WIDTH) + " ")
        for layer in layers:
            style = _style(shades[layer]) if coloured and shades is not None else None
            text.append(_to_width(cells[layer], _CELL_WIDTH) + " ", style)

    add_line("layer".rjust(_HEAD_WIDTH - 1), [str(layer) for layer in range(grid.n_layers + 1)])
    for position in rows:
        token = label_of(grid, grid.token_ids[position]).strip()
        top_tokens = [label_of(grid, top).strip() for top in grid.top_ids[position, :, 0]]
        add_line(f"{position:>4} {token}", top_tokens, nats[position])
        if not coloured:
            add_line("", [as_text(value) for value in nats[position]])

    if coloured:
        text.append(f"\n\n{shading.title}: ")
        for name, band in zip(shading.legend, BANDS, strict=True):
            text.append(f" {name} ", _style(band.typical))
    else:
        text.append(f"\n\n{shading.title}, under each layer's top token.")
    if layers.step > 1:
        text.append(f"\nOne layer in {layers.step} fits this terminal; the page has them all.")

    last_position = rows[-1]
    for index, word in enumerate(tracked_labels(grid), 1):  # 0 is the text's next token
        word_nats = grid.nats[last_position, :, index]
        text.append(f"\n\n{word}, after position {last_position}:")
        add_line("     probability", [_probability_text(value) for value in word_nats], word_nats)
        add_line("     rank", [f"{rank:,}" for rank in grid.ranks[last_position, :, index]])
    return text


def _layers_that_fit(n_layers: int, console: Console) -> range:
    """Evenly spaced, and ending with the final one."""
    if not console.is_terminal:
        return range(n_layers + 1)
    columns = max(2, (console.width - _HEAD_WIDTH - 1) // (_CELL_WIDTH + 1))
    stride = max(1, math.ceil(n_layers / (columns - 1)))
    return range(n_layers % stride, n_layers + 1, stride)


def _nats_text(nats: float) -> str:
    return wording.MISSING if math.isnan(nats) else wording.nats(nats)


def _probability_text(nats: float) -> str:
    return wording.MISSING if math.isnan(nats) else wording.percent(math.exp(-nats))


def _to_width(text: str, width: int) -> str:
    if cell_len(text) > width:
        return set_cell_size(text, width - 1) + "…"
    return set_cell_size(text, width)


def _style(nats: float) -> str:
    background, foreground = colours(nats)
    return f"{foreground} on {background}"
