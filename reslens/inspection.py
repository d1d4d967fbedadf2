"""What `Lens.inspect` returns: one text, at every position and every layer."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from rich.console import Console

from reslens.core.errors import InputError
from reslens.core.files import write_files
from reslens.core.options import Options
from reslens.tasks.lens.positions import Grid, read_grid
from reslens.tasks.prompts.encoding import Tokens
from reslens.tasks.report import cells
from reslens.workflows.job import Model
from reslens.workflows.local import InProcess, data_of
from reslens.workflows.preparation import make_job

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Positions = range | slice | None


class Inspection:
    """What every layer predicts after every token. It displays in a notebook, and prints.

    `shade` is "probability" (the top token's), "entropy" or "cross_entropy" (the next token's).
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    @property
    def tokens(self) -> list[str]:
        """The text as the model saw it, with its start token."""
        return self._texts(self._grid.token_ids)

    @property
    def states(self) -> NDArray[np.float32]:
        """The residual stream, (position, layer, width), before any norm or lens."""
        return self._grid.states

    @property
    def layers(self) -> pa.Table:
        """A row for each position and layer. The last position has no next token."""
        grid = self._grid
        position, layer = np.indices(grid.entropy.shape).reshape(2, -1)
        tops, nats = grid.top_ids[..., 0].ravel(), grid.nats[..., 0].ravel()
        tokens = pa.array([*self.tokens, None], pa.string())
        return pa.table(
            {
                "position": position,
                "layer": layer,
                "token": tokens.take(position),
                "token_id": np.take(grid.token_ids, position),
                "top_token": self._texts(tops),
                "top_token_id": tops,
                "top_probability": np.exp(-grid.top_nats[..., 0]).ravel(),
                "entropy": grid.entropy.ravel(),
                "kl_to_final": grid.kl_to_final.ravel(),
                "next_token": tokens.take(position + 1),
                "cross_entropy": pa.array(nats, mask=np.isnan(nats)),
                "rank": pa.array(grid.ranks[..., 0].ravel(), mask=np.isnan(nats)),
            }
        )

    @property
    def tracked(self) -> pa.Table:
        """A row for each position, layer and tracked word. `token` is the word's first."""
        grid = self._grid
        nats = grid.nats[..., 1:]
        position, layer, word = np.indices(nats.shape).reshape(3, nats.size)
        return pa.table(
            {
                "position": position,
                "layer": layer,
                "word": pa.array(grid.tracked, pa.string()).take(word),
                "token": pa.array(self._texts(grid.tracked.values()), pa.string()).take(word),
                "probability": np.exp(-nats).ravel(),
                "rank": grid.ranks[..., 1:].ravel(),
            }
        )

    def plot(self, shade: str = "probability", positions: Positions = None) -> "Figure":
        """More than 60 positions are drawn without their tokens; `positions` picks fewer."""
        from reslens.tasks.report.figures.canvas import drawn
        from reslens.tasks.report.figures.grid_figure import grid_figure

        rows = cells.rows_of(len(self.states), positions)
        return drawn(grid_figure, self._grid, cells.shading_of(shade), rows)

    def print(self, shade: str = "probability", positions: Positions = None) -> None:
        """The grid in a terminal: `positions`, or else the last 24."""
        print(self._printed(shade, positions))

    def save(self, path: str | os.PathLike[str], shade: str = "probability") -> Path:
        """Write the page to an .html file, or with its figure into a folder. Returns its path."""
        from reslens.tasks.report.figures.canvas import render
        from reslens.tasks.report.figures.grid_figure import grid_figure
        from reslens.tasks.report.pages.grid_page import grid_page

        grid, shading, (folder, names) = self._grid, cells.shading_of(shade), files_at(path)
        figures = render("positions", grid_figure, grid, shading, range(len(self.states)))
        files = {names[0]: grid_page(grid, shading, figures), **figures}
        write_files(folder, {name: files[name] for name in names})
        return folder / names[0]

    def __repr__(self) -> str:
        return self._printed("probability", None)

    def _repr_html_(self) -> str:
        from reslens.tasks.report.pages.grid_page import grid_fragment

        return grid_fragment(self._grid, cells.SHADINGS["probability"])

    def _printed(self, shade: str, positions: Positions) -> str:
        console = Console(soft_wrap=True, force_jupyter=False)
        rows = cells.rows_of(len(self.states), positions, cells.ROWS)
        with console.capture() as captured:
            console.print(cells.terminal_grid(self._grid, cells.shading_of(shade), rows, console))
        return captured.get().rstrip()

    def _texts(self, tokens: Iterable[Any]) -> list[str]:
        return [self._grid.texts[token] for token in tokens]


def files_at(path: str | os.PathLike[str]) -> tuple[Path, list[str]]:
    """The folder that `save` writes into, and its files there, the page first."""
    place = Path(path).expanduser()
    if place.suffix.lower() in (".html", ".htm"):
        return place.parent, [place.name]
    return place, ["report.html", "positions.png", "positions.pdf"]


def encode_text(
    model: Model, text: str, track: str | Sequence[str], options: Options
) -> tuple[Tokens, dict[str, int]]:
    """The text's tokens, and each word's first as it would be written next. It needs no weights."""
    words = list(track) if isinstance(track, Iterable) and not isinstance(track, str) else [track]
    if not all(isinstance(given, str) for given in (text, *words)):
        raise InputError("inspect takes one text, as a string, and words to track, as strings")
    if not all(word.strip(" \t") for word in words):
        raise InputError("a word to track is empty")
    data = data_of([{"prompt": text, "answers": words}])
    job = make_job("score", model, data, replace(options, unlabelled=not words))
    (encoded,) = job.encoder.encode(data.table.to_pylist())
    if encoded.reason:
        raise InputError(f"cannot inspect the text: {encoded.reason}")
    firsts = (encoded.answer_ids[encoded.answer_of.index(at)][0] for at in range(len(words)))
    return encoded.context, dict(zip(words, firsts, strict=True))


def inspect_text(
    executor: InProcess, text: str, track: str | Sequence[str] | None, options: Options
) -> Inspection:
    model, replica = executor.model, executor.replica
    tokens, tracked = encode_text(model, text, () if track is None else track, options)
    lens = model.lens.name if model.lens else None
    with replica.evaluating():
        return Inspection(
            read_grid(replica.engine, replica.text, tokens, tracked, model.files.name, lens)
        )
