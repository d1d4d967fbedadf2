"""`--signal`: a user's own score of each answer, from the values at every layer."""

import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reslens.core.errors import InputError
from reslens.core.plugins import Plugin
from reslens.storage.records import SCORES, Rows, StoredRun, table_of
from reslens.tasks.analysis.last_analysis import with_user_scores
from reslens.tasks.analysis.results import MEANINGS
from reslens.tasks.signals.traces import Traces

ByLayer = NDArray[np.float64]  # (token, layer), from layer 0 to the last


@dataclass(frozen=True)
class AnswerLayers:
    """What a signal is given. Like reslens's own, it sees no label and no expected answer."""

    example_id: int
    prompt: str
    text: str
    tokens: list[str]
    # The columns of the `layers` view. NaN stands for NULL.
    cross_entropy: ByLayer
    entropy: ByLayer
    kl_to_final: ByLayer
    rank: ByLayer
    top_token_id: ByLayer
    step_size: ByLayer
    step_angle: ByLayer


_LAYER_COLUMNS = [field.name for field in fields(AnswerLayers) if field.type is ByLayer]


def check_signal_names(signals: Sequence[Plugin]) -> None:
    taken = set(MEANINGS) | set(Rows().predictions.column_names) | {"error_probability", "flagged"}
    for signal in signals:
        if signal.name in taken:
            raise InputError(
                f"--signal {signal}: another signal or column is called {signal.name}; "
                "give the function another name"
            )
        taken.add(signal.name)


def plugin_scores(rows: Rows, n_layers: int, signals: Sequence[Plugin]) -> pa.Table:
    """Rows of `scores`. A signal that gives None or NaN has none for that answer."""
    scores = []
    traces = Traces.of(rows, n_layers)
    for signal in signals:
        for answer in _answers(traces):
            value = _number(signal, answer)
            if not math.isnan(value):
                scores.append(
                    {"example_id": answer.example_id, "signal": signal.name, "value": value}
                )
    return table_of(SCORES, scores)


def with_plugin_scores(run: StoredRun, signals: Sequence[Plugin]) -> StoredRun:
    """They take the place of any stored scores of their names."""
    if not signals:
        return run
    scores = plugin_scores(run.rows, run.info.n_layers, signals)
    scored = set(scores["signal"].unique().to_pylist())
    for signal in signals:
        if signal.name not in scored and len(run.rows.tokens):
            raise InputError(f"--signal {signal} gives NaN or None for every answer")
    return with_user_scores(run, scores, one_pass=True)


def with_plugin_columns(
    table: pa.Table, rows: Rows, n_layers: int, signals: Sequence[Plugin]
) -> pa.Table:
    """`table`, which has a row for each of these answers, with a column for each signal."""
    for signal in signals:
        scores = plugin_scores(rows, n_layers, [signal])
        places = pc.index_in(table["example_id"], scores["example_id"])
        table = table.append_column(signal.name, scores["value"].take(places))
    return table


def _answers(traces: Traces) -> Iterator[AnswerLayers]:
    """Each has arrays of its own, so that a signal may change them."""
    by_layer = {column: traces.by_layer(column) for column in _LAYER_COLUMNS}
    tokens = traces.rows.tokens["token"].to_pylist()
    predictions = traces.rows.predictions.select(["example_id", "prompt", "emitted"]).to_pylist()
    prediction_of = {row["example_id"]: row for row in predictions}
    places = zip(traces.example_ids.tolist(), traces.starts, traces.lengths, strict=True)
    for example_id, start, length in places:
        prediction, span = prediction_of[example_id], slice(start, start + length)
        arrays = {column: values[span].copy() for column, values in by_layer.items()}
        yield AnswerLayers(
            example_id, prediction["prompt"], prediction["emitted"], tokens[span], **arrays
        )


def _number(signal: Plugin, answer: AnswerLayers) -> float:
    result = signal.call(answer.example_id, answer)
    if result is None:
        return math.nan
    value = result.item() if getattr(result, "size", None) == 1 else result  # numpy's numbers
    if not isinstance(value, numbers.Real) or math.isinf(value):
        raise signal.bad_result(answer.example_id, result, "one finite number, or None")
    return float(value)
