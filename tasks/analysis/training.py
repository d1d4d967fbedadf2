"""Fitting the probability of error to some units, and giving it for others."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import sklearn

from reslens.tasks.analysis.classifiers import Classifier
from reslens.tasks.analysis.commonness import commonness_elsewhere
from reslens.tasks.analysis.features import Features
from reslens.tasks.analysis.folds import assign_folds
from reslens.tasks.analysis.linear import Logistic, Probe
from reslens.tasks.analysis.logistic import choose_variances, fit_logistic
from reslens.tasks.analysis.probes import InnerFolds, token_shares
from reslens.tasks.analysis.results import Bools, Floats, Ints
from reslens.tasks.analysis.units import Units

TUNING_FOLDS = 3  # one of which is held out to choose the penalty
PROBE_FOLDS = 5
PROBE_FOLDS_OF_MANY = 3  # past MAX_TUNING_ROWS, where a fit has enough rows and is slow
# Past these sizes a random subset is used, which bounds time and memory.
MAX_TUNING_ROWS = 4_000
MAX_TRAINING_ROWS = 40_000


@dataclass(frozen=True)
class TrainedClassifier:
    feature_names: tuple[str, ...]
    logistic: Logistic
    probes: dict[int, Probe]  # by layer
    probability: Floats  # of each held-out unit


def train(
    units: Units,
    classifiers: Mapping[str, Classifier],
    training: Bools,
    held_out: Bools,
    rng: np.random.Generator,
) -> dict[str, TrainedClassifier]:
    """Every choice is made from the `training` units, and is the same whichever others are fitted.

    So a classifier's probabilities do not depend on which other classifiers a run has.
    """
    rows = rng.permutation(units.order[training[units.order]])[:MAX_TRAINING_ROWS]
    wrong, groups = units.wrong[rows], units.groups[rows]
    n_probe_folds = PROBE_FOLDS if len(rows) <= MAX_TUNING_ROWS else PROBE_FOLDS_OF_MANY
    inner_folds = InnerFolds.of(rows, wrong, assign_folds(wrong, groups, n_probe_folds, rng))
    tuning = slice(MAX_TUNING_ROWS)
    validation = assign_folds(wrong[tuning], groups[tuning], TUNING_FOLDS, rng) == 0

    needed: set[str] = set()
    for classifier in classifiers.values():
        needed.update(classifier.feature_sets)
    trained = {}
    # Features are finite, and a small run makes hundreds of fits that are quicker than the checks.
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        feature_sets, probes = _with_learned_features(units, training, inner_folds, needed)
        for name, classifier in classifiers.items():
            features, tested = _features_read_by(classifier, feature_sets)
            inputs = _matrix(features, rows)
            variances = np.ones(len(features))
            if tested.any():
                variances = choose_variances(inputs[tuning], wrong[tuning], tested, validation)
            logistic = fit_logistic(inputs, wrong, variances)
            probability = logistic.probability(_matrix(features, held_out))
            trained[name] = TrainedClassifier(tuple(features), logistic, probes, probability)
    return trained


def _with_learned_features(
    units: Units, training: Bools, inner_folds: InnerFolds, needed: Collection[str]
) -> tuple[dict[str, Features], dict[int, Probe]]:
    """The sets of features, with those that depend on the training units; and the probes."""
    commonness = commonness_elsewhere(units.traces, units.groups, training).astype(np.float32)
    feature_sets = dict(units.features)
    feature_sets["baseline"] = {"token_commonness": commonness, **units.features["baseline"]}
    if "control" in needed and units.embeddings is not None:
        _, embedding_probe = inner_folds.probe(units.embeddings)
        _, shares = token_shares(units.traces)
        feature_sets["control"] = units.features["control"] | {
            "embedding_probe": embedding_probe,
            "token_error_rate": inner_folds.error_rate(shares),
        }
    probes = {}
    feature_sets["probe"] = {}
    if "probe" in needed:
        for layer, states in units.states.items():
            probes[layer], feature_sets["probe"][f"probe@{layer}"] = inner_folds.probe(states)
    return feature_sets, probes


def _features_read_by(
    classifier: Classifier, feature_sets: Mapping[str, Features]
) -> tuple[Features, Bools]:
    """Its features, and which of them are tested."""
    features: Features = {}
    for name in classifier.trusted:
        features |= feature_sets[name]
    n_trusted = len(features)
    for name in classifier.tested:
        features |= feature_sets[name]
    return features, np.arange(len(features)) >= n_trusted


def _matrix(features: Features, rows: Ints | Bools) -> Floats:
    """(row, feature)"""
    return np.array([column[rows] for column in features.values()], np.float64).T
