import json
import pickle
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
import pytest
from scipy.stats import norm
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

from reslens.storage.records import METRICS
from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.analysis.audit import audit
from reslens.tasks.analysis.feature_gain import compare
from reslens.tasks.stats.bootstrap import Bootstrap
from tests.analysis.edits import with_columns, wrong_of
from tests.report.runs import with_detections
from tests.stored import part
from tests.synthetic import synthetic_run

pytestmark = pytest.mark.usefixtures("fewest_draws")

FITTED = ["baseline", "trajectory", "control", "control+trajectory"]


@pytest.fixture(scope="module")
def run():
    return synthetic_run(800, 6, layer_signal=1.5, skipped=3)


@pytest.fixture(scope="module")
def analysis(run):
    return analyse(run)


def twice(probability):
    """Two draws of the folds that came out the same."""
    return np.array([probability, probability])


def plain_summary(analysis):
    return json.loads(json.dumps(analysis.summary.as_json(), allow_nan=False))


def test_the_headline_is_the_auc_of_the_stored_final_cross_entropy(run, analysis):
    summary, wrong = plain_summary(analysis), wrong_of(run)
    assert summary["auc"] == pytest.approx(
        roc_auc_score(wrong, run.rows.predictions["cross_entropy"])
    )
    assert summary["auc_low"] < norm.cdf(1.5 / 2**0.5) < summary["auc_high"]
    assert (summary["scored"], summary["skipped"], summary["n_wrong"]) == (800, 3, wrong.sum())
    assert summary["accuracy"] == pytest.approx(1 - wrong.mean())
    assert summary["auc_note"] is summary["interval_note"] is None


def test_metrics_has_one_row_for_each_signal_and_layer(analysis):
    assert analysis.metrics.schema == METRICS
    rows = analysis.metrics.to_pylist()
    keys = [(row["signal"], row["layer"]) for row in rows]
    assert len(keys) == len(set(keys))
    for signal in ("cross_entropy", "entropy", "kl_to_final"):
        assert [layer for name, layer in keys if name == signal] == list(range(7))
    assert all(row["auc_low"] <= row["auc"] <= row["auc_high"] for row in rows)
    assert [row["signal"] for row in rows if row["brier"]] == FITTED
    assert [row["signal"] for row in rows if row["ece"]] == FITTED


def test_informative_layers_are_a_gain(analysis):
    verdict = analysis.summary.layers
    assert verdict.outcome == "gain"
    assert 0 < verdict.gain_low < verdict.gain < verdict.gain_high
    auc = {name: analysis.metric(name).auc for name in FITTED}
    assert verdict.gain == auc["control+trajectory"] - auc["control"]
    assert analysis.summary.as_json()["baseline_gain"] == auc["trajectory"] - auc["baseline"]
    assert f"{verdict.gain:+.3f}" in verdict.text


def test_a_tie_and_a_loss_are_said_plainly(analysis):
    examples = analysis.examples
    bootstrap = Bootstrap(examples.wrong, examples.example_id)
    tie = compare(
        twice(examples.scores["baseline"]), twice(examples.scores["baseline"]), bootstrap, "layers"
    )
    assert (tie.gain_low, tie.gain_high) == (0, 0)
    assert tie.text.startswith("No evidence of a gain")
    loss = compare(
        twice(examples.scores["trajectory"]),
        twice(examples.scores["baseline"]),
        bootstrap,
        "layers",
    )
    assert loss.outcome == "loss"


def test_beating_a_control_that_is_below_chance_is_no_gain(analysis):
    examples = analysis.examples
    bootstrap = Bootstrap(examples.wrong, examples.example_id)
    verdict = compare(twice(-examples.scores["baseline"]), np.zeros((2, 800)), bootstrap, "layers")
    assert verdict.gain_low > 0.2
    assert verdict.outcome == "no_evidence"


