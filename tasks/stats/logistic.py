"""Ridge logistic regression with a prior for each weight, and the choice of that prior.

Rows may come in bags, as in multiple-instance learning. A bag is the sentences of an answer that
has one label for them all: if that is `wrong`, then at least one of them is.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from reslens.tasks.stats.arrays import Bools, Floats, Ints
from reslens.tasks.stats.linear import Logistic

# The prior variance of a tested feature's weight; the trusted ones always have 1. So at the low
# end `trajectory` turns into `baseline`, and useless layers cost next to nothing.
TESTED_VARIANCES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)
_CONVERGED = 1e-10  # nats for each row


def fit_logistic(
    features: Floats, wrong: Bools, variance: Floats, bags: Ints | None = None
) -> Logistic:
    """`variance` is the prior's, for each standardised feature's weight."""
    zeros = np.zeros(features.shape[1])
    if wrong.all() or not wrong.any():
        log_odds = np.log((wrong.sum() + 1) / ((~wrong).sum() + 1))
        return Logistic(weights=zeros, low=zeros, high=zeros, intercept=float(log_odds))
    mean, deviation = features.mean(axis=0), features.std(axis=0)
    varies = deviation > 1e-5 * (1 + np.abs(mean))  # by more than float32's rounding
    # Shrinking a column is how one penalty becomes a different prior for each weight.
    scale = np.divide(np.sqrt(variance), deviation, out=zeros, where=varies)
    inputs = (features - mean) * scale
    if bags is None:
        weights, intercept = _fit_to_rows(inputs, wrong)
    else:
        weights, intercept = _fit_to_bags(inputs, wrong, bags)
    weights = weights * scale
    intercept = float(intercept - weights @ mean)
    return Logistic(weights, features.min(axis=0), features.max(axis=0), intercept)


def choose_variances(
    features: Floats, wrong: Bools, tested: Bools, held_out: Bools, bags: Ints | None = None
) -> Floats:
    """(feature,) Loosens the `tested` features' prior for as long as the held-out loss falls."""
    fitted_bags = None if bags is None else bags[~held_out]
    held_out_bags = np.arange(held_out.sum()) if bags is None else bags[held_out]
    best, best_loss = np.ones(len(tested)), np.inf
    for tested_variance in TESTED_VARIANCES:
        variances = np.where(tested, tested_variance, 1.0)
        model = fit_logistic(features[~held_out], wrong[~held_out], variances, fitted_bags)
        loss, _ = _log_loss(model.log_odds(features[held_out]), wrong[held_out], held_out_bags)
        if loss >= best_loss:
            break
        best, best_loss = variances, loss
    return best


def _fit_to_rows(inputs: Floats, wrong: Bools) -> tuple[Floats, float]:
    """The weights, under a prior of variance 1, and the intercept, by Newton's method.

    This is scikit-learn's LogisticRegression, whose checks take several times as long as the
    hundreds of small fits of a cross-validation.
    """
    inputs = np.column_stack([inputs, np.ones(len(inputs))])
    precision = np.append(np.ones(inputs.shape[1] - 1), 0)  # the intercept has no prior

    def loss_at(parameters: Floats) -> float:
        log_odds = inputs @ parameters
        log_loss = np.logaddexp(0, np.where(wrong, -log_odds, log_odds)).sum()
        return float(log_loss + precision @ parameters**2 / 2)

    parameters = np.zeros(inputs.shape[1])
    loss = loss_at(parameters)
    while True:
        probability = expit(inputs @ parameters)
        gradient = (probability - wrong) @ inputs + precision * parameters
        weighted = inputs * np.sqrt(probability * (1 - probability))[:, None]
        step = np.linalg.solve(weighted.T @ weighted + np.diag(precision), gradient)
        if not gradient @ step > _CONVERGED * len(inputs):  # twice what is left to gain
            best = parameters - step
            return best[:-1], float(best[-1])
        while (lower := loss_at(parameters - step)) > loss:
            step /= 2
        parameters, loss = parameters - step, lower


def _fit_to_bags(inputs: Floats, wrong: Bools, bags: Ints) -> tuple[Floats, float]:
    """The weights, under a prior of variance 1, and the intercept."""

    def loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        weights, intercept = parameters[:-1], parameters[-1]
        loss, slopes = _log_loss(inputs @ weights + intercept, wrong, bags)
        penalty = float(weights @ weights) / 2
        return loss + penalty, np.append(slopes @ inputs + weights, slopes.sum())

    start = np.zeros(inputs.shape[1] + 1)
    best = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", tol=1e-6).x
    return best[:-1], float(best[-1])


def _log_loss(log_odds: Floats, wrong: Bools, bags: Ints) -> tuple[float, Floats]:
    """Of the bags' labels, by noisy-OR; and (row,) its slope in each of the log-odds."""
    hazard = np.logaddexp(0, log_odds)  # -log(1 - p), which adds up over a bag
    of_bag = np.clip(np.bincount(bags, hazard)[bags], 1e-300, 700)
    loss = np.where(wrong, -np.log(-np.expm1(-of_bag)) / np.bincount(bags)[bags], hazard)
    slopes = expit(log_odds) * np.where(wrong, -1 / np.expm1(of_bag), 1)
    return float(loss.sum()), slopes
