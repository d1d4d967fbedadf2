"""Ridge logistic regression. scikit-learn would take longer to import than all the fits do."""

from dataclasses import dataclass

import numpy as np

from reslens.tasks.analysis.results import Bools, Floats

TOLERANCE = 1e-4  # of the mean loss's gradient


@dataclass(frozen=True, eq=False)
class Logistic:
    """Features are held to the range seen in training, so that none extrapolates."""

    weights: Floats  # (feature,) on the features' own scale
    low: Floats
    high: Floats
    intercept: float

    def log_odds(self, features: Floats) -> Floats:
        return np.asarray(np.clip(features, self.low, self.high) @ self.weights + self.intercept)

    def probability(self, features: Floats) -> Floats:
        return _sigmoid(self.log_odds(features))


def log_loss(log_odds: Floats, wrong: Bools) -> float:
    return float(np.logaddexp(0, np.where(wrong, -log_odds, log_odds)).sum())


def fit_logistic(features: Floats, wrong: Bools, variance: Floats) -> Logistic:
    """`variance` is the prior's, for each standardised feature's weight."""
    width = features.shape[1]
    if wrong.all() or not wrong.any():
        log_odds = np.log((wrong.sum() + 1) / ((~wrong).sum() + 1))
        return Logistic(np.zeros(width), np.zeros(width), np.zeros(width), float(log_odds))
    mean, spread = features.mean(0), features.std(0)
    varies = spread > 1e-5 * (1 + np.abs(mean))  # by more than float32's rounding
    # Shrinking a column is how one penalty becomes a different prior for each weight.
    scale = np.divide(np.sqrt(variance), spread, out=np.zeros(width), where=varies)
    fitted = _minimise(np.column_stack([(features - mean) * scale, np.ones(len(wrong))]), wrong)
    weights = fitted[:-1] * scale
    return Logistic(weights, features.min(0), features.max(0), float(fitted[-1] - weights @ mean))


def _minimise(inputs: Floats, wrong: Bools) -> Floats:
    """The last input is 1, and has no penalty. It stops where scikit-learn's newton-cg would."""
    from scipy.optimize import minimize  # applying a detector needs no scipy

    n, start = len(wrong), np.zeros(inputs.shape[1])
    penalised = np.append(np.ones(len(start) - 1), 0)
    curvature, steepest = np.empty(n), np.inf  # at the weights that were tried last

    def loss(weights: Floats) -> tuple[float, Floats]:
        nonlocal curvature, steepest
        log_odds = inputs @ weights
        probability = _sigmoid(log_odds)
        gradient = ((probability - wrong) @ inputs + penalised * weights) / n
        curvature, steepest = probability * (1 - probability), np.abs(gradient).max()
        return (log_loss(log_odds, wrong) + penalised @ weights**2 / 2) / n, gradient

    def curved(_: Floats, direction: Floats) -> Floats:
        return np.asarray(((inputs @ direction * curvature) @ inputs + penalised * direction) / n)

    def stop(_: Floats) -> None:
        if steepest <= TOLERANCE:
            raise StopIteration

    options = {"xtol": 1e-12, "maxiter": 100}
    found = minimize(
        loss, start, (), "Newton-CG", True, hessp=curved, callback=stop, options=options
    )
    return np.asarray(found.x)


def _sigmoid(log_odds: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -log_odds)))
