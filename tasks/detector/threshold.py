"""A threshold with a bound on the share of accepted answers that are wrong.

This is Learn then Test (arXiv 2110.01052) with a fixed sequence. Each candidate threshold is the
null hypothesis "more than `max_error` of accepted answers are wrong". The candidates are tested in
an order that is fixed beforehand, and the first failure ends the search. Any false promise then
needs a false rejection of the first true null, so the tests need no correction for their number.
"""

import math
from bisect import bisect_right

import numpy as np
from scipy.special import bdtr

from reslens.tasks.analysis.results import Bools, Floats, Ints

CONFIDENCE = 0.95
CANDIDATES = 50


def answers_needed(max_error: float) -> int:
    """The fewest accepted answers that can support the promise, if none of them is wrong."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_error))


def one_for_each_group(groups: Ints, rng: np.random.Generator) -> Ints:
    """A random row of each group. Answers within a group may share their fate; these do not."""
    shuffled = rng.permutation(len(groups))
    return shuffled[np.unique(groups[shuffled], return_index=True)[1]]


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
    expected = n_trials * accepted.sum(axis=1) / weight.sum()
    cautious = np.maximum(expected - np.sqrt(expected), 0).astype(np.int64)
    power = np.array([_power(n, r, max_error) for n, r in zip(cautious, risk, strict=True)])
    return np.asarray(candidates[np.argmax(power >= 0.99 * power.max()) if power.any() else -1 :])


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


def _power(n: int, risk: float, max_error: float) -> float:
    """The chance that `n` accepted answers pass, if each is wrong with probability `risk`."""
    passing = bisect_right(range(n), 1 - CONFIDENCE, key=lambda errors: bdtr(errors, n, max_error))
    return float(bdtr(passing - 1, n, min(risk, 1))) if passing else 0.0
