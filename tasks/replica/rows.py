"""From a shard's answers, and what the lens and the passes read of them, to the stored rows."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from reslens.storage.records import CHOICES, LAYERS, PREDICTIONS, TOKENS, Rows, table_of
from reslens.tasks.grading.stage import ACCEPTED, UngradedShard, with_columns
from reslens.tasks.lens.reading import MEASURES, Reading
from reslens.tasks.methods.answer import Answer
from reslens.tasks.passes.further_pass import PassResult
from reslens.tasks.prompts.encoded import Encoded
from reslens.tasks.prompts.token_text import TokenText
from reslens.tasks.sentences.alignment import token_spans

Integers = NDArray[np.int64]
_STEP_MEASURES = ("step_size", "step_angle")  # layer 0 has none, nor has the last if read alone


def shard_rows(
    answers: Sequence[Answer], results: Sequence[PassResult], text: TokenText, layers: Sequence[int]
) -> UngradedShard:
    """`results` are of the answers that have tokens. Grading fills in what is expected."""
    with_tokens = [answer for answer in answers if answer.trace.token_ids]
    predictions = {answer.example_id: _prediction(answer) for answer in answers}
    tables = {"choices": _choices_table(answers)}
    if with_tokens:
        reading = _reading_of(with_tokens)
        lengths = [len(answer.trace.token_ids) for answer in with_tokens]
        example_ids = np.repeat([answer.example_id for answer in with_tokens], lengths)
        positions = np.concatenate([np.arange(length) for length in lengths])
        pieces, places = [], []
        for answer in with_tokens:
            of_answer = text.pieces(list(answer.trace.token_ids))
            pieces += of_answer
            places += token_spans(of_answer, answer.text)
        start_chars, end_chars = zip(*places, strict=True)
        tokens = tokens_table(reading, example_ids, positions, pieces, text)
        tables["tokens"] = with_columns(tokens, start_char=start_chars, end_char=end_chars)
        tables["layers"] = layers_table(reading, example_ids, positions, text, layers)
        for answer in with_tokens:
            predictions[answer.example_id] |= _final_scores(answer.trace.cross_entropy)

    warnings: Counter[str] = Counter()
    for result in results:
        tables |= result.tables
        warnings += result.warnings
        if result.token_columns:
            tables["tokens"] = with_columns(tables["tokens"], **result.token_columns)
        for column, values in result.columns.items():
            for answer, value in zip(with_tokens, values, strict=True):
                predictions[answer.example_id][column] = value
    rows = Rows(predictions=table_of(PREDICTIONS, predictions.values()), **tables)
    return UngradedShard(rows, accepted=_accepted_table(answers), warnings=warnings)


def tokens_table(
    reading: Reading,
    example_ids: Integers,
    positions: Integers,
    pieces: Sequence[str],
    text: TokenText,
) -> pa.Table:
    """All arguments have one entry for each token."""
    alternatives = pa.StructArray.from_arrays(
        [_spelled(reading.alternative_ids, text), _flat(reading.alternative_probabilities)],
        ["token", "probability"],
    )
    offsets = np.arange(len(pieces) + 1) * reading.alternative_ids.shape[1]
    columns = {
        "example_id": example_ids,
        "position": positions,
        "token_id": _flat(reading.token_id),
        "token": pieces,
        "cross_entropy": _flat(reading.cross_entropy[:, -1]),
        "margin": _flat(reading.margin),
        "self_certainty": _flat(reading.self_certainty),
        "alternatives": pa.ListArray.from_arrays(offsets, alternatives),
    }
    if reading.step_size.shape[1] > 1:  # a step needs two layers
        columns["total_step_size"] = _flat(reading.total_step_size)
        columns["total_step_angle"] = _flat(reading.total_step_angle)
    unknown = {column.name: pa.nulls(len(pieces), column.type) for column in TOKENS}
    return pa.table(unknown | columns, TOKENS)


def layers_table(
    reading: Reading,
    example_ids: Integers,
    positions: Integers,
    text: TokenText,
    layers_read: Sequence[int],
) -> pa.Table:
    n_tokens, n_layers = reading.cross_entropy.shape
    layers = np.tile(layers_read, n_tokens)
    columns = {
        "example_id": example_ids.repeat(n_layers),
        "position": positions.repeat(n_layers),
        "layer": layers,
        "top_token": _spelled(reading.top_token_id, text),
    }
    for name in MEASURES:
        nulls = (layers == 0) | (n_layers == 1) if name in _STEP_MEASURES else None
        columns[name] = _flat(getattr(reading, name), nulls)
    unknown = {column.name: pa.nulls(len(layers), column.type) for column in LAYERS}
    return pa.table(unknown | columns, LAYERS)


def _reading_of(answers: Sequence[Answer]) -> Reading:
    """One row for each of their tokens. The traces of one call to a reader share their reading."""
    reading = answers[0].trace.reading
    if reading is None or any(answer.trace.reading is not reading for answer in answers):
        raise ValueError("a method must get all its traces from one call to the reader")
    return reading.take([row for answer in answers for row in answer.trace.rows])


def _prediction(answer: Answer) -> dict[str, Any]:
    example = answer.encoded.example
    return {
        "example_id": example.example_id,
        "prompt": example.prompt,
        "answers": example.answers,
        "group_id": example.group_id,
        "extra": example.extra,
        "messages": example.messages,
        "context": example.context,
        "spans": None if answer.wrong_spans is None else json.dumps(answer.wrong_spans),
        "correct": example.label,
        "emitted": answer.text,
        "finish_reason": answer.finish_reason,
        "thinking": answer.thinking,
        "prompt_tokens": len(answer.encoded.prompt_ids),
        "n_tokens": len(answer.trace.token_ids),
        "coe_r": answer.trace.coe_r,
        "coe_c": answer.trace.coe_c,
    }


def _final_scores(cross_entropies: NDArray[np.float32]) -> dict[str, float]:
    total = float(cross_entropies.sum(dtype=np.float64))
    return {
        "sequence_cross_entropy": total,
        "cross_entropy": total / len(cross_entropies),
        "max_cross_entropy": float(cross_entropies.max()),
    }


def _accepted_table(answers: Sequence[Answer]) -> pa.Table:
    rows = []
    for answer in answers:
        encoded = answer.encoded
        for index, token_ids in enumerate(encoded.answer_ids):
            accepted = encoded.example.answers[encoded.answer_of[index]]
            spellings, tracked = answer.accepted_spellings, answer.trace.tracked.get(token_ids[0])
            rows.append(
                {
                    "example_id": answer.example_id,
                    "answer": accepted,
                    "spelling": spellings[index] if spellings else accepted,
                    "cross_entropy": tracked.cross_entropy if tracked else [],
                    "rank": tracked.rank if tracked else [],
                }
            )
    return table_of(ACCEPTED, rows)


def _choices_table(answers: Sequence[Answer]) -> pa.Table:
    rows = []
    for answer in answers:
        example, expected = answer.encoded.example, answer.encoded.example.expected_choice
        for index, choice in enumerate(answer.choices):
            rows.append(
                {
                    "example_id": example.example_id,
                    "choice": index,
                    "text": example.choices[index],
                    "n_tokens": len(answer.encoded.continuation_ids[index]),
                    "expected": None if expected is None else index == expected,
                    **choice._asdict(),
                }
            )
    return table_of(CHOICES, rows)


def _flat(values: Tensor, nulls: NDArray[np.bool_] | None = None) -> pa.Array:
    return pa.array(values.reshape(-1).numpy(), mask=nulls)


def _spelled(token_ids: Tensor, text: TokenText) -> pa.Array:
    distinct, places = np.unique(token_ids.reshape(-1).numpy(), return_inverse=True)
    return pa.array([text(token) for token in distinct.tolist()], pa.string()).take(places)


class RowStream:
    """A `Listener` for a replica that scores one example."""

    def __init__(self, encoded: Encoded, text: TokenText, show: Callable[[Rows], None]) -> None:
        self._example_id, self._text, self._show = encoded.example.example_id, text, show
        prediction = {"example_id": self._example_id, "prompt_tokens": len(encoded.prompt_ids)}
        self._predictions = table_of(PREDICTIONS, [prediction])
        self._token_ids: list[int] = []

    def __call__(self, newest: Reading) -> None:
        first = len(self._token_ids)
        self._token_ids += newest.token_id.tolist()
        positions = np.arange(first, len(self._token_ids))
        example_ids = np.full_like(positions, self._example_id)
        pieces = self._text.pieces(self._token_ids, whole=False)[first:]
        tokens = tokens_table(newest, example_ids, positions, pieces, self._text)
        every_layer = range(newest.cross_entropy.shape[1])  # as free text is always read
        layers = layers_table(newest, example_ids, positions, self._text, every_layer)
        self._show(Rows(self._predictions, tokens, layers))
