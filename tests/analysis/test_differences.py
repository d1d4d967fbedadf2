"""Paired intervals, against exact tests and by their coverage."""

import numpy as np
import pytest
from scipy.stats import binomtest, norm, ttest_rel
from sklearn.metrics import roc_auc_score

from reslens.tasks.stats.differences import change_of_auc, change_of_mean, change_of_share


def test_a_mean_gets_the_paired_t_interval_and_leaves_out_what_is_unknown():
    first, second = np.random.default_rng(0).normal(size=(2, 30))
    change = change_of_mean(np.append(first, np.inf), np.append(second, 0), np.arange(31))
    assert (change.low, change.high) == pytest.approx(
        ttest_rel(second, first).confidence_interval()
    )
    assert change.examples == 30


@pytest.mark.parametrize(("fixed", "broken"), [(1, 0), (4, 0), (5, 0), (6, 0), (8, 3), (2, 14)])
def test_a_share_has_changed_where_mcnemars_exact_test_says_so(fixed, broken):
    first, second = np.zeros((2, 300))
    second[:fixed], first[fixed : fixed + broken] = 1, 1
    change = change_of_share(first, second, np.arange(300))
    is_clear = binomtest(fixed, fixed + broken).pvalue < 0.05
    assert change.direction == np.sign(fixed - broken) * is_clear
    assert change.difference == pytest.approx((fixed - broken) / 300)


def test_copies_of_one_example_are_one_piece_of_evidence():
    first, second = np.zeros(200), (np.arange(200) < 10).astype(float)
    assert change_of_share(first, second, np.arange(200)).direction == 1
    assert change_of_share(first, second, np.arange(200) // 10).direction == 0
    assert change_of_share(first, second, np.zeros(200, int)).low is None


def two_runs(rng, n_groups=60):
    """Groups of three. Labels and scores are correlated in a group, and across the runs."""
    groups = np.arange(3 * n_groups) // 3

    def alike():
        shared = rng.normal(size=n_groups)[groups] + rng.normal(size=len(groups))
        return (shared + rng.normal(size=(2, len(groups)))) / np.sqrt(3)

    wrong = (alike() > 0.3).astype(float)
    scores = alike() + wrong * [[1.0], [1.5]]
    return scores[0], wrong[0], scores[1], wrong[1], groups


def test_aucs_are_scikit_learns_also_with_ties():
    first, first_wrong, second, second_wrong, groups = two_runs(np.random.default_rng(0))
    change = change_of_auc(first.round(), first_wrong, second, second_wrong, groups)
    assert change.first == pytest.approx(roc_auc_score(first_wrong, first.round()))
    assert change.second == pytest.approx(roc_auc_score(second_wrong, second))
    assert change_of_auc(first, first_wrong, second, 0 * second_wrong, groups) is None


def test_the_intervals_hold_the_truth_95_times_in_100():
    rng, truth = np.random.default_rng(0), norm.cdf(1.5 / 2**0.5) - norm.cdf(1 / 2**0.5)
    held = []
    for _ in range(600):
        _, first_wrong, _, second_wrong, groups = runs = two_runs(rng)
        auc, share = change_of_auc(*runs), change_of_share(first_wrong, second_wrong, groups)
        held.append([auc.low <= truth <= auc.high, share.direction == 0])
    assert np.mean(held, axis=0) == pytest.approx([0.95, 0.95], abs=0.025)
