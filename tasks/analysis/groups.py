"""Groups of examples, which are the unit of every split and every resample."""

import numpy as np
from scipy import sparse, special

from reslens.tasks.analysis.ranking import Ranking
from reslens.tasks.analysis.results import Bools, Floats, Ints

RESAMPLES = 1_000
CONFIDENCE = 0.95
ROUGH_BELOW = 10  # groups for each class
MIN_GROUPS = 2  # for each class, or resampling cannot show how that class varies
# More groups than this are pooled at random. Pools of independent groups are independent too.
MAX_UNITS = 4_096
# A curve with more steps is resampled on a coarser one, and the result shifted to the exact AUC.
MAX_STEPS = 512


def groups_per_class(wrong: Bools, groups: Ints) -> int:
    """In how many groups the less widespread class occurs."""
    return min(len(np.unique(groups[wrong])), len(np.unique(groups[~wrong])))


def effective_groups(wrong: Bools, groups: Ints) -> float:
    """How many groups of equal size would carry as much of a class, for the class with fewer."""
    sizes = (np.bincount(groups[chosen]) for chosen in (wrong, ~wrong))
    return float(min(size.sum() ** 2 / (size**2).sum() for size in sizes))


def assign_folds(wrong: Bools, groups: Ints, n_folds: int) -> Ints:
    """Each example's fold. A group stays whole, and the folds get similar class counts.

    Groups are ranked by their counts and dealt out back and forth. scikit-learn's
    StratifiedGroupKFold has the same aim, but loops over groups and folds in Python.
    """
    _, group = np.unique(groups, return_inverse=True)
    n_wrong, size = np.bincount(group, wrong), np.bincount(group)
    ranked = np.lexsort((np.random.default_rng(0).random(len(size)), -n_wrong, -size))
    turn = np.arange(len(size)) % (2 * n_folds)
    fold = np.empty(len(size), np.int64)
    fold[ranked] = np.minimum(turn, 2 * n_folds - 1 - turn)
    return fold[group]


class Bootstrap:
    """Resamples of whole groups, for AUCs.

    A resample is a weight for each group. A weighted AUC needs only each class's total weight on
    each step of the ROC curve, so one sparse product gives a signal's AUC in all resamples. Every
    signal meets the same resamples, which makes their differences paired.
    """

    def __init__(self, wrong: Bools, groups: Ints, seed: int = 0) -> None:
        rng = np.random.default_rng(seed)
        _, groups = np.unique(groups, return_inverse=True)
        n_units = min(int(groups.max()) + 1, MAX_UNITS)
        self.wrong = wrong
        self.unit = rng.permutation(int(groups.max()) + 1)[groups] % n_units  # (example,)
        self.has_interval = groups_per_class(wrong, groups) >= MIN_GROUPS
        self.sample_size = max(effective_groups(wrong, groups), MIN_GROUPS)
        drawn = rng.integers(n_units, size=(n_units, RESAMPLES)) * RESAMPLES + np.arange(RESAMPLES)
        weights = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
        # A resample that lacks a class has no AUC.
        usable = weights[np.unique(self.unit[wrong])].any(axis=0)
        usable &= weights[np.unique(self.unit[~wrong])].any(axis=0)
        self.weights = np.ascontiguousarray(weights[:, usable], np.float32)  # (unit, resample)

    def aucs(self, score: Floats, ranking: Ranking) -> Floats:
        """The AUC of `score`, whose ranking is given, in each resample."""
        floors = _step_floors(ranking)
        cell = np.searchsorted(floors, score, side="right") - 1 + len(floors) * self.wrong
        counts = sparse.csc_array(
            (np.ones(len(cell), np.float32), (cell, self.unit)),
            shape=(2 * len(floors), len(self.weights)),
        )
        shift = ranking.auc - _auc(counts.sum(axis=1)[:, None])
        return np.clip(_auc(counts @ self.weights) + shift, 0, 1)

    def interval(self, resampled: Floats) -> tuple[float, float] | tuple[None, None]:
        """Percentiles, moved outwards for a small sample, as Student's t is from the normal."""
        if not self.has_interval:
            return None, None
        n = self.sample_size
        tail = special.ndtr(np.sqrt(n / (n - 1)) * special.stdtrit(n - 1, (1 - CONFIDENCE) / 2))
        low, high = np.quantile(resampled, [tail, 1 - tail])
        return float(low), float(high)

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


def _step_floors(ranking: Ranking) -> Floats:
    """The lowest score of each step, rising. Neighbouring scores of one class share a step."""
    kind = (np.sign(ranking.wrong) - np.sign(ranking.correct))[::-1]  # 0 where the classes tie
    floors = ranking.scores[::-1][np.append(True, (kind[1:] != kind[:-1]) | (kind[1:] == 0))]
    return np.asarray(floors[:: -(-len(floors) // MAX_STEPS)])


def _auc(totals: Floats) -> Floats:
    """(class and step, resample) -> (resample,)"""
    correct, wrong = np.split(totals, 2)
    beaten = correct.cumsum(axis=0) - correct / 2  # a tie counts half
    pairs = np.einsum("sr,sr->r", wrong, beaten, dtype=np.float64)
    return np.asarray(pairs / wrong.sum(axis=0) / correct.sum(axis=0))
