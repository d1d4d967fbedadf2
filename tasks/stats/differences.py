"""How a mean or an AUC changes when the same units are measured again, with a paired interval.

Each unit has an influence on the difference, and the variance is that of the groups' summed
influences. For an AUC that is DeLong's method, as Obuchowski extended it to groups. Unlike the
bootstrap of bootstrap.py, it lets a unit change its class between the two measurements.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from reslens.tasks.stats.arrays import Bools, Floats, Ints

_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Change:
    first: float
    second: float
    difference: float  # the second less the first
    low: float | None  # of its 95% interval; None with fewer than two groups
    high: float | None
    examples: int  # that it is measured on

    @property
    def direction(self) -> int:
        """1 for a rise and -1 for a fall, if the interval shows one, or else 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > 0) - (self.high < 0)


def change_of_mean(first: Floats, second: Floats, groups: Ints) -> Change | None:
    """On the units that have a finite value both times. None if there are none."""
    first, second, groups = _measured(first, second, groups)
    if not len(groups):
        return None
    differences = second - first
    margin = _margin((differences - differences.mean()) / len(groups), groups)
    return _change(first.mean(), second.mean(), differences.mean(), margin, len(groups))


def change_of_share(first: Floats, second: Floats, groups: Ints) -> Change | None:
    """Of values that are 0, 1 or NaN.

    One made-up rise and one fall are added, after Bonett and Price. Without them, four rises and
    no fall would pass for a change, and no change at all would have an interval of no width.
    """
    first, second, groups = _measured(first, second, groups)
    if not len(groups):
        return None
    differences = np.append(second - first, [1, -1])
    influences = (differences - differences.mean()) / len(differences)
    margin = _margin(influences, np.append(groups, [-1, -2]), len(np.unique(groups)))
    return _change(first.mean(), second.mean(), differences.mean(), margin, len(groups))


def change_of_auc(
    first: Floats, first_wrong: Floats, second: Floats, second_wrong: Floats, groups: Ints
) -> Change | None:
    """Each score against its own labels, which are 0, 1 or NaN. None where a class is missing."""
    known = ~np.isnan([first, first_wrong, second, second_wrong]).any(axis=0)
    classes = [wrong[known] == label for wrong in (first_wrong, second_wrong) for label in (1, 0)]
    groups = groups[known]
    fewest_groups = min(len(np.unique(groups[members])) for members in classes)
    if fewest_groups == 0:
        return None
    first_auc, first_influences = _auc_and_influences(first[known], classes[0])
    second_auc, second_influences = _auc_and_influences(second[known], classes[2])
    margin = _margin(second_influences - first_influences, groups, fewest_groups)
    return _change(first_auc, second_auc, second_auc - first_auc, margin, len(groups))


def _measured(first: Floats, second: Floats, groups: Ints) -> tuple[Floats, Floats, Ints]:
    known = np.isfinite(first) & np.isfinite(second)
    return first[known], second[known], groups[known]


def _auc_and_influences(score: Floats, wrong: Bools) -> tuple[float, Floats]:
    in_order = np.empty(len(score))  # (unit,) the share of its pairs that are ranked rightly
    in_order[wrong] = _share_below(score[wrong], score[~wrong])
    in_order[~wrong] = 1 - _share_below(score[~wrong], score[wrong])
    auc = float(in_order[wrong].mean())
    return auc, (in_order - auc) / np.where(wrong, wrong.sum(), (~wrong).sum())


def _share_below(values: Floats, others: Floats) -> Floats:
    """A tie counts half."""
    others = np.sort(others)
    places = others.searchsorted(values, "left") + others.searchsorted(values, "right")
    return places / (2 * len(others))


def _margin(influences: Floats, groups: Ints, n_groups: int | None = None) -> float | None:
    """Half of the interval's width, by Student's t for `n_groups`, or else for all groups."""
    _, group = np.unique(groups, return_inverse=True)
    totals = np.bincount(group, influences)
    n_groups = n_groups or len(totals)
    if n_groups < 2:
        return None
    error = np.sqrt(totals @ totals * n_groups / (n_groups - 1))
    return float(error * special.stdtrit(n_groups - 1, (1 + _CONFIDENCE) / 2))


def _change(first: float, second: float, centre: float, margin: float | None, n: int) -> Change:
    low = None if margin is None else float(centre - margin)
    high = None if margin is None else float(centre + margin)
    return Change(float(first), float(second), float(second - first), low, high, n)
