"""What `Lens.inspect` returns: one text, at every position and every layer."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from rich.console import Console

from reslens.core.errors import InputError
from reslens.core.files import PAGE, claim_files, refuse_run_report, write_files
from reslens.core.options import Options
from reslens.tasks.data.example import Example, examples_of
from reslens.tasks.lens.parts import Attribution, attribute_logits
from reslens.tasks.lens.positions import Grid, read_grid
from reslens.tasks.models.blocks import UnsupportedModelError
from reslens.tasks.prompts.encoded import Skipped, Tokens
from reslens.tasks.report import grid_cells
from reslens.tasks.report.tables import parts_table
from reslens.workflows.job.in_process import InProcess
from reslens.workflows.job.job import Model
from reslens.workflows.job.job_data import given_data
from reslens.workflows.job.preparation import make_job

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Positions = range | slice | None


class Inspection:
    """What every layer predicts after every token. It displays in a notebook, and prints.

    `shade` is "probability" (the top token's), "entropy" or "cross_entropy" (the next token's).
    """

    def __init__(self, grid: Grid, attribution: Attribution | None = None) -> None:
        self._grid = grid
        self._attribution = attribution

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
        tops = grid.top_ids[..., 0].ravel()
        nats = grid.nats[..., 0].ravel()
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

    @property
    def parts(self) -> pa.Table:
        """A row for each position, tracked word and part of its logit. It needs `parts=True`.

        A word's `contribution`s at a position sum to the model's logit, before any soft cap.
        """
        return parts_table.arrow_parts(self._grid, self._required_attribution())

    def plot_parts(self, position: int = -1) -> "Figure":
        """The parts of each tracked word's logit, after the token at `position`."""
        from reslens.tasks.report.figures.canvas import drawn
        from reslens.tasks.report.figures.inspection_figures import parts_figure

        count = len(self.states)
        if not isinstance(position, int | np.integer) or not -count <= position < count:
            raise InputError(f"no such position: {position!r}; the text has 0 to {count - 1}")
        return drawn(parts_figure, self._grid, self._required_attribution(), position % count)

    def plot(self, shade: str = "probability", positions: Positions = None) -> "Figure":
        """More than 60 positions are drawn without their tokens; `positions` picks fewer."""
        from reslens.tasks.report.figures.canvas import drawn
        from reslens.tasks.report.figures.inspection_figures import grid_figure

        rows = grid_cells.rows_of(len(self.states), positions)
        return drawn(grid_figure, self._grid, grid_cells.shading_of(shade), rows)

    def print(self, shade: str = "probability", positions: Positions = None) -> None:
        """The grid in a terminal: `positions`, or else the last 24."""
        print(self._printed(shade, positions))

    def save(self, path: str | os.PathLike[str], shade: str = "probability") -> Path:
        """Write the page to an .html file, or with its figures into a folder. Returns its path."""
        from reslens.tasks.report.figures.canvas import render
        from reslens.tasks.report.figures.inspection_figures import grid_figure, parts_figure
        from reslens.tasks.report.pages.inspection_page import grid_page

        grid, attribution = self._grid, self._attribution
        shading = grid_cells.shading_of(shade)
        page_path = claim_output(path, parts=attribution is not None)
        positions = range(len(self.states))
        figures = render("positions", grid_figure, grid, shading, positions)
        if attribution:
            figures |= render("parts", parts_figure, grid, attribution, positions[-1])
        files = {page_path.name: grid_page(grid, shading, figures, attribution)}
        if not _is_page(path):
            files |= figures
        write_files(page_path.parent, files)
        return page_path

    def __repr__(self) -> str:
        return self._printed("probability", None)

    def _repr_html_(self) -> str:
        from reslens.tasks.report.pages.inspection_page import grid_fragment, parts_section

        html = grid_fragment(self._grid, grid_cells.SHADINGS["probability"])
        if self._attribution:
            html += parts_section(self._grid, self._attribution)
        return html

    def _printed(self, shade: str, positions: Positions) -> str:
        console = Console(soft_wrap=True, force_jupyter=False)
        rows = grid_cells.rows_of(len(self.states), positions, grid_cells.ROWS)
        with console.capture() as captured:
            console.print(
                grid_cells.terminal_grid(self._grid, grid_cells.shading_of(shade), rows, console)
            )
        text = captured.get().rstrip()
        if self._attribution:
            text += "\n\n" + parts_table.terminal_parts(self._grid, self._attribution, rows[-1])
        return text

    def _required_attribution(self) -> Attribution:
        if self._attribution is None:
            raise InputError("this inspection has no parts; make it with inspect(..., parts=True)")
        return self._attribution

    def _texts(self, tokens: Iterable[Any]) -> list[str]:
        return [self._grid.texts[token] for token in tokens]


def claim_output(path: str | os.PathLike[str], parts: bool) -> Path:
    """Where `save` writes its page, unless a run's report or a user's file is in the way."""
    location = Path(path).expanduser()
    if _is_page(path):
        page, figures = location, []
    else:
        page, figures = location / PAGE, ["positions.png", "positions.pdf"]
        if parts:
            figures += ["parts.png", "parts.pdf"]
    refuse_run_report(page)
    claim_files(page.parent, [page.name, *figures])
    return page


def _is_page(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in (".html", ".htm")


def check_parts(track: Collection[str]) -> None:
    if not track:
        raise InputError("--parts needs a word whose logit to take apart; give one with --track")


def encode_text(
    model: Model, text: str, track: str | Sequence[str], options: Options
) -> tuple[Tokens, dict[str, int]]:
    """The text's tokens, and each word's first as it would be written next. It needs no weights."""
    is_several = isinstance(track, Iterable) and not isinstance(track, str)
    words: list[Any] = list(track) if is_several else [track]
    if not all(isinstance(value, str) for value in (text, *words)):
        raise InputError("inspect takes one text, as a string, and words to track, as strings")
    if not all(word.strip(" \t") for word in words):
        raise InputError("a word to track is empty")
    data = given_data([Example(example_id=0, prompt=text, answers=words)])
    job = make_job("score", model, data, replace(options, unlabelled=not words))
    (encoded,) = job.encoder.encode(examples_of(data.table))
    if isinstance(encoded, Skipped):
        raise InputError(f"cannot inspect the text: {encoded.reason}")
    first_tokens = {}
    for index, word in enumerate(words):
        first_spelling = encoded.answer_ids[encoded.answer_of.index(index)]
        first_tokens[word] = first_spelling[0]
    return encoded.prompt_ids, first_tokens


def inspect_text(
    executor: InProcess,
    text: str,
    track: str | Sequence[str] | None,
    options: Options,
    parts: bool = False,
) -> Inspection:
    model, replica = executor.model, executor.replica
    tokens, tracked = encode_text(model, text, () if track is None else track, options)
    if parts:
        check_parts(tracked)
    engine, name = replica.engine, model.files.name
    lens_name = model.lens.name if model.lens else None
    with replica.evaluating():
        grid = read_grid(engine, replica.text, tokens, tracked, name, lens_name)
        if not parts:
            return Inspection(grid)
        try:
            words = list(tracked.values())
            return Inspection(grid, attribute_logits(engine.stack, engine.readout, tokens, words))
        except UnsupportedModelError as error:
            raise InputError(f"cannot use --parts with {name}: {error}") from error
