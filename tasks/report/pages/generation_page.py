"""The shaded texts of a generation, for its page and for a notebook."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from markupsafe import Markup

from reslens.core.escaping import visible
from reslens.storage.records import StoredRun
from reslens.tasks.methods.all_methods import method_of
from reslens.tasks.report.pages.document import embed, fill, fragment, page
from reslens.tasks.report.pages.token_json import (
    MAX_BYTES,
    MAX_CELLS,
    MAX_CHARACTERS,
    TokenPacker,
    shrunk_to_fit,
)
from reslens.tasks.report.palette import shade
from reslens.tasks.report.shown_examples import GeneratedText, Piece, read_texts
from reslens.tasks.report.wording import nats, percent

MAX_TEXTS = 200
_SCRIPTS = ("long_text.js", "choosing.js", "chart.js", "layers.js", "shaded_texts.js")
_NOTEBOOK_BYTES = 1_000_000  # the notebook's file keeps every output
_UNSURE = 0.2  # the probability under which the page's first sentence counts a token


class TokenSpan(NamedTuple):
    """A piece's element. Colours and numbers are inline, to outlast a notebook's sanitiser."""

    text: str
    style: str
    title: str


def generation_page(run: StoredRun, figures: Mapping[str, bytes]) -> bytes:
    cross_entropy = run.rows.tokens["cross_entropy"]
    return page(
        "generation.html",
        figures,
        _SCRIPTS,
        info=run.info,
        method=method_of(run.info).description,
        shaded_texts=shaded_texts(run),
        n_texts=len(run.rows.predictions),
        n_tokens=len(cross_entropy),
        mean_cross_entropy=pc.mean(cross_entropy).as_py(),
        n_unsure=pc.sum(pc.greater(cross_entropy, -math.log(_UNSURE))).as_py(),
        skipped=run.rows.skipped,
    )


def generation_fragment(run: StoredRun) -> str:
    """HTML for `_repr_html_`: the shaded text and, where scripts run, each token's layers."""
    return fragment(shaded_texts(run, _NOTEBOOK_BYTES), _SCRIPTS)


def shaded_texts(run: StoredRun, max_bytes: int = MAX_BYTES) -> Markup:
    """The first text and a random sample of the others, as many as fit into `max_bytes`."""
    ids = sorted(run.rows.predictions["example_id"].to_pylist())
    first_then_random = ids[:1] + np.random.default_rng(0).permutation(ids[1:]).tolist()
    max_tokens = MAX_CELLS // (run.info.n_layers + 1)
    texts_that_fit = max_tokens * len(ids) // max(len(run.rows.tokens), 1)
    count = min(len(ids), MAX_TEXTS, max(1, texts_that_fit))
    while True:
        texts = read_texts(run, first_then_random[:count], max_tokens)
        html = _html_of(run, texts)
        size = len(html.encode())
        if size <= max_bytes or max_tokens <= 1:
            return html
        if count > 1:
            count = shrunk_to_fit(count, size, max_bytes)
        else:
            max_tokens = shrunk_to_fit(texts[0].n_shown, size, max_bytes)


def _html_of(run: StoredRun, texts: Sequence[GeneratedText]) -> Markup:
    packer = TokenPacker()
    packed = [packer.pack(text.pieces) for text in texts]
    html = fill(
        "shaded_texts.html",
        texts=texts,
        n_texts=len(run.rows.predictions),
        max_characters=MAX_CHARACTERS,
        span_of=_span_of,
        data=embed({"texts": packed, "words": packer.words}),
    )
    return Markup(html)


def _span_of(piece: Piece) -> TokenSpan:
    background, foreground = shade(piece.cross_entropy)
    style = f"background:{background};color:{foreground}"
    title = f"{percent(math.exp(-piece.cross_entropy))}, {nats(piece.cross_entropy)} nats"
    return TokenSpan(visible(piece.text, keep="\n\t").replace("\n", "↵\n"), style, title)
