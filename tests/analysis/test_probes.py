from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from sklearn.linear_model import Ridge
from sklearn.preprocessing import scale

from reslens.storage.records import EMBEDDINGS, column_of, matrix_of
from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.classify.probes import PENALTY, InnerFolds, mean_embeddings
from reslens.tasks.signals.traces import Traces
from tests.analysis.edits import with_columns, wrong_of
from tests.synthetic import synthetic_run

NOISE = {"final_signal": 0, "layer_signal": 0, "states": (1, 2), "state_signal": 0}


@pytest.mark.parametrize("width", [10, 200])
def test_a_probe_is_scikit_learns_ridge_on_the_other_inner_folds(width):
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(60, width)) * rng.uniform(1, 9, width) + 5).astype(np.float16)
    wrong, fold = rng.random(60) < 0.4, np.arange(60) % 3
    _, feature = InnerFolds.of(np.arange(60), wrong, fold).probe(vectors)
    inputs, others = scale(vectors.astype(float)), fold != 1
    ridge = Ridge(PENALTY, fit_intercept=False)
    ridge.fit(inputs[others], wrong[others] - wrong[others].mean())
    assert feature[~others] == pytest.approx(ridge.predict(inputs[~others]), abs=1e-5)


def test_an_answers_embedding_is_the_mean_over_its_tokens():
    run = synthetic_run(12, 1, max_tokens=4, width=600)
    stored, tokens = run.rows.embeddings, run.rows.tokens
    of = dict(zip(stored["token_id"].to_pylist(), matrix_of(stored["embedding"]), strict=True))
    each = np.array([of[token] for token in tokens["token_id"].to_pylist()], float)
    expected = [each[tokens["example_id"].to_numpy() == at].mean(axis=0) for at in range(12)]
    assert mean_embeddings(Traces.of(run.rows, 1)) == pytest.approx(np.array(expected), abs=2e-3)


def test_what_only_the_states_show_is_a_gain_for_the_probe_alone():
    run = synthetic_run(300, 3, **NOISE | {"state_signal": 1.5})
    states = matrix_of(run.rows.states["state"]).copy()
    states[0, 5] = np.inf  # beyond half precision
    table = run.rows.states.set_column(2, "state", column_of(states))
    summary = analyse(replace(run, rows=replace(run.rows, states=table))).summary.as_json()
    assert (summary["outcome"], summary["probe_outcome"]) == ("no_evidence", "gain")
    assert 0.87 < summary["probe_auc"] < 0.96  # the best possible is 0.933


@pytest.mark.parametrize("seed", range(4))
def test_labels_drawn_by_a_coin_give_no_gain(seed):
    summary = analyse(synthetic_run(200, 3, seed=seed, width=300, **NOISE)).summary.as_json()
    assert "gain" not in (summary["outcome"], summary["probe_outcome"])
    assert summary["probe_auc"] < 0.62


@pytest.mark.parametrize(("width", "n_tokens"), [(8, 40), (128, 40), (128, 400)])
def test_labels_that_depend_only_on_the_token_give_no_gain(width, n_tokens):
    """The layers and the states tell which token was emitted, as a real model's do.

    Of 400 tokens many occur once. The control cannot learn those, and the states give them away.
    """
    rng = np.random.default_rng(0)
    token, wrong = rng.integers(n_tokens, size=400), rng.random(n_tokens) < 0.5
    run = synthetic_run(400, 3, width=width, **NOISE)
    entropy = np.exp(rng.normal(size=(n_tokens, 4)) + wrong[:, None] * [2, 2, 2, 0])[token]
    run = with_columns(run, "layers", entropy=entropy.ravel())
    run = with_columns(run, "tokens", token_id=token)
    run = with_columns(run, "predictions", correct=~wrong[token])
    embeddings, states = rng.normal(size=(n_tokens, width)), rng.normal(size=(n_tokens, 2, width))
    states[wrong, :, 0] += 2
    rows = replace(
        run.rows,
        embeddings=pa.table([np.arange(n_tokens), column_of(embeddings)], schema=EMBEDDINGS),
        states=run.rows.states.set_column(2, "state", column_of(states[token].reshape(800, -1))),
    )
    summary = analyse(replace(run, rows=rows)).summary.as_json()
    assert summary["baseline_gain_low"] > 0.1
    assert (summary["control_auc"] > 0.99) is (n_tokens == 40)
    assert ("on the emitted tokens alone" in summary["probe_verdict"]) is (n_tokens == 400)
    assert "gain" not in (summary["outcome"], summary["probe_outcome"])


def test_the_layers_get_no_credit_for_a_given_answers_rank_in_the_final_one():
    run = synthetic_run(150, 3, **NOISE)
    run = with_columns(run, "layers", rank=np.repeat(1 + 4 * wrong_of(run), 4))
    summary = analyse(run).summary.as_json()
    assert summary["baseline_gain_low"] > 0.2
    assert (summary["control_auc"], summary["outcome"]) == (1, "no_evidence")


def test_a_run_without_embeddings_claims_no_gain_and_says_how_to_add_them():
    run = synthetic_run(150, 3, layer_signal=3)
    whole = analyse(run)
    for kept in (0, 3):
        lacking = analyse(
            replace(run, rows=replace(run.rows, embeddings=run.rows.embeddings[:kept]))
        )
        summary = lacking.summary.as_json()
        assert (summary["outcome"], summary["gain"]) == ("no_control", None)
        assert "Run its command again" in summary["verdict"]
        assert "control" not in lacking.metrics["signal"].to_pylist()
        assert lacking.metric("trajectory") == whole.metric("trajectory")
