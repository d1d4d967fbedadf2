import json
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
import pytest
from scipy.optimize import approx_fprime
from sklearn.metrics import roc_auc_score

from reslens.core.options import Options
from reslens.storage.records import SENTENCES, Rows
from reslens.storage.run_summary import RunSummary
from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.analysis.last_analysis import with_user_scores
from reslens.tasks.classify.classifiers import CLASSIFIERS
from reslens.tasks.classify.cross_validation import out_of_fold_with_sentences
from reslens.tasks.classify.units import Units
from reslens.tasks.report.summary_text import run_lines
from reslens.tasks.signals.signals import signals_of
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.linear import pooled
from reslens.tasks.stats.logistic import fit_logistic
from reslens.workflows.stored.regrade import regrade
from tests.analysis.edits import with_columns, wrong_of
from tests.stored import select, store
from tests.synthetic import synthetic_run
from tests.synthetic_context import synthetic_context_run

pytestmark = pytest.mark.usefixtures("fewest_draws")

RUN = synthetic_context_run(160)
WRONG = ~RUN.rows.sentences["correct"].to_numpy()


@pytest.fixture(scope="module")
def analysis():
    return analyse(RUN)


def values_of(table, signal):
    return table.filter(pc.field("signal") == signal)["value"].to_numpy()


def as_stored(run, analysis):
    summary = RunSummary.from_json(json.loads(json.dumps(analysis.summary.as_json())))
    results = analysis.sentences.results
    return replace(run, scores=analysis.scores, summary=summary, sentence_results=results)


def with_sentence_labels(run, wrong):
    answer = run.rows.sentences["example_id"].to_numpy()
    run = with_columns(run, "sentences", correct=~wrong)
    return with_columns(run, "predictions", correct=np.bincount(answer, wrong) == 0)


def test_telling_attention_is_a_gain_by_sentence_and_by_answer(analysis):
    sentences = analysis.sentences
    assert (sentences.summary.n_correct, sentences.summary.n_wrong) == ((~WRONG).sum(), WRONG.sum())
    assert list(sentences.summary.verdicts) == ["control+attention"]
    verdict = sentences.summary.verdicts["control+attention"]
    assert verdict.outcome == analysis.summary.attention.outcome == "gain"
    assert "wrong sentences" in verdict.text and "word overlap" in verdict.text
    assert verdict.auc_with == sentences.metric("control+attention").auc
    lines = run_lines(analysis.summary)
    assert f"{WRONG.sum()} of {len(WRONG)} are wrong" in lines["sentences"]
    assert "wrong answers" in lines["attention"]


def test_each_metric_is_that_of_the_stored_scores(analysis):
    results = analysis.sentences.results
    rows = results.metrics.to_pylist()
    assert {"novel_words", "negative_context_gain", "control"} < {row["signal"] for row in rows}
    for row in rows:
        auc = roc_auc_score(WRONG, values_of(results.scores, row["signal"]))
        assert row["auc"] == pytest.approx(auc)
    probability = results.detections["error_probability"].to_numpy()
    assert probability.tolist() == values_of(results.scores, "control+attention").tolist()
    assert results.detections["flagged"].to_pylist() == (probability > 0.5).tolist()


def test_both_kinds_of_probability_are_calibrated(analysis):
    by_answer = analysis.examples.scores["control+attention"]
    assert by_answer.mean() == pytest.approx(wrong_of(RUN).mean(), abs=0.03)
    assert analysis.sentences.metric("control+attention").ece < 0.05


def test_the_signals_of_a_context_match_a_case_worked_out_on_paper():
    run = synthetic_context_run(1, seed=1, max_sentences=2, entailment_signal=0)
    run = with_columns(
        run, "predictions", context=["Cats purr loudly."], prompt=["Do dogs bark?"],
        emitted=["Cats bark. Owls purr at night."],
    )  # fmt: skip
    texts = ["Cats bark.", "Owls purr at night."]
    run = with_columns(run, "sentences", text=texts, non_entailment=[0.25, 0.75])
    run = with_columns(
        run, "tokens", cross_entropy=[1.0] * 12, cross_entropy_without_context=[4.0] * 6 + [0] * 6
    )
    answers = Traces.of_run(run.info, run.rows)
    by_sentence, by_answer = signals_of(answers.sentence_by_sentence()), signals_of(answers)
    expected = {
        "novel_words": ([0, 3 / 4], [3 / 6]),
        "negative_context_gain": ([-3, 1], [-1]),
        "non_entailment": ([0.25, 0.75], [0.75]),
    }
    for name, values in expected.items():
        assert (by_sentence[name].tolist(), by_answer[name].tolist()) == values
    assert "sequence_cross_entropy" in by_answer.keys() - by_sentence.keys()


