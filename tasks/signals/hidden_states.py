"""Hidden states as one array, for a probe of the user's own."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reslens.core.errors import InputError
from reslens.storage.records import matrix_of

_COLUMN = "states"


@dataclass(frozen=True, eq=False)
class States:
    """The hidden states of some answers. All but `layers` have an entry for each answer.

    Keep the answers of one `group_id` in one fold, or a probe is tested on what it was fitted to.
    """

    array: NDArray[np.float32] = field(repr=False)  # (answer, layer, width)
    layers: list[int]  # 0 is the input to the first block, k the output of block k
    example_id: NDArray[np.int64] = field(repr=False)
    correct: NDArray[Any] = field(repr=False)  # booleans; objects if some answer's is None
    group_id: NDArray[np.object_] = field(repr=False)

    def __repr__(self) -> str:
        return f"States(shape={self.array.shape}, layers={self.layers})"


def states_of(predictions: pa.Table, states: pa.Table) -> States:
    """From `records.STATES`, in order of `example_id`. An answer without a token has none."""
    example_ids, answer = np.unique(states["example_id"].to_numpy(), return_inverse=True)
    layers, layer = np.unique(states["layer"].to_numpy(), return_inverse=True)
    vectors = matrix_of(states["state"])
    array = np.empty((len(example_ids), len(layers), vectors.shape[1]), np.float32)
    array[answer, layer] = vectors
    rows = pc.index_in(pa.array(example_ids), predictions["example_id"])
    return _beside(predictions.take(rows), array, layers.tolist())


def with_states_column(predictions: pa.Table, states: pa.Table) -> pa.Table:
    """With a (layer, width) list in each row, whose layers the column's metadata names."""
    if not len(states):
        return predictions
    stacked = states_of(predictions, states)
    _, n_layers, width = stacked.array.shape
    vectors = pa.FixedSizeListArray.from_arrays(pa.array(stacked.array.ravel()), width)
    by_answer = pa.FixedSizeListArray.from_arrays(vectors, n_layers)
    column = pa.field(_COLUMN, by_answer.type, metadata={"layers": json.dumps(stacked.layers)})
    rows = pc.index_in(predictions["example_id"], pa.array(stacked.example_id))
    return predictions.append_column(column, by_answer.take(rows))


def states_in(scored: pa.Table) -> States:
    """The way back, for the rows that a table of `with_states_column` has left."""
    if _COLUMN not in scored.column_names or not scored.field(_COLUMN).metadata:
        raise InputError("this table holds no states; give lens.score probe=True")
    column = scored.field(_COLUMN)
    scored = scored.filter(scored[_COLUMN].is_valid())
    numbers = pc.list_flatten(pc.list_flatten(scored[_COLUMN])).to_numpy()
    shape = (len(scored), column.type.list_size, column.type.value_type.list_size)
    return _beside(scored, np.array(numbers).reshape(shape), json.loads(column.metadata[b"layers"]))


def _beside(answers: pa.Table, array: NDArray[np.float32], layers: list[int]) -> States:
    return States(
        array=array,
        layers=layers,
        example_id=np.array(answers["example_id"]),
        correct=np.array(answers["correct"]),
        group_id=np.array(answers["group_id"]),
    )
