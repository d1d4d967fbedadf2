"""An example's tokens as a reader sees them, in pieces that hold whole characters."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reslens.core.escaping import visible
from reslens.storage.records import StoredRun

PART = "⟨part⟩"  # stands for bytes that are not a whole character
MAX_CELLS = 250_000  # tokens times layers on one page
MAX_BYTES = 5_000_000  # of a page's data, which leaves room for its figures under 10 MB


@dataclass(frozen=True)
class Token:
    """One row of `tokens`, with its rows of `layers` and the detector's word on it."""

    text: str
    cross_entropy: float
    alternatives: list[dict[str, Any]]
    by_layer: NDArray[np.float64]
    expected_by_layer: NDArray[np.float64]  # NaN where there is no expected token
    ranks: list[int]
    top_tokens: list[str]
    error_probability: float | None
    flagged: bool | None


@dataclass(frozen=True)
class Piece:
    """A token, with any before it that only began its character.

    Their probabilities multiply, so their cross-entropies add.
    """

    tokens: tuple[Token, ...]

    @property
    def text(self) -> str:
        return (self.tokens[-1].text or PART).replace("\ufffd", PART)

    @property
    def cross_entropy(self) -> float:
        return sum(token.cross_entropy for token in self.tokens)

    @property
    def by_layer(self) -> NDArray[np.float64]:
        return np.asarray(sum(token.by_layer for token in self.tokens))

    @property
    def flagged(self) -> bool:
        return any(token.flagged for token in self.tokens)


def token_label(text: str | None) -> str:
    """A token on its own, on one line, with nothing in it invisible."""
    shown = visible((text or PART).replace("\ufffd", PART).replace("\n", "↵"))
    return shown if shown.strip() else "␣" * len(shown)


def join_pieces(tokens: Sequence[Token]) -> list[Piece]:
    pieces, start = [], 0
    for end, token in enumerate(tokens, 1):
        if token.text or end == len(tokens):
            pieces.append(Piece(tuple(tokens[start:end])))
            start = end
    return pieces


def of_examples(table: pa.Table, example_ids: Sequence[int]) -> pa.Table:
    return table.filter(pc.is_in(table["example_id"], pa.array(example_ids, pa.int64())))


def read_tokens(run: StoredRun, example_ids: Sequence[int], limit: int) -> dict[int, list[Token]]:
    """The first `limit` tokens of each example, in order. An example may have none."""

    def chosen(table: pa.Table, *then_by: str) -> pa.Table:
        table = of_examples(table, example_ids)
        table = table.filter(pc.less(table["position"], limit))
        return table.sort_by([(key, "ascending") for key in ("example_id", "position", *then_by)])

    layers, depth = chosen(run.rows.layers, "layer"), run.info.n_layers + 1
    emitted, expected = (
        layers[name].to_numpy().astype(np.float64).reshape(-1, depth)  # (token, layer)
        for name in ("cross_entropy", "expected_cross_entropy")
    )
    ranks, top_tokens = layers["rank"].to_pylist(), layers["top_token"].to_pylist()
    detections = {
        (row["example_id"], row["position"]): row for row in chosen(run.detections).to_pylist()
    }
    tokens: dict[int, list[Token]] = defaultdict(list)
    for index, row in enumerate(chosen(run.rows.tokens).to_pylist()):
        span = slice(index * depth, (index + 1) * depth)
        detection = detections.get((row["example_id"], row["position"]), {})
        tokens[row["example_id"]].append(
            Token(
                text=row["token"],
                cross_entropy=row["cross_entropy"],
                alternatives=row["alternatives"] or [],
                by_layer=emitted[index],
                expected_by_layer=expected[index],
                ranks=ranks[span],
                top_tokens=top_tokens[span],
                error_probability=detection.get("error_probability"),
                flagged=detection.get("flagged"),
            )
        )
    return tokens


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
                (self._word(choice["token"]), max(round(choice["probability"], 3), 1e-4))
                for choice in token.alternatives
            ],
        }
        if not math.isnan(token.expected_by_layer[-1]):
            packed["expected"] = _rounded(token.expected_by_layer.tolist())
        if token.error_probability is not None:
            packed["detector"] = (token.error_probability, token.flagged)
        return packed


def _rounded(values: Sequence[float]) -> list[float | None]:
    """To the two places that are shown. The final layer is whole, since it is rounded again."""
    places = [*(round(value, 2) for value in values[:-1]), values[-1]]
    return [max(0, value) if math.isfinite(value) else None for value in places]
