"""Folds that keep each group whole."""

import numpy as np

from reslens.tasks.stats.arrays import Bools, Ints


def assign_folds(wrong: Bools, groups: Ints, n_folds: int, rng: np.random.Generator) -> Ints:
    """Each unit's fold, at random, such that the folds get similar sizes and class counts.

    Groups are ranked by their counts, and each `n_folds` neighbours are dealt out in random order.
    scikit-learn's StratifiedGroupKFold loops over groups and folds in Python, and gives groups of
    unequal counts the same folds whatever the seed.
    """
    _, group = np.unique(groups, return_inverse=True)
    size, n_wrong = np.bincount(group), np.bincount(group, wrong)
    ranked = np.lexsort((rng.random(len(size)), -n_wrong, -size))
    n_folds = min(n_folds, len(size))
    n_rounds = len(size) // n_folds + 1
    rounds = rng.permuted(np.tile(np.arange(n_folds), (n_rounds, 1)), axis=1)
    fold_of_group = np.empty(len(size), np.int64)
    fold_of_group[ranked] = rounds.ravel()[: len(size)]
    return fold_of_group[group]
