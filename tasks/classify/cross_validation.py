"""Repeated cross-validation by group: every unit is scored by fits that saw none of its group."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from reslens.tasks.classify.classifiers import Classifier
from reslens.tasks.classify.training import train
from reslens.tasks.classify.units import Units
from reslens.tasks.stats.arrays import Bools, Floats
from reslens.tasks.stats.folds import assign_folds

FOLDS = 5
MIN_DRAWS = 2  # or there is no spread to be measured
MAX_DRAWS = 6
UNITS_OVER_ALL_DRAWS = 5_000

Probabilities = dict[str, Floats]  # by classifier


def draws_for(n_labelled: int) -> int:
    """The fewer the units, the more a draw of the folds decides, and the less it costs."""
    return min(max(math.ceil(UNITS_OVER_ALL_DRAWS / n_labelled), MIN_DRAWS), MAX_DRAWS)


def cross_validate(
    units: Units, classifiers: Mapping[str, Classifier], seed: int = 0
) -> Probabilities:
    """(draw, unit) the out-of-fold probability of error in each draw of folds."""
    of_units, _ = cross_validate_with_sentences(units, classifiers, seed)
    return of_units


def cross_validate_with_sentences(
    units: Units, classifiers: Mapping[str, Classifier], seed: int = 0
) -> tuple[Probabilities, Probabilities]:
    """Also (draw, sentence) that of `units.sentences`, if there are any, from the same fits."""
    generators = np.random.default_rng(seed).spawn(draws_for(int(units.fitted.labelled.sum())))
    draws = [
        out_of_fold_with_sentences(units, classifiers, units.labelled, rng) for rng in generators
    ]
    of_units, of_sentences = zip(*draws, strict=True)
    return _stacked(of_units), _stacked(of_sentences)


def out_of_fold(
    units: Units, classifiers: Mapping[str, Classifier], training: Bools, rng: np.random.Generator
) -> Probabilities:
    """One draw. For every unit, the probability from a fit to the `training` ones of other folds.

    A group without training units joins fold 0.
    """
    of_units, _ = out_of_fold_with_sentences(units, classifiers, training, rng)
    return of_units


def out_of_fold_with_sentences(
    units: Units, classifiers: Mapping[str, Classifier], training: Bools, rng: np.random.Generator
) -> tuple[Probabilities, Probabilities]:
    wrong, groups = units.wrong[training], units.groups[training]
    fold_of_group = np.zeros(units.groups.max() + 1, np.int64)
    fold_of_group[groups] = assign_folds(wrong, groups, FOLDS, rng)
    of_units = {name: np.empty(len(training)) for name in classifiers}
    of_sentences: Probabilities = {}
    answer_of_sentence = units.fitted.traces.answer_of_unit
    for fold in np.unique(fold_of_group):
        held_out = fold_of_group[units.groups] == fold
        for name, trained in train(units, classifiers, training & ~held_out, held_out, rng).items():
            of_units[name][held_out] = trained.probability
            if trained.sentences:
                probability = of_sentences.setdefault(name, np.empty(len(answer_of_sentence)))
                probability[held_out[answer_of_sentence]] = trained.sentences.probability
    return of_units, of_sentences


def _stacked(draws: Sequence[Probabilities]) -> Probabilities:
    return {name: np.array([draw[name] for draw in draws]) for name in draws[0]}
