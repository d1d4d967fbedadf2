"""Stored rows as arrays, with one entry for each token and the unit that each belongs to.

A unit is a stretch of tokens that gets one score: an answer, a sentence or a single token.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import Rows, RunInfo, matrix_of
from reslens.storage.run_settings import RunSettings
from reslens.tasks.sentences.overlap import Novelty, Vocabulary
from reslens.tasks.signals.claim_features import Claims
from reslens.tasks.stats.arrays import Floats, Ints
from reslens.tasks.stats.linear import Vectors


@dataclass(frozen=True)
class Traces:
    """The tokens of some units, in order. Columns are read when asked for, to save memory."""

    rows: Rows  # with tokens and layers sorted
    n_layers: int
    layers_read: tuple[int, ...]  # by the lens; they ascend to `n_layers`
    starts: Ints  # (unit,) the index of its first token
    prediction_rows: Ints  # (unit,) its answer's row in `Rows.predictions`
    prompt_tokens: Ints  # (unit,) how many tokens come before it
    # Whether only the samples' counts tell anything. Given its own thought any sample is nearly
    # certain, and a server's was not drawn from the model that weighs it.
    counts_samples: bool = False
    # Where the units are sentences, (unit,) its row of `Rows.sentences`. An answer without any
    # counts as one sentence, and has null.
    sentences: pa.Table | None = None

    @staticmethod
    def of(rows: Rows, n_layers: int) -> "Traces":
        """One unit for each answer that has tokens."""
        tokens = _sorted(rows.tokens, "example_id", "position")
        layers = _sorted(rows.layers, "example_id", "position", "layer")
        read = tuple(sorted(layers["layer"].unique().to_pylist()) or range(n_layers + 1))
        if layers.num_rows != tokens.num_rows * len(read) or read[-1] != n_layers:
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
        return Traces(rows, n_layers, read, starts, prediction_rows, prompt_tokens)

    @staticmethod
    def of_run(info: RunInfo, rows: Rows) -> "Traces":
        return Traces.of(rows, info.n_layers).under(info.settings)

    def under(self, settings: RunSettings) -> "Traces":
        """With the run's settings that some signals depend on."""
        counts_samples = settings.thinking or bool(settings.server_model)
        return replace(self, counts_samples=counts_samples)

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

    def sentence_by_sentence(self) -> "Traces":
        """From whole answers. A sentence without a token of its own is no unit."""
        stored = self.rows.sentences.filter(pc.field("n_tokens") > 0)
        stored = stored.filter(np.isin(stored["example_id"].to_numpy(), self.example_ids))
        first_tokens = self.starts[self.answer_of_row(stored)] + stored["first_position"].to_numpy()
        starts = np.union1d(self.starts, first_tokens)
        row_of_unit = pc.index_in(starts, pa.array(first_tokens, pa.int64()))
        return replace(self.split_at(starts), sentences=stored.take(row_of_unit))

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def inner_layers(self) -> bool:
        """Whether the lens read any layer but the last."""
        return len(self.layers_read) > 1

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

    @property
    def answer_of_unit(self) -> Ints:
        """(unit,) its answer's index among the answers that have tokens."""
        return np.unique(self.example_ids, return_inverse=True)[1]

    @cached_property
    def texts(self) -> list[str]:
        """(unit,) of an answer or a sentence."""
        texts = self.rows.predictions["emitted"].take(self.prediction_rows)
        if self.sentences is not None:
            texts = pc.coalesce(self.sentences["text"], texts)
        return [text or "" for text in texts.to_pylist()]

    @cached_property
    def novelty(self) -> dict[str, Floats]:
        """By measure, (unit,) how much of its text is in neither the context nor the question."""
        sources = self.rows.predictions.select(["context", "prompt"]).to_pylist()
        units_by_source: dict[tuple[str, str], list[int]] = {}
        for unit, row in enumerate(self.prediction_rows):
            source = sources[row]["context"] or "", sources[row]["prompt"] or ""
            units_by_source.setdefault(source, []).append(unit)
        measures = np.empty((len(self), len(Novelty._fields)))
        for (context, question), units in units_by_source.items():
            vocabulary = Vocabulary(context, question)
            measures[units] = [vocabulary.novelty(self.texts[unit]) for unit in units]
        return dict(zip(Novelty._fields, measures.T, strict=True))

    @cached_property
    def claims(self) -> Claims | None:
        """If the units are sentences, and the run stored their claims."""
        if self.sentences is None or not self.has("sentences.claim"):
            return None
        return Claims.of(self.sentences, self.rows.predictions)

    def token_ids_by_unit(self) -> list[tuple[int, ...]]:
        token_ids = self.integers("token_id").tolist()
        ends = self.starts + self.lengths
        return [tuple(token_ids[start:end]) for start, end in zip(self.starts, ends, strict=True)]

    def has(self, table_and_column: str) -> bool:
        """Whether the run stored "table.column", and of `layers` at more than the last.

        A run from before a measure existed did not.
        """
        if not len(self):
            return True
        table, name = table_and_column.split(".")
        if table == "layers" and not self.inner_layers:
            return False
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

    def at_layers_read(self, column: str) -> Floats:
        """(token, one of `layers_read`), with NaN for null."""
        values = np.asarray(self.rows.layers[column].to_numpy(), np.float64)
        return values.reshape(-1, len(self.layers_read))

    def by_layer(self, column: str) -> Floats:
        """(token, layer) from layer 0 on, with NaN for null and for a layer that was not read."""
        read = self.at_layers_read(column)
        if len(self.layers_read) > self.n_layers:
            return read
        values = np.full((len(read), self.n_layers + 1), np.nan)
        values[:, self.layers_read] = read
        return values

    def at_final_layer(self, column: str) -> Floats:
        """(token,), with NaN for null."""
        values, depth = self.rows.layers[column].to_numpy(), len(self.layers_read)
        return np.array(values[depth - 1 :: depth], np.float64)

    def by_sentence(self, column: str) -> Floats:
        """(sentence,) from its row of `sentences`, with NaN for null."""
        assert self.sentences is not None
        return np.asarray(self.sentences[column].cast(pa.float64()).to_numpy())

    def answer_of_row(self, table: pa.Table) -> Ints:
        """(row,) the answer that each row of a table with `example_id` belongs to."""
        return np.asarray(np.searchsorted(self.example_ids, table["example_id"].to_numpy()))

    def unit_of_row(self, table: pa.Table) -> Ints:
        """(row,) the answer or the sentence that each row of a table is about; -1 for none."""
        if self.sentences is None:
            own_keys, keys = pa.array(self.example_ids), table["example_id"]
        else:
            own_keys, keys = _sentence_keys(self.sentences), _sentence_keys(table)
        return np.asarray(pc.index_in(keys, own_keys).fill_null(-1), np.int64)

    def aligned(self, table: pa.Table, column: str) -> Floats:
        """(unit,) from a table with at most a row for each; NaN where it has none."""
        unit = self.unit_of_row(table)
        values = np.full(len(self), np.nan)
        values[unit[unit >= 0]] = table[column].cast(pa.float64()).to_numpy()[unit >= 0]
        return values

    def states(self) -> dict[int, Vectors]:
        """By layer. Those of answers are never copied, as they may take gigabytes."""
        if self.sentences is not None:
            table = self.rows.sentence_states
            return {
                layer: self._vectors(table.filter(pc.field("layer") == layer), "state")
                for layer in sorted(table["layer"].unique().to_pylist())
            }
        table = _sorted(self.rows.states, "example_id", "layer")
        layers = np.unique(table["layer"].to_numpy()).tolist()
        if len(table) != len(layers) * len(self):
            return {}
        vectors = matrix_of(table["state"])  # (unit and layer, width)
        return {layer: vectors[index :: len(layers)] for index, layer in enumerate(layers)}

    def attention(self) -> Vectors | None:
        """(sentence, layer and head) the share that falls on the context, if it was stored."""
        if self.sentences is None or not len(self.rows.sentence_attention):
            return None
        return self._vectors(self.rows.sentence_attention, "shares")

    def _vectors(self, table: pa.Table, column: str) -> Vectors:
        """(unit, width). A unit without a row gets the others' mean, which tells nothing."""
        stored, unit = matrix_of(table[column]), self.unit_of_row(table)
        vectors = np.empty((len(self), stored.shape[1]), np.float16)
        vectors[:] = stored.mean(axis=0, dtype=np.float32)
        vectors[unit[unit >= 0]] = stored[unit >= 0]
        return vectors

    def mean(self, values: Floats) -> Floats:
        """(token, ...) -> (unit, ...)"""
        if len(self) == len(values):
            return values
        return (np.add.reduceat(values, self.starts).T / self.lengths).T

    def max(self, values: Floats) -> Floats:
        """(token,) -> (unit,)"""
        return np.maximum.reduceat(values, self.starts)


def _sentence_keys(table: pa.Table) -> pa.Array:
    """(row,) one number for `example_id` and `sentence`."""
    return pc.add(pc.shift_left(table["example_id"], 24), table["sentence"]).combine_chunks()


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
