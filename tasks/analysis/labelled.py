"""A run's labelled answers with their stored scores: all that paired tests and slices read."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reslens.tasks.analysis.results import Bools, Floats, Ints
from reslens.tasks.analysis.signals import MEANINGS


@dataclass(frozen=True)
class LabelledScores:
    example_ids: Ints
    wrong: Bools
    groups: Ints  # numbered as for `metrics`, so that the same resamples give the same intervals
    scores: dict[str, Floats]  # by signal; NaN for an answer that lacks one

    @staticmethod
    def of(predictions: pa.Table, scores: pa.Table, metrics: pa.Table) -> "LabelledScores":
        """Of the signals that have a row in `metrics`."""
        is_scored = pc.field("example_id").isin(scores["example_id"].unique())
        answers = predictions.select(["example_id", "correct", "group_id"]).filter(is_scored)
        answers = answers.sort_by("example_id")
        labelled = answers["correct"].is_valid().to_numpy()
        groups = answers["group_id"].combine_chunks().dictionary_encode().indices.to_numpy()
        answers = answers.filter(labelled)

        measured = set(metrics["signal"].to_pylist()) & set(scores["signal"].unique().to_pylist())
        by_signal = {}
        for signal in in_usual_order(measured):
            of_signal = scores.filter(pc.field("signal") == signal)
            rows = pc.index_in(answers["example_id"], of_signal["example_id"])
            by_signal[signal] = of_signal["value"].take(rows).to_numpy()
        return LabelledScores(
            example_ids=answers["example_id"].to_numpy(),
            wrong=~answers["correct"].to_numpy(),
            groups=groups[labelled].astype(np.int64),
            scores=by_signal,
        )

    def __len__(self) -> int:
        return len(self.wrong)

    def take(self, rows: Bools | Ints) -> "LabelledScores":
        scores = {signal: score[rows] for signal, score in self.scores.items()}
        return LabelledScores(self.example_ids[rows], self.wrong[rows], self.groups[rows], scores)


def in_usual_order(signals: Iterable[str]) -> list[str]:
    """The built-in signals first, then the user's own by name."""
    present = set(signals)
    return [name for name in MEANINGS if name in present] + sorted(present - set(MEANINGS))
