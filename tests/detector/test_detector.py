import json
import math
import subprocess
import sys
from dataclasses import replace

import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from reslens.core.errors import InputError
from reslens.storage.records import DETECTIONS, Rows
from reslens.storage.run_summary import RunSummary
from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.detector.applying import with_detections
from reslens.tasks.detector.detector import Detector, score_table
from reslens.tasks.detector.detector_file import MAX_BYTES
from reslens.tasks.detector.fit import calibrate
from reslens.tasks.report.aggregation import aggregate
from tests.analysis.edits import with_columns, wrong_of
from tests.synthetic import synthetic_run

pytestmark = pytest.mark.usefixtures("fewest_draws")

RUN = synthetic_run(600, 3, accuracy=0.6, final_signal=2.5, layer_signal=2)
INFO = RUN.info


@pytest.fixture(scope="module")
def detector():
    return calibrate(RUN, 0.2).detector


@pytest.fixture(scope="module")
def saved(detector, tmp_path_factory):
    path = tmp_path_factory.mktemp("detector") / "new folder" / "detector.json"
    detector.save(path)
    return path


def edited(saved, edit):
    document = json.loads(saved.read_text())
    edit(document)
    path = saved.with_name("edited.json")
    path.write_text(json.dumps(document))
    return path


def test_a_loaded_detector_flags_exactly_what_the_fitted_one_does(detector, saved):
    detections = Detector.load(str(saved)).score_answers(RUN.rows)
    assert detections == detector.score_answers(RUN.rows)
    assert detections.schema == DETECTIONS
    assert detections["position"].null_count == 600
    over = pc.greater(detections["error_probability"], detector.threshold)
    assert detections["flagged"] == over
    assert 0 < pc.sum(over).as_py() < 600


def test_the_file_means_what_the_docs_say(saved):
    def one_feature(document):
        document["intercept"] = -1
        for feature in document["features"]:
            chosen = feature["name"] == "final_cross_entropy"
            feature.update(weight=2 * chosen, low=0.5, high=1.5)

    detections = Detector.load(edited(saved, one_feature)).score_answers(RUN.rows)
    scores = RUN.rows.predictions["cross_entropy"].to_pylist()
    expected = [1 / (1 + math.exp(1 - 2 * min(max(score, 0.5), 1.5))) for score in scores]
    assert detections["error_probability"].to_pylist() == pytest.approx(expected)


def test_a_detector_names_its_own_features_in_any_order(saved):
    def silenced(document):
        document["features"][7]["weight"] = 0

    def without(document):
        del document["features"][7]
        document["features"].reverse()

    same = [
        Detector.load(edited(saved, edit)).score_answers(RUN.rows) for edit in (silenced, without)
    ]
    assert same[0]["error_probability"].to_numpy() == pytest.approx(
        same[1]["error_probability"].to_numpy()
    )


def test_a_run_that_lacks_one_of_its_features_is_refused(detector):
    with pytest.raises(InputError, match="reads step_angle, which this run did not store"):
        detector.score_answers(with_columns(RUN, "layers", step_angle=[None] * 2400).rows)


def test_no_rows_give_no_detections(detector):
    assert detector.score_answers(Rows()) == DETECTIONS.empty_table()


def test_one_model_under_two_names_is_accepted(detector):
    assert detector.check("another/name", INFO.model_revision, 3, INFO.settings) == []
    assert detector.check(INFO.model, "", 3, INFO.settings) == []


@pytest.mark.parametrize(
    "other", [(INFO.model, "f" * 40, 3), ("another/name", "", 3), (INFO.model, "", 4)]
)
def test_another_model_is_refused(detector, other):
    with pytest.raises(InputError, match="was made for 'synthetic/model'"):
        detector.check(*other, INFO.settings)


def test_another_lens_is_refused(detector):
    fitted = replace(detector, settings={**INFO.settings, "lens": "abc"})
    assert fitted.check(INFO.model, "", 3, INFO.settings | {"lens": "abc"}) == []
    for made, lens in ((detector, {"lens": "abc"}), (fitted, {}), (fitted, {"lens": "abd"})):
        with pytest.raises(InputError, match="same --lens"):
            made.check(INFO.model, "", 3, INFO.settings | lens)


def test_a_detector_with_probes_finds_what_only_the_states_show(tmp_path):
    options = {"final_signal": 0, "layer_signal": 0, "states": (1, 2), "state_signal": 2}
    fitted, new = (
        calibrate(synthetic_run(300, 3, **options)),
        synthetic_run(300, 3, seed=1, **options),
    )
    fitted.detector.save(tmp_path / "d.json")
    loaded = Detector.load(tmp_path / "d.json")
    detections = loaded.score_answers(new.rows)
    assert detections == fitted.detector.score_answers(new.rows)
    assert roc_auc_score(wrong_of(new), detections["error_probability"]) > 0.93  # at best 0.977
    assert loaded.check(INFO.model, "", 3, INFO.settings | {"probe": True}) == []
    with pytest.raises(InputError, match="add --probe"):
        loaded.check(INFO.model, "", 3, INFO.settings)
    for other in (RUN, synthetic_run(5, 3, states=(1, 2), width=8)):
        with pytest.raises(InputError, match="add --probe"):
            loaded.score_answers(other.rows)


