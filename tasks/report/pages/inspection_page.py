"""An inspected text as a page and in a notebook, with the parts of its tracked words' logits."""

import base64
from collections.abc import Mapping
from typing import NamedTuple, TypedDict

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from reslens.tasks.lens.parts import Attribution
from reslens.tasks.lens.positions import Grid
from reslens.tasks.report import grid_cells
from reslens.tasks.report.pages.document import embed, fill, fragment, page
from reslens.tasks.report.pages.token_json import MAX_CELLS
from reslens.tasks.report.tables.parts_table import CENTRED_MEANING, word_tables

_SCRIPTS = ("grid.js",)
_PAGE_CELLS = MAX_CELLS // 2  # a cell holds twice the numbers of a run's
_NOTEBOOK_CELLS = 20_000  # the notebook's file keeps every output


class GridJson(TypedDict):
    """What grid.js reads. The arrays have the shapes of `Grid`'s, from `firstPosition` on."""

    firstPosition: int
    rowsInView: int
    words: list[str]  # a token is given as its index here
    tracked: list[str]
    tokens: list[int]
    tops: list[list[list[int]]]
    topNats: list[object]
    entropy: list[object]
    nats: list[object]
    ranks: list[list[list[int]]]


class StaticCell(NamedTuple):
    word: str
    background: str
    foreground: str


class StaticRow(NamedTuple):
    """The end of the text is drawn by the template, so that it shows where no script runs."""

    position: int
    token: str
    cells: list[StaticCell]


def grid_page(
    grid: Grid,
    shading: grid_cells.Shading,
    figures: Mapping[str, bytes],
    attribution: Attribution | None = None,
) -> bytes:
    view = _view(grid, shading, _PAGE_CELLS)
    finding, parts = None, None
    if attribution:
        finding = word_tables(grid, attribution, len(grid.token_ids) - 1)[0].finding
        parts = Markup(parts_section(grid, attribution, figures.get("parts.png")))
    return page(
        "inspection.html",
        figures,
        _SCRIPTS,
        view=view,
        model=grid.model,
        finding=finding,
        logit_parts=parts,
    )


def grid_fragment(grid: Grid, shading: grid_cells.Shading) -> str:
    return fragment(_view(grid, shading, _NOTEBOOK_CELLS), _SCRIPTS)


def _view(grid: Grid, shading: grid_cells.Shading, max_cells: int) -> Markup:
    """Of a text with more cells, its end."""
    layers = range(grid.n_layers + 1)
    positions = grid_cells.rows_of(len(grid.token_ids), None, max(1, max_cells // len(layers)))
    html = fill(
        "grid.html",
        finding=grid_cells.finding(grid, positions[-1]),
        summary=grid_cells.summary(grid, positions),
        shadings=grid_cells.SHADINGS,
        chosen_shading=shading,
        layers=layers,
        rows=[_static_row(grid, shading, position) for position in positions[-grid_cells.ROWS :]],
        lens=grid.lens,
        data=embed(_json_of(grid, positions.start)),
    )
    return Markup(html)


def _static_row(grid: Grid, shading: grid_cells.Shading, position: int) -> StaticRow:
    row = []
    for top, nats in zip(grid.top_ids[position, :, 0], shading.nats(grid)[position], strict=True):
        row.append(StaticCell(grid_cells.label_of(grid, top), *grid_cells.colours(nats)))
    return StaticRow(position, grid_cells.label_of(grid, grid.token_ids[position]), row)


def _json_of(grid: Grid, first: int) -> GridJson:
    index_of = {token_id: index for index, token_id in enumerate(grid.texts)}
    return GridJson(
        firstPosition=first,
        rowsInView=grid_cells.ROWS,
        words=[grid_cells.label_of(grid, token_id) for token_id in grid.texts],
        tracked=grid_cells.tracked_labels(grid),
        tokens=[index_of[token_id] for token_id in grid.token_ids[first:]],
        tops=np.vectorize(index_of.get)(grid.top_ids[first:]).tolist(),
        topNats=_rounded(grid.top_nats[first:]),
        entropy=_rounded(grid.entropy[first:]),
        nats=_rounded(grid.nats[first:]),
        ranks=grid.ranks[first:].tolist(),
    )


def _rounded(values: NDArray[np.float32]) -> list[object]:
    """As nested lists, with None for NaN."""
    rounded = values.astype(float).round(4)
    return list(np.ma.masked_where(np.isnan(rounded), rounded).tolist())


def parts_section(grid: Grid, attribution: Attribution, figure_png: bytes | None = None) -> str:
    """After the text's last token. A notebook gets it without the figure."""
    image = Markup(base64.b64encode(figure_png).decode()) if figure_png else None
    return fill(
        "logit_parts.html",
        tables=word_tables(grid, attribution, len(grid.token_ids) - 1),
        image=image,
        centred_meaning=CENTRED_MEANING,
        lens=grid.lens,
    )
