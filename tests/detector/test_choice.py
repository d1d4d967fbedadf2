"""Which classifier a detector is, what it asks of a run, and what it says of sentences."""

import json
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
import pytest
from sklearn.metrics import roc_auc_score

from reslens.core.errors import InputError
from reslens.storage.records import Rows
from reslens.tasks.classify.classifiers import CLASSIFIERS
from reslens.tasks.classify.training import train
from reslens.tasks.classify.units import Units
from reslens.tasks.detector.detector import Detector
from reslens.tasks.detector.fit import calibrate
from reslens.tasks.signals.traces import Traces
from tests.analysis.edits import with_columns, wrong_of
from tests.stored import part
from tests.synthetic import synthetic_run
from tests.synthetic_context import synthetic_context_run

pytestmark = pytest.mark.usefixtures("fewest_draws")

RUN = synthetic_context_run(120, states=(1,), state_signal=0, lens_layers="all")
NEW = synthetic_context_run(120, seed=1)


@pytest.fixture(scope="module")
def calibration():
    return calibrate(RUN, threshold=0.5)


@pytest.fixture(scope="module")
def detector(calibration, tmp_path_factory):
    path = tmp_path_factory.mktemp("detector") / "long.json"
    calibration.detector.save(path)
    return Detector.load(path)


def test_what_tells_is_chosen_and_what_only_costs_is_left_out(calibration, detector):
    summary = json.loads(json.dumps(calibration.summary(), allow_nan=False))
    assert summary["classifier"] == detector.classifier == "control+attention"
    assert list(summary["candidates"])[2:] == [
        "control+attention+trajectory",
        "control+attention+probe",
    ]
    assert summary["sentence_auc"] == pytest.approx(summary["candidates"]["control+attention"])
    assert "The classifier is the control with attention." in summary["message"]
    assert detector.needs_context and not detector.uses_probes
    options = {"revision": RUN.info.model_revision, "dtype": "float32", "lens_layers": "final"}
    assert detector.run_options() == options


def test_a_detector_gives_new_answers_what_the_fit_does():
    answers = Units.of_answers(Traces.of(RUN.rows, 2))
    half = answers.groups % 2 == 0
    fitted = calibrate(replace(RUN, rows=part(RUN, np.flatnonzero(half).tolist()).rows)).detector
    classifier = replace(CLASSIFIERS["control+attention"], tested=())
    classifier = replace(classifier, trusted=(*classifier.trusted, "attention"))
    trained = train(answers, {"a": classifier}, half, ~half, np.random.default_rng(0))["a"]
    found = fitted.detect(part(RUN, np.flatnonzero(~half).tolist()).rows)
    assert found.answers["error_probability"].to_numpy() == pytest.approx(
        trained.probability, abs=2e-3
    )
    # An answer's sentences keep their differences in log-odds, and the worst has the answer's.
    owners, expected = found.sentences["example_id"].to_numpy(), trained.sentences.log_odds.copy()
    for example_id, of_answer in zip(np.unique(owners), trained.log_odds, strict=True):
        expected[owners == example_id] += of_answer - expected[owners == example_id].max()
    assert found.sentences["error_probability"].to_numpy() == pytest.approx(
        1 / (1 + np.exp(-expected)), abs=2e-3
    )


def test_it_finds_the_wrong_sentences_of_new_answers(calibration, detector):
    found = detector.detect(NEW.rows)
    assert found == calibration.detector.detect(NEW.rows)
    wrong = ~NEW.rows.sentences["correct"].to_numpy()
    assert roc_auc_score(wrong, found.sentences["error_probability"]) > 0.85
    assert roc_auc_score(wrong_of(NEW), found.answers["error_probability"]) > 0.8


def test_an_answer_is_flagged_exactly_if_a_sentence_is(detector):
    found = detector.detect(NEW.rows)
    n_flagged = np.bincount(found.sentences["example_id"], found.sentences["flagged"].to_numpy())
    assert (n_flagged > 0).tolist() == found.answers["flagged"].to_pylist()
    assert 0 < pc.sum(found.answers["flagged"]).as_py() < 120
    assert replace(detector, threshold=None).detect(NEW.rows).sentences["flagged"].null_count


def test_an_answer_alone_gets_what_it_gets_among_others(detector):
    together, alone = detector.detect(NEW.rows), detector.detect(part(NEW, [7]).rows)
    for among, by_itself in zip(together, alone, strict=True):
        expected = among.filter(pc.field("example_id") == 7).to_pylist()
        assert by_itself.to_pylist() == [pytest.approx(row) for row in expected]
    assert [len(table) for table in detector.detect(Rows())] == [0, 0]


def test_what_lacks_attention_is_refused(detector):
    with pytest.raises(InputError, match="reads attention"):
        detector.detect(synthetic_context_run(4, heads=0).rows)


def test_without_a_context_it_scores_answers_whole_and_sentences_too():
    options = {"context": False, "labels": "answers"}
    run = synthetic_context_run(60, **options)
    detector = calibrate(run).detector
    assert not detector.needs_context and "pooled_sentences" not in detector.features
    assert len(detector.detect(run.rows).sentences) == len(run.rows.sentences)
    assert not len(detector.detect(synthetic_context_run(4, max_sentences=1, **options).rows)[1])


def test_it_names_its_entailment_model_by_revision():
    run = synthetic_context_run(80, entailment_signal=3, heads=0)
    named = {"entailment_model": "e" * 40, "entailment_from": "some/nli@v1"}
    settings = run.info.settings | named
    detector = calibrate(replace(run, info=replace(run.info, settings=settings))).detector
    assert detector.classifier == "control+entailment"
    assert detector.run_options()["entailment_model"] == f"some/nli@{'e' * 40}"
    assert detector.check(run.info.model, "", 2, settings) == []
    with pytest.raises(InputError, match="give --entailment-model some/nli@eee"):
        detector.check(run.info.model, "", 2, NEW.info.settings)


def test_it_reads_samples_and_p_true_only_on_request():
    run = synthetic_run(200, 2, final_signal=0, layer_signal=0, samples=10)
    run = with_columns(run, "predictions", p_true=np.ones(200))
    settings = run.info.settings | {"samples": 10, "p_true": True}
    run = replace(run, info=replace(run.info, settings=settings))
    plain, asked = calibrate(run), calibrate(run, requested=("samples", "p_true"))
    assert plain.detector.classifier == "control"
    assert "--with-samples would let it" in plain.summary()["message"]
    assert not {"samples", "p_true"} & plain.detector.run_options().keys()
    assert asked.detector.classifier == "control+samples"
    assert asked.detector.run_options()["samples"] == 10
    with pytest.raises(InputError, match="add --samples 10"):
        asked.detector.check(run.info.model, "", 2, synthetic_run(1, 2).info.settings)
    with pytest.raises(InputError, match="--with-samples needs"):
        calibrate(synthetic_run(60, 2), requested=["samples"])


def test_one_that_reads_the_layers_refuses_a_run_without_them():
    run = synthetic_run(200, 2, layer_signal=2)
    detector = calibrate(run).detector
    assert detector.classifier == "control+trajectory"
    assert "lens_layers" not in detector.run_options()
    with pytest.raises(InputError, match="leave out --lens-layers final"):
        detector.check(run.info.model, "", 2, run.info.settings | {"lens_layers": "final"})
