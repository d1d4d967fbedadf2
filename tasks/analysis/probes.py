"""Probes: ridge regressions from an answer's vector to whether it is wrong.

A probe's output becomes one feature of a classifier. It would look too good on the answers that it
was fitted to, so each training answer gets the output of a fit to the other inner folds.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from reslens.storage.records import matrix_of
from reslens.tasks.analysis.results import Bools, Floats, Ints
from reslens.tasks.analysis.traces import Probe, Traces, Vectors, project, widened

PENALTY = 3_000.0
MAX_NUMBERS = 2**25  # of the vectors that one fit reads: 4,096 answers at width 8,192
_COLUMNS_AT_ONCE = 512


def token_shares(traces: Traces) -> tuple[Ints, sparse.csr_array]:
    """The ids that were emitted, and (answer, id) the share of the answer that each makes up."""
    ids, column = np.unique(traces.integers("token_id"), return_inverse=True)
    owner = traces.owner
    shape = (len(traces), len(ids))
    return ids, sparse.csr_array((1 / traces.lengths[owner], (owner, column)), shape=shape)


def mean_embeddings(traces: Traces) -> Vectors | None:
    """Of each answer's tokens, or None if the run did not store them all."""
    ids, shares = token_shares(traces)
    stored = traces.rows.embeddings
    found, row, _ = np.intersect1d(stored["token_id"].to_numpy(), ids, return_indices=True)
    if len(found) < len(ids):
        return None
    table = matrix_of(stored["embedding"])
    means = np.empty((len(traces), table.shape[1]), np.float16)
    for at in range(0, table.shape[1], _COLUMNS_AT_ONCE):
        part = slice(at, at + _COLUMNS_AT_ONCE)
        means[:, part] = shares @ widened(table[row, part])
    return means


@dataclass(frozen=True)
class InnerFolds:
    """Training answers in random order, with their labels and inner folds."""

    rows: Ints
    fold: Ints  # numbered from 0
    kept: Bools  # (row, fold) whether that fold's fit reads the row
    targets: Floats  # (row, fold) the label less the mean of those kept; 0 for the others

    @staticmethod
    def of(rows: Ints, wrong: Bools, fold: Ints) -> "InnerFolds":
        kept = fold[:, None] != np.arange(fold.max() + 1)
        mean = wrong @ kept.astype(np.float64) / np.maximum(kept.sum(axis=0), 1)
        return InnerFolds(rows, fold, kept, (wrong[:, None] - mean) * kept)

    def error_rate(self, shares: sparse.csr_array) -> Floats:
        """How much more often than others an answer's tokens were wrong: a probe on their ids.

        It learns what sets one token apart, which a probe with fewer numbers than tokens cannot.
        """
        seen = shares[self.rows].T
        return self._feature(shares @ (seen @ self.targets / (seen @ self.kept + 1)))

    def probe(self, vectors: Vectors) -> tuple[Probe, Floats]:
        """The mean of the inner folds' fits, and every answer's feature."""
        some = slice(MAX_NUMBERS // vectors.shape[1])
        inputs = widened(vectors[self.rows[some]])
        mean, spread = inputs.mean(axis=0), inputs.std(axis=0)
        varies = spread > 1e-3 * np.abs(mean)  # by more than half precision's rounding
        scale = np.divide(1, spread, out=np.zeros_like(spread), where=varies)
        inputs -= mean
        inputs *= scale
        weights = _ridge(inputs, self.targets[some], self.kept[some]) * scale[:, None]
        offsets = -mean.astype(np.float64) @ weights
        probe = Probe(weights.mean(axis=1), float(offsets.mean()))
        return probe, self._feature(project(vectors, weights) + offsets)

    def _feature(self, outputs: Floats) -> Floats:
        """(answer, fold) -> (answer,)"""
        feature: Floats = outputs.mean(axis=1)
        feature[self.rows] = outputs[self.rows, self.fold]
        return feature


def _ridge(inputs: NDArray[np.float32], targets: Floats, kept: Bools) -> Floats:
    """(width, fold). One product serves all folds: of the rows or the columns, as is smaller."""
    wide = len(inputs) <= inputs.shape[1]
    gram = inputs @ inputs.T if wide else inputs.T @ inputs
    weights = np.empty((inputs.shape[1], kept.shape[1]))
    for fold, rows in enumerate(kept.T):
        target, left_out = targets[:, fold].astype(np.float32), inputs[~rows]
        own = gram[np.ix_(rows, rows)] if wide else gram - left_out.T @ left_out
        own[np.diag_indices_from(own)] += PENALTY
        factor = linalg.cho_factor(own.T, overwrite_a=True, check_finite=False)
        if wide:
            target[rows] = linalg.cho_solve(factor, target[rows], check_finite=False)
            weights[:, fold] = target @ inputs
        else:
            weights[:, fold] = linalg.cho_solve(factor, target @ inputs, check_finite=False)
    return weights
