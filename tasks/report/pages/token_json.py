"""Tokens as the JSON that layers.js reads, and how much of it a page may hold."""

import math
from collections.abc import Sequence
from typing import NotRequired, TypedDict

from reslens.tasks.report.shown_examples import Piece, StoredToken
from reslens.tasks.report.wording import token_label

MAX_EXAMPLES = 5000  # in one list
MAX_CELLS = 250_000  # tokens times layers on one page
MAX_BYTES = 5_000_000  # of a page's data, which leaves room for its figures under 10 MB
MAX_CHARACTERS = 50_000  # of one prompt, turn, answer, choice or thought
_SMALLEST_PROBABILITY = 1e-4  # shown as "<0.1%", where 0 would be shown as 0.0%


class TokenJson(TypedDict):
    """A token's text is given as its index in `TokenPacker.words`."""

    layers: NotRequired[list[int]]  # those that were read, if they are some and not all
    # For each layer that was read.
    nats: list[float | None]  # None is infinite
    top: list[int]
    rank: list[int]
    expected: NotRequired[list[float | None]]  # the expected token's nats

    alternatives: list[tuple[int, float]]  # with their probabilities


class PieceJson(TypedDict):
    text: int
    tokens: list[TokenJson]


class TokenPacker:
    """Writes each distinct token text once, in `words`, and its index everywhere else."""

    def __init__(self) -> None:
        self._indices: dict[str | None, int] = {}

    @property
    def words(self) -> list[str]:
        return [token_label(text) for text in self._indices]

    def pack(self, pieces: Sequence[Piece]) -> list[PieceJson]:
        return [self._piece(piece) for piece in pieces]

    def _index_of(self, text: str | None) -> int:
        return self._indices.setdefault(text, len(self._indices))

    def _piece(self, piece: Piece) -> PieceJson:
        tokens = [self._token(token) for token in piece.tokens]
        return PieceJson(text=self._index_of(piece.text), tokens=tokens)

    def _token(self, token: StoredToken) -> TokenJson:
        packed = TokenJson(
            nats=_rounded(token.by_layer.tolist()),
            top=[self._index_of(text) for text in token.top_tokens],
            rank=token.ranks,
            alternatives=[
                (self._index_of(text), max(round(probability, 3), _SMALLEST_PROBABILITY))
                for text, probability in token.alternatives
            ],
        )
        if 1 < len(token.layers) <= token.layers[-1]:
            packed["layers"] = token.layers
        if not math.isnan(token.expected_by_layer[-1]):
            packed["expected"] = _rounded(token.expected_by_layer.tolist())
        return packed


def shrunk_to_fit(count: int, size: int, max_size: int) -> int:
    """How many of `count` things that took `size` bytes will probably fit into `max_size`."""
    return max(1, int(count * 0.9 * max_size / size))


def _rounded(nats_by_layer: Sequence[float]) -> list[float | None]:
    """To the two places that are shown. The final layer is whole, since it is rounded again."""
    *inner, final = nats_by_layer
    values = [round(nats, 2) for nats in inner] + [final]
    return [max(0, nats) if math.isfinite(nats) else None for nats in values]
