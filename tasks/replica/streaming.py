"""Rows of one answer while it is being read: enough to show and to flag its newest tokens."""

from collections.abc import Callable

import numpy as np

from reslens.storage.records import PREDICTIONS, Rows, table_of
from reslens.tasks.lens.reading import Reading
from reslens.tasks.prompts.encoded import Encoded
from reslens.tasks.prompts.token_text import TokenText
from reslens.tasks.replica.rows import layers_table, tokens_table


class RowStream:
    """A `Listener` for a replica that scores one example."""

    def __init__(self, encoded: Encoded, text: TokenText, show: Callable[[Rows], None]) -> None:
        self._example_id, self._text, self._show = encoded.example.example_id, text, show
        prediction = {"example_id": self._example_id, "prompt_tokens": len(encoded.prompt_ids)}
        self._predictions = table_of(PREDICTIONS, [prediction])
        self._token_ids: list[int] = []

    def __call__(self, newest: Reading) -> None:
        first = len(self._token_ids)
        self._token_ids += newest.token_id.tolist()
        positions = np.arange(first, len(self._token_ids))
        example_ids = np.full_like(positions, self._example_id)
        pieces = self._text.pieces(self._token_ids, whole=False)[first:]
        tokens = tokens_table(newest, example_ids, positions, pieces, self._text)
        last_layer = newest.cross_entropy.shape[1] - 1  # free text is read at every layer
        layers = layers_table(newest, example_ids, positions, self._text, last_layer)
        self._show(Rows(self._predictions, tokens, layers))
