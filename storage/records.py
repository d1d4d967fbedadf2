"""The Arrow tables that travel between tasks and storage. None of them carries `run_id`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from reslens.storage.run_settings import RunSettings
from reslens.storage.run_summary import RunSummary
from reslens.storage.tables import ALTERNATIVES, HALVES, TABLES

# A data set in transit. `Example` in tasks/data/example.py says what each column holds.
EXAMPLES = pa.schema(
    [
        ("example_id", pa.int64()),
        ("prompt", pa.string()),
        ("answers", pa.list_(pa.string())),
        ("group_id", pa.string()),
        ("extra", pa.string()),
        ("messages", pa.string()),
        ("response", pa.string()),
        ("label", pa.bool_()),
        ("choices", pa.list_(pa.string())),
        ("expected_choice", pa.int32()),
        ("skip_reason", pa.string()),
        ("context", pa.string()),
        ("spans", pa.list_(pa.list_(pa.int32()))),
        ("finish_reason", pa.string()),
        ("samples", pa.list_(pa.string())),
    ]
)

_ARROW_TYPES = {
    "BIGINT": pa.int64(),
    "INTEGER": pa.int32(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
    "BOOLEAN": pa.bool_(),
    "VARCHAR": pa.string(),
    "JSON": pa.string(),
    "VARCHAR[]": pa.list_(pa.string()),
    "FLOAT[]": pa.list_(pa.float32()),
    HALVES: pa.list_(pa.float16()),
    ALTERNATIVES: pa.list_(pa.struct([("token", pa.string()), ("probability", pa.float32())])),
}


def schema_of(name: str) -> pa.Schema:
    """`tables.TABLES` says what each column means."""
    return pa.schema((key, _ARROW_TYPES[kind]) for key, (kind, _) in TABLES[name].columns.items())


PREDICTIONS = schema_of("predictions")
TOKENS = schema_of("tokens")
LAYERS = schema_of("layers")
SKIPPED = schema_of("skipped")
CHOICES = schema_of("choices")
SAMPLES = schema_of("samples")
STATES = schema_of("states")
SENTENCES = schema_of("sentences")
SENTENCE_ATTENTION = schema_of("sentence_attention")
SENTENCE_STATES = schema_of("sentence_states")
SENTENCE_SCORES = schema_of("sentence_scores")
SENTENCE_DETECTIONS = schema_of("sentence_detections")
EMBEDDINGS = schema_of("embeddings")
METRICS = schema_of("metrics")
SCORES = schema_of("scores")
SLICES = schema_of("slices")
DETECTIONS = schema_of("detections")


def column_of(matrix: NDArray[Any]) -> pa.ChunkedArray:
    """A column of states or embeddings from (row, width). A float16 matrix is not copied."""
    matrix = np.ascontiguousarray(matrix, np.float16)
    width = matrix.shape[1]
    chunk_rows = (2**31 - 1) // max(width, 1)  # a list's offsets have 32 bits
    lists = []
    for start in range(0, len(matrix), chunk_rows):
        chunk = matrix[start : start + chunk_rows]
        offsets = np.arange(len(chunk) + 1) * width
        lists.append(pa.ListArray.from_arrays(offsets, chunk.ravel()))
    return pa.chunked_array(lists, _ARROW_TYPES[HALVES])


def matrix_of(column: pa.ChunkedArray) -> NDArray[np.float16]:
    """The way back. A column as the database gave it is not copied."""
    chunks = [chunk for chunk in column.chunks if len(chunk)]
    if not chunks:
        return np.empty((0, 0), np.float16)
    parts: list[NDArray[np.float16]] = [
        chunk.flatten().to_numpy().reshape(len(chunk), -1) for chunk in chunks
    ]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def table_of(schema: pa.Schema, rows: Iterable[Mapping[str, Any]] = ()) -> pa.Table:
    """A table of `schema` from dictionaries. A missing key is null."""
    return pa.Table.from_pylist(list(rows), schema)


@dataclass(frozen=True)
class Rows:
    """What scoring yields, for one shard or a whole run.

    Read from the database, each table is sorted by its key in `tables.TABLES`.
    """

    predictions: pa.Table = field(default_factory=PREDICTIONS.empty_table)
    tokens: pa.Table = field(default_factory=TOKENS.empty_table)
    layers: pa.Table = field(default_factory=LAYERS.empty_table)
    skipped: pa.Table = field(default_factory=SKIPPED.empty_table)
    choices: pa.Table = field(default_factory=CHOICES.empty_table)
    samples: pa.Table = field(default_factory=SAMPLES.empty_table)
    states: pa.Table = field(default_factory=STATES.empty_table)
    sentences: pa.Table = field(default_factory=SENTENCES.empty_table)
    sentence_attention: pa.Table = field(default_factory=SENTENCE_ATTENTION.empty_table)
    sentence_states: pa.Table = field(default_factory=SENTENCE_STATES.empty_table)
    # Shards may repeat a token, or hold nothing else. The database keeps one row for each.
    embeddings: pa.Table = field(default_factory=EMBEDDINGS.empty_table)

    def tables(self) -> dict[str, pa.Table]:
        return {part.name: getattr(self, part.name) for part in fields(self)}

    @property
    def example_ids(self) -> list[int]:
        """Every example that these rows account for, scored or skipped."""
        return [
            *self.predictions["example_id"].to_pylist(),
            *self.skipped["example_id"].to_pylist(),
        ]

    @staticmethod
    def concat(parts: Sequence["Rows"]) -> "Rows":
        joined = {}
        for name, empty in Rows().tables().items():
            joined[name] = pa.concat_tables([empty, *(getattr(part, name) for part in parts)])
        return Rows(**joined)


@dataclass(frozen=True)
class ShardRows:
    """What a replica returns, and what the writer commits as one."""

    rows: Rows
    forward_paths: tuple[str, ...] = ()


@dataclass(frozen=True)
class RunInfo:
    """One row of `runs`."""

    run_id: str
    kind: str  # "score" has answers to compare with; "generate" has none
    model: str  # the hub id or the folder
    model_revision: str  # the hub's commit, or a hash of the folder's files
    parameters: int
    n_layers: int  # blocks, so layers run from 0 to n_layers
    dataset: str
    data_hash: str
    settings: RunSettings
    command: str = ""  # the command line that reproduces the run
    versions: dict[str, str] = field(default_factory=dict)
    status: str = "running"
    examples: int = 0  # in the data set, scored or not
    grading: str | None = None  # the rules that gave `correct`, such as "text 2" or "labels"


@dataclass(frozen=True)
class SentenceResults:
    """What the analysis of a run's sentences stores, in the tables `sentence_<name>`."""

    metrics: pa.Table = field(default_factory=METRICS.empty_table)
    scores: pa.Table = field(default_factory=SENTENCE_SCORES.empty_table)
    detections: pa.Table = field(default_factory=SENTENCE_DETECTIONS.empty_table)

    def tables(self) -> dict[str, pa.Table]:
        return {f"sentence_{part.name}": getattr(self, part.name) for part in fields(self)}


@dataclass(frozen=True)
class StoredRun:
    """All that a report or a detector is made from."""

    info: RunInfo
    rows: Rows
    detections: pa.Table = field(default_factory=DETECTIONS.empty_table)
    # From the run's last analysis, which may hold what a user added.
    scores: pa.Table = field(default_factory=SCORES.empty_table)
    summary: RunSummary = field(default_factory=RunSummary)
    sentence_results: SentenceResults = field(default_factory=SentenceResults)
    sliced_by: tuple[str, ...] = ()  # the columns that `slices` has, which follow its scores