def test_pooling_is_the_chance_that_any_sentence_is_wrong():
    probability = np.array([0.5, 0.2, 0.1])
    feature = pooled(np.log(probability / (1 - probability)), np.array([0, 0, 1]), 2)
    assert 1 - np.exp(-np.exp(feature)) == pytest.approx([1 - 0.5 * 0.8, 0.1])


def test_labels_that_depend_only_on_word_overlap_give_no_gain():
    """Attention knows the overlap too, as a real model's does."""
    for seed in range(2):
        run = synthetic_context_run(160, seed=seed, word_signal=4, attention_signal=3)
        novel = signals_of(Traces.of_run(run.info, run.rows).sentence_by_sentence())["novel_words"]
        noise = np.random.default_rng(seed).logistic(size=len(novel))
        analysis = analyse(with_sentence_labels(run, 12 * (novel - 0.45) > noise))
        assert analysis.sentences.metric("control").auc > 0.9
        assert analysis.sentences.summary.verdicts["control+attention"].outcome != "gain"
        assert analysis.summary.attention.outcome != "gain"


def test_entailment_joins_the_control():
    run = synthetic_context_run(word_signal=0, context_signal=0, entailment_signal=3, heads=0)
    analysis = analyse(run)
    assert analysis.sentences.metric("control").auc > 0.93  # at best 0.983
    assert analysis.summary.attention is None and not analysis.sentences.summary.verdicts
    assert analysis.metric("non_entailment").cost is None


def test_a_sources_own_labels_reach_neither_its_sentences_nor_its_answers():
    units = Units.of_answers(Traces.of_run(RUN.info, RUN.rows))

    def draw(changed):
        classifiers, rng = {"a": CLASSIFIERS["control+attention"]}, np.random.default_rng(0)
        return out_of_fold_with_sentences(changed, classifiers, units.labelled, rng)

    source = units.groups == units.groups[0]
    in_source = source[units.sentences.traces.answer_of_unit]
    # Swapping the answers' labels within the source leaves its counts, and so the folds.
    swapped = units.wrong.copy()
    swapped[source] = np.roll(units.wrong[source], 1)
    assert (swapped != units.wrong).any()
    sentences = replace(units.sentences, wrong=units.sentences.wrong ^ in_source)
    before, after = draw(units), draw(replace(units, wrong=swapped, sentences=sentences))
    for level, own in enumerate([source, in_source]):
        assert after[level]["a"][own] == pytest.approx(before[level]["a"][own])
        assert after[level]["a"][~own] != pytest.approx(before[level]["a"][~own])


def test_labels_of_whole_answers_teach_which_sentence_is_wrong():
    sentences = analyse(synthetic_context_run(160, labels="answers")).sentences
    probability = sentences.results.detections["error_probability"].to_numpy()
    assert roc_auc_score(WRONG, probability) > 0.8
    # Over half of the sentences are in wrong answers, and the fit does not blame them all.
    assert probability.mean() == pytest.approx(WRONG.mean(), abs=0.04)
    assert not sentences.summary.verdicts and not len(sentences.results.metrics)


