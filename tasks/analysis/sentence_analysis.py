"""The statistics of a run's sentences: their scores, metrics, verdicts and probabilities."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from reslens.storage.records import SENTENCE_DETECTIONS, SentenceResults, StoredRun
from reslens.tasks.analysis.feature_gain import ATTENTION, LAYERS, STATES, lack_of_labels
from reslens.tasks.analysis.last_analysis import detector_signals, stored_scores
from reslens.tasks.analysis.metrics import PROBABILITIES, Assessor, scores_table
from reslens.tasks.analysis.results import SentenceAnalysis, Verdict
from reslens.tasks.analysis.run_verdicts import classifiers_to_fit, fit_classifiers, verdict_from
from reslens.tasks.classify.cross_validation import Probabilities
from reslens.tasks.classify.units import Units
from reslens.tasks.signals.signals import signals_of
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Floats
from reslens.tasks.stats.ranking import Ranking

FLAGGED_OVER = 0.5
_DRAWN = ("cross_entropy", "novel_words", "negative_context_gain", "non_entailment", *PROBABILITIES)


@dataclass(frozen=True)
class _SentenceJudgement:
    probabilities: Probabilities  # out of fold, the mean over the draws
    verdicts: dict[str, Verdict]
    best: str | None  # the classifier with the highest AUC


def analyse_sentences(
    run: StoredRun, answers: Units, draws: tuple[Probabilities, Probabilities] | None
) -> SentenceAnalysis:
    """`answers` have their sentences. Without `draws`, the stored classifiers' scores are kept."""
    sentences = answers.fitted.with_own_labels()
    traces = sentences.traces
    stored = stored_scores(run, traces)
    judgement = None if draws else _as_stored(run, answers, stored)
    if judgement is None:
        judgement = _judged_anew(answers, *(draws or fit_classifiers(answers)))
    scores = signals_of(traces) | judgement.probabilities

    detectors = detector_signals(run.summary)
    scores |= {name: stored[name] for name in ("detector", *detectors) if name in stored}
    classifier = "detector" if "detector" in stored else judgement.best
    detections = SENTENCE_DETECTIONS.empty_table()
    if classifier == "detector":
        detections = run.sentence_results.detections
    elif classifier:
        detections = _detections(traces, scores[classifier])

    roc = {}
    for name, score in scores.items():
        measured = sentences.labelled & ~np.isnan(score)
        wrong = sentences.wrong[measured]
        if name in _DRAWN and wrong.any() and not wrong.all():
            roc[name] = Ranking.of(wrong, score[measured]).roc()
    metrics = Assessor(sentences, detectors=detectors).table(scores)
    return SentenceAnalysis(
        results=SentenceResults(metrics, scores_table(traces, scores), detections),
        n_correct=int((sentences.labelled & ~sentences.wrong).sum()),
        n_wrong=int(sentences.wrong.sum()),
        classifier=classifier,
        verdicts=judgement.verdicts,
        roc=roc,
        best_classifier=judgement.best,
    )


def _judged_anew(
    answers: Units, of_answers: Probabilities, of_sentences: Probabilities
) -> _SentenceJudgement:
    sentences = answers.fitted.with_own_labels()
    verdicts = {}
    if sentences.labelled.any():
        is_stored = {
            ATTENTION: sentences.attention is not None,
            STATES: bool(sentences.states),
            LAYERS: sentences.traces.inner_layers,
        }
        for contrast in filter(is_stored.get, is_stored):
            verdicts[contrast.richer] = verdict_from(of_sentences, sentences, contrast)
    if lack_of_labels(sentences, "classifiers"):
        best = _with_highest_auc(of_answers, answers)
    else:
        best = _with_highest_auc(of_sentences, sentences)
    probabilities = {name: of_draws.mean(axis=0) for name, of_draws in of_sentences.items()}
    return _SentenceJudgement(probabilities, verdicts, best)


def _with_highest_auc(draws: Probabilities, units: Units) -> str | None:
    def auc(name: str) -> float:
        probability = draws[name].mean(axis=0)
        return Ranking.of(units.wrong[units.labelled], probability[units.labelled]).auc

    return max(draws, key=auc, default=None)


def _as_stored(
    run: StoredRun, answers: Units, scores: dict[str, Floats]
) -> _SentenceJudgement | None:
    """None if the run does not hold all of it."""
    summary, classifiers = run.summary.get("sentences"), classifiers_to_fit(answers)
    if not summary or not classifiers.keys() <= scores.keys():
        return None
    return _SentenceJudgement(
        probabilities={name: scores[name] for name in classifiers},
        verdicts={name: Verdict(**verdict) for name, verdict in summary["verdicts"].items()},
        best=summary["best_classifier"],
    )


def _detections(traces: Traces, probability: Floats) -> pa.Table:
    assert traces.sentences is not None
    keys = traces.sentences.select(["example_id", "sentence"]).columns
    columns = [*keys, probability, probability > FLAGGED_OVER]
    return pa.table(columns, schema=SENTENCE_DETECTIONS).drop_null()
