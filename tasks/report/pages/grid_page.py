"""An inspected text as a page, and in a notebook."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from markupsafe import Markup

from reslens.tasks.lens.positions import Grid
from reslens.tasks.report import cells
from reslens.tasks.report.pages.document import bundle, embed, fill, page
from reslens.tasks.report.pieces import MAX_CELLS

_SCRIPTS = ("elements.js", "grid.js")
_NOTEBOOK_CELLS = 20_000  # the notebook's file keeps every output


def grid_page(grid: Grid, shading: cells.Shading, figures: Mapping[str, bytes]) -> bytes:
    view = _view(grid, shading, MAX_CELLS // 2)  # a cell holds twice the numbers of a run's
    return page("inspection.html", figures, *_SCRIPTS, view=view, grid=grid)


def grid_fragment(grid: Grid, shading: cells.Shading) -> str:
    return fill(
        "fragment.html", reader=_view(grid, shading, _NOTEBOOK_CELLS), script=bundle(*_SCRIPTS)
    )


def _view(grid: Grid, shading: cells.Shading, most_cells: int) -> Markup:
    """The end of the text is drawn here, so that it shows where no script runs."""
    kept = cells.rows_of(len(grid.token_ids), None, max(1, most_cells // (grid.n_layers + 1)))
    index = {token: at for at, token in enumerate(grid.texts)}
    words = [cells.label_of(grid, token) for token in index]

    def listed(values: Any) -> Any:
        rounded = values[kept.start :].astype(float).round(4)
        return np.ma.masked_where(np.isnan(rounded), rounded).tolist()

    tokens = [index[token] for token in grid.token_ids[kept.start :]]
    tops = np.vectorize(index.get)(grid.top_ids[kept.start :]).tolist()
    data = {
        "first": kept.start,
        "rows": cells.ROWS,
        "words": words,
        "tokens": tokens,
        "tops": tops,
        "topNats": listed(grid.top_nats),
        "entropy": listed(grid.entropy),
        "nats": listed(grid.nats),
        "ranks": grid.ranks[kept.start :].tolist(),
        "tracked": cells.tracked_labels(grid),
    }
    nats = shading.nats(grid)
    last = {
        at: [
            (words[top[0]], *cells.colours(value))
            for top, value in zip(tops[at - kept.start], nats[at], strict=True)
        ]
        for at in kept[-cells.ROWS :]
    }
    html = fill(
        "grid.html",
        summary=cells.summary(grid, kept),
        shadings=cells.SHADINGS,
        chosen=shading,
        tokens={at: words[token] for at, token in zip(kept, tokens, strict=True)},
        layers=range(grid.n_layers + 1),
        last=last,
        lens=grid.lens,
        data=embed(data),
    )
    return Markup(html)
