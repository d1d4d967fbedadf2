"""No order, name or draw of the folds decides a verdict, and a stored one stays."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from reslens.storage.records import SCORES
from reslens.storage.run_summary import RunSummary
from reslens.storage.tables import EXAMPLE_TABLES
from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.analysis.feature_gain import compare
from reslens.tasks.analysis.last_analysis import with_user_scores
from reslens.tasks.classify.cross_validation import MAX_DRAWS, draws_for
from reslens.tasks.stats.bootstrap import Bootstrap
from tests.analysis.edits import with_columns, wrong_of
from tests.synthetic import synthetic_run

pytestmark = pytest.mark.usefixtures("fewest_draws")

N = 120
RUN = synthetic_run(N, 2, groups=40, final_signal=1, layer_signal=0.7, states=(1,))
WRONG = wrong_of(RUN)
VERDICT_KEYS = ("outcome", "verdict", "gain", "gain_low", "gain_high", "auc")


@pytest.fixture(scope="module")
def analysis():
    return analyse(RUN)


@pytest.fixture(scope="module")
def stored(analysis):
    return replace(RUN, scores=analysis.scores, summary=analysis.summary)


def shuffled(run, seed):
    """As if its file had the rows in another order, and other names for the groups."""
    rng = np.random.default_rng(seed)
    new_id, new_name = rng.permutation(N), rng.permutation(40)
    run = with_columns(run, "predictions", group_id=new_name[np.arange(N) % 40])
    for table in EXAMPLE_TABLES:
        old_id = getattr(run.rows, table)["example_id"].to_numpy()
        run = with_columns(run, table, example_id=new_id[old_id])
    return run


def scores_named(name, values):
    has_value = ~np.isnan(values)
    names = [name] * has_value.sum()
    return pa.table([np.flatnonzero(has_value), names, values[has_value]], schema=SCORES)


@pytest.mark.parametrize("seed", range(4))
def test_the_same_examples_in_another_order_get_the_same_verdicts(analysis, seed):
    summary, expected = analyse(shuffled(RUN, seed)).summary.as_json(), analysis.summary.as_json()
    assert (summary["auc_low"], summary["auc_high"]) == (expected["auc_low"], expected["auc_high"])
    for key in VERDICT_KEYS:
        assert summary[key] == pytest.approx(expected[key])
        assert summary[f"probe_{key}"] == pytest.approx(expected[f"probe_{key}"])


def test_small_runs_get_more_draws_and_large_ones_still_have_a_spread(analysis, monkeypatch):
    assert analysis.summary.as_json()["fold_draws"] == draws_for(N)
    monkeypatch.setattr("reslens.tasks.classify.cross_validation.MAX_DRAWS", MAX_DRAWS)
    assert draws_for(300) > draws_for(2_000) > draws_for(20_000) == draws_for(10**6) == 2


def test_draws_that_disagree_widen_the_interval_until_it_holds_zero():
    rng = np.random.default_rng(0)
    wrong = np.arange(2_000) % 2 == 0
    control = wrong + rng.normal(size=2_000)
    richer, noise = control + 0.3 * wrong, rng.normal(size=2_000)
    bootstrap = Bootstrap(wrong, np.arange(2_000))
    controls = np.array([control] * 2)
    agreeing = compare(controls, np.array([richer] * 2), bootstrap, "layers")
    split = compare(controls, richer + np.outer([1, -1], wrong + noise), bootstrap, "layers")
    assert split.gain == pytest.approx(agreeing.gain)
    assert (agreeing.outcome, split.outcome) == ("gain", "no_evidence")


def test_a_stored_run_keeps_its_verdicts_and_one_of_an_earlier_version_gets_todays(stored):
    then = stored.summary.as_json() | {"outcome": "loss", "verdict": "As it was said then."}
    again = analyse(replace(stored, summary=RunSummary.from_json(then)))
    assert again.summary.as_json() == then

    earlier = RunSummary.from_json(then | {"analysis_version": 2})
    anew = analyse(replace(stored, summary=earlier)).summary
    assert "fitted anew" in anew.analysis_notes[0]
    assert replace(anew, analysis_notes=()) == stored.summary


def test_a_summary_comes_back_from_its_json_as_it_was(analysis):
    stored = json.loads(json.dumps(analysis.summary.as_json(), allow_nan=False))
    assert RunSummary.from_json(stored) == analysis.summary


def test_a_run_that_has_gained_answers_is_analysed_anew(stored):
    summary = replace(stored.summary, n_wrong=stored.summary.n_wrong - 1, verdicts={})
    assert analyse(replace(stored, summary=summary)).summary == stored.summary


def test_a_users_score_has_all_that_ours_have_even_where_some_answers_lack_it(stored):
    values = np.where(np.arange(N) < 10, np.nan, WRONG + np.arange(N) / 1_000)
    run = with_user_scores(stored, scores_named("from a file", values))
    run = with_user_scores(run, scores_named("from the rows", values), one_pass=True)
    analysis = analyse(run)
    row, verdict = analysis.metric("from the rows"), analysis.summary.evaluated["from the rows"]
    assert (row.auc, row.auc_low, row.n_wrong) == (1, 1, WRONG[10:].sum())
    assert row.cost == pytest.approx(
        RUN.rows.predictions["prompt_tokens"][10:].to_numpy().mean() + 1
    )
    assert analysis.metric("from a file").cost is None
    assert analysis.roc["from a file"].true_positive_rate[-1] == 1
    assert analysis.risk_coverage["from a file"].risk[-1] == pytest.approx(WRONG[10:].mean())
    assert verdict.outcome == "gain"
    assert verdict.gain == pytest.approx(1 - stored.summary.control_auc, abs=0.05)
    assert "for 10 of 120 labelled answers" in verdict.verdict
    again = analyse(replace(run, scores=analysis.scores, summary=analysis.summary))
    assert (again.summary.as_json(), again.metrics) == (
        analysis.summary.as_json(),
        analysis.metrics,
    )


def test_a_users_score_is_kept_in_a_run_without_labels():
    run = synthetic_run(3, 1, unlabelled=3)
    analysis = analyse(with_user_scores(run, scores_named("mine", np.array([1, np.nan, 3]))))
    assert analysis.scores["signal"].to_pylist().count("mine") == 2
    assert analysis.summary.as_json()["evaluated"]["mine"]["outcome"] == "unlabelled"
