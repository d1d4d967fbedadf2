"""`--by`: each signal's AUC for each value of a column, within values, and the column's own.

A column such as the task may tell much of the labels. A signal that only tells its values apart
then has a good AUC over all answers, and none among those that share a value.
"""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from reslens.core.errors import InputError
from reslens.storage.records import SLICES, RunInfo, StoredRun, table_of
from reslens.tasks.analysis.paired_signals import Counts, LabelledScores, Paired
from reslens.tasks.analysis.results import Analysis
from reslens.tasks.data.cell_paths import value_at
from reslens.tasks.data.columns import ColumnError, fold, named_path
from reslens.tasks.data.source import listing
from reslens.tasks.data.values import scalar_text
from reslens.tasks.stats.arrays import Floats, Ints
from reslens.tasks.stats.bootstrap import ROUGH_BELOW
from reslens.tasks.stats.estimates import Estimate
from reslens.tasks.stats.folds import assign_folds

EMPTY = "(empty)"
# A column that has a role is not in `extra`. This is where `predictions` keeps it.
_STORED_AS = {"group": "group_id", "prompt": "prompt", "answer": "expected", "response": "emitted"}
_ALSO_STORED = ("group_id", "expected", "emitted", "n_tokens", "finish_reason")
_ROLE_OPTION = re.compile(r"--(\w+)-column")

MAX_VALUES = 200  # the commonest get rows of their own; all count within values
FOLDS, DRAWS = 5, 3


def column_values(
    info: RunInfo, predictions: pa.Table, by: Sequence[str], option: str = "--by"
) -> tuple[str, list[str]]:
    """The name as the data spells it, and a text for each row of `predictions`.

    Each of `by` is a column, a path into one such as `meta.source`, or several with commas between
    them. Several are crossed.
    """
    extras = [json.loads(extra or "{}") for extra in predictions["extra"].to_pylist()]
    extra_names = list(dict.fromkeys(name for extra in extras for name in extra))
    stored = _stored_columns(info, extra_names)
    columns = [*extra_names, *stored]
    names, cells_by_column = [], []
    try:
        for name in _single_names(",".join(by), columns, option):
            path = named_path(columns, name, option)
            if path.column in stored:
                cells = predictions[stored[path.column]].to_pylist()
            else:
                cells = [extra.get(path.column) for extra in extras]
            names.append(name if path.steps else path.column)
            cells_by_column.append([_text(value_at(cell, path.steps)) for cell in cells])
    except ColumnError as error:
        raise InputError(f"run {info.run_id}: {error}") from None
    return ",".join(names), [", ".join(row) for row in zip(*cells_by_column, strict=True)]


def in_reading_order(values: Sequence[str]) -> list[str]:
    """Numbers by their size, also inside a text, and the empty value last."""

    def key(value: str) -> tuple[bool, list[Any]]:
        parts: list[Any] = re.split(r"([0-9]+(?:\.[0-9]+)?)", value.casefold())
        parts[1::2] = map(float, parts[1::2])
        return value == EMPTY, parts

    return sorted(sorted(values), key=key)


def _stored_columns(info: RunInfo, own: Sequence[str]) -> dict[str, str]:
    """By each name that the user may give, the column of `predictions`. Theirs hide ours."""
    candidates = {}
    for option, name in pairwise(shlex.split(info.command or "")):
        role = _ROLE_OPTION.fullmatch(option)
        if role and role[1] in _STORED_AS:
            candidates[name] = _STORED_AS[role[1]]
    for name, column in (*_STORED_AS.items(), *zip(_ALSO_STORED, _ALSO_STORED, strict=True)):
        candidates.setdefault(name, column)
    candidates.setdefault("question", "prompt")  # as it was called, if no option had to name it
    taken = {fold(name) for name in own}
    stored = {}
    for name, column in candidates.items():
        if fold(name) not in taken:
            taken.add(fold(name))
            stored[name] = column
    return stored


def _single_names(joined: str, columns: Sequence[str], option: str) -> list[str]:
    is_one_name = fold(joined) in map(fold, columns)
    names = [joined] if is_one_name else [name.strip() for name in joined.split(",")]
    for name in names:
        if name.isdecimal() and name not in columns:  # the data's order of columns is not stored
            raise ColumnError(f"{option} takes a column's name; the columns are {listing(columns)}")
    return list(dict.fromkeys(names))


def _text(cell: Any) -> str:
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False)
    return EMPTY if cell is None else scalar_text(cell).strip() or EMPTY


