"""Residual vectors on their way to the lens, which reads many positions at once."""

import math
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.reading import Reading
from reslens.tasks.lens.state_steps import chain_of_embedding
from reslens.tasks.methods.reader import Trace, Tracked

Listener = Callable[[Reading], None]  # gets each few tokens of a single answer as they are read

# With a listener, tokens still gather for this long: the unembedding is then read once for all.
_STREAM_SECONDS = 0.4
_CHAINS_AT_ONCE = 8


class LensQueue:
    """For some answers, which are known by their index. Each one's tokens are added in order.

    An answer holds the sum of its states until it is ended, and every answer must be.
    """

    def __init__(
        self,
        engine: Engine,
        layers: Sequence[int],
        tracked_ids: Sequence[Sequence[int]],
        listener: Listener | None = None,
        n_positions: int | None = None,
    ) -> None:
        """If `n_positions` is known, they are read in batches of even size."""
        self._engine, self._listener = engine, listener
        self._tracked_ids = [list(dict.fromkeys(token_ids)) for token_ids in tracked_ids]
        self._layers = layers
        self._batch_size = engine.sizes_for(len(layers)).lens_positions
        if len(layers) == 1:
            self._batch_size = engine.final_positions
        if n_positions:
            self._batch_size = math.ceil(n_positions / math.ceil(n_positions / self._batch_size))
        self._rows: list[list[int]] = [[] for _ in tracked_ids]  # of the reading, by answer
        self._n_rows = 0
        self._readings: list[Reading] = []
        self._last_read = time.monotonic()
        # What waits to be read, by position.
        self._vectors: list[Tensor] = []
        self._emitted: list[int] = []
        self._expected: list[Sequence[int]] = []
        # By answer: the (layer, width) sum of its states, and then its two scores.
        self._open_sums: dict[int, Tensor] = {}
        self._ended_sums: dict[int, Tensor] = {}
        self._ended: list[int] = []
        self._chains: list[Tensor] = []

    def add(self, answer: int, vectors: Tensor, emitted_token: int | None = None) -> None:
        """`vectors` are the (layer, width) from which the answer's next token was chosen.

        Without `emitted_token`, here and for all other positions, that token is the likeliest.
        """
        is_first = not self._rows[answer]
        expected = self._tracked_ids[answer] if is_first else []
        self._rows[answer].append(self._n_rows)
        self._n_rows += max(1, len(expected))
        self._open_sums[answer] = vectors.float() + self._open_sums.get(answer, 0)
        self._vectors.append(vectors if len(self._layers) > 1 else vectors[-1:])
        self._expected.append(expected)
        if emitted_token is not None:
            self._emitted.append(emitted_token)
        is_due = self._listener and time.monotonic() > self._last_read + _STREAM_SECONDS
        if is_due or len(self._vectors) >= self._batch_size:
            self._read()
            self._tell_listener()

    def end(self, answer: int) -> None:
        """It gets no more tokens, and may have had none."""
        if answer in self._open_sums:
            self._ended_sums[answer] = self._open_sums.pop(answer)
        if len(self._ended_sums) >= _CHAINS_AT_ONCE:
            self._score_chains()

    def traces(self) -> list[Trace]:
        """One for each answer. This is the one point at which a GPU is waited for."""
        if self._vectors:
            self._read()
        if not self._readings:
            return [Trace((), None, [], {}, finite=True) for _ in self._rows]
        self._score_chains()
        chains = dict(zip(self._ended, torch.cat(self._chains).tolist(), strict=True))
        reading = Reading.concat(self._readings)
        token_ids, finite = reading.token_id.tolist(), reading.finite().tolist()
        expected_cross_entropy = reading.expected_cross_entropy.numpy()
        expected_rank = reading.expected_rank.numpy()
        traces = []
        for answer, rows in enumerate(self._rows):
            if not rows:
                traces.append(Trace((), reading, [], {}, finite=True))
                continue
            tracked = {
                token: Tracked(expected_cross_entropy[row], expected_rank[row])
                for row, token in enumerate(self._tracked_ids[answer], start=rows[0])
            }
            emitted = tuple(token_ids[row] for row in rows)
            is_finite = all(finite[row] for row in rows)
            traces.append(Trace(emitted, reading, rows, tracked, is_finite, *chains[answer]))
        return traces

    def _score_chains(self) -> None:
        if self._ended_sums:
            self._chains.append(chain_of_embedding(torch.stack(list(self._ended_sums.values()))))
            self._ended += self._ended_sums
            self._ended_sums = {}

    def _read(self) -> None:
        vectors = torch.stack(self._vectors)  # (position, layer, width)
        layers = self._layers if len(self._layers) > 1 else None
        reading = self._engine.read(vectors, self._expected, self._emitted or None, layers)
        self._readings.append(reading)
        self._vectors, self._emitted, self._expected = [], [], []
        self._last_read = time.monotonic()

    def _tell_listener(self) -> None:
        if self._listener is None:
            return
        newest = Reading.concat(self._readings[-1:])
        if newest.finite().all():
            self._listener(newest)
        else:
            self._listener = None
