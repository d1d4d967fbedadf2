"""Fitting the probability of error, and scoring it on groups that the fit has not seen."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from reslens.tasks.analysis.groups import assign_folds
from reslens.tasks.analysis.logistic import Logistic, fit_logistic, log_loss
from reslens.tasks.analysis.probes import InnerFolds, mean_embeddings, token_shares
from reslens.tasks.analysis.results import Bools, Floats, Ints
from reslens.tasks.analysis.signals import Classifier, Features, features_of
from reslens.tasks.analysis.traces import Probe, Traces, Vectors, commonness_elsewhere

FOLDS = 5
INNER_FOLDS = 3
PROBE_FOLDS = 5
# The prior variance of a tested feature's weight; the trusted ones always have 1. So at the low
# end `trajectory` turns into `baseline`, and useless layers cost next to nothing.
TESTED_VARIANCES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)
# Past these sizes a random subset is used, which bounds time and memory.
MAX_TUNING_ROWS = 4_000
MAX_TRAINING_ROWS = 40_000


@dataclass(frozen=True)
class Fitted:
    names: tuple[str, ...]
    logistic: Logistic
    probes: dict[int, Probe]  # by layer
    probability: Floats  # of the answers that were asked for


@dataclass(frozen=True)
class Answers:
    """Answers to learn from. One without a label is neither wrong nor correct."""

    traces: Traces
    features: dict[str, Features]
    labelled: Bools
    wrong: Bools
    groups: Ints
    embeddings: Vectors | None
    states: dict[int, Vectors]

    @staticmethod
    def of(traces: Traces) -> "Answers":
        correct = traces.by_answer("correct")
        names = traces.rows.predictions["group_id"].take(traces.prediction).combine_chunks()
        groups = np.asarray(names.dictionary_encode().indices, np.int64)
        labels, vectors = (~np.isnan(correct), correct == 0), mean_embeddings(traces)
        return Answers(traces, features_of(traces), *labels, groups, vectors, traces.states())

    def supports(self, classifier: Classifier) -> bool:
        stored = {"control": self.embeddings is not None, "probe": bool(self.states)}
        return all(stored.get(part, True) for part in classifier.trusted + classifier.tested)

    def out_of_fold(self, among: Bools, classifiers: Mapping[str, Classifier]) -> dict[str, Floats]:
        """For every answer, the probability from a fit to those of `among` in other folds."""
        fold = np.zeros(self.groups.max() + 1, np.int64)
        fold[self.groups[among]] = assign_folds(self.wrong[among], self.groups[among], FOLDS)
        probabilities = {name: np.empty(len(among)) for name in classifiers}
        for held_out in (fold[self.groups] == index for index in np.unique(fold)):
            for name, fitted in self.fit(among & ~held_out, held_out, classifiers).items():
                probabilities[name][held_out] = fitted.probability
        return probabilities

    def fit(
        self, training: Bools, asked: Bools, classifiers: Mapping[str, Classifier]
    ) -> dict[str, Fitted]:
        """Every choice is made from the `training` answers."""
        rows = np.random.default_rng(0).permutation(np.flatnonzero(training))[:MAX_TRAINING_ROWS]
        wrong, groups = self.wrong[rows], self.groups[rows]
        wanted = {part for each in classifiers.values() for part in each.trusted + each.tested}
        common = commonness_elsewhere(self.traces, self.groups, training).astype(np.float32)
        sets = dict(self.features)
        sets["baseline"] = {"token_commonness": common, **sets["baseline"]}
        inner = InnerFolds.of(rows, wrong, assign_folds(wrong, groups, PROBE_FOLDS))
        if "control" in wanted and self.embeddings is not None:
            sets["control"] = sets["control"] | {
                "embedding_probe": inner.probe(self.embeddings)[1],
                "token_error_rate": inner.error_rate(token_shares(self.traces)[1]),
            }
        probes, sets["probe"] = {}, {}
        for layer in self.states if "probe" in wanted else ():
            probes[layer], sets["probe"][f"probe@{layer}"] = inner.probe(self.states[layer])

        def fitted(classifier: Classifier) -> Fitted:
            read = classifier.trusted + classifier.tested
            features = {name: column for part in read for name, column in sets[part].items()}
            tested = np.array([part in classifier.tested for part in read for _ in sets[part]])
            inputs, some = _inputs(features, rows), slice(MAX_TUNING_ROWS)
            variance = _tune(inputs[some], wrong[some], groups[some], tested) if any(tested) else 1
            logistic = fit_logistic(inputs, wrong, np.where(tested, variance, 1.0))
            probability = logistic.probability(_inputs(features, asked))
            return Fitted(tuple(features), logistic, probes, probability)

        return {name: fitted(classifier) for name, classifier in classifiers.items()}


def _inputs(features: Features, rows: Ints | Bools) -> Floats:
    return np.array([column[rows] for column in features.values()], np.float64).T


def _tune(inputs: Floats, wrong: Bools, groups: Ints, tested: Bools) -> float:
    """Loosen the tested features' prior for as long as the log loss on held-out groups falls."""
    fold = assign_folds(wrong, groups, INNER_FOLDS)
    best, best_loss = TESTED_VARIANCES[0], np.inf
    for variance in TESTED_VARIANCES:
        loss = 0.0
        for held_out in (fold == index for index in np.unique(fold)):
            model = fit_logistic(inputs[~held_out], wrong[~held_out], np.where(tested, variance, 1))
            loss += log_loss(model.log_odds(inputs[held_out]), wrong[held_out])
        if loss >= best_loss:
            break
        best, best_loss = variance, loss
    return best
