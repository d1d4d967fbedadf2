"""The bootstrap by group, which gives an AUC its interval."""

import math

import numpy as np
from scipy import sparse, special

from reslens.tasks.stats.arrays import Bools, Floats, Ints
from reslens.tasks.stats.estimates import Estimate
from reslens.tasks.stats.ranking import Ranking, auc

RESAMPLES = 1_000
CONFIDENCE = 0.95
ROUGH_BELOW = 10  # groups for each class
MIN_GROUPS = 2  # for each class, or resampling cannot show how that class varies
# More groups than this are pooled at random. Pools of independent groups are independent too.
MAX_POOLS = 4_096
# A curve with more steps is resampled on a coarser one, and the result shifted to the exact AUC.
MAX_STEPS = 512


def groups_per_class(wrong: Bools, groups: Ints) -> int:
    """In how many groups the less widespread class occurs."""
    return min(len(np.unique(groups[wrong])), len(np.unique(groups[~wrong])))


def _effective_groups(groups: Ints) -> float:
    """How many groups of equal size would carry as much as these do."""
    sizes = np.bincount(groups)
    return float(sizes.sum() ** 2 / (sizes**2).sum())


class Bootstrap:
    """Resamples of whole groups, for AUCs.

    A resample is a weight for each group. A weighted AUC needs only each class's total weight on
    each step of the ROC curve, so one sparse product gives a signal's AUC in all resamples. Every
    signal meets the same resamples, which makes their differences paired.
    """

    def __init__(self, wrong: Bools, groups: Ints, seed: int = 0) -> None:
        rng = np.random.default_rng(seed)
        _, groups = np.unique(groups, return_inverse=True)
        n_groups = int(groups.max()) + 1
        n_pools = min(n_groups, MAX_POOLS)
        self.wrong = wrong
        self.pool = rng.permutation(n_groups)[groups] % n_pools  # (unit,)
        self.has_interval = groups_per_class(wrong, groups) >= MIN_GROUPS
        fewest = min(_effective_groups(groups[wrong]), _effective_groups(groups[~wrong]))
        self.sample_size = max(fewest, MIN_GROUPS)

        drawn = rng.integers(n_pools, size=(n_pools, RESAMPLES))
        pool_and_resample = drawn * RESAMPLES + np.arange(RESAMPLES)
        weights = np.bincount(pool_and_resample.ravel(), minlength=drawn.size).reshape(drawn.shape)
        # A resample that lacks a class has no AUC.
        has_wrong = weights[np.unique(self.pool[wrong])].any(axis=0)
        has_correct = weights[np.unique(self.pool[~wrong])].any(axis=0)
        # (pool, resample)
        self.weights = np.ascontiguousarray(weights[:, has_wrong & has_correct], np.float32)

    def aucs(self, ranking: Ranking) -> Floats:
        """The ranking's AUC in each resample."""
        step = _steps(ranking)
        n_steps = int(step.max()) + 1
        class_and_step = np.where(self.wrong, n_steps + step, step)
        counts = sparse.csc_array(
            (np.ones(len(step), np.float32), (class_and_step, self.pool)),
            shape=(2 * n_steps, len(self.weights)),
        )
        shift = ranking.auc - auc(*np.split(counts.sum(axis=1)[:, None], 2))
        return np.clip(auc(*np.split(counts @ self.weights, 2)) + shift, 0, 1)

    def means(self, values: Floats, chosen: Bools) -> Floats:
        """The mean of the `chosen` units' values in each resample, which holds both classes."""
        pools, n_pools = self.pool[chosen], len(self.weights)
        totals = np.bincount(pools, values[chosen], n_pools) @ self.weights
        return np.asarray(totals / (np.bincount(pools, minlength=n_pools) @ self.weights))

    def estimate(self, value: float, resampled: Floats) -> Estimate:
        """A resample that has no value is NaN."""
        resampled = resampled[~np.isnan(resampled)]
        if not self.has_interval or not len(resampled):
            return Estimate(value)
        return Estimate(value, *self.interval(resampled))

    def interval(self, resampled: Floats) -> tuple[float, float]:
        """Percentiles, moved outwards for a small sample, as Student's t is from the normal.

        They mean nothing unless `has_interval`.
        """
        n = self.sample_size
        tail = special.ndtr(np.sqrt(n / (n - 1)) * special.stdtrit(n - 1, (1 - CONFIDENCE) / 2))
        low, high = np.quantile(resampled, [tail, 1 - tail])
        return float(low), float(high)

    def among_many(self, estimate: Estimate, n_estimates: int) -> Estimate:
        """Widened by Bonferroni's rule, so that 95% of the time that many intervals all hold.

        The resamples are too few for such far percentiles, so margins grow as Student's t does.
        """
        value, low, high = estimate
        if low is None or high is None:
            return estimate
        tails = (1 - CONFIDENCE) / 2 / np.array([1, n_estimates])
        usual, wider = special.stdtrit(self.sample_size - 1, tails)
        factor = float(wider / usual)
        return Estimate(value, value - factor * (value - low), value + factor * (high - value))

    def note(self) -> str | None:
        """Why there is no interval, or why it is not to be trusted."""
        if not self.has_interval:
            return "There is no interval: all correct or all wrong answers lie in one group."
        if self.sample_size < ROUGH_BELOW:
            return (
                "The interval is rough: the correct or the wrong answers amount to only about "
                f"{self.sample_size:.0f} independent ones."
            )
        return None


def bootstrap_of(wrong: Bools, groups: Ints) -> Bootstrap | None:
    """None where a class is missing, since there is then no AUC."""
    return Bootstrap(wrong, groups) if wrong.any() and not wrong.all() else None


def _steps(ranking: Ranking) -> Ints:
    """(unit,) its step of the ROC curve. Neighbouring scores of one class share a step."""
    has_wrong = np.bincount(ranking.level, ranking.wrong) > 0  # (level,)
    has_correct = np.bincount(ranking.level, ~ranking.wrong) > 0
    only_wrong, only_correct = ~has_correct, ~has_wrong
    continues = (only_wrong[1:] & only_wrong[:-1]) | (only_correct[1:] & only_correct[:-1])
    step_of_level = np.append(0, np.cumsum(~continues))
    stride = math.ceil((step_of_level[-1] + 1) / MAX_STEPS)
    return np.asarray(step_of_level[ranking.level] // stride)
