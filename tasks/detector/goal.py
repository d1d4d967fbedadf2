"""What a detector's threshold is to achieve, and the test of that on groups kept apart."""

from dataclasses import dataclass, replace

import numpy as np

from reslens.core.errors import InputError
from reslens.tasks.analysis.results import Bools, Floats, Ints
from reslens.tasks.detector.threshold import (
    answers_needed,
    one_for_each_group,
    pick_threshold,
    plan_sequence,
    threshold_for_recall,
)

_NEAREST_TO_AN_END = 1e-9


@dataclass(frozen=True)
class HeldOut:
    """The test of a promise, on groups kept apart from the fit. Shares are None if it failed."""

    answers: int
    groups: int  # for a promise of recall, those with a wrong answer
    needed: int  # trials from different groups, if none of them fails
    threshold: float | None = None
    share_accepted: float | None = None
    share_wrong: float | None = None  # among the accepted
    share_caught: float | None = None  # of the wrong answers, those that are flagged


@dataclass(frozen=True)
class Scored:
    """Answers that a classifier was not fitted to."""

    probability: Floats
    wrong: Bools
    groups: Ints


@dataclass(frozen=True)
class Goal:
    """At most one is given."""

    max_error: float | None = None
    recall: float | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        if [self.max_error, self.recall, self.threshold].count(None) < 2:
            raise InputError(
                "--max-error, --recall and --threshold each set the threshold; give one"
            )
        if self.max_error is not None and not _NEAREST_TO_AN_END <= self.max_error < 1:
            raise InputError(
                f"--max-error is a share between 0 and 1, such as 0.1, not {self.max_error}"
            )
        if (
            self.recall is not None
            and not _NEAREST_TO_AN_END <= self.recall <= 1 - _NEAREST_TO_AN_END
        ):
            raise InputError(f"--recall is a share between 0 and 1, such as 0.9, not {self.recall}")
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise InputError(
                f"--threshold is a probability between 0 and 1, such as 0.5, not {self.threshold}"
            )

    @property
    def is_promise(self) -> bool:
        return self.max_error is not None or self.recall is not None

    def untested(self, wrong: Bools, groups: Ints) -> HeldOut:
        """How many trials these held-out answers give, and how many the promise takes."""
        if self.recall is not None:
            return HeldOut(
                len(wrong), len(np.unique(groups[wrong])), answers_needed(1 - self.recall)
            )
        assert self.max_error is not None
        return HeldOut(len(wrong), len(np.unique(groups)), answers_needed(self.max_error))

    def test(self, rehearsal: Scored, testing: Scored, rng: np.random.Generator) -> HeldOut:
        """`rehearsal` are out-of-fold results on the fitting data, which plan the test."""
        probability, wrong = testing.probability, testing.wrong
        if self.recall is not None:
            trials = one_for_each_group(testing.groups[wrong], rng)
            threshold = threshold_for_recall(probability[wrong], trials, self.recall)
        else:
            assert self.max_error is not None
            trials = one_for_each_group(testing.groups, rng)
            sequence = plan_sequence(
                rehearsal.probability,
                rehearsal.wrong,
                rehearsal.groups,
                len(trials),
                self.max_error,
            )
            threshold = pick_threshold(sequence, probability, wrong, trials, self.max_error)
        held_out = self.untested(wrong, testing.groups)
        if threshold is None:
            return held_out
        accepted = probability <= threshold
        return replace(
            held_out,
            threshold=threshold,
            share_accepted=float(accepted.mean()),
            share_wrong=float(wrong[accepted].mean()) if accepted.any() else None,
            share_caught=float((~accepted)[wrong].mean()) if wrong.any() else None,
        )
