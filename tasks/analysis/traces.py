"""Stored rows as arrays, with one entry for each token and a map from tokens to answers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from reslens.storage.records import Rows, matrix_of
from reslens.tasks.analysis.results import Bools, Floats, Ints

Vectors = NDArray[np.float16]  # (answer, width)

_HALF_MAX = float(np.finfo(np.float16).max)
_ROWS_AT_ONCE = 1_024


@dataclass(frozen=True)
class Traces:
    """The tokens of some answers, in order. Columns are read when asked for, to save memory."""

    rows: Rows  # with tokens and layers sorted
    n_layers: int
    starts: Ints  # (answer,) the index of its first token
    prediction: Ints  # (answer,) its row in `Rows.predictions`
    prompt_tokens: Ints  # (answer,)

    @staticmethod
    def of(rows: Rows, n_layers: int) -> "Traces":
        """One answer for each example that has tokens."""
        tokens = _sorted(rows.tokens, "example_id", "position")
        layers = _sorted(rows.layers, "example_id", "position", "layer")
        if layers.num_rows != tokens.num_rows * (n_layers + 1):
            raise ValueError(
                f"{layers.num_rows} layer rows for {tokens.num_rows} tokens of {n_layers} blocks"
            )
        ids, starts = np.unique(tokens["example_id"].to_numpy(), return_index=True)
        found, prediction, _ = np.intersect1d(
            rows.predictions["example_id"].to_numpy(), ids, return_indices=True
        )
        if len(found) != len(ids):
            raise ValueError("some tokens belong to no prediction")
        prompt_tokens = rows.predictions["prompt_tokens"].to_numpy()[prediction]
        samples = rows.samples.filter(np.isin(rows.samples["example_id"].to_numpy(), ids))
        rows = replace(rows, tokens=tokens, layers=layers, samples=samples)
        return Traces(rows, n_layers, starts, prediction, prompt_tokens)

    def token_by_token(self) -> "Traces":
        """Each token as an answer of its own, whose prompt is all that came before it."""
        owner = self.owner
        return replace(
            self,
            starts=np.arange(len(owner)),
            prediction=self.prediction[owner],
            prompt_tokens=self.prompt_tokens[owner] + self.integers("position"),
        )

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def lengths(self) -> Ints:
        """(answer,) its number of tokens."""
        return np.diff(self.starts, append=self.rows.tokens.num_rows)

    @property
    def owner(self) -> Ints:
        """(token,) the answer that it belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def example_ids(self) -> Ints:
        return self.integers("example_id")[self.starts]

    def has(self, needed: str) -> bool:
        """Whether the run stored "table.column". One from before a measure existed did not."""
        table, name = needed.split(".")
        column = getattr(self.rows, table)[name]
        return bool(column.null_count < len(column)) or not len(self)

    def by_answer(self, column: str) -> Floats:
        """(answer,), with NaN for null."""
        values = self.rows.predictions[column].cast(pa.float64())
        return np.asarray(values.to_numpy()[self.prediction])

    def integers(self, column: str) -> Ints:
        """(token,)"""
        return np.asarray(self.rows.tokens[column].to_numpy(), np.int64)

    def by_token(self, column: str) -> Floats:
        """(token,), with NaN for null."""
        return np.asarray(self.rows.tokens[column].to_numpy(), np.float64)

    def by_layer(self, column: str) -> Floats:
        """(token, layer), with NaN for null."""
        values = np.asarray(self.rows.layers[column].to_numpy(), np.float64)
        return values.reshape(-1, self.n_layers + 1)

    def place_of(self, table: pa.Table) -> Ints:
        """(row,) the answer that each row of a table with `example_id` belongs to."""
        return np.asarray(np.searchsorted(self.example_ids, table["example_id"].to_numpy()))

    def spread(self, table: pa.Table, column: str) -> Floats:
        """(answer,) from a table with at most a row for each; NaN where it has none."""
        values = np.full(len(self), np.nan)
        table = table.filter(np.isin(table["example_id"].to_numpy(), self.example_ids))
        values[self.place_of(table)] = table[column].cast(pa.float64()).to_numpy()
        return values

    def states(self) -> dict[int, Vectors]:
        """By layer, and never copied, as they may take gigabytes. All answers have them or none."""
        table = _sorted(self.rows.states, "example_id", "layer")
        layers = np.unique(table["layer"].to_numpy()).tolist()
        if len(table) != len(layers) * len(self):
            return {}
        vectors = matrix_of(table["state"])
        return {layer: vectors[at :: len(layers)] for at, layer in enumerate(layers)}

    def mean(self, values: Floats) -> Floats:
        """(token, ...) -> (answer, ...)"""
        if len(self) == len(values):
            return values
        return (np.add.reduceat(values, self.starts).T / self.lengths).T

    def max(self, values: Floats) -> Floats:
        """(token,) -> (answer,)"""
        return np.maximum.reduceat(values, self.starts)


@dataclass(frozen=True, eq=False)
class Probe:
    """A linear function of an answer's vector."""

    weights: Floats  # (width,)
    offset: float


def widened(vectors: Vectors) -> NDArray[np.float32]:
    """What overflowed half precision becomes the largest number that it holds."""
    wide = vectors.astype(np.float32)
    return np.fmin(np.fmax(wide, -_HALF_MAX, out=wide), _HALF_MAX, out=wide)


def project(vectors: Vectors, weights: Floats) -> Floats:
    """`vectors @ weights`, never holding all the vectors in more than half precision."""
    blocks = np.array_split(vectors, len(vectors) // _ROWS_AT_ONCE + 1)
    return np.concatenate([widened(block) @ weights for block in blocks])


def count_tokens(traces: Traces, counted: Bools) -> dict[int, int]:
    """How often the `counted` answers emit each token id."""
    ids, counts = np.unique(traces.integers("token_id")[counted[traces.owner]], return_counts=True)
    return dict(zip(ids.tolist(), counts.tolist(), strict=True))


def commonness(traces: Traces, counts: Mapping[int, int]) -> Floats:
    """The log of each token's smoothed share of `counts`, averaged over the answer."""
    seen = np.array([counts.get(token, 0) for token in traces.integers("token_id").tolist()])
    return traces.mean(np.log((seen + 1) / (sum(counts.values()) + 1)))


def commonness_elsewhere(traces: Traces, groups: Ints, counted: Bools) -> Floats:
    """`commonness` among the `counted` answers of the other groups.

    A new answer's group is absent from the counts. Leaving out a training answer's own group makes
    the number mean the same in training as in use.
    """
    owner = traces.owner
    token, group, weight = traces.integers("token_id"), groups[owner], counted[owner]

    def total_by(key: Ints) -> Floats:
        _, index = np.unique(key, return_inverse=True)
        return np.asarray(np.bincount(index, weight)[index], np.float64)

    seen = total_by(token) - total_by(token * (groups.max(initial=0) + 1) + group)
    return traces.mean(np.log((seen + 1) / (weight.sum() - total_by(group) + 1)))


def _sorted(table: pa.Table, *keys: str) -> pa.Table:
    """Sorting copies the table, so first see whether it is in order, as a stored one is."""
    ordered = np.ones(max(table.num_rows - 1, 0), bool)
    for key in reversed(keys):
        values = table[key].to_numpy()
        ordered = (values[1:] > values[:-1]) | ((values[1:] == values[:-1]) & ordered)
    return table if ordered.all() else table.sort_by([(key, "ascending") for key in keys])
