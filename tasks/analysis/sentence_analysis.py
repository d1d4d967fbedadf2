"""The statistics of a run's sentences: their scores, metrics, verdicts and probabilities."""

import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import SENTENCE_DETECTIONS, SentenceResults, StoredRun
from reslens.storage.run_summary import SentenceSummary
from reslens.tasks.analysis.last_analysis import detector_scores
from reslens.tasks.analysis.metrics import PROBABILITIES, Assessor, scores_table
from reslens.tasks.analysis.results import MetricsRow, SentenceAnalysis
from reslens.tasks.analysis.run_verdicts import Judgement
from reslens.tasks.classify.units import Units
from reslens.tasks.signals.signals import signals_of
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Floats

FLAGGED_OVER = 0.5
_DRAWN = ("cross_entropy", "novel_words", "negative_context_gain", "non_entailment", *PROBABILITIES)


def analyse_sentences(
    run: StoredRun, answers: Units, judgement: Judgement | None
) -> SentenceAnalysis | None:
    """None for a run without sentences, which have no `judgement`."""
    if judgement is None:
        return None
    sentences = answers.through_sentences().fitted.with_own_labels()
    traces = sentences.traces
    scores = signals_of(traces) | judgement.probabilities | detector_scores(run, traces)
    classifier = "detector" if "detector" in scores else judgement.best
    detections = SENTENCE_DETECTIONS.empty_table()
    if classifier == "detector":
        detections = run.sentence_results.detections
    elif classifier:
        detections = _detections(traces, scores[classifier])

    assessor = Assessor(sentences, run.summary)
    metrics = assessor.table(scores)
    row = MetricsRow.find(metrics, classifier or "cross_entropy")
    summary = SentenceSummary(
        n_correct=int((sentences.labelled & ~sentences.wrong).sum()),
        n_wrong=int(sentences.wrong.sum()),
        classifier=classifier,
        best_classifier=judgement.best,
        auc=row.auc,
        auc_low=row.auc_low,
        auc_high=row.auc_high,
        flagged=pc.sum(detections["flagged"]).as_py(),
        verdicts=judgement.verdicts,
    )
    return SentenceAnalysis(
        summary=summary,
        results=SentenceResults(metrics, scores_table(traces, scores), detections),
        roc={name: ranking.roc() for name, ranking in assessor.rankings(scores, _DRAWN).items()},
    )


def _detections(traces: Traces, probability: Floats) -> pa.Table:
    assert traces.sentences is not None
    keys = traces.sentences.select(["example_id", "sentence"]).columns
    columns = [*keys, probability, probability > FLAGGED_OVER]
    return pa.table(columns, schema=SENTENCE_DETECTIONS).drop_null()
