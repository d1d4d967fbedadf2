"""Tokens' ways through the layers, packed for the pages' scripts."""

import math
from collections.abc import Sequence
from typing import Any

from reslens.tasks.report.figures.pieces import Piece, Token, token_label

MAX_CELLS = 250_000  # tokens times layers on one page
MAX_BYTES = 5_000_000  # of a page's data, which leaves room for its figures under 10 MB


class Packer:
    """Writes each distinct token text once, in `words`, and its index everywhere else."""

    def __init__(self) -> None:
        self._indices: dict[str | None, int] = {}

    @property
    def words(self) -> list[str]:
        return [token_label(text) for text in self._indices]

    def piece(self, piece: Piece) -> dict[str, Any]:
        return {"text": self._word(piece.text), "tokens": list(map(self._token, piece.tokens))}

    def _word(self, text: str | None) -> int:
        return self._indices.setdefault(text, len(self._indices))

    def _token(self, token: Token) -> dict[str, Any]:
        packed: dict[str, Any] = {
            "nats": _rounded(token.by_layer.tolist()),
            "top": list(map(self._word, token.top_tokens)),
            "rank": token.ranks,
            "weighed": [
                (self._word(choice["token"]), round(choice["probability"], 4))
                for choice in token.alternatives
            ],
        }
        if not math.isnan(token.expected_by_layer[-1]):
            packed["expected"] = _rounded(token.expected_by_layer.tolist())
        if token.error_probability is not None:
            packed["detector"] = (round(token.error_probability, 4), token.flagged)
        return packed


def _rounded(values: Sequence[float]) -> list[float | None]:
    """To the two places that are shown, but for the final layer, which gives the probability."""
    return [
        max(0, round(value, 5 if layer == len(values) - 1 else 2)) if math.isfinite(value) else None
        for layer, value in enumerate(values)
    ]
