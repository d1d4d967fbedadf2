"""Fitting the probability of error to some units, and giving it for others."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import sklearn
from threadpoolctl import ThreadpoolController

from reslens.tasks.classify.classifiers import Classifier
from reslens.tasks.classify.features import Features, commonness_elsewhere
from reslens.tasks.classify.probes import (
    ATTENTION_PENALTY,
    PENALTY,
    SENTENCE_STATE_PENALTY,
    InnerFolds,
    token_shares,
    word_counts,
)
from reslens.tasks.classify.units import Units
from reslens.tasks.stats.arrays import Bools, Floats, Ints
from reslens.tasks.stats.folds import assign_folds
from reslens.tasks.stats.linear import Logistic, Probe, Vectors, pooled, probability_of
from reslens.tasks.stats.logistic import choose_variances, fit_logistic

TUNING_FOLDS = 3  # one of which is held out to choose the penalty
PROBE_FOLDS = 5
PROBE_FOLDS_OF_MANY = 3  # past MAX_TUNING_ROWS, where a fit has enough rows and is slow
# Past these sizes a random subset is used, which bounds time and memory.
MAX_TUNING_ROWS = 4_000
MAX_TRAINING_ROWS = 40_000
_WIDTH_WORTH_THREADS = 4_096


@dataclass(frozen=True)
class LearnedFeatures:
    """What it takes to give new units the features that depend on the training ones."""

    probes: dict[str, Probe] = field(default_factory=dict)  # by the name of their feature
    token_error_rates: dict[int, float] = field(default_factory=dict)  # by id
    word_weights: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class TrainedClassifier:
    feature_names: tuple[str, ...]
    logistic: Logistic
    learned: LearnedFeatures
    log_odds: Floats  # of each held-out unit
    sentences: "TrainedClassifier | None" = None  # which gave the feature `pooled_sentences`

    @property
    def probability(self) -> Floats:
        return probability_of(self.log_odds)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def quick_fits(units: Units) -> Iterator[None]:
    """A run makes hundreds of small fits, which are quicker than scikit-learn's checks of them.

    They also take one thread, unless the model is wide. On a busy machine, BLAS's threads spend
    several times as long in waiting for each other.
    """
    is_wide = units.embeddings is not None and units.embeddings.shape[1] >= _WIDTH_WORTH_THREADS
    with (
        sklearn.config_context(assume_finite=True, skip_parameter_validation=True),
        _thread_pools().limit(limits=None if is_wide else 1, user_api="blas"),
    ):
        yield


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
    with quick_fits(units):
        if units.sentences:
            return _train_on_sentences(units, units.sentences, classifiers, training, held_out, rng)
        sample = _Sample.of(units, training, rng)
        needed = {name for classifier in classifiers.values() for name in classifier.feature_sets}
        feature_sets, learned = _with_learned_features(units, training, sample.inner_folds, needed)
        fits = {
            classifier: sample.fit(classifier, feature_sets, learned, held_out)
            for classifier in set(classifiers.values())
        }
        return {name: fits[classifier] for name, classifier in classifiers.items()}


def _train_on_sentences(
    answers: Units,
    sentences: Units,
    classifiers: Mapping[str, Classifier],
    training: Bools,
    held_out: Bools,
    rng: np.random.Generator,
) -> dict[str, TrainedClassifier]:
    """Each is fitted twice: to the training answers' sentences, and then to those answers.

    The second fit calibrates the pooled probability, and reads the sets that only answers have.
    """
    answer = sentences.traces.answer_of_unit
    only_of_answers = answers.features.keys() - sentences.features.keys()
    of_sentences = {name: entry.without(only_of_answers) for name, entry in classifiers.items()}
    every_sentence = np.ones(len(answer), bool)
    claims, learned_from = sentences.traces.claims, training[answer] & sentences.labelled
    if claims and (learned_from & ~claims.claims_nothing).any():
        learned_from &= ~claims.claims_nothing
    first_fits = train(sentences, of_sentences, learned_from, every_sentence, rng)
    sample = _Sample.of(answers, training, rng)
    trained = {}
    for name, first_fit in first_fits.items():
        rest = classifiers[name].without(of_sentences[name].feature_sets)
        classifier = replace(rest, trusted=("sentences", *rest.trusted))
        log_odds = claims.settled(first_fit.log_odds) if claims else first_fit.log_odds
        feature: Features = {"pooled_sentences": pooled(log_odds, answer, len(training))}
        feature_sets = answers.features | {"sentences": feature}
        second_fit = sample.fit(classifier, feature_sets, LearnedFeatures(), held_out)
        first_fit = replace(first_fit, log_odds=log_odds[held_out[answer]])
        trained[name] = replace(second_fit, sentences=first_fit)
    return trained


@dataclass(frozen=True)
class _Sample:
    """The training units that are read, in random order. Every classifier gets the same."""

    rows: Ints
    wrong: Bools
    bags: Ints | None  # (row,) shared by the sentences that have one label between them
    inner_folds: InnerFolds
    validation: Bools  # of the first MAX_TUNING_ROWS, those held out to choose the penalty

    @staticmethod
    def of(units: Units, training: Bools, rng: np.random.Generator) -> "_Sample":
        rows = rng.permutation(units.order[training[units.order]])
        bags = None
        if (units.inherits_label & units.wrong)[rows].any():
            rows, bags = _bag_by_bag(units, rows)
            bags = bags[:MAX_TRAINING_ROWS]
        rows = rows[:MAX_TRAINING_ROWS]
        wrong, groups = units.wrong[rows], units.groups[rows]
        n_probe_folds = PROBE_FOLDS if len(rows) <= MAX_TUNING_ROWS else PROBE_FOLDS_OF_MANY
        inner_folds = InnerFolds.of(rows, wrong, assign_folds(wrong, groups, n_probe_folds, rng))
        tuning = slice(MAX_TUNING_ROWS)
        validation = assign_folds(wrong[tuning], groups[tuning], TUNING_FOLDS, rng) == 0
        return _Sample(rows, wrong, bags, inner_folds, validation)

    def fit(
        self,
        classifier: Classifier,
        feature_sets: Mapping[str, Features],
        learned: LearnedFeatures,
        held_out: Bools,
    ) -> TrainedClassifier:
        features, tested = _features_read_by(classifier, feature_sets)
        inputs = _matrix(features, self.rows)
        variances = np.ones(len(features))
        if tested.any():
            tuning = slice(MAX_TUNING_ROWS)
            bags = None if self.bags is None else self.bags[tuning]
            variances = choose_variances(
                inputs[tuning], self.wrong[tuning], tested, self.validation, bags
            )
        logistic = fit_logistic(inputs, self.wrong, variances, self.bags)
        log_odds = logistic.log_odds(_matrix(features, held_out))
        return TrainedClassifier(tuple(features), logistic, learned, log_odds)


def _bag_by_bag(sentences: Units, rows: Ints) -> tuple[Ints, Ints]:
    """The rows with each bag's side by side, so that the first few hold whole bags; and the bags.

    A sentence with a label of its own is a bag by itself.
    """
    answer = sentences.traces.answer_of_unit[rows]
    key = np.where(sentences.inherits_label[rows], -1 - answer, rows)
    _, first_of_bag, bag = np.unique(key, return_index=True, return_inverse=True)
    order = np.argsort(first_of_bag[bag], kind="stable")
    return rows[order], bag[order]


def _with_learned_features(
    units: Units, training: Bools, inner_folds: InnerFolds, needed: Collection[str]
) -> tuple[dict[str, Features], LearnedFeatures]:
    """The sets of features, with those that depend on the training units."""
    probes: dict[str, Probe] = {}

    def probed(name: str, vectors: Vectors, penalty: float) -> Features:
        probes[name], feature = inner_folds.probe(vectors, penalty)
        return {name: feature}

    commonness = commonness_elsewhere(units.traces, units.groups, training).astype(np.float32)
    feature_sets: dict[str, Features] = units.features | {"probe": {}, "attention": {}}
    feature_sets["baseline"] = {"token_commonness": commonness, **units.features["baseline"]}
    token_error_rates = {}
    if "control" in needed and units.embeddings is not None:
        token_ids, shares = token_shares(units.traces)
        rates, error_rate = inner_folds.error_rate(shares)
        token_error_rates = dict(zip(token_ids.tolist(), rates.tolist(), strict=True))
        feature_sets["control"] = {
            **units.features["control"],
            **probed("embedding_probe", units.embeddings, PENALTY),
            "token_error_rate": error_rate,
        }
    word_weights = {}
    if "words" in needed and (claims := units.traces.claims):
        words, counts = word_counts(claims.words)
        weights, word_score = inner_folds.error_rate(counts)
        word_weights = dict(zip(words, weights.tolist(), strict=True))
        feature_sets["words"] = units.features["words"] | {"claim_word_score": word_score}
    if "probe" in needed:
        penalty = PENALTY if units.traces.sentences is None else SENTENCE_STATE_PENALTY
        for layer, states in units.probed_states.items():
            feature_sets["probe"] |= probed(f"probe@{layer}", states, penalty)
    if "attention" in needed and units.attention is not None:
        feature_sets["attention"] = probed("attention_probe", units.attention, ATTENTION_PENALTY)
    return feature_sets, LearnedFeatures(probes, token_error_rates, word_weights)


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
