"""Fitted linear models as plain numbers. Applying one needs only numpy."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reslens.tasks.stats.arrays import Floats, Ints

Vectors = NDArray[np.float16]  # (unit, width)

_HALF_MAX = float(np.finfo(np.float16).max)
_ROWS_AT_ONCE = 1_024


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
        return probability_of(self.log_odds(features))


@dataclass(frozen=True, eq=False)
class Probe:
    """A linear function of a unit's vector."""

    weights: Floats  # (width,)
    offset: float


def probability_of(log_odds: Floats) -> Floats:
    """The logistic function, in a form that cannot overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -log_odds)))


def pooled(log_odds: Floats, answer_of_sentence: Ints, n_answers: int) -> Floats:
    """(answer,) from its sentences' log-odds: 1 - Π(1 - p), on the scale log(-log(1 - that)).

    An answer is wrong if any sentence is. On this scale long answers do not all round to 1.
    """
    hazard = np.bincount(answer_of_sentence, np.logaddexp(0, log_odds), minlength=n_answers)
    return np.asarray(np.log(hazard + 1e-12))


def widened(vectors: Vectors) -> NDArray[np.float32]:
    """What overflowed half precision becomes the largest number that it holds."""
    wide = vectors.astype(np.float32)
    np.fmax(wide, -_HALF_MAX, out=wide)
    np.fmin(wide, _HALF_MAX, out=wide)
    return wide


def project(vectors: Vectors, weights: Floats) -> Floats:
    """`vectors @ weights`, never holding all the vectors in more than half precision."""
    n_blocks = max(math.ceil(len(vectors) / _ROWS_AT_ONCE), 1)
    return np.concatenate([widened(block) @ weights for block in np.array_split(vectors, n_blocks)])
