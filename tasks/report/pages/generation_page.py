"""The shaded texts of a generation, for its page and for a notebook."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
from markupsafe import Markup

from reslens.core.escaping import visible
from reslens.storage.records import StoredRun
from reslens.tasks.methods.registry import method_of
from reslens.tasks.report.asked import as_asked
from reslens.tasks.report.figures.palette import shade
from reslens.tasks.report.pages.document import bundle, embed, fill, flags_of, page
from reslens.tasks.report.pieces import (
    MAX_BYTES,
    MAX_CELLS,
    Packer,
    Piece,
    join_pieces,
    of_examples,
    read_tokens,
)
from reslens.tasks.report.wording import nats, percent

MAX_TEXTS = 200
SCRIPTS = ("elements.js", "layers.js", "reader.js")
_NOTEBOOK_BYTES = 1_000_000  # the notebook's file keeps every output


@dataclass(frozen=True)
class Text:
    example_id: int
    prompt: str
    pieces: list[Piece]
    n_tokens: int  # generated, which may be more than the pieces hold

    @property
    def n_shown(self) -> int:
        return sum(len(piece.tokens) for piece in self.pieces)


def read_texts(run: StoredRun, example_ids: Sequence[int], max_tokens: int) -> list[Text]:
    tokens = read_tokens(run, example_ids, max_tokens)
    counts = pc.value_counts(of_examples(run.rows.tokens, example_ids)["example_id"]).to_pylist()
    lengths = {count["values"]: count["counts"] for count in counts}
    rows = of_examples(run.rows.predictions, example_ids).sort_by("example_id").to_pylist()
    prompts = {row["example_id"]: as_asked(run.info, row)[-1]["content"] for row in rows}
    return [
        Text(example, prompt, join_pieces(tokens[example]), lengths.get(example, 0))
        for example, prompt in prompts.items()
    ]


def generation_page(run: StoredRun, figures: Mapping[str, bytes]) -> bytes:
    tokens = run.rows.tokens
    return page(
        "generation.html",
        figures,
        *SCRIPTS,
        info=run.info,
        method=method_of(run.info).description,
        reader=reader(run),
        n_texts=len(run.rows.predictions),
        n_tokens=len(tokens),
        mean=pc.mean(tokens["cross_entropy"]).as_py(),
        unsure=pc.sum(pc.greater(tokens["cross_entropy"], -math.log(0.2))).as_py(),
        flagged=pc.sum(run.detections["flagged"]).as_py(),
        skipped=run.rows.skipped,
    )


def reader(run: StoredRun, max_bytes: int = MAX_BYTES) -> Markup:
    """The first text and a random sample of the others, as many as fit into `max_bytes`."""
    ids = np.sort(run.rows.predictions["example_id"].to_numpy())
    order = [*ids[:1].tolist(), *np.random.default_rng(0).permutation(ids[1:]).tolist()]
    max_tokens = MAX_CELLS // (run.info.n_layers + 1)
    count = min(len(ids), MAX_TEXTS, max(1, max_tokens * len(ids) // max(len(run.rows.tokens), 1)))
    flags = flags_of(run.detections, run.summary)
    while True:
        texts = read_texts(run, order[:count], max_tokens)
        html = _reader(texts, len(ids), flags)
        room = 0.9 * max_bytes / (size := len(html.encode()))
        if size <= max_bytes or max_tokens <= 1:
            return html
        if count > 1:
            count = max(1, int(count * room))
        else:
            max_tokens = max(1, int(texts[0].n_shown * room))


def _reader(texts: Sequence[Text], total: int, flags: dict[str, Any] | None) -> Markup:
    packer = Packer()
    packed = [[packer.piece(piece) for piece in text.pieces] for text in texts]
    html = fill(
        "reader.html",
        texts=texts,
        total=total,
        span=_span,
        flags=flags,
        data=embed({"texts": packed, "words": packer.words}),
    )
    return Markup(html)


def _span(piece: Piece) -> dict[str, Any]:
    """A piece's element. Colours and numbers are inline, to outlast a notebook's sanitiser."""
    background, foreground = shade(piece.cross_entropy)
    style = f"background:{background};color:{foreground}"
    title = f"{percent(math.exp(-piece.cross_entropy))}, {nats(piece.cross_entropy)} nats"
    return {
        "text": visible(piece.text, keep="\n\t").replace("\n", "↵\n"),
        "style": style + ";text-decoration:underline wavy" * piece.flagged,
        "title": title + ", flagged" * piece.flagged,
    }


def generation_fragment(run: StoredRun) -> str:
    """HTML for `_repr_html_`: the shaded text and, where scripts run, each token's layers.

    It has no ids and no global names, and its styles reach nothing outside it.
    """
    return fill("fragment.html", reader=reader(run, _NOTEBOOK_BYTES), script=bundle(*SCRIPTS))
