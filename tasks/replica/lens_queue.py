"""Residual vectors on their way to the lens, which reads many positions at once."""

import math
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.reading import Reading
from reslens.tasks.methods.reader import Trace

Listener = Callable[[Reading], None]  # gets each few tokens of a single answer as they are read

# With a listener, tokens still gather for this long: the unembedding is then read once for all.
_STREAM_SECONDS = 0.4
_ANY_TOKEN = (0,)  # the lens returns a position once for each token that it is asked about


class LensQueue:
    """For some answers, which are known by their index. Each one's tokens are added in order."""

    def __init__(
        self,
        engine: Engine,
        tracked_ids: Sequence[Sequence[int]],
        listener: Listener | None = None,
        n_positions: int | None = None,
        final_only: bool = False,
    ) -> None:
        """If `n_positions` is known, they are read in batches of even size."""
        self._engine, self._listener = engine, listener
        self._tracked_ids = [list(dict.fromkeys(token_ids)) for token_ids in tracked_ids]
        self._layers = slice(-1, None) if final_only else slice(None)
        self._batch_size = engine.final_positions if final_only else engine.sizes.lens_positions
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

    def add(self, answer: int, vectors: Tensor, emitted_token: int | None = None) -> None:
        """`vectors` are the (layer, width) from which the answer's next token was chosen.

        Without `emitted_token`, here and for all other positions, that token is the likeliest.
        """
        is_first = not self._rows[answer]
        tracked_ids = self._tracked_ids[answer]
        expected = tracked_ids if is_first and tracked_ids else _ANY_TOKEN
        self._rows[answer].append(self._n_rows)
        self._n_rows += len(expected)
        self._vectors.append(vectors[self._layers])
        self._expected.append(expected)
        if emitted_token is not None:
            self._emitted.append(emitted_token)
        is_due = self._listener and time.monotonic() > self._last_read + _STREAM_SECONDS
        if is_due or len(self._vectors) >= self._batch_size:
            self._read()
            self._tell_listener()

    def traces(self) -> list[Trace]:
        """One for each answer. This is the one point at which a GPU is waited for."""
        if self._vectors:
            self._read()
        if not self._readings:
            return [Trace((), None, [], {}, finite=True) for _ in self._rows]
        reading = Reading.concat(self._readings)
        token_ids, finite = reading.token_id.tolist(), reading.finite().tolist()
        expected_cross_entropy = reading.expected_cross_entropy.numpy()
        traces = []
        for rows, tracked_ids in zip(self._rows, self._tracked_ids, strict=True):
            tracked = {}
            if rows:
                for row, token in enumerate(tracked_ids, start=rows[0]):
                    tracked[token] = expected_cross_entropy[row]
            emitted = tuple(token_ids[row] for row in rows)
            traces.append(Trace(emitted, reading, rows, tracked, all(finite[row] for row in rows)))
        return traces

    def _read(self) -> None:
        vectors = torch.stack(self._vectors)  # (position, layer, width)
        self._readings.append(self._engine.read(vectors, self._expected, self._emitted or None))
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
