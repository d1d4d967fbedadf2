"""Grading a shard's answers, and turning them and the lens's readings into stored rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from reslens.storage.records import LAYERS, PREDICTIONS, TOKENS, Rows, table_of
from reslens.tasks.lens.reading import Reading
from reslens.tasks.methods.method import Answer, Method
from reslens.tasks.prompts.token_text import TokenText

Place = tuple[Answer, int]  # a position in an answer


def graded_rows(
    answers: list[Answer], reading: Reading | None, text: TokenText, method: Method
) -> Rows:
    """There is no reading if every answer was cut off while thinking."""
    predictions, rows = [], []
    final = reading.cross_entropy[:, -1].numpy() if reading else np.empty(0)
    for answer in answers:
        grade, token = _grade(answer, method)
        own = [answer.row(at, token) for at in range(len(answer.tokens))]
        predictions.append(_prediction(answer, final[own]) | grade)
        rows += own
    table = table_of(PREDICTIONS, predictions)
    if not reading or not rows:
        return Rows(table)
    where = [(answer, at) for answer in answers for at in range(len(answer.tokens))]
    read = _tables(reading.take(rows), where, text)
    return Rows(table, *read, **method.tables(answers, reading))


def streamed_rows(reading: Reading, where: list[Place], text: TokenText) -> Rows:
    """For answers that are still being written: enough to show and to flag their newest tokens."""
    begun = [_prediction(answer, ()) for answer in dict.fromkeys(answer for answer, _ in where)]
    return Rows(table_of(PREDICTIONS, begun), *_tables(reading, where, text))


def _grade(answer: Answer, method: Method) -> tuple[dict[str, Any], int | None]:
    """`expected` and `correct`, and the first token of the former."""
    example = answer.example
    if not example["answers"]:
        return {"correct": example["label"]}, None
    owners = example["answer_of"]
    accepted = answer.accepted or [example["answers"][owner] for owner in owners]
    at = method.rules.match(answer.emitted, accepted)
    grade = {"expected": example["answers"][owners[at or 0]], "correct": at is not None}
    grade |= {"correct": example["label"]} if method.labelled else {}
    return grade, example["answer_ids"][at or 0][0]


def _prediction(answer: Answer, scores: Any) -> dict[str, Any]:
    row = answer.example | {
        "emitted": answer.emitted,
        "finish_reason": answer.finish_reason,
        "thinking": answer.thinking,
        "prompt_tokens": len(answer.example["context"]),
        "n_tokens": len(scores),
        **answer.more,
    }
    if len(scores):
        total = float(scores.sum(dtype=np.float64))
        row |= {"sequence_cross_entropy": total, "cross_entropy": total / len(scores)}
        row |= {"max_cross_entropy": float(scores.max())}
    return row


def _tables(reading: Reading, where: Sequence[Place], text: TokenText) -> tuple[pa.Table, pa.Table]:
    """The `tokens` and `layers` of a reading that has one row for each place."""
    count, depth = reading.cross_entropy.shape
    example_ids = np.array([answer.example["example_id"] for answer, _ in where], np.int64)
    positions = np.array([position for _, position in where], np.int32)
    pieces = {a: text.pieces(a.tokens, a.whole) for a in dict.fromkeys(a for a, _ in where)}
    alternatives = pa.StructArray.from_arrays(
        [_spelled(reading.alternative_ids, text), _flat(reading.alternative_probabilities)],
        ["token", "probability"],
    )
    offsets = np.arange(count + 1) * reading.alternative_ids.shape[1]
    tokens = {
        "example_id": example_ids,
        "position": positions,
        "token_id": _flat(reading.token_id),
        "token": [pieces[answer][position] for answer, position in where],
        "cross_entropy": _flat(reading.cross_entropy[:, -1]),
        "margin": _flat(reading.margin),
        "total_step_size": _flat(reading.step_size[:, 0]),
        "total_step_angle": _flat(reading.step_angle[:, 0]),
        "alternatives": pa.ListArray.from_arrays(offsets, alternatives),
    }
    layer = np.tile(np.arange(depth), count)
    no_answer = np.array([at > 0 or not a.example["answers"] for a, at in where], bool)
    nulls = {"expected_cross_entropy": no_answer.repeat(depth)}
    nulls |= dict.fromkeys(("step_size", "step_angle"), layer == 0)
    layers = {
        "example_id": example_ids.repeat(depth),
        "position": positions.repeat(depth),
        "layer": layer,
        "top_token": _spelled(reading.top_token_id, text),
    }
    for name in LAYERS.names:  # each measure of the reading is stored under its own name
        if name not in layers:
            layers[name] = _flat(getattr(reading, name), nulls.get(name))
    return pa.table(tokens, TOKENS), pa.table(layers, LAYERS)


def _flat(values: Tensor, null: object = None) -> pa.Array:
    return pa.array(values.reshape(-1).numpy(), mask=null)


def _spelled(ids: Tensor, text: TokenText) -> pa.Array:
    distinct, places = np.unique(ids.reshape(-1).numpy(), return_inverse=True)
    return pa.array([text(token) for token in distinct.tolist()], pa.string()).take(places)
