"""What a detector's threshold is to achieve, how it is found, and its test on groups kept apart.

A bound on the share of accepted answers that are wrong is risk control by Learn then Test
(arXiv 2110.01052), with a fixed sequence. Each candidate threshold is the null hypothesis "more
than `max_error` of accepted answers are wrong". They are tested in an order that is fixed
beforehand, and the first failure ends the search. Any false promise then needs a false rejection of
the first true null, so the tests need no correction for their number.

A bound on the wrong answers that are missed is an order statistic of their probabilities, as in
Neyman-Pearson classification.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import bdtr

from reslens.core.errors import InputError
from reslens.tasks.stats.arrays import Bools, Floats, Ints

CONFIDENCE = 0.95
CANDIDATES = 50

_NEAREST_TO_AN_END = 1e-9


def answers_needed(max_error: float) -> int:
    """The fewest accepted answers that can support the promise, if none of them is wrong."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_error))


def one_for_each_group(groups: Ints, rng: np.random.Generator) -> Ints:
    """A random row of each group. Answers within a group may share their fate; these do not."""
    shuffled = rng.permutation(len(groups))
    _, first_of_each = np.unique(groups[shuffled], return_index=True)
    return shuffled[first_of_each]


def plan_sequence(
    probability: Floats, wrong: Bools, groups: Ints, n_trials: int, max_error: float
) -> Floats:
    """Rising thresholds, from the one likeliest to pass in `n_trials` draws from new groups.

    The arrays are out-of-fold results on the fitting data, so the plan knows nothing of the test.
    Starting at the strictest threshold would fail at once: it accepts too few to prove anything.
    """
    weight = 1 / np.bincount(groups)[groups]
    shares = np.arange(1, CANDIDATES) / CANDIDATES
    candidates = np.append(np.unique(np.quantile(probability, shares)), 1.0)
    accepted = (probability <= candidates[:, None]) * weight  # (candidate, answer)
    # Labels alone would favour a lucky stretch, and probabilities alone may be miscalibrated.
    risk = accepted @ ((wrong + probability) / 2) / accepted.sum(axis=1)
    n_expected = n_trials * accepted.sum(axis=1) / weight.sum()
    # One standard deviation fewer, since a test with too few accepted answers cannot pass.
    n_accepted = np.maximum(n_expected - np.sqrt(n_expected), 0).astype(np.int64)
    power = np.array(
        [_power(count, chance, max_error) for count, chance in zip(n_accepted, risk, strict=True)]
    )
    if not power.any():
        return candidates[-1:]
    # Under the strictest of these, the final fit's probabilities may lie otherwise, and pass none.
    near_the_best = np.flatnonzero(power >= 0.99 * power.max())
    return candidates[near_the_best[len(near_the_best) // 2] :]


def pick_threshold(
    sequence: Floats, probability: Floats, wrong: Bools, trials: Ints, max_error: float
) -> float | None:
    """The last threshold that passes, or None. `trials` are independent rows of held-out data.

    The exact binomial test sees the trials alone. All rows together must meet the bound as well,
    which can only withhold a promise, and does so where large groups are the worse ones.
    """
    chosen = None
    for threshold in sequence:
        accepted = probability <= threshold
        errors = wrong[trials][accepted[trials]]
        if bdtr(errors.sum(), len(errors), max_error) > 1 - CONFIDENCE:
            break
        if wrong[accepted].mean() <= max_error:
            chosen = float(threshold)
    return chosen


def threshold_for_recall(probability: Floats, trials: Ints, recall: float) -> float | None:
    """The highest that flags `recall` of the wrong answers, or None with too few `trials`.

    The probabilities are those of held-out wrong answers, and `trials` are independent rows. A
    threshold under the lowest but k of them misses too many only if at most k fell among the
    lowest `1 - recall` of all, which has a binomial chance. All rows together must meet the bound
    as well, which can only lower it.
    """
    chances = bdtr(np.arange(len(trials)), len(trials), 1 - recall)
    n_missed = np.count_nonzero(chances <= 1 - CONFIDENCE) - 1
    if n_missed < 0:
        return None
    lowest_flagged = min(
        np.sort(probability[trials])[n_missed],
        np.quantile(probability, 1 - recall, method="lower"),
    )
    return float(np.nextafter(lowest_flagged, 0))


def _power(n: int, risk: float, max_error: float) -> float:
    """The chance that `n` accepted answers pass, if each is wrong with probability `risk`."""

    def p_value(n_errors: int) -> float:
        return float(bdtr(n_errors, n, max_error))

    fewest_that_fail = bisect_right(range(n), 1 - CONFIDENCE, key=p_value)
    if fewest_that_fail == 0:
        return 0.0
    return float(bdtr(fewest_that_fail - 1, n, min(risk, 1)))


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
