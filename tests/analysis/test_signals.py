import math
from dataclasses import replace

import numpy as np
import pytest

from reslens.tasks.classify import features
from reslens.tasks.classify.features import commonness, commonness_elsewhere, count_tokens
from reslens.tasks.signals import signals
from reslens.tasks.signals.traces import Traces
from tests.analysis.edits import with_columns
from tests.synthetic import synthetic_run


def traces_of(run):
    return Traces.of_run(run.info, run.rows)


def features_of(traces, parts=("baseline", "trajectory")):
    sets = features.features_of(traces)
    return np.array([column for part in parts for column in sets[part].values()])


def one_token(**layers):
    return with_columns(synthetic_run(1, 4), "layers", **layers)


@pytest.mark.parametrize(
    ("ranks", "depth"),
    [([1, 1, 1, 1, 1], 0), ([9, 1, 2, 1, 1], 3), ([9, 9, 9, 9, 1], 4), ([1, 1, 1, 1, 2], 5)],
)
def test_settling_depth_is_where_the_token_stays_on_top(ranks, depth):
    assert signals.settling_depth(traces_of(one_token(rank=ranks))) == [depth]


def test_signals_match_a_case_worked_out_on_paper():
    run = one_token(
        cross_entropy=[8.0, 4, 4, 2, 0],
        top_token_id=[7, 7, 3, 7, 7],
        step_size=[None, 1.0, 2, 3, 6],
        step_angle=[None, 0.5, 0.5, 0.25, 0.75],
    )
    traces = traces_of(with_columns(run, "tokens", total_step_size=[6.0], total_step_angle=[2.0]))
    assert signals.cross_entropy_area(traces) == [(6 + 4 + 3 + 1) / 4]
    assert signals.top_token_changes(traces) == [2]
    assert signals.negative_step_size(traces) == [-0.5]
    assert signals.step_angle(traces) == [0.25]


def test_the_signals_from_samples_match_a_case_worked_out_on_paper():
    """The answer "Paris" has probability 1/2. The second example has no samples."""
    run = synthetic_run(2, 1, samples=4)
    run = with_columns(
        replace(run, rows=replace(run.rows, samples=run.rows.samples[:4])),
        "samples",
        text=["Paris", "Lyon", "Paris", "paris."],
        sequence_cross_entropy=-np.log([1 / 2, 1 / 16, 1 / 2, 1 / 8]),
        cluster=[0, 1, 0, 0],
        agrees=[True, False, True, True],
        similarity=[1, 0.25, 1, 0.75],
    )
    columns = {"sequence_cross_entropy": [math.log(2), 1], "p_true": [-math.log(0.8), None]}
    found = signals.signals_of(traces_of(with_columns(run, "predictions", **columns)))
    expected = {
        "self_consistency": 1 / 4,
        "semantic_entropy": -(3 * math.log(1 / 2 + 1 / 8) + math.log(1 / 16)) / 4,
        "cocoa": math.log(2) * (0.75 + 0.25) / 4,
        "p_true": math.log(1.25),
    }
    for name, value in expected.items():
        assert found[name] == pytest.approx([value, np.nan], nan_ok=True)
    assert not expected.keys() & signals.signals_of(traces_of(synthetic_run(2, 1))).keys()


def thirty_near_certain_samples(texts, clusters, thinking):
    run = with_columns(
        synthetic_run(1, 1, samples=30),
        "samples",
        text=texts * 10,
        cluster=clusters * 10,
        sequence_cross_entropy=[0.005] * 30,
    )
    info = replace(run.info, settings=run.info.settings | {"thinking": thinking})
    return traces_of(replace(run, info=info))


def test_after_thinking_semantic_entropy_counts_the_samples():
    traces = thirty_near_certain_samples(["Paris", "Rome", "Oslo"], [0, 1, 2], thinking=True)
    assert signals.semantic_entropy(traces) == pytest.approx([math.log(3)])


@pytest.mark.parametrize("thinking", [True, False])
def test_semantic_entropy_is_never_negative(thinking):
    traces = thirty_near_certain_samples(["Paris", "Paris.", "Paris!"], [0, 0, 0], thinking)
    assert signals.semantic_entropy(traces) == [0]


