"""Paired tests and slices, against scikit-learn and pairs that are counted one by one."""

import json
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from reslens import InputError
from reslens.tasks.analysis import slices
from reslens.tasks.analysis.paired_signals import LabelledScores, Paired
from reslens.tasks.analysis.slices import column_values, in_reading_order, slice_by
from reslens.tasks.report.wording import describe_slicing, slicing_caveats
from reslens.tasks.stats.bootstrap import Bootstrap
from reslens.tasks.stats.ranking import auc, auprc, aurc, prr

INFO = SimpleNamespace(run_id="r", command="reslens run --group-column 'Source Id' --chat")
N = 900


def answers_of(wrong, groups=None, **scores):
    ids = np.arange(len(wrong))
    return LabelledScores(ids, wrong, ids if groups is None else groups, scores)


def predictions_of(extras, **more):
    columns = {"example_id": np.arange(len(extras)), "extra": list(map(json.dumps, extras))}
    return pa.table(columns | more)


def sliced(values, answers):
    predictions = predictions_of([{"task": str(value)} for value in values])
    return slice_by(["task"], INFO, predictions, answers)


def share_of_pairs_in_order(wrong, score, strata):
    is_pair = wrong[:, None] & ~wrong & (strata[:, None] == strata)
    return (np.sign(score[:, None] - score)[is_pair].mean() + 1) / 2


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=6))
def test_a_weighted_metric_is_that_of_the_answers_repeated(counts):
    correct, wrong = np.array(counts, float).T[:, :, None]
    assume(correct.sum() and wrong.sum())
    times = np.ravel(counts)
    labels = np.repeat(np.tile([False, True], len(counts)), times)
    score = np.repeat(np.arange(len(times)) // 2, times)
    n_kept = np.arange(1, len(score) + 1)
    risks = np.cumsum([labels[score == level].mean() for level in score]) / n_kept
    oracle = np.cumsum(np.sort(labels)) / n_kept
    rejecting = slice(len(score) - len(score) // 2, None)
    gain, most = (labels.mean() - curve[rejecting].mean() for curve in (risks, oracle))
    assert auc(correct, wrong)[0] == pytest.approx(roc_auc_score(labels, score))
    assert auprc(correct, wrong)[0] == pytest.approx(average_precision_score(labels, score))
    assert aurc(correct, wrong)[0] == pytest.approx(risks.mean())
    expected = gain / most if len(score) >= 4 else np.nan
    assert prr(correct, wrong)[0] == pytest.approx(expected, abs=1e-9, nan_ok=True)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3), st.integers(0, 2)), min_size=1))
def test_the_auc_within_strata_is_the_share_of_their_pairs_that_are_in_order(rows):
    wrong, score, strata = map(np.array, zip(*rows, strict=True))
    found = Paired(answers_of(wrong, s=score.astype(float)), strata=strata).estimate("s")
    if set(strata[wrong]).isdisjoint(strata[~wrong]):
        assert found is None
    else:
        assert found.value == pytest.approx(share_of_pairs_in_order(wrong, score, strata))


