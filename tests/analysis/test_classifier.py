from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_info, threadpool_limits

from reslens.tasks.analysis.feature_gain import judge
from reslens.tasks.classify.classifiers import CLASSIFIERS
from reslens.tasks.classify.cross_validation import cross_validate, out_of_fold
from reslens.tasks.classify.training import quick_fits, train
from reslens.tasks.classify.units import Units
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.folds import assign_folds
from reslens.tasks.stats.logistic import fit_logistic
from tests.synthetic import synthetic_run

PAIR = {name: CLASSIFIERS[name] for name in ("baseline", "trajectory")}


def labelled(*args, **kwargs):
    run = synthetic_run(*args, **kwargs)
    return Units.of(Traces.of(run.rows, run.info.n_layers))


def seeded():
    return np.random.default_rng(0)


def one_draw(data):
    return out_of_fold(data, {"t": CLASSIFIERS["trajectory"]}, data.labelled, seeded())["t"]


def verdict_of(data):
    draws = cross_validate(data, PAIR)
    return judge(data, draws["baseline"], draws["trajectory"], "layers")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 20)), min_size=1, max_size=60))
def test_folds_keep_groups_whole_and_none_stays_empty(rows):
    wrong, groups = map(np.array, zip(*rows, strict=True))
    folds = assign_folds(wrong, groups, 5, seeded())
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    assert len(set(folds)) == min(5, len(set(groups)))


def test_folds_share_out_a_rare_class():
    wrong = np.arange(100) >= 10
    folds = assign_folds(wrong, np.arange(100), 5, seeded())
    assert np.bincount(folds, ~wrong).tolist() == [2] * 5


def test_groups_of_unequal_sizes_meet_in_other_folds_in_each_draw():
    groups, rng = np.repeat(np.arange(20), np.arange(1, 21)), seeded()
    first, second = (assign_folds(groups % 2 == 0, groups, 5, rng) for _ in range(2))
    assert len(set(zip(first, second, strict=True))) > 5


def test_the_stored_weights_predict_as_a_scikit_learn_pipeline_does():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(200, 15)) * np.arange(1, 16) + 40
    wrong = features[:, 0] + rng.normal(size=200) > 40
    pipeline = make_pipeline(
        StandardScaler(), LogisticRegression(solver="newton-cholesky", tol=1e-12)
    ).fit(features, wrong)
    ours = fit_logistic(features, wrong, np.ones(15)).probability(features)
    assert ours == pytest.approx(pipeline.predict_proba(features)[:, 1], abs=1e-9)


def test_a_fold_is_scored_without_its_labels_or_its_other_features():
    data = labelled(200, 4, groups=25, states=(1, 3))
    training = assign_folds(data.wrong, data.groups, 5, seeded()) != 0
    held_out = np.arange(200) == np.argmin(training)
    scale = np.where(training | held_out, 1, 100).astype(np.float16)
    tampered = replace(
        data,
        wrong=np.where(training, data.wrong, ~data.wrong),
        features={k: {n: c * scale for n, c in v.items()} for k, v in data.features.items()},
        embeddings=data.embeddings * scale[:, None],
        states={layer: vectors * scale[:, None] for layer, vectors in data.states.items()},
    )
    honest = train(data, CLASSIFIERS, training, held_out, seeded())
    for name, trained in train(tampered, CLASSIFIERS, training, held_out, seeded()).items():
        assert trained.probability == pytest.approx(honest[name].probability)


def test_out_of_fold_a_groups_own_labels_do_not_reach_its_probabilities():
    data = labelled(200, 2, groups=25, states=(1,))
    group = data.groups == 0
    # Swapping labels within the group leaves its counts, and so the folds, as they were.
    swapped = data.wrong.copy()
    swapped[group] = np.roll(data.wrong[group], 1)
    assert (swapped != data.wrong).any()
    before = out_of_fold(data, CLASSIFIERS, data.labelled, seeded())
    after = out_of_fold(replace(data, wrong=swapped), CLASSIFIERS, data.labelled, seeded())
    for name in CLASSIFIERS:
        assert after[name][group] == pytest.approx(before[name][group])
        assert after[name][~group] != pytest.approx(before[name][~group])


def test_with_random_labels_no_classifier_beats_chance():
    verdicts = [
        verdict_of(labelled(300, 6, seed=seed, final_signal=0, layer_signal=0)) for seed in range(8)
    ]
    for aucs in ([v.auc_without for v in verdicts], [v.auc_with for v in verdicts]):
        assert 0.45 < np.mean(aucs) < 0.525
        assert max(aucs) < 0.62
    assert {verdict.outcome for verdict in verdicts} == {"no_evidence"}


def test_useless_layers_neither_gain_nor_cost():
    verdicts = [verdict_of(labelled(300, 6, seed=seed, layer_signal=0)) for seed in range(8)]
    assert {verdict.outcome for verdict in verdicts} == {"no_evidence"}
    assert abs(np.mean([verdict.gain for verdict in verdicts])) < 0.005


def test_folds_by_group_do_not_leak_where_careless_folds_do():
    """The layers tell which group an answer is from, and nothing else."""
    careful, careless = [], []
    for seed in range(3):
        data = labelled(600, seed=seed, groups=20, group_effect=2, final_signal=0, layer_signal=0)
        careful.append(roc_auc_score(data.wrong, one_draw(data)))
        ungrouped = replace(data, groups=np.arange(600))
        careless.append(roc_auc_score(data.wrong, one_draw(ungrouped)))
    assert np.mean(careful) < 0.57
    assert np.mean(careless) > 0.65


def test_a_narrow_models_fits_take_one_thread_and_give_the_others_back():
    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    run = synthetic_run(40)
    with threadpool_limits(2, user_api="blas"):
        before = blas_threads()
        with quick_fits(Units.of(Traces.of_run(run.info, run.rows))):
            assert blas_threads() == {1}
        assert blas_threads() == before


@pytest.mark.parametrize(("n", "strength"), [(6, 1), (50, 0), (300, 1), (2_000, 1_000)])
def test_the_logistic_fit_is_scikit_learns_even_where_the_classes_lie_apart(n, strength):
    rng = np.random.default_rng(n)
    features = rng.standard_t(2, (n, 8))
    features[:, 1] = features[:, 0]
    lead = strength * features[:, 0] + rng.normal(size=n)
    wrong = lead > np.quantile(lead, 0.8)
    standard = (features - features.mean(axis=0)) / features.std(axis=0)
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(standard, wrong)
    found = fit_logistic(features, wrong, np.ones(8)).probability(features)
    assert found == pytest.approx(expected.predict_proba(standard)[:, 1], abs=1e-7)
