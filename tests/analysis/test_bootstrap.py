import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from reslens.tasks.analysis.metrics import reliability
from reslens.tasks.stats.bootstrap import MAX_POOLS, Bootstrap
from reslens.tasks.stats.ranking import Ranking


def resampled(wrong, score, groups, seed=0):
    bootstrap = Bootstrap(wrong, groups, seed)
    return bootstrap, bootstrap.aucs(Ranking.of(wrong, score))


def by_scikit_learn(bootstrap, score, count):
    weights = bootstrap.weights[bootstrap.pool, :count].T
    return [roc_auc_score(bootstrap.wrong, score, sample_weight=weight) for weight in weights]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 6), st.integers(0, 7)), max_size=40))
def test_areas_and_resamples_match_their_definitions_with_ties(rows):
    wrong, score, groups = map(np.array, zip((True, 3, 0), (False, 2, 1), *rows, strict=True))
    score = score.astype(float)
    ranking = Ranking.of(wrong, score)
    differences = score[wrong, None] - score[~wrong]
    assert ranking.auc == pytest.approx(np.mean((np.sign(differences) + 1) / 2))
    precisions = [wrong[score >= threshold].mean() for threshold in score[wrong]]
    assert ranking.auprc == pytest.approx(np.mean(precisions))
    bootstrap, aucs = resampled(wrong, score, groups)
    assert aucs[:5] == pytest.approx(by_scikit_learn(bootstrap, score, 5))


def test_a_long_curve_is_resampled_close_to_scikit_learn():
    rng = np.random.default_rng(0)
    wrong = rng.random(20_000) < 0.6
    score = rng.normal(size=20_000) + wrong
    bootstrap, aucs = resampled(wrong, score, np.arange(20_000))
    assert aucs[:20] == pytest.approx(by_scikit_learn(bootstrap, score, 20), abs=5e-5)


def test_pooling_many_groups_keeps_the_standard_error():
    rng = np.random.default_rng(0)
    n = 4 * MAX_POOLS + 2_000
    _, aucs = resampled(np.arange(n) % 2 == 0, rng.normal(size=n), np.arange(n))
    mann_whitney = np.sqrt((n + 1) / (12 * (n / 2) ** 2))
    assert aucs.std() == pytest.approx(mann_whitney, rel=0.08)


def test_risk_and_coverage_match_a_case_worked_out_on_paper():
    ranking = Ranking.of(np.array([False, True, False, True]), np.array([1.0, 2, 2, 3]))
    curve = ranking.risk_coverage()
    assert curve.coverage.tolist() == [0.25, 0.5, 0.75, 1]
    assert curve.risk == pytest.approx([0, 0.5 / 2, 1 / 3, 2 / 4])
    assert ranking.aurc == pytest.approx((0.25 + 1 / 3 + 0.5) / 4)
    assert ranking.auc == 3.5 / 4


def test_an_infinite_score_ranks_like_any_other():
    ranking = Ranking.of(np.array([False, True, True]), np.array([-np.inf, 0, np.inf]))
    assert (ranking.auc, ranking.auprc, ranking.roc().true_positive_rate[-1]) == (1, 1, 1)


def test_prr_and_ece_match_a_case_worked_out_on_paper():
    wrong = np.array([False, True, False, False, True, True])
    probability = np.array([0.12, 0.18, 0.5, 0.62, 0.68, 0.95])
    # Keeping 4, 5 and 6 answers. An oracle would not do better: its accuracies are the same.
    assert Ranking.of(wrong, probability).prr == pytest.approx(1)
    ours, oracle = (2 / 4 + 2 / 5 + 3 / 6) / 3, (3 / 4 + 3 / 5 + 3 / 6) / 3
    score = np.array([1.0, 2, 3, 6, 4, 5])
    assert Ranking.of(wrong, score).prr == pytest.approx((ours - 0.5) / (oracle - 0.5))
    gaps = 2 * abs(0.15 - 0.5) + abs(0.5 - 0) + 2 * abs(0.65 - 0.5) + abs(0.95 - 1)
    assert reliability(wrong, probability).ece == pytest.approx(gaps / 6)


def coverage(n_groups, size, *, respect_groups=True, trials=300):
    """Half of a score's variance is its group's, and groups differ in their error rates."""
    rng = np.random.default_rng(1)
    truth, covered = norm.cdf(1 / np.sqrt(2)), 0
    groups = np.repeat(np.arange(n_groups), size)
    for trial in range(trials):
        wrong = rng.random(len(groups)) < rng.beta(0.7, 0.7, n_groups)[groups]
        score = wrong + (rng.normal(size=n_groups)[groups] + rng.normal(size=len(groups))) / 2**0.5
        units = groups if respect_groups else np.arange(len(groups))
        bootstrap, aucs = resampled(wrong, score, units, trial)
        low, high = bootstrap.interval(aucs)
        covered += low <= truth <= high
    return covered / trials


@pytest.mark.parametrize(
    ("n_groups", "size"), [(150, 1), (40, 10), (12, 20), (50, 200 // np.arange(1, 51))]
)
def test_intervals_cover_the_truth_at_about_their_stated_rate(n_groups, size):
    assert 0.91 <= coverage(n_groups, size) <= 0.985


def test_intervals_that_ignored_groups_would_not():
    assert coverage(12, 20, respect_groups=False, trials=100) < 0.8