@pytest.fixture(scope="module")
def close_signals():
    rng = np.random.default_rng(0)
    wrong = rng.random(200) < 0.4
    best = rng.normal(size=200) + 1.5 * wrong
    scores = {
        "best": best,
        "near": best - 0.15 * wrong,  # far inside the other's interval, and always behind it
        "alike": best + 0.2 * rng.normal(size=200),
        "some": np.where(np.arange(200) < 80, np.nan, rng.normal(size=200)),
    }
    return answers_of(wrong, np.arange(200) // 2, **scores)


def test_a_difference_has_the_interval_of_resampling_both_signals_together(close_signals):
    wrong, scores = close_signals.wrong, close_signals.scores
    bootstrap = Bootstrap(wrong, close_signals.groups)
    weights = bootstrap.weights[bootstrap.pool].astype(float)  # (answer, resample)

    def aucs(score):
        in_order = (np.sign(score[wrong, None] - score[~wrong]) + 1) / 2
        pairs = np.einsum("wr,wc,cr->r", weights[wrong], in_order, weights[~wrong], optimize=True)
        return pairs / weights[wrong].sum(axis=0) / weights[~wrong].sum(axis=0)

    gap = roc_auc_score(wrong, scores["near"]) - roc_auc_score(wrong, scores["best"])
    ends = bootstrap.interval(aucs(scores["near"]) - aucs(scores["best"]))
    found = Paired(close_signals).difference("near", "best")
    assert found == pytest.approx((gap, *ends), abs=1e-6)


def test_a_difference_is_over_the_answers_that_have_both_scores(close_signals):
    wrong, scores = close_signals.wrong[80:], close_signals.scores
    gap = roc_auc_score(wrong, scores["best"][80:]) - roc_auc_score(wrong, scores["some"][80:])
    assert Paired(close_signals).difference("best", "some").value == pytest.approx(gap)


@pytest.mark.parametrize("metric", ["auc", "auprc", "aurc", "prr"])
def test_the_best_are_told_from_the_rest_by_a_paired_test(close_signals, metric):
    paired = Paired(close_signals, metric)
    assert (
        paired.estimate("best").low < paired.estimate("near").value < paired.estimate("best").high
    )
    assert paired.best(["best", "near", "some"]) == {"best"}
    assert paired.best(["best", "alike", "absent"]) == {"best", "alike"}


@pytest.fixture(scope="module")
def by_task():
    """The task sets the share wrong. One signal knows only the task, and one only the label."""
    rng = np.random.default_rng(1)
    task = rng.integers(3, size=N)
    wrong = rng.random(N) < np.array([0.1, 0.5, 0.9])[task]
    scores = {
        "shortcut": task + 0.3 * rng.normal(size=N),
        "honest": 2 * wrong + rng.normal(size=N),
        "noise": rng.normal(size=N),
    }
    return task, answers_of(wrong, np.arange(N) // 3, **scores)


def test_a_signal_that_knows_only_the_column_is_at_chance_within_its_values(by_task):
    task, answers = by_task
    slicing = sliced(task, answers)
    within = slicing.within.estimate("shortcut")
    assert slicing.overall.estimate("shortcut").low > 0.8 and within.low < 0.5 < within.high
    assert slicing.alone.value == pytest.approx(roc_auc_score(answers.wrong, task), abs=0.01)
    assert [signal for signal in slicing.signals if slicing.is_explained(signal)] == ["shortcut"]
    finding = describe_slicing(slicing)
    assert "explains most of the AUC of the score “shortcut”:" in finding
    assert "chance as the score “honest”." in finding
    for value, paired in slicing.by_value.items():
        own = answers.take(task == int(value))
        expected = roc_auc_score(own.wrong, own.scores["honest"])
        assert paired.estimate("honest").value == pytest.approx(expected)


def test_a_column_that_tells_nothing_is_at_chance_however_many_values_it_has(by_task):
    _, answers = by_task
    values = np.random.default_rng(2).integers(150, size=N)
    in_sample = np.bincount(values, answers.wrong) / np.maximum(np.bincount(values), 1)
    assert roc_auc_score(answers.wrong, in_sample[values]) > 0.7
    slicing = sliced(values, answers)
    assert slicing.alone.low < 0.5 < slicing.alone.high
    assert "explains" not in describe_slicing(slicing)


def test_a_column_that_is_the_label_leaves_no_pair(by_task):
    _, answers = by_task
    slicing = sliced(answers.wrong, answers)
    assert slicing.alone.value == 1 and slicing.within.estimate("honest") is None
    assert "no value has both" in describe_slicing(slicing)


def test_the_groups_own_column_gets_intervals_and_past_a_limit_not_every_row(by_task, monkeypatch):
    task, answers = by_task
    monkeypatch.setattr(slices, "MAX_VALUES", 2)
    slicing = sliced(task, answers_of(answers.wrong, task, **answers.scores))
    assert slicing.alone.value > 0.8 and len(slicing.by_value) == 2
    assert all(paired.estimate("honest").low > 0.5 for paired in slicing.by_value.values())
    assert sum(slicing.within.counts()) == N and len(slicing_caveats(slicing)) == 2


def test_a_column_is_found_by_its_name_its_role_or_a_path_and_several_are_crossed():
    extras = [{"Task": "qa", "meta": {"n": "2"}, "a,b": ["é"]}, {"Task": None, "meta": '{"n": 10}'}]
    predictions = predictions_of(extras, group_id=["g", "h"], n_tokens=[1, 2])
    expected = {
        "task": ("Task", ["qa", "(empty)"]),
        "source_id": ("Source Id", ["g", "h"]),
        "meta.n, n_tokens": ("meta.n,n_tokens", ["2, 1", "10, 2"]),
        "a,b": ("a,b", ['["é"]', "(empty)"]),
    }
    for by, (name, values) in expected.items():
        assert column_values(INFO, predictions, [by]) == (name, values)
        assert column_values(INFO, predictions, [name]) == (name, values)
    for by in ("tusk", "1", "", "task,"):
        with pytest.raises(InputError, match="the columns are 'Task', 'meta'"):
            column_values(INFO, predictions, [by])
    assert in_reading_order(["(empty)", "b", "10", "A", "9"]) == ["9", "10", "A", "b", "(empty)"]
