"""Stored rows as arrays, with one entry for each token and the unit that each belongs to.

A unit is a stretch of tokens that gets one score: a whole answer, unless `split_at` made it less.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from reslens.storage.records import Rows, RunInfo, matrix_of
from reslens.tasks.analysis.linear import Vectors
from reslens.tasks.analysis.results import Floats, Ints


@dataclass(frozen=True)
class Traces:
    """The tokens of some units, in order. Columns are read when asked for, to save memory."""

    rows: Rows  # with tokens and layers sorted
    n_layers: int
    starts: Ints  # (unit,) the index of its first token
    prediction_rows: Ints  # (unit,) its answer's row in `Rows.predictions`
    prompt_tokens: Ints  # (unit,) how many tokens come before it
    thinking: bool = False  # whether the model thought before each answer and sample

    @staticmethod
    def of(rows: Rows, n_layers: int) -> "Traces":
        """One unit for each answer that has tokens."""
        tokens = _sorted(rows.tokens, "example_id", "position")
        layers = _sorted(rows.layers, "example_id", "position", "layer")
        if layers.num_rows != tokens.num_rows * (n_layers + 1):
            raise ValueError(
                f"{layers.num_rows} layer rows for {tokens.num_rows} tokens of {n_layers} blocks"
            )
        example_ids, starts = np.unique(tokens["example_id"].to_numpy(), return_index=True)
        _, prediction_rows, _ = np.intersect1d(
            rows.predictions["example_id"].to_numpy(), example_ids, return_indices=True
        )
        if len(prediction_rows) != len(example_ids):
            raise ValueError("some tokens belong to no prediction")
        prompt_tokens = rows.predictions["prompt_tokens"].to_numpy()[prediction_rows]
        samples = rows.samples.filter(np.isin(rows.samples["example_id"].to_numpy(), example_ids))
        rows = replace(rows, tokens=tokens, layers=layers, samples=samples)
        return Traces(rows, n_layers, starts, prediction_rows, prompt_tokens)

    @staticmethod
    def of_run(info: RunInfo, rows: Rows) -> "Traces":
        """Like `of`, with the settings that some signals depend on."""
        return replace(Traces.of(rows, info.n_layers), thinking=bool(info.settings.get("thinking")))

    def split_at(self, starts: Ints) -> "Traces":
        """Smaller units, which begin at these tokens. Each answer's first must be among them.

        A unit's prompt is then all that came before it.
        """
        answer = self.unit_of_token[starts]
        return replace(
            self,
            starts=starts,
            prediction_rows=self.prediction_rows[answer],
            prompt_tokens=self.prompt_tokens[answer] + self.integers("position")[starts],
        )

    def token_by_token(self) -> "Traces":
        return self.split_at(np.arange(self.rows.tokens.num_rows))

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def lengths(self) -> Ints:
        """(unit,) its number of tokens."""
        return np.diff(self.starts, append=self.rows.tokens.num_rows)

    @property
    def unit_of_token(self) -> Ints:
        """(token,)"""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def example_ids(self) -> Ints:
        """(unit,)"""
        return self.integers("example_id")[self.starts]

    def token_ids_by_unit(self) -> list[tuple[int, ...]]:
        token_ids = self.integers("token_id").tolist()
        ends = self.starts + self.lengths
        return [tuple(token_ids[start:end]) for start, end in zip(self.starts, ends, strict=True)]

    def has(self, table_and_column: str) -> bool:
        """Whether the run stored "table.column". One from before a measure existed did not."""
        if not len(self):
            return True
        table, name = table_and_column.split(".")
        column = getattr(self.rows, table)[name]
        return bool(column.null_count < len(column))

    def by_answer(self, column: str) -> Floats:
        """(unit,) from its answer's row of `predictions`, with NaN for null."""
        values = self.rows.predictions[column].cast(pa.float64())
        return np.asarray(values.to_numpy()[self.prediction_rows])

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

    def answer_of_row(self, table: pa.Table) -> Ints:
        """(row,) the answer that each row of a table with `example_id` belongs to."""
        return np.asarray(np.searchsorted(self.example_ids, table["example_id"].to_numpy()))

    def aligned(self, table: pa.Table, column: str) -> Floats:
        """(answer,) from a table with at most a row for each; NaN where it has none."""
        values = np.full(len(self), np.nan)
        table = table.filter(np.isin(table["example_id"].to_numpy(), self.example_ids))
        values[self.answer_of_row(table)] = table[column].cast(pa.float64()).to_numpy()
        return values

    def states(self) -> dict[int, Vectors]:
        """By layer, and never copied, as they may take gigabytes. All units have them or none."""
        table = _sorted(self.rows.states, "example_id", "layer")
        layers = np.unique(table["layer"].to_numpy()).tolist()
        if len(table) != len(layers) * len(self):
            return {}
        vectors = matrix_of(table["state"])  # (unit and layer, width)
        return {layer: vectors[index :: len(layers)] for index, layer in enumerate(layers)}

    def mean(self, values: Floats) -> Floats:
        """(token, ...) -> (unit, ...)"""
        if len(self) == len(values):
            return values
        return (np.add.reduceat(values, self.starts).T / self.lengths).T

    def max(self, values: Floats) -> Floats:
        """(token,) -> (unit,)"""
        return np.maximum.reduceat(values, self.starts)


def _sorted(table: pa.Table, *keys: str) -> pa.Table:
    """Sorting copies the table, so first see whether it is in order, as a stored one is."""
    follows_previous = np.ones(max(table.num_rows - 1, 0), bool)
    for key in reversed(keys):
        values = table[key].to_numpy()
        rises, ties = values[1:] > values[:-1], values[1:] == values[:-1]
        follows_previous = rises | (ties & follows_previous)
    if follows_previous.all():
        return table
    return table.sort_by([(key, "ascending") for key in keys])
