"""Probes: ridge regressions from a unit's vector to whether it is wrong.

A probe's output becomes one feature of a classifier. It would look too good on the units that it
was fitted to, so each training unit gets the output of a fit to the other inner folds.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.linear_model import ridge_regression

from reslens.storage.records import matrix_of
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Bools, Floats, Ints
from reslens.tasks.stats.linear import Probe, Vectors, project, widened

PENALTY = 3_000.0
ATTENTION_PENALTY = 1_000.0
SENTENCE_STATE_PENALTY = 20_000.0
MAX_NUMBERS = 2**25  # of the vectors that one fit reads: 4,096 units at width 8,192
_COLUMNS_AT_ONCE = 512


def token_shares(traces: Traces) -> tuple[Ints, sparse.csr_array]:
    """The ids that were emitted, and (unit, id) the share of the unit that each makes up."""
    token_ids, column = np.unique(traces.integers("token_id"), return_inverse=True)
    unit = traces.unit_of_token
    shape = (len(traces), len(token_ids))
    return token_ids, sparse.csr_array((1 / traces.lengths[unit], (unit, column)), shape=shape)


def word_counts(words: Sequence[Sequence[str]]) -> tuple[list[str], sparse.csr_array]:
    """The distinct words, and (unit, word) 1 where the unit has it."""
    distinct, column = np.unique(
        [word for of_unit in words for word in of_unit], return_inverse=True
    )
    unit = np.repeat(np.arange(len(words)), list(map(len, words)))
    shape = (len(words), len(distinct))
    return distinct.tolist(), sparse.csr_array((np.ones(len(unit)), (unit, column)), shape=shape)


def mean_embeddings(traces: Traces) -> Vectors | None:
    """Of each unit's tokens, or None if the run did not store them all."""
    token_ids, shares = token_shares(traces)
    stored = traces.rows.embeddings
    _, rows, _ = np.intersect1d(stored["token_id"].to_numpy(), token_ids, return_indices=True)
    if len(rows) < len(token_ids):
        return None
    embeddings = matrix_of(stored["embedding"])
    width = embeddings.shape[1]
    means = np.empty((len(traces), width), np.float16)
    for start in range(0, width, _COLUMNS_AT_ONCE):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        means[:, columns] = shares @ widened(embeddings[rows, columns])
    return means


@dataclass(frozen=True)
class InnerFolds:
    """Training units in random order, with their labels and inner folds."""

    rows: Ints
    fold: Ints  # (row,) numbered from 0
    in_fit: Bools  # (row, fold) whether the fit that leaves out that fold reads the row
    residuals: Floats  # (row, fold) the label less its mean in that fit; 0 outside the fit

    @staticmethod
    def of(rows: Ints, wrong: Bools, fold: Ints) -> "InnerFolds":
        in_fit = fold[:, None] != np.arange(fold.max() + 1)
        share_wrong = (wrong[:, None] & in_fit).sum(axis=0) / np.maximum(in_fit.sum(axis=0), 1)
        return InnerFolds(rows, fold, in_fit, np.where(in_fit, wrong[:, None] - share_wrong, 0))

    def error_rate(self, shares: sparse.csr_array) -> tuple[Floats, Floats]:
        """How much more often than others a unit's tokens were wrong: a probe on their ids.

        It learns what sets one token apart, which a probe with fewer numbers than tokens cannot.
        Returns the mean of the inner folds' rates for each id, and every unit's feature.
        """
        in_training = shares[self.rows].T  # (id, row)
        rates = in_training @ self.residuals / (in_training @ self.in_fit + 1)  # (id, fold)
        return rates.mean(axis=1), self._feature(shares @ rates)

    def probe(self, vectors: Vectors, penalty: float = PENALTY) -> tuple[Probe, Floats]:
        """The mean of the inner folds' fits, and every unit's feature."""
        width = vectors.shape[1]
        max_rows = MAX_NUMBERS // width
        inputs = widened(vectors[self.rows[:max_rows]])
        mean, deviation = inputs.mean(axis=0), inputs.std(axis=0)
        varies = deviation > 1e-3 * np.abs(mean)  # by more than half precision's rounding
        scale = np.divide(1, deviation, out=np.zeros_like(deviation), where=varies)
        inputs -= mean
        inputs *= scale
        weights = np.zeros((width, self.in_fit.shape[1]))
        for fold, in_fit in enumerate(self.in_fit[:max_rows].T):
            if in_fit.any():
                residuals = self.residuals[:max_rows][in_fit, fold].astype(np.float32)
                fitted = ridge_regression(inputs[in_fit], residuals, penalty, solver="cholesky")
                weights[:, fold] = fitted * scale
        offsets = -mean.astype(np.float64) @ weights
        probe = Probe(weights.mean(axis=1), float(offsets.mean()))
        return probe, self._feature(project(vectors, weights) + offsets)

    def _feature(self, outputs: Floats) -> Floats:
        """(unit, fold) -> (unit,)"""
        feature: Floats = outputs.mean(axis=1)
        feature[self.rows] = outputs[self.rows, self.fold]
        return feature