def test_scores_hold_what_each_metric_was_computed_from(run, analysis):
    named = [row for row in analysis.metrics.to_pylist() if row["layer"] is None]
    assert {"sequence_cross_entropy", "step_angle", *FITTED} < {row["signal"] for row in named}
    for row in named:
        values = analysis.scores.filter(pc.field("signal") == row["signal"])["value"]
        assert roc_auc_score(wrong_of(run), values) == pytest.approx(row["auc"])


def test_curves_agree_with_independent_answers(run, analysis):
    wrong = wrong_of(run)
    expected = run.rows.layers["expected_cross_entropy"].to_numpy().reshape(800, 7)
    assert analysis.expected.wrong.median == pytest.approx(np.median(expected[wrong], axis=0))
    assert analysis.emitted.correct.count == (~wrong).sum()
    roc = analysis.roc["cross_entropy"]
    area = np.trapezoid(roc.true_positive_rate, roc.false_positive_rate)
    assert area == pytest.approx(analysis.summary.as_json()["auc"])
    assert analysis.risk_coverage["trajectory"].risk[-1] == pytest.approx(wrong.mean())
    observed, predicted = calibration_curve(
        wrong, analysis.examples.scores["trajectory"], n_bins=10
    )
    assert analysis.reliability["trajectory"].observed == pytest.approx(observed)
    assert analysis.reliability["trajectory"].predicted == pytest.approx(predicted)


def test_a_second_analysis_sent_through_pickle_is_the_same(run, analysis):
    again = pickle.loads(pickle.dumps(analyse(run)))
    assert again.metrics == analysis.metrics
    assert again.summary.as_json() == analysis.summary.as_json()


def test_an_auc_under_a_half_is_not_flipped():
    assert analyse(synthetic_run(35, 2, final_signal=-2)).summary.as_json()["auc"] < 0.25


