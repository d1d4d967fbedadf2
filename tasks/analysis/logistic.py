"""Ridge logistic regression. A fit takes less time than scikit-learn needs to check its input."""

from dataclasses import dataclass

import numpy as np

from reslens.tasks.analysis.results import Bools, Floats

TOLERANCE = 1e-4  # of the mean loss's gradient
MAX_STEPS = 100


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
    """Newton-CG (Nocedal and Wright, algorithm 7.1). The last input is 1, and has no penalty.

    It takes the steps that scikit-learn's solver takes, so stored runs keep their numbers.
    """
    n, weights, fall = len(wrong), np.zeros(inputs.shape[1]), np.inf
    penalised = np.append(np.ones(len(weights) - 1), 0)

    def loss(at: Floats) -> float:
        return (log_loss(inputs @ at, wrong) + float(penalised @ at**2) / 2) / n

    for _ in range(MAX_STEPS):
        probability = _sigmoid(inputs @ weights)
        downhill = residual = ((wrong - probability) @ inputs - penalised * weights) / n
        if np.abs(residual).max() <= TOLERANCE:
            break
        size, curvature = np.abs(residual).sum(), probability * (1 - probability)
        step, direction = np.zeros_like(weights), residual
        while np.abs(residual).sum() > min(0.5, size**0.5) * size:
            curved = ((inputs @ direction * curvature) @ inputs + penalised * direction) / n
            before = residual @ residual
            length = before / (direction @ curved)
            step, residual = step + length * direction, residual - length * curved
            direction = residual + residual @ residual / before * direction
        step *= min(1, 2.02 * fall / (downhill @ step))  # expect no more than the last step's fall
        while (fall := loss(weights) - loss(weights + step)) < 0:
            step /= 2
        weights = weights + step
    return weights


def _sigmoid(log_odds: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -log_odds)))
