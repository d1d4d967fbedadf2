"""The step between a replica and the database: a shard's answers are graded, all at once."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from reslens.storage.records import Rows, ShardRows
from reslens.tasks.grading.submission import Grader, Submission

# A row for each spelling of each accepted answer, in the order of `predictions`.
ACCEPTED = pa.schema(
    [
        ("example_id", pa.int64()),
        ("answer", pa.string()),
        ("spelling", pa.string()),  # what the grader compares the reply with
        # Of its first token, by layer.
        ("cross_entropy", pa.list_(pa.float32())),
        ("rank", pa.list_(pa.int32())),
    ]
)


@dataclass(frozen=True)
class UngradedShard(ShardRows):
    """What a replica returns. `correct` holds the labels, and nothing is expected yet."""

    accepted: pa.Table = field(default_factory=ACCEPTED.empty_table)
    warnings: Counter[str] = field(default_factory=Counter)  # as in `PassResult`

    @staticmethod
    def concat(parts: Sequence["UngradedShard"]) -> "UngradedShard":
        return UngradedShard(
            Rows.concat([part.rows for part in parts]),
            tuple(sorted({path for part in parts for path in part.forward_paths})),
            pa.concat_tables(part.accepted for part in parts),
            sum((part.warnings for part in parts), Counter()),
        )


def grade_shard(shard: UngradedShard, grader: Grader, keep_labels: bool) -> ShardRows:
    """Fill in `correct`, `expected`, and the expected answer's measures at each layer."""
    predictions, accepted = shard.rows.predictions, shard.accepted
    accepted_rows: dict[int, list[int]] = defaultdict(list)
    for row, example_id in enumerate(accepted["example_id"].to_pylist()):
        accepted_rows[example_id].append(row)
    spellings = accepted["spelling"].to_pylist()
    submissions = []
    columns = ["example_id", "prompt", "emitted", "finish_reason"]
    for prediction in predictions.select(columns).to_pylist():
        example_id, question, reply, finish_reason = prediction.values()
        answers = [spellings[row] for row in accepted_rows[example_id]]
        submissions.append(Submission(example_id, question, reply, answers, finish_reason))
    grades = grader.grade(submissions)

    expected_rows = []
    for submission, grade in zip(submissions, grades, strict=True):
        rows = accepted_rows[submission.example_id]
        expected_rows.append(rows[grade.answer_index] if rows else None)
    expected = accepted.take(pa.array(expected_rows, pa.int64()))
    predictions = with_columns(predictions, expected=expected["answer"])
    if not keep_labels:
        correct = pa.array([grade.correct for grade in grades], pa.bool_())
        predictions = with_columns(predictions, correct=correct)
    layers = _with_expected_measures(shard.rows.layers, expected.drop_null())
    graded = replace(shard.rows, predictions=predictions, layers=layers)
    return ShardRows(graded, shard.forward_paths)


def with_columns(table: pa.Table, **columns: Any) -> pa.Table:
    """`table` with other values in some of its columns."""
    values = [columns.get(name, table[name]) for name in table.column_names]
    return pa.table(values, schema=table.schema)


def _with_expected_measures(layers: pa.Table, expected: pa.Table) -> pa.Table:
    """At each answer's first position. Both tables list the answers in the same order."""
    has_expected = np.isin(layers["example_id"].to_numpy(), expected["example_id"].to_numpy())
    is_filled = has_expected & (layers["position"].to_numpy() == 0)
    columns = {}
    for name in ("cross_entropy", "rank"):
        measured = expected[name].combine_chunks().flatten().to_numpy()
        values = np.zeros(len(layers), measured.dtype)
        values[is_filled] = measured
        columns[f"expected_{name}"] = pa.array(values, mask=~is_filled)
    return with_columns(layers, **columns)
