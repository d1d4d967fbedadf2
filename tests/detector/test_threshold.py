"""In these simulations probabilities are uniform on (0, 1), so every true risk is known."""

import numpy as np
import pytest
from scipy.stats import binom

from reslens.tasks.detector.thresholds import (
    answers_needed,
    one_for_each_group,
    pick_threshold,
    plan_sequence,
    threshold_for_recall,
)

MAX_ERROR = 0.1


def thresholds(n_groups, size, *, slope=1.0, respect_groups=True, repeats=400):
    """An answer is wrong with `slope` times its probability: the risk at t is slope * t / 2.

    A group's answers are copies of each other, the worst case for a test that counts them all.
    """
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(n_groups), size)
    units = groups if respect_groups else np.arange(len(groups))

    def sample():
        probability = rng.random(n_groups)
        return probability[groups], (rng.random(n_groups) < slope * probability)[groups]

    found = []
    for _ in range(repeats):
        trials = one_for_each_group(units, rng)
        sequence = plan_sequence(*sample(), units, len(trials), MAX_ERROR)
        found.append(pick_threshold(sequence, *sample(), trials, MAX_ERROR))
    return np.array(found, float)  # NaN where no promise is made


def broken(found, slope=1.0):
    return np.mean(slope * found / 2 > MAX_ERROR)


@pytest.mark.parametrize(
    ("n_groups", "size", "slope"), [(1_000, 1, 1.0), (300, 1, 0.25), (200, 10, 0.5), (500, 1, 3.0)]
)
def test_the_threshold_keeps_its_promise(n_groups, size, slope):
    assert broken(thresholds(n_groups, size, slope=slope), slope) <= 0.05


def test_a_test_that_ignored_groups_would_break_it():
    assert broken(thresholds(100, 20, slope=0.5, respect_groups=False, repeats=150), 0.5) > 0.1


def test_a_promise_that_the_data_can_support_is_found_near_the_best_threshold():
    found = thresholds(1_000, 1, slope=0.4, repeats=100)  # the best is 0.5
    assert np.isfinite(found).mean() > 0.9
    assert np.nanmedian(found) > 0.3


@pytest.mark.parametrize("max_error", [0.01, 0.05, 0.1, 0.3])
def test_answers_needed_is_the_fewest_that_pass_without_an_error(max_error):
    n = answers_needed(max_error)
    assert binom.cdf(0, n, max_error) <= 0.05 < binom.cdf(0, n - 1, max_error)
    for count, expected in ((n, 1.0), (n - 1, None), (0, None)):
        answers = (np.zeros(count), np.zeros(count, bool), np.arange(count))
        assert pick_threshold(np.ones(1), *answers, max_error) == expected


def test_one_large_bad_group_withholds_the_promise():
    groups = np.append(np.arange(100), np.full(50, 100))
    trials = one_for_each_group(groups, np.random.default_rng(0))
    assert pick_threshold(np.ones(1), np.zeros(150), groups == 100, trials, MAX_ERROR) is None


def recalls(n_groups, size, recall, *, respect_groups=True):
    """Wrong answers' probabilities are uniform, so the threshold t flags 1 - t of them."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(n_groups), size)
    found = []
    for _ in range(2_000):
        trials = one_for_each_group(groups, rng) if respect_groups else np.arange(len(groups))
        found.append(threshold_for_recall(rng.random(n_groups)[groups], trials, recall))
    return 1 - np.array(found)


@pytest.mark.parametrize(
    ("n_groups", "size", "recall"), [(300, 1, 0.9), (40, 5, 0.8), (29, 1, 0.9)]
)
def test_the_threshold_for_a_recall_keeps_its_promise_and_is_no_lower_than_it_must_be(
    n_groups, size, recall
):
    # The chance of a false promise is under 5%, so 122 or more in 2,000 has a chance of 2%.
    assert 0.01 < np.mean(recalls(n_groups, size, recall) < recall) < 0.061


def test_a_recall_that_ignored_groups_would_break_it():
    assert np.mean(recalls(40, 5, 0.8, respect_groups=False) < 0.8) > 0.15


@pytest.mark.parametrize("count", [0, 28])
def test_too_few_wrong_answers_support_no_recall(count):
    assert threshold_for_recall(np.linspace(0.1, 1, count), np.arange(count), 0.9) is None