def test_a_fit_to_bags_is_the_peak_of_the_noisy_or_posterior():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 2))
    features = (features - features.mean(axis=0)) / features.std(axis=0)
    wrong = (features[:, 0] + rng.logistic(size=300) > 2).reshape(100, 3).any(axis=1)
    fit = fit_logistic(features, np.repeat(wrong, 3), np.ones(2), np.arange(300) // 3)

    def log_posterior(point):
        none_wrong = (1 / (1 + np.exp(features @ point[:2] + point[2]))).reshape(100, 3).prod(1)
        return np.log(np.where(wrong, 1 - none_wrong, none_wrong)).sum() - point[:2] @ point[:2] / 2

    slopes = approx_fprime(np.append(fit.weights, fit.intercept), log_posterior)
    assert slopes == pytest.approx([0, 0, 0], abs=0.05)


def test_without_a_context_a_probe_marks_sentences_and_answers_keep_their_numbers():
    options = {"context": False, "states": (1,), "state_signal": 3, "lens_layers": "all"}
    run = synthetic_context_run(160, labels="answers", **options)
    analysis = analyse(run)
    assert analysis.sentences.summary.classifier == "control+probe"
    detections = analysis.sentences.results.detections
    keys = ["example_id", "sentence"]
    assert detections.select(keys) == run.rows.sentences.select(keys)
    is_stored = np.isin(RUN.rows.sentences["example_id"], detections["example_id"])
    assert roc_auc_score(WRONG[is_stored], detections["error_probability"]) > 0.85
    whole = analyse(replace(run, rows=replace(run.rows, sentences=SENTENCES.empty_table())))
    assert (whole.metrics, whole.scores) == (analysis.metrics, analysis.scores)


def test_without_labels_sentences_have_signals_and_no_probability():
    sentences = analyse(synthetic_context_run(10, labels=None)).sentences
    assert sentences.summary.classifier is None and not len(sentences.results.detections)
    assert "novel_words" in sentences.results.scores["signal"].to_pylist()


def test_a_sentence_without_a_token_has_no_score():
    run = synthetic_context_run(1, seed=1, max_sentences=2)
    run = with_columns(run, "sentences", first_position=[0, 0], n_tokens=[0, 12])
    assert set(analyse(run).sentences.results.scores["sentence"].to_pylist()) == {1}


def test_a_stored_analysis_is_kept_and_nothing_is_fitted_again(analysis, monkeypatch):
    monkeypatch.delattr("reslens.tasks.classify.cross_validation.train")
    again = analyse(as_stored(RUN, analysis))
    assert again.summary.as_json() == analysis.summary.as_json()
    assert again.sentences.results == analysis.sentences.results


def test_a_users_score_of_whole_answers_is_judged_against_the_pooled_control(analysis):
    oracle = analysis.scores.filter(pc.field("signal") == "entropy")
    oracle = oracle.set_column(1, "signal", [["mine"] * 160])
    oracle = oracle.set_column(2, "value", [wrong_of(RUN).astype(float)])
    verdict = analyse(with_user_scores(as_stored(RUN, analysis), oracle)).summary.evaluated["mine"]
    assert verdict.outcome == "gain"
    assert f"{analysis.summary.control_auc:.3f} with the control alone" in verdict.verdict


def test_with_the_final_layer_alone_its_numbers_stay_and_the_others_go():
    run = synthetic_run(120, 3, max_tokens=3)
    final = run.rows.layers.filter(pc.field("layer") == 3)
    full, part = analyse(run), analyse(replace(run, rows=replace(run.rows, layers=final)))
    rows = part.metrics.to_pylist()
    assert all(row in full.metrics.to_pylist() for row in rows)
    assert {(row["signal"], row["layer"]) for row in rows if row["layer"] is not None} == {
        ("cross_entropy", 3),
        ("entropy", 3),
    }
    signals = {row["signal"] for row in rows}
    assert "control" in signals and not {"trajectory", "settling_depth"} & signals
    assert part.summary.layers.outcome == "no_layers"
    assert part.emitted.wrong.median[3] == full.emitted.wrong.median[3]
    assert part.summary.as_json()["control_auc"] == full.summary.as_json()["control_auc"]


def test_regrading_keeps_the_sentence_labels_of_unchanged_answers_alone(tmp_path):
    run = synthetic_context_run(12, run_id="a" * 12)
    database = store(tmp_path / "r.duckdb", run)
    labels = {
        "example_id": list(range(12)),
        "label": (wrong_of(run) ^ (np.arange(12) >= 4)).tolist(),
    }
    graded = regrade(database, run.info.run_id, Options(), labels)
    kept = f"""SELECT example_id >= 4, count(sentences.correct) = count(*), count(spans) > 0
               FROM sentences JOIN predictions USING (run_id, example_id)
               WHERE run_id = '{graded.run_id}' GROUP BY 1 ORDER BY 1"""
    assert select(database.path, kept) == [(False, False, False), (True, True, True)]
    counts = graded.summary["sentences"]
    n_kept = (run.rows.sentences["example_id"].to_numpy() >= 4).sum()
    assert counts["n_correct"] + counts["n_wrong"] == n_kept


def test_no_rows_have_no_sentences():
    assert analyse(replace(RUN, rows=Rows())).sentences is None
