import json
from dataclasses import replace

import numpy as np
import pytest

from reslens.core.errors import InputError
from reslens.core.options import Options
from reslens.tasks.analysis.analyse import promise_kept
from reslens.tasks.detector.fit import calibrate
from reslens.workflows.stored.calibrate import calibrate_run
from reslens.workflows.stored.regrade import regrade
from tests.analysis.edits import wrong_of
from tests.stored import a_run, store
from tests.synthetic import synthetic_run

pytestmark = pytest.mark.usefixtures("fewest_draws")


def summary_of(run, max_error):
    return json.loads(json.dumps(calibrate(run, max_error).summary(), allow_nan=False))


def test_the_promise_and_the_probabilities_hold_on_new_answers():
    new = synthetic_run(20_000, 3, seed=99, accuracy=0.6, groups=5_000)
    wrong = wrong_of(new)
    for seed in range(2):
        calibration = calibrate(synthetic_run(3_000, 3, seed=seed, accuracy=0.6, groups=1_500), 0.1)
        detections = calibration.detector.score_answers(new.rows)
        accepted = ~detections["flagged"].to_numpy()
        assert wrong[accepted].mean() <= 0.1
        summary = calibration.summary()
        assert summary["share_accepted"] == pytest.approx(accepted.mean(), abs=0.04)
        assert "at most 10% of accepted answers are wrong, each group" in summary["message"]
        assert summary["n_fitted"] + summary["held_out"]["answers"] == 3_000
        probability = detections["error_probability"].to_numpy()
        assert np.mean(probability) == pytest.approx(wrong.mean(), abs=0.03)


def test_the_recall_holds_on_new_answers_and_a_run_says_so():
    calibration = calibrate(synthetic_run(800, 2), recall=0.8)
    detector, new = calibration.detector, synthetic_run(4_000, 2, seed=9)
    flagged = detector.score_answers(new.rows)["flagged"].to_numpy()
    assert 0.8 <= flagged[wrong_of(new)].mean() < 0.92
    assert "at least 80% of wrong answers are flagged" in calibration.summary()["message"]
    promise = promise_kept(wrong_of(new), flagged.astype(float), None, None, detector.recall)
    assert promise.promise_held and promise.share_caught == flagged[wrong_of(new)].mean()


def test_too_few_wrong_answers_support_no_recall():
    calibration = calibrate(synthetic_run(60, 2), recall=0.95)
    assert calibration.detector.threshold is calibration.detector.recall is None
    assert "at least 59 held-out groups with a wrong answer" in calibration.summary()["message"]


def test_a_threshold_is_taken_as_given_and_promises_nothing():
    calibration = calibrate(synthetic_run(60, 2), threshold=0.3)
    assert (calibration.detector.threshold, calibration.n_fitted) == (0.3, 60)
    assert calibration.summary()["message"].endswith("over 0.3, which carries no promise.")


@pytest.mark.parametrize(
    ("goal", "cause"),
    [
        ({"recall": 1}, "--recall is a share"),
        ({"recall": float("nan")}, "--recall is a share"),
        ({"threshold": 50}, "--threshold is a probability"),
        ({"recall": 0.9, "max_error": 0.1}, "give one"),
    ],
)
def test_a_goal_that_means_nothing_is_refused(goal, cause):
    with pytest.raises(InputError, match=cause):
        calibrate(synthetic_run(60, 2), **goal)


def test_without_max_error_all_answers_are_fitted_and_none_is_flagged():
    run = synthetic_run(150, 3)
    calibration = calibrate(run, None)
    assert calibration.summary()["n_fitted"] == 150
    assert calibration.detector.threshold is None
    assert calibration.detector.score_answers(run.rows)["flagged"].null_count == 150


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"final_signal": 0, "layer_signal": 0}, "no threshold passed the test on 200 held-out"),
        ({"groups": 20, "final_signal": 4}, "at least 29 held-out groups, and there are 10"),
        ({"groups": 1}, "at least 29 held-out groups, and there are 0"),
    ],
)
def test_data_that_cannot_support_the_promise_gets_probabilities_alone(options, cause):
    summary = summary_of(synthetic_run(400, 2, **options), 0.1)
    assert "cannot support the promise" in summary["message"]
    assert cause in summary["message"]
    assert summary["threshold"] is summary["share_accepted"] is None
    assert summary["n_fitted"] == 400
    is_noise = options.get("final_signal") == 0
    assert ("no better than chance" in summary["message"]) is is_noise
    assert ("raise --max-error" in summary["message"]) is not is_noise


def test_a_detector_of_graded_answers_knows_them_in_their_first_run(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "reslens.tasks.report.report_files.run_report", lambda *_: {"report.html": b""}
    )
    first = a_run(30)
    database, run_id = store(tmp_path / "r.duckdb", first), first.info.run_id
    for shift in range(2):
        labels = {"example_id": list(range(30)), "label": [(i + shift) % 2 for i in range(30)]}
        run_id = regrade(database, run_id, Options(), labels).run_id
        detector = calibrate_run(database, run_id, None, None).detector
        assert detector.caveats(first.info) == [
            "the detector was fitted to these very answers, which flatters it"
        ]
    assert detector.caveats(replace(first.info, run_id="b" * 12)) == []
    given = replace(first.info, run_id="b" * 12, settings=first.info.settings | {"method": "given"})
    (caveat,) = detector.caveats(given)
    assert "is used with method 'given'" in caveat


@pytest.mark.parametrize("max_error", [0, 1, 10, -0.1, float("nan"), 1e-320])
def test_max_error_must_be_a_share(max_error):
    with pytest.raises(InputError, match="between 0 and 1"):
        calibrate(synthetic_run(100, 2), max_error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "0 correct and 0 wrong"),
        ({"accuracy": 1.0}, "200 correct and 0 wrong"),
        ({"n": 1, "kind": "generate"}, "generated text"),
    ],
)
def test_a_run_with_nothing_to_learn_from_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        calibrate(synthetic_run(**options), None)