def test_answers_of_many_tokens_are_scored_by_mean_and_maximum():
    run = synthetic_run(120, 3, max_tokens=5, final_signal=0.5)
    analysis = analyse(run)
    for column, layer in (("cross_entropy", 3), ("max_cross_entropy", None)):
        expected = roc_auc_score(wrong_of(run), run.rows.predictions[column])
        assert analysis.metric(column, layer).auc == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"n": 0, "skipped": 2}, "No example was scored"),
        ({"accuracy": 1.0}, "Every answer is correct"),
        ({"accuracy": 0.0}, "Every answer is wrong"),
        ({"n": 1, "unlabelled": 1, "max_tokens": 6}, "no expected answers"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_without_both_classes_the_auc_is_null_and_the_summary_says_why(options, note):
    analysis = analyse(synthetic_run(**options))
    summary = plain_summary(analysis)
    assert summary["auc"] is summary["gain"] is None
    assert note in summary["auc_note"]
    assert analysis.metrics["auc"].null_count == analysis.metrics.num_rows
    assert analysis.roc == {}


def test_an_answer_without_a_label_is_neither_wrong_nor_correct():
    run = synthetic_run(150, 2, unlabelled=50)
    analysis, rows = analyse(run), run.rows.predictions[:100]
    summary = plain_summary(analysis)
    wrong = ~rows["correct"].to_numpy()
    assert (summary["n_wrong"], summary["n_correct"]) == (wrong.sum(), (~wrong).sum())
    assert summary["auc"] == pytest.approx(roc_auc_score(wrong, rows["cross_entropy"]))
    assert summary["unlabelled"] == 50
    assert analysis.scores.filter(pc.field("signal") == "control").num_rows == 150
    alone = analyse(replace(run, rows=part(run, range(100)).rows)).summary.as_json()
    assert summary["control_auc"] == pytest.approx(alone["control_auc"])


def test_a_reply_without_tokens_counts_for_accuracy_and_for_no_signal():
    run = with_columns(synthetic_run(4, 1, samples=1), "predictions", correct=[1, 0, 1, 0])
    read, rows = pc.field("example_id") != 1, run.rows
    rows = replace(rows, tokens=rows.tokens.filter(read), layers=rows.layers.filter(read))
    analysis = analyse(replace(run, rows=rows))
    assert (analysis.summary.as_json()["accuracy"], analysis.metric("cocoa").n_wrong) == (0.5, 1)
    differs = 1 - rows.samples.filter(read)["agrees"].to_numpy()
    assert analysis.examples.scores["self_consistency"].tolist() == differs.tolist()


def test_a_run_without_labels_has_scores_and_no_verdict():
    analysis = analyse(synthetic_run(30, 2, unlabelled=30, states=(1,), samples=2))
    summary = plain_summary(analysis)
    assert summary["outcome"] == summary["probe_outcome"] == "unlabelled"
    assert summary["accuracy"] is None
    assert analysis.scores.filter(pc.field("signal") == "cocoa").num_rows == 30
    assert analysis.emitted.unlabelled.count == 30


def test_cost_counts_one_pass_and_what_a_signal_adds():
    run = synthetic_run(4, 1, samples=2, seed=1)
    run = with_columns(run, "samples", n_tokens=[1, 2, 3, 4, 5, 6, 7, 8])
    run = with_columns(
        run,
        "predictions",
        correct=[True, False, True, False],
        prompt_tokens=[3, 5, 7, 9],
        p_true=[0.1, 0.9, 0.2, None],
        p_true_tokens=[20, 20, 20, None],
    )
    metric = analyse(run).metric
    assert metric("cross_entropy", 0).cost == metric("sequence_cross_entropy").cost == 6 + 1
    assert metric("semantic_entropy").cost == 7 + 36 / 4
    asked = metric("p_true")  # of the three answers that have it
    assert (asked.cost, asked.auc, asked.n_wrong) == (5 + 1 + 20, 1, 1)


def test_a_detectors_cost_is_unknown_where_it_may_read_a_further_pass():
    def cost(**passes):
        run = synthetic_run(4, 1, seed=1, **passes)
        run = with_columns(
            run, "predictions", correct=[True, False, True, False], prompt_tokens=[3, 5, 7, 9]
        )
        detections = [(index, None, 0.1 * index, False) for index in range(4)]
        return analyse(with_detections(run, *detections)).metric("detector").cost

    assert (cost(), cost(samples=2)) == (6 + 1, None)


def test_one_group_has_an_auc_but_no_interval_and_no_verdict():
    summary = plain_summary(analyse(synthetic_run(groups=1)))
    assert summary["auc"] > 0.7
    assert summary["auc_low"] is summary["trajectory_auc"] is None
    assert "one group" in summary["interval_note"]
    assert summary["verdict"].startswith("Too few examples to say")


@pytest.mark.parametrize("n", [1, 2, 3, 5, 12])
@pytest.mark.filterwarnings("error")
def test_a_handful_of_examples_is_too_few_to_say(n):
    summary = plain_summary(analyse(synthetic_run(n, 1, seed=2)))
    assert summary["outcome"] == "too_few"
    assert summary["auc_note"] or summary["interval_note"]


def test_the_audit_counts_repeats_and_contradictions():
    run = with_columns(
        synthetic_run(7, 1),
        "predictions",
        prompt=["in the", "in the", "in the", "on", "on", "at", "by"],
        answers=[["red"], ["black"], ["red"], ["fire", "ice"], [" ice"], ["bay"], ["far"]],
        group_id=["a", "a", "a", "b", "c", "d", "d"],
    )
    assert analyse(run).summary.as_json()["audit"] == {
        "duplicate_prompts": 3,
        "conflicting_prompts": 1,
        "groups": 4,
        "largest_group": 3,
        "prompts_across_groups": 1,
    }
    apart = audit(with_columns(run, "predictions", context=list("aabcdef")).rows.predictions)
    assert (apart.duplicate_prompts, apart.prompts_across_groups) == (1, 0)
