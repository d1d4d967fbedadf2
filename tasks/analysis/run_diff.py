"""What changed from one run to another, from the table of their paired answers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.run_pairs import SIDES, LayerAgreement
from reslens.tasks.stats.arrays import Bools, Floats
from reslens.tasks.stats.differences import Change, change_of_auc, change_of_mean, change_of_share

# In the order in which a reader wants them. An example is listed under the first that it is.
KINDS = ("broken", "newly_flagged", "fixed", "no_longer_flagged", "changed")


@dataclass(frozen=True)
class DiffedRun:
    run_id: str
    name: str | None
    model: str
    dataset: str
    settings: dict[str, Any]  # those in which it differs from the other
    unmatched: dict[str, list[int]]  # by their reason, the examples that it alone scored


@dataclass(frozen=True)
class DiffedExample:
    kind: str  # of KINDS, or "same"
    first_id: int  # its `example_id` in the first run
    second_id: int
    prompt: str
    first_expected: str | None
    first_emitted: str
    second_emitted: str
    first_correct: bool | None
    second_correct: bool | None
    first_error_probability: float | None
    second_error_probability: float | None
    position: int | None  # of the first token in which the two answers differ
    first_layer: int | None  # the first whose top tokens differ there
    apart_from: int | None  # the first from which they differ at every layer


@dataclass(frozen=True)
class Diff:
    """A count or a change is None where a run lacks the labels, flags or scores for it."""

    first: DiffedRun
    second: DiffedRun
    matched_by: str  # "their data", or a column
    matched: int
    changed: int  # answers whose text differs
    fixed: int | None
    broken: int | None
    newly_flagged: int | None
    no_longer_flagged: int | None
    accuracy: Change | None
    auc: Change | None  # by the final layer's cross-entropy
    flagged_share: Change | None
    detector_auc: Change | None
    # Both of the final layer. A run's cross-entropy is about its own tokens, so the first is
    # measured on unchanged answers, and the second where the same answer is expected.
    cross_entropy: Change | None
    expected_cross_entropy: Change | None
    layers: list[LayerAgreement]  # empty where they cannot be compared
    examples: list[DiffedExample] = field(repr=False)  # all that differ, in the order of KINDS
    notes: list[str]  # what cannot be compared, or only with care
    finding: str = ""
    report: Path | None = None


def diff_of(
    answers: pa.Table,
    runs: Sequence[DiffedRun],
    matched_by: str,
    layers: list[LayerAgreement],
    notes: list[str],
    same_tokens: bool,
) -> Diff:
    """`answers` is from `RunPair.answers`."""
    groups = answers["group_number"].to_numpy()
    first_correct, second_correct = correct = _both(answers, "correct")
    flagged = _both(answers, "flagged")
    accuracy, flagged_share = change_of_share(*correct, groups), change_of_share(*flagged, groups)
    counts = {kind: int(is_one.sum()) for kind, is_one in _kinds(answers).items()}

    def auc_of(score: str) -> Change | None:
        before, after = _both(answers, score)
        return change_of_auc(before, 1 - first_correct, after, 1 - second_correct, groups)

    def mean_of(column: str, where_same: str) -> Change | None:
        alike = _is_same(answers, where_same) & same_tokens
        before, after = _both(answers, column)
        return change_of_mean(before[alike], after[alike], groups[alike])

    return Diff(
        first=runs[0],
        second=runs[1],
        matched_by=matched_by,
        matched=len(answers),
        changed=counts["changed"],
        fixed=counts["fixed"] if accuracy else None,
        broken=counts["broken"] if accuracy else None,
        newly_flagged=counts["newly_flagged"] if flagged_share else None,
        no_longer_flagged=counts["no_longer_flagged"] if flagged_share else None,
        accuracy=accuracy,
        auc=auc_of("cross_entropy"),
        flagged_share=flagged_share,
        detector_auc=auc_of("error_probability"),
        cross_entropy=mean_of("cross_entropy", where_same="emitted"),
        expected_cross_entropy=mean_of("expected_cross_entropy", where_same="expected"),
        layers=layers,
        examples=[example for kind in KINDS for example in examples_of_kind(answers, kind)],
        notes=notes,
    )


def examples_of_kind(answers: pa.Table, kind: str, limit: int | None = None) -> list[DiffedExample]:
    kinds = _kinds(answers)
    is_of_kind = np.select(list(kinds.values()), list(kinds), "same") == kind
    _, *columns = (column.name for column in fields(DiffedExample))
    rows = answers.select(columns).filter(is_of_kind).slice(0, limit)
    return [DiffedExample(kind, *row) for row in zip(*rows.to_pydict().values(), strict=True)]


def count_partings(examples: Sequence[DiffedExample]) -> tuple[Counter[Any], Counter[Any]]:
    """By layer, how many answers first part there, and how many stay apart from there."""
    first_layers = Counter(example.first_layer for example in examples)
    return first_layers, Counter(example.apart_from for example in examples)


def _kinds(answers: pa.Table) -> dict[str, Bools]:
    """For each of KINDS, (pair,) whether it is one."""
    was_correct, is_correct = _both(answers, "correct")
    was_flagged, is_flagged = _both(answers, "flagged")
    return {
        "broken": is_correct < was_correct,
        "newly_flagged": is_flagged > was_flagged,
        "fixed": is_correct > was_correct,
        "no_longer_flagged": is_flagged < was_flagged,
        "changed": ~_is_same(answers, "emitted"),
    }


def _both(answers: pa.Table, column: str) -> tuple[Floats, Floats]:
    """The first run's values and the second's. A null is NaN."""
    first, second = (answers[f"{side}_{column}"].cast(pa.float64()) for side in SIDES)
    return first.to_numpy(), second.to_numpy()


def _is_same(answers: pa.Table, column: str) -> Bools:
    first, second = (answers[f"{side}_{column}"].fill_null("") for side in SIDES)
    return np.asarray(pc.equal(first, second))
