"""The lens's tensors as the Arrow tables that are stored."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from torch import Tensor

from reslens.storage.records import LAYERS, TOKENS
from reslens.tasks.lens.reading import ALTERNATIVES, Reading
from reslens.tasks.prompts.token_text import TokenText


def reading_tables(
    reading: Reading,
    example_ids: Sequence[int],
    positions: Sequence[int],
    pieces: Sequence[str],
    text: TokenText,
    has_answers: bool,
) -> tuple[pa.Table, pa.Table]:
    """The `tokens` and `layers` rows of a reading whose emitted tokens spell `pieces`."""
    count, depth = reading.cross_entropy.shape
    alternatives = pa.StructArray.from_arrays(
        [_spelled(reading.alternative_ids, text), _flat(reading.alternative_probabilities)],
        ["token", "probability"],
    )
    tokens = {
        "example_id": example_ids,
        "position": positions,
        "token_id": _flat(reading.token_id),
        "token": pieces,
        "cross_entropy": _flat(reading.cross_entropy[:, -1]),
        "margin": _flat(reading.margin),
        "total_step_size": _flat(reading.step_size[:, 0]),
        "total_step_angle": _flat(reading.step_angle[:, 0]),
        "alternatives": pa.ListArray.from_arrays(np.arange(count + 1) * ALTERNATIVES, alternatives),
    }
    layer, position = np.tile(np.arange(depth), count), np.repeat(positions, depth)
    no_answer = (position > 0) | (not has_answers)
    layers = {
        "example_id": np.repeat(example_ids, depth),
        "position": position,
        "layer": layer,
        "cross_entropy": _flat(reading.cross_entropy),
        "expected_cross_entropy": _flat(reading.expected_cross_entropy, no_answer),
        "entropy": _flat(reading.entropy),
        "kl_to_final": _flat(reading.kl_to_final),
        "rank": _flat(reading.rank),
        "top_token": _spelled(reading.top_token_id, text),
        "top_token_id": _flat(reading.top_token_id),
        "step_size": _flat(reading.step_size, layer == 0),
        "step_angle": _flat(reading.step_angle, layer == 0),
    }
    return pa.table(tokens, TOKENS), pa.table(layers, LAYERS)


def _flat(values: Tensor, null: object = None) -> pa.Array:
    return pa.array(values.reshape(-1).numpy(), mask=null)


def _spelled(ids: Tensor, text: TokenText) -> pa.Array:
    distinct, places = np.unique(ids.reshape(-1).numpy(), return_inverse=True)
    return pa.array([text(token) for token in distinct.tolist()], pa.string()).take(places)