@dataclass(frozen=True)
class Slicing:
    column: str
    n_values: int
    overall: Paired
    by_value: dict[str, Paired]
    within: Paired
    alone: Estimate | None  # the out-of-fold AUC of the column's value
    # No value occurs in two groups, so answers take their place in folds and in a value's interval.
    inside_groups: bool
    main_signal: str = "cross_entropy"  # the one that the run's page leads with

    @property
    def signals(self) -> list[str]:
        return list(self.overall.answers.scores)

    @property
    def main_signal_first(self) -> list[str]:
        return sorted(self.signals, key=lambda signal: signal != self.main_signal)

    def is_thin(self, value: str, signal: str) -> bool:
        """Whether a value has too few correct or wrong answers for its AUC to mean much."""
        return min(self.by_value[value].counts(signal)) < ROUGH_BELOW

    def main_aucs(self) -> list[tuple[str, Estimate]]:
        """Of the values that are not thin, the lowest first."""
        aucs = []
        for value, paired in self.by_value.items():
            if not self.is_thin(value, self.main_signal):
                auc = paired.estimate(self.main_signal)
                aucs += [(value, auc)] if auc else []
        return sorted(aucs, key=lambda pair: pair[1].value)

    def is_rivalled(self, signal: str) -> bool:
        """Whether the column alone gets over half as far above chance as the signal does."""
        auc = self.overall.estimate(signal)
        if not (auc and self.alone and _beats_chance(auc) and _beats_chance(self.alone)):
            return False
        return self.alone.value > _halfway_to(auc)

    def is_explained(self, signal: str) -> bool:
        """Whether it is rivalled, and within values loses over half of its lead over chance."""
        auc, within = self.overall.estimate(signal), self.within.estimate(signal)
        if auc is None or not self.is_rivalled(signal):
            return False
        return within is None or within.value < _halfway_to(auc)

    def table(self) -> pa.Table:
        """`records.SLICES`"""
        return table_of(SLICES, ({"by_column": self.column, **row} for row in self._rows()))

    def _rows(self) -> Iterator[dict[str, Any]]:
        yield {"scope": "column", **_numbers(self.alone, self.overall.counts())}
        for signal in self.signals:
            yield {"scope": "all", **_row_of(signal, self.overall)}
            explained = self.is_explained(signal)
            yield {"scope": "within", "explained": explained, **_row_of(signal, self.within)}
            for value, paired in self.by_value.items():
                yield {"scope": "value", "value": value, **_row_of(signal, paired)}


def slicings_of(run: StoredRun, analysis: Analysis) -> tuple[Slicing, ...]:
    """By each column that the run has been sliced by."""
    if not run.sliced_by:
        return ()
    predictions = run.rows.predictions
    answers = LabelledScores.of(predictions, analysis.scores, analysis.metrics)
    main_signal, _ = analysis.summary.headline
    if analysis.sentences and analysis.sentences.summary.classifier in answers.scores:
        main_signal = str(analysis.sentences.summary.classifier)
    slicings = []
    for by in run.sliced_by:
        # A later command for the same run may give a column with a role another name.
        with suppress(InputError):
            slicing = slice_by([by], run.info, predictions, answers)
            slicings.append(replace(slicing, main_signal=main_signal))
    return tuple(slicings)


def slice_by(
    by: Sequence[str], info: RunInfo, predictions: pa.Table, answers: LabelledScores
) -> Slicing:
    column, all_texts = column_values(info, predictions, by)
    text_of = dict(zip(predictions["example_id"].to_pylist(), all_texts, strict=True))
    texts = [text_of[example_id] for example_id in answers.example_ids.tolist()]
    sizes = Counter(texts)
    numbers = {text: number for number, text in enumerate(in_reading_order(list(sizes)))}
    value = np.array([numbers[text] for text in texts], np.int64)  # (answer,)

    inside_groups = len(set(zip(texts, answers.groups.tolist(), strict=True))) == len(sizes)
    independent = replace(answers, groups=np.arange(len(answers))) if inside_groups else answers
    commonest = dict(sizes.most_common(MAX_VALUES))
    return Slicing(
        column=column,
        n_values=len(sizes),
        overall=Paired(answers),
        by_value={
            text: Paired(independent.take(value == number))
            for text, number in numbers.items()
            if text in commonest
        },
        within=Paired(answers, strata=value),
        alone=_auc_of_column(answers, value, independent.groups),
        inside_groups=inside_groups,
    )


def _auc_of_column(answers: LabelledScores, value: Ints, fold_groups: Ints) -> Estimate | None:
    """Each answer scores the share wrong of its value in the other folds.

    Only answers of one fold are compared. A fold that holds more of the errors leaves fewer to the
    others, so across folds a column that tells nothing would come out under 0.5.
    """
    if len(np.unique(fold_groups)) < 2:
        return None
    rng = np.random.default_rng(0)
    scores, strata = [], []
    for draw in range(DRAWS):
        fold = assign_folds(answers.wrong, fold_groups, FOLDS, rng)
        scores.append(_share_wrong_elsewhere(answers, value, fold))
        strata.append(draw * FOLDS + fold)
    repeated = replace(answers, scores={}).take(np.tile(np.arange(len(answers)), DRAWS))
    repeated = replace(repeated, scores={"column": np.concatenate(scores)})
    return Paired(repeated, strata=np.concatenate(strata)).estimate("column")


def _share_wrong_elsewhere(answers: LabelledScores, value: Ints, fold: Ints) -> Floats:
    """One imagined answer, as wrong as the average, steadies a rare value."""
    score = np.empty(len(value))
    for held_out in (fold == number for number in np.unique(fold)):
        seen, wrong = value[~held_out], answers.wrong[~held_out]
        n_seen = np.bincount(seen, minlength=value.max() + 1)
        n_wrong = np.bincount(seen, wrong, minlength=value.max() + 1)
        score[held_out] = ((n_wrong + wrong.mean()) / (n_seen + 1))[value[held_out]]
    return score


def _beats_chance(auc: Estimate) -> bool:
    return auc.low is not None and auc.low > 0.5


def _halfway_to(auc: Estimate) -> float:
    return (0.5 + auc.value) / 2


def _row_of(signal: str, paired: Paired) -> dict[str, Any]:
    return {"signal": signal, **_numbers(paired.estimate(signal), paired.counts(signal))}


def _numbers(auc: Estimate | None, counts: Counts) -> dict[str, Any]:
    numbers = dict(zip(("auc", "auc_low", "auc_high"), auc or (None, None, None), strict=True))
    return numbers | counts._asdict()
