"""How the ready detector is fitted: the probe that finds claims, word weights and classifier."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import StandardScaler, scale

from benchmarks.detector_data import Judged
from reslens.tasks.classify.probes import word_counts
from reslens.tasks.models.entailment import EntailmentModel
from reslens.tasks.sentences.claims import NoClaimProbe
from reslens.tasks.stats.arrays import Bools, Floats
from reslens.tasks.stats.linear import Logistic

CLAIM_EXAMPLES = Path(__file__).with_name("claim_examples.txt")
PROBE_LAYER, PROBE_C = 8, 0.02
WORD_SCALE, FEWEST_USES = 0.4, 3  # a word's prior deviation, and how often it must occur
PENALTY = 0.01
# By set, the total weight of its wrong and of its correct labels. So the threshold of one half
# means about the same in each, whatever its size and its share of errors.
LABEL_WEIGHTS = {"RAGTruth": (0.4, 0.6), "SummEdits": (0.5, 0.5), "BEGIN": (0.25, 0.25)}


def fit_probe(model: EntailmentModel) -> tuple[NoClaimProbe, Bools, Bools]:
    """With each example's label, and whether a fit without it says that it claims nothing."""
    texts, labels = [], []
    for line in CLAIM_EXAMPLES.read_text("utf-8").splitlines():
        if line.startswith("["):
            claims_nothing = line.startswith("[no claim")
        elif line and not line.startswith("#"):
            texts.append(line)
            labels.append(claims_nothing)
    states = model.mean_states(texts, PROBE_LAYER)
    mean, deviation = states.mean(axis=0), states.std(axis=0)
    inputs, regression = (states - mean) / deviation, LogisticRegression(C=PROBE_C, max_iter=500)
    held_out = cross_val_predict(regression, inputs, labels, cv=KFold(shuffle=True, random_state=0))
    weights = regression.fit(inputs, labels).coef_[0] / deviation
    offset = round(float(regression.intercept_[0] - weights @ mean), 4)
    rounded = np.round(weights.astype(float), 5).tolist()
    return (
        NoClaimProbe(model.files.revision, PROBE_LAYER, offset, rounded),
        np.array(labels),
        held_out,
    )


def fit_word_weights(marked: Judged, training: Bools) -> dict[str, float]:
    """What a word tells beyond the measures of overlap and the task. It takes no model."""
    training = training & ~marked.claims.claims_nothing
    words, counts = word_counts(marked.claims.words)
    common = np.flatnonzero(counts[np.flatnonzero(training)].sum(axis=0) >= FEWEST_USES)
    parts = marked.by_sentence("part")
    overlap = scale(np.array(list(marked.claims.overlap().values())).T)
    blocks = [counts[:, common] * WORD_SCALE, overlap, parts[:, None] == np.unique(parts)]
    inputs = sparse.hstack([sparse.csr_matrix(block) for block in blocks], "csr")[training]
    regression = LogisticRegression(max_iter=1000).fit(inputs, marked.wrong[training])
    weights = np.round(regression.coef_[0] * WORD_SCALE, 2).tolist()
    return {words[word]: weight for word, weight in zip(common, weights, strict=False) if weight}


def fit_classifier(
    judged: Judged, features: Mapping[str, Floats], names: Sequence[str], training: Bools
) -> Logistic:
    """A logistic regression with no negative weight, so that no sign of an error excuses another.

    Where only an answer has a label, its sentences share it by noisy-OR.
    """
    rows = np.flatnonzero(training & ~judged.claims.claims_nothing)
    family = judged.by_sentence("family")[rows]
    has_own_label = np.array([one.wrong_spans is not None for one in judged.answers])[judged.answer]
    keys = np.where(has_own_label[rows], rows, -1 - judged.answer[rows])
    _, first, bag = np.unique(keys, return_index=True, return_inverse=True)
    wrong, weight = judged.wrong[rows][first], np.zeros(len(first))
    for name, totals in LABEL_WEIGHTS.items():
        for members, total in zip((wrong, ~wrong), totals, strict=True):
            members = members & (family[first] == name)
            weight[members] = total / max(members.sum(), 1)
    weight /= weight.sum()
    values = np.array([features[name][rows] for name in names]).T
    scaler = StandardScaler()
    inputs = scaler.fit_transform(values)

    def loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        slopes, log_odds = parameters[:-1], inputs @ parameters[:-1] + parameters[-1]
        hazard = np.bincount(bag, np.logaddexp(0, log_odds)) + 1e-12
        loss = weight @ np.where(wrong, -np.log(-np.expm1(-hazard)), hazard)
        by_row = expit(log_odds) * (weight * np.where(wrong, -1 / np.expm1(hazard), 1))[bag]
        gradient = np.append(by_row @ inputs + PENALTY * slopes, by_row.sum())
        return loss + PENALTY * slopes @ slopes / 2, gradient

    bounds = [(0, None)] * len(names) + [(None, None)]
    best = minimize(loss_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds).x
    slopes = best[:-1] / scaler.scale_
    intercept = float(best[-1] - slopes @ scaler.mean_)
    return Logistic(slopes, values.min(axis=0), values.max(axis=0), intercept)
