"""Repeated cross-validation by group: every unit is scored by fits that saw none of its group."""

import math
from collections.abc import Mapping

import numpy as np

from reslens.tasks.analysis.classifiers import Classifier
from reslens.tasks.analysis.folds import assign_folds
from reslens.tasks.analysis.results import Bools, Floats
from reslens.tasks.analysis.training import train
from reslens.tasks.analysis.units import Units

FOLDS = 5
MIN_DRAWS = 2  # or there is no spread to be measured
MAX_DRAWS = 6
UNITS_OVER_ALL_DRAWS = 5_000


def draws_for(n_labelled: int) -> int:
    """The fewer the units, the more a draw of the folds decides, and the less it costs."""
    return min(max(math.ceil(UNITS_OVER_ALL_DRAWS / n_labelled), MIN_DRAWS), MAX_DRAWS)


def cross_validate(
    units: Units, classifiers: Mapping[str, Classifier], seed: int = 0
) -> dict[str, Floats]:
    """By classifier, (draw, unit) the out-of-fold probability of error in each draw of folds."""
    generators = np.random.default_rng(seed).spawn(draws_for(int(units.labelled.sum())))
    draws = [out_of_fold(units, classifiers, units.labelled, rng) for rng in generators]
    return {name: np.array([draw[name] for draw in draws]) for name in classifiers}


def out_of_fold(
    units: Units, classifiers: Mapping[str, Classifier], training: Bools, rng: np.random.Generator
) -> dict[str, Floats]:
    """One draw. For every unit, the probability from a fit to the `training` ones of other folds.

    A group without training units joins fold 0.
    """
    wrong, groups = units.wrong[training], units.groups[training]
    fold_of_group = np.zeros(units.groups.max() + 1, np.int64)
    fold_of_group[groups] = assign_folds(wrong, groups, FOLDS, rng)
    probabilities = {name: np.empty(len(training)) for name in classifiers}
    for fold in np.unique(fold_of_group):
        held_out = fold_of_group[units.groups] == fold
        trained = train(units, classifiers, training & ~held_out, held_out, rng)
        for name in classifiers:
            probabilities[name][held_out] = trained[name].probability
    return probabilities
