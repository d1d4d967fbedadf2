"""Several runs for one detector, and several detectors for one run."""

from dataclasses import replace

import pytest
from sklearn.metrics import roc_auc_score

from reslens.core.errors import InputError
from reslens.core.options import Options
from reslens.storage.run_settings import RunSettings
from reslens.tasks.detector.fit import calibrate
from reslens.tasks.report.aggregation import aggregate
from reslens.workflows.stored.regrade import regrade
from reslens.workflows.stored.reports import load_run, store_aggregate
from tests.analysis.edits import with_columns, wrong_of
from tests.stored import select, store
from tests.synthetic import synthetic_run
from tests.synthetic_context import synthetic_context_run

pytestmark = pytest.mark.usefixtures("fewest_draws")


def with_own_groups(run):
    names = [f"{run.info.run_id} {name}" for name in run.rows.predictions["group_id"].to_pylist()]
    return with_columns(run, "predictions", group_id=names)


def test_a_run_that_is_left_out_gets_the_auc_of_a_detector_of_the_others():
    first = with_own_groups(synthetic_context_run(80, run_id="first"))
    options = {"states": (1,), "state_signal": 0, "lens_layers": "all", "attention_signal": 2}
    second = with_own_groups(synthetic_context_run(80, seed=1, run_id="second", **options))
    calibration = calibrate([first, second])
    assert calibration.n_fitted == 160
    assert list(calibration.choice.aucs) == ["control", "control+attention"]  # which both stored
    found = calibrate(second).detector.detect(first.rows)
    wrong_sentences = ~first.rows.sentences["correct"].to_numpy()
    left_out = calibration.left_out[0]
    assert left_out.run_id == "first"
    assert (left_out.auc, left_out.sentence_auc) == pytest.approx(
        (
            roc_auc_score(wrong_of(first), found.answers["error_probability"]),
            roc_auc_score(wrong_sentences, found.sentences["error_probability"]),
        ),
        abs=2e-3,
    )
    assert "these very answers" in calibration.detector.caveats(second.info)[0]


def test_groups_that_runs_share_stay_together():
    """Only a group's own labels tell its answers' labels, and two runs hold the same answers."""
    run = synthetic_run(300, 12, groups=10, group_effect=3, final_signal=0, layer_signal=0)
    twin = replace(run, info=replace(run.info, run_id="twin"))
    shared, apart = calibrate([run, twin]), calibrate([run, with_own_groups(twin)])
    assert max(shared.metrics.auc, shared.left_out[0].auc) < 0.65
    assert min(apart.metrics.auc, apart.left_out[0].auc) > 0.8


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_revision": "f" * 40}, "revision ffff"),
        ({"settings": RunSettings.of({"lens": "a"})}, "fitted lens"),
    ],
)
def test_runs_that_one_detector_cannot_serve_are_refused(change, cause):
    run = synthetic_run(40, 2)
    with pytest.raises(InputError, match=cause):
        calibrate([run, replace(run, info=replace(run.info, **change))])
    with pytest.raises(InputError, match="has no contexts"):
        calibrate([run, synthetic_context_run(4)])


def test_a_run_keeps_each_detectors_scores_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "reslens.tasks.report.report_files.run_report", lambda *_: {"report.html": b""}
    )
    one = replace(calibrate(synthetic_context_run(40, seed=1), threshold=0.5).detector, name="d")
    other = replace(calibrate(synthetic_context_run(40, seed=2)).detector, name="d")
    run = synthetic_context_run(12, run_id="a" * 12)
    database = store(tmp_path / "r.duckdb", run)

    def apply(detector):
        aggregated = aggregate(load_run(database, run.info.run_id), detector)
        return store_aggregate(database, run.info.run_id, aggregated)

    def stored(view, signal, run_id=run.info.run_id):
        query = f"SELECT value FROM {view} WHERE signal = '{signal}' AND run_id = '{run_id}'"
        keys = "example_id, sentence" if view == "sentence_scores" else "example_id"
        return [value for (value,) in select(database.path, f"{query} ORDER BY {keys}")]

    def assert_kept(run_id):
        for signal, detector in {"detector:d": one, "detector:d-2": other, "detector": one}.items():
            for view, found in zip(
                ("scores", "sentence_scores"), detector.detect(run.rows), strict=True
            ):
                assert stored(view, signal, run_id) == found["error_probability"].to_pylist()

    assert list(apply(one)["detectors"]) == ["d"]
    assert not stored("scores", "detector:d")
    apply(other)
    summary = apply(one)
    assert list(summary["detectors"]) == ["d-2", "d"] and not summary["evaluated"]
    assert_kept(run.info.run_id)
    flags = select(database.path, "SELECT flagged FROM sentences ORDER BY example_id, sentence")
    assert [flag for (flag,) in flags] == one.detect(run.rows).sentences["flagged"].to_pylist()
    briers = "SELECT count(brier) FROM metrics WHERE signal LIKE 'detector%'"
    assert select(database.path, briers) == [(3,)]
    labels = {"example_id": list(range(12)), "label": [True, False] * 6}
    assert_kept(regrade(database, run.info.run_id, Options(), labels).run_id)
