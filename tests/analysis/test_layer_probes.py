"""A probe on each layer alone, and a stored run's states as one array."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import reslens
from reslens.storage.records import column_of, matrix_of
from reslens.tasks.analysis import layer_probes
from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.analysis.results import LAYER_PROBE
from reslens.tasks.classify.units import Units
from reslens.tasks.report.figures.layer_figures import probe_by_layer
from reslens.tasks.report.pages.run_page import run_page
from reslens.tasks.report.signal_metrics import answer_metrics, auc_by_layer
from reslens.tasks.signals.traces import Traces
from tests.analysis.edits import wrong_of
from tests.report.runs import BLANK, with_info
from tests.stored import a_run, store
from tests.synthetic import synthetic_run

N, N_LAYERS, TELLING_LAYER = 200, 7, 4


def with_states(run, vectors):
    states = run.rows.states.set_column(2, "state", column_of(vectors.reshape(-1, 16)))
    return replace(run, rows=replace(run.rows, states=states))


@pytest.fixture(scope="module")
def run():
    """One layer tells of errors, and it is none of the usual three."""
    plain = synthetic_run(N, N_LAYERS, states=range(N_LAYERS + 1), state_signal=0)
    vectors = matrix_of(plain.rows.states["state"]).reshape(N, N_LAYERS + 1, -1).copy()
    vectors[:, TELLING_LAYER, 0] += 3 * wrong_of(plain)
    return with_states(plain, vectors)


@pytest.fixture(scope="module")
def analysis(run, fewest_draws):
    return analyse(run)


def test_the_probes_auc_is_high_at_the_layer_that_tells_and_at_no_other(run, analysis):
    curve = auc_by_layer(analysis.metrics, LAYER_PROBE)
    assert curve.layers.tolist() == list(range(N_LAYERS + 1))
    assert curve.auc[TELLING_LAYER] > 0.93  # the best possible is 0.983
    others = np.delete(curve.auc, TELLING_LAYER)  # out of fold, each has a deviation of 0.055
    assert others.max() < 0.62 and others.mean() == pytest.approx(0.5, abs=0.06)
    assert LAYER_PROBE not in answer_metrics(analysis.metrics, N_LAYERS)


def test_the_figure_holds_those_aucs_and_the_page_says_where_the_states_are_from(run, analysis):
    curve, final, control, _ = probe_by_layer(analysis, "prompt").axes[0].lines
    assert curve.get_ydata().tolist() == auc_by_layer(analysis.metrics, LAYER_PROBE).auc.tolist()
    summary = analysis.summary.as_json()
    assert (final.get_ydata()[0], control.get_ydata()[0]) == (
        summary["auc"],
        summary["control_auc"],
    )
    before = with_info(run, settings=run.info.settings | {"probe_at": "prompt"})
    page = run_page(before, analysis, BLANK | {"probe_by_layer.png": b""}).decode()
    assert page.count("last token, before any of the answer") == 2


def test_of_many_layers_the_classifiers_read_the_usual_three(run):
    units = Units.of(Traces.of(run.rows, N_LAYERS))
    assert list(units.probed_states) == [2, 5, 6]
    few = replace(units, states={layer: units.states[layer] for layer in (0, 1, 3, 7)})
    assert list(few.probed_states) == [0, 1, 3, 7]


def test_a_state_that_marks_only_its_group_tells_nothing():
    grouped = synthetic_run(600, 1, groups=100, group_effect=3, states=(1,))
    marks = np.random.default_rng(0).normal(size=(100, 16))
    units = Units.of(Traces.of(with_states(grouped, marks[np.arange(600) % 100]).rows, 1))
    assert roc_auc_score(units.wrong, layer_probes.out_of_fold_probes(units)[1]) < 0.6


def test_a_stored_run_is_not_fitted_again(run, analysis, monkeypatch):
    monkeypatch.setattr(layer_probes, "out_of_fold_probes", lambda _: pytest.fail("it was fitted"))
    stored = replace(run, scores=analysis.scores, summary=analysis.summary)
    assert analyse(stored).metrics == analysis.metrics


def test_a_stored_runs_states_are_an_array_with_labels_and_groups(tmp_path):
    run = a_run(6, states=(1, 3), groups=2, unlabelled=1, skipped=1)
    path = store(tmp_path / "r.duckdb", run).path
    found = reslens.states("a", db=path)
    expected = matrix_of(run.rows.states["state"]).reshape(6, 2, 16)
    assert found.array.dtype == np.float32 and np.array_equal(found.array, expected)
    assert found.layers == [1, 3]
    for name in ("example_id", "correct", "group_id"):
        assert getattr(found, name).tolist() == run.rows.predictions[name].to_pylist()
    store(path, a_run(3, "b" * 12))
    with pytest.raises(reslens.InputError, match="with --probe"):
        reslens.states("b", db=path)
