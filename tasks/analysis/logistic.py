"""Ridge logistic regression with a prior for each weight, and the choice of that prior."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from reslens.tasks.analysis.linear import Logistic
from reslens.tasks.analysis.results import Bools, Floats

# The prior variance of a tested feature's weight; the trusted ones always have 1. So at the low
# end `trajectory` turns into `baseline`, and useless layers cost next to nothing.
TESTED_VARIANCES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)


def fit_logistic(features: Floats, wrong: Bools, variance: Floats) -> Logistic:
    """`variance` is the prior's, for each standardised feature's weight."""
    zeros = np.zeros(features.shape[1])
    if wrong.all() or not wrong.any():
        log_odds = np.log((wrong.sum() + 1) / ((~wrong).sum() + 1))
        return Logistic(weights=zeros, low=zeros, high=zeros, intercept=float(log_odds))
    mean, deviation = features.mean(axis=0), features.std(axis=0)
    varies = deviation > 1e-5 * (1 + np.abs(mean))  # by more than float32's rounding
    # Shrinking a column is how one penalty becomes a different prior for each weight.
    scale = np.divide(np.sqrt(variance), deviation, out=zeros, where=varies)
    model = LogisticRegression(solver="newton-cholesky").fit((features - mean) * scale, wrong)
    weights = model.coef_[0] * scale
    intercept = float(model.intercept_[0] - weights @ mean)
    return Logistic(weights, features.min(axis=0), features.max(axis=0), intercept)


def choose_variances(features: Floats, wrong: Bools, tested: Bools, held_out: Bools) -> Floats:
    """(feature,) Loosens the `tested` features' prior for as long as the held-out loss falls."""
    best, best_loss = np.ones(len(tested)), np.inf
    for tested_variance in TESTED_VARIANCES:
        variances = np.where(tested, tested_variance, 1.0)
        model = fit_logistic(features[~held_out], wrong[~held_out], variances)
        log_odds = model.log_odds(features[held_out])
        log_loss = np.logaddexp(0, np.where(wrong[held_out], -log_odds, log_odds)).sum()
        if log_loss >= best_loss:
            break
        best, best_loss = variances, log_loss
    return best