def test_a_part_of_an_answer_is_a_unit_whose_prompt_is_all_before_it():
    run = synthetic_run(2, 1, kind="generate", max_tokens=3)
    run = with_columns(run, "predictions", prompt_tokens=[10, 20])
    parts = traces_of(run).split_at(np.array([0, 2, 3]))
    assert parts.example_ids.tolist() == [0, 0, 1]
    assert parts.prompt_tokens.tolist() == [10, 12, 20]
    assert parts.mean(np.arange(6.0)).tolist() == [0.5, 2, 4]


def test_a_stream_that_ends_where_it_began_gives_finite_features():
    run = with_columns(synthetic_run(1), "tokens", total_step_size=[0.0], total_step_angle=[0.0])
    assert np.isfinite(features_of(traces_of(run))).all()


def test_an_answer_is_scored_by_the_mean_and_the_maximum_over_its_tokens():
    run = synthetic_run(30, max_tokens=5)
    traces = traces_of(run)
    by_example = run.rows.tokens.group_by("example_id", use_threads=False).aggregate(
        [("cross_entropy", "mean"), ("cross_entropy", "max")]
    )
    final = traces.mean(traces.by_layer("cross_entropy"))[:, -1]
    assert final == pytest.approx(by_example["cross_entropy_mean"].to_numpy())
    assert signals.max_cross_entropy(traces).tolist() == by_example["cross_entropy_max"].to_pylist()


def test_the_order_of_rows_does_not_change_features():
    run = synthetic_run(20, max_tokens=3)
    rng = np.random.default_rng(0)
    tables = {n: t.take(rng.permutation(t.num_rows)) for n, t in run.rows.tables().items()}
    shuffled = replace(run, rows=replace(run.rows, **tables))
    assert np.array_equal(features_of(traces_of(shuffled)), features_of(traces_of(run)))


def test_nothing_that_depends_on_the_expected_answer_is_a_feature():
    run = synthetic_run(20)
    other = with_columns(run, "layers", expected_cross_entropy=np.zeros(20 * 13))
    other = with_columns(
        other,
        "predictions",
        answers=[["x"]] * 20,
        expected=["x"] * 20,
        emitted=["x y z"] * 20,
        correct=[True] * 20,
    )
    assert np.array_equal(features_of(traces_of(other)), features_of(traces_of(run)))


def test_the_baseline_sees_no_layer_but_the_last():
    run = synthetic_run(20, 4)
    earlier = run.rows.layers["layer"].to_numpy() < 4
    columns = ("cross_entropy", "entropy", "kl_to_final", "rank", "top_token_id")
    changed = {name: run.rows.layers[name].to_numpy() + earlier for name in columns}
    other = with_columns(run, "layers", **changed, step_size=np.ones(100), step_angle=np.ones(100))
    before, after = traces_of(run), traces_of(other)
    assert np.array_equal(features_of(before, ["baseline"]), features_of(after, ["baseline"]))
    assert not np.array_equal(features_of(before), features_of(after))


def test_a_measure_that_a_run_lacks_is_absent_and_not_zero():
    traces = traces_of(with_columns(synthetic_run(3, 1), "layers", step_size=[None] * 6))
    assert {"step_angle"} == {"negative_step_size", "step_angle"} & set(signals.signals_of(traces))
    assert not [name for name in features.features_of(traces)["trajectory"] if "step_size" in name]


def test_commonness_counts_only_training_answers_of_other_groups():
    traces = traces_of(with_columns(synthetic_run(5), "tokens", token_id=[4, 4, 4, 9, 4]))
    groups, training = np.array([0, 0, 1, 1, 2]), np.array([True, True, True, True, False])
    shares = [2 / 3, 2 / 3, 3 / 3, 1 / 3, 4 / 5]
    assert commonness_elsewhere(traces, groups, training) == pytest.approx(np.log(shares))
    assert commonness(traces, count_tokens(traces, training))[4] == pytest.approx(math.log(4 / 5))


def test_rows_of_another_depth_are_not_misread():
    with pytest.raises(ValueError, match="layer rows"):
        Traces.of(synthetic_run(2, 5).rows, 2)