@pytest.mark.parametrize(("final_signal", "held"), [(4, True), (0, False)])
def test_a_labelled_run_says_whether_the_promise_held(detector, final_signal, held):
    run = synthetic_run(60, 3, seed=1, final_signal=final_signal, unlabelled=25, accuracy=0.5)
    detections = detector.score_answers(run.rows)
    analysis = analyse(with_detections(run, detector))
    wrong = ~run.rows.predictions["correct"][:35].to_numpy()
    accepted, said = ~detections["flagged"].to_numpy()[:35], analysis.summary.as_json()["detector"]
    assert (said["share_accepted"], said["share_wrong"]) == (
        accepted.mean(),
        wrong[accepted].mean(),
    )
    assert said["promise_held"] is held
    assert said["message"].endswith("20% wrong held." if held else "did not hold.")
    auc = roc_auc_score(wrong, detections["error_probability"][:35])
    assert analysis.metric("detector").auc == said["auc"] == pytest.approx(auc)


def test_the_table_for_programs_agrees_with_a_runs_scores(detector):
    run = synthetic_run(9, 3, max_tokens=3, samples=2, unlabelled=9)
    table = score_table(run.info, run.rows, detector)
    scores = analyse(replace(run, detections=detector.score_answers(run.rows))).examples.scores
    assert table["error_probability"].to_pylist() == scores.pop("detector").tolist()
    for name in scores.keys() - {"token_commonness", *run.rows.predictions.column_names}:
        assert table[name].to_pylist() == scores[name].tolist()
    assert score_table(run.info, run.rows, None)["flagged"].null_count == 9


def test_a_run_keeps_what_may_mislead_in_its_detector(detector, monkeypatch):
    monkeypatch.setattr("reslens.tasks.report.report_files.run_report", lambda *_: {})

    def source(run, given=None):
        return aggregate(run, given).summary.detector_source

    run = synthetic_run(9, 3)
    own = replace(run, info=replace(run.info, run_id=detector.run_id))
    assert "these very answers" in (kept := source(own, detector)).caveats[0]
    assert source(replace(own, summary=RunSummary(detector_source=kept))) == kept
    other = replace(run.info, run_id="e" * 12, settings=run.info.settings | {"method": "given"})
    (caveat,) = source(replace(run, info=other), detector).caveats
    assert "the model's own answers and is used with method 'given'" in caveat


def test_differing_settings_give_one_warning_each(detector):
    changed = {**INFO.settings, "bos": False, "dtype": "bfloat16", "limit": 5, "temperature": 0.7}
    bos, dtype, shots, sampling = detector.check(INFO.model, "", 3, changed | {"shots": 2})
    assert "made with no --shots and is used with --shots 2" in shots
    assert "made with a start token and is used with --no-bos" in bos
    assert "bfloat16" in dtype
    assert "sampled" in sampling


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(format_version=5), "newer release"),
        (lambda d: d.pop("format"), "not a reslens detector"),
        (lambda d: d.pop("threshold"), "threshold"),
        (lambda d: d.update(threshold=1.5), "`threshold`: .* less than or equal to 1"),
        (lambda d: d.update(intercept=math.nan), "finite"),
        (lambda d: d.update(intercept=10**400), "`intercept`: .* a (finite|valid) number"),
        (lambda d: d.update(n_layers=10**12), "n_layers"),
        (lambda d: d.update(n_layers=2), "knows no feature 'cross_entropy@2'"),
        (lambda d: d["features"][3].update(name="new"), "knows no feature 'new'"),
        (lambda d: d["features"][0].update(weight="1"), "weight"),
        (lambda d: d["features"][0].update(low=1e9), "above"),
        (lambda d: d["token_counts"].update(the=1), "token_counts"),
    ],
)
def test_an_altered_file_is_refused_with_its_fault(saved, edit, message):
    with pytest.raises(InputError, match=message):
        Detector.load(edited(saved, edit))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not JSON"),
        (b'{"format": "resl', "not JSON"),
        (b"\x80\x04\x95", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[]", "not a reslens detector"),
        (b" " * (MAX_BYTES + 1), "too large"),
    ],
    ids=["empty", "cut off", "binary", "nested", "a list", "oversize"],
)
def test_a_broken_file_is_refused(tmp_path, content, message):
    (tmp_path / "d.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        Detector.load(tmp_path / "d.json")


def test_a_path_that_cannot_be_used_is_named(detector, tmp_path):
    for path in (tmp_path / "missing.json", tmp_path):
        with pytest.raises(InputError, match="cannot read"):
            Detector.load(path)


def test_saving_replaces_only_a_detector_or_an_empty_file(detector, saved, tmp_path):
    (tmp_path / "data.json").write_text('{"format": "mine"}')
    for path in (tmp_path, tmp_path / "data.json"):
        with pytest.raises(InputError, match="not a detector"):
            detector.save(path)
    assert (tmp_path / "data.json").read_text() == '{"format": "mine"}'
    for content in (b"", b'{"format": "reslens-detector", "format_version": 1}'):
        (tmp_path / "d.json").write_bytes(content)
        detector.save(tmp_path / "d.json")
        assert (tmp_path / "d.json").read_bytes() == saved.read_bytes()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a1", max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("a1", max_size=2), inner),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.data(), JSON)
def test_any_value_in_any_field_is_refused_or_gives_probabilities(saved, data, value):
    key = data.draw(st.sampled_from(sorted(json.loads(saved.read_text()))))
    try:
        loaded = Detector.load(edited(saved, lambda document: document.update({key: value})))
        # As before every use. A file may name fewer features than its depth has.
        loaded.check(loaded.model, loaded.model_revision, RUN.info.n_layers, loaded.settings)
    except InputError:
        return
    detections = replace(loaded, threshold=None).score_answers(RUN.rows)
    assert all(0 <= p <= 1 for p in detections["error_probability"].to_pylist())


def test_applying_a_detector_imports_neither_scikit_learn_nor_scipy():
    code = (
        "import sys, reslens.tasks.detector.detector; "
        "assert not {'sklearn', 'scipy', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
