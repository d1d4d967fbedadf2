"""From a stored run to its statistics. The same rows always give the same numbers."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import StoredRun
from reslens.storage.run_summary import (
    ANALYSIS_VERSION,
    DetectorSource,
    Promise,
    RunSummary,
    Settling,
)
from reslens.tasks.analysis.audit import audit, describe_spacing
from reslens.tasks.analysis.convergence import settling_of
from reslens.tasks.analysis.early_exit import early_exit_of
from reslens.tasks.analysis.feature_gain import UNLABELLED, Terms
from reslens.tasks.analysis.last_analysis import (
    answer_detections,
    count_labels,
    detector_scores,
    user_scores,
)
from reslens.tasks.analysis.layer_probes import layer_probe_metrics, probes_by_layer
from reslens.tasks.analysis.metrics import PROBABILITIES, Assessor, scores_table
from reslens.tasks.analysis.results import Analysis, AnswerScores, Bands, MetricsRow, Quartiles
from reslens.tasks.analysis.run_verdicts import RunJudgement, evaluate_user_scores, judge_run
from reslens.tasks.analysis.sentence_analysis import analyse_sentences
from reslens.tasks.classify.classifiers import CLASSIFIERS
from reslens.tasks.classify.features import commonness_elsewhere
from reslens.tasks.classify.units import Units
from reslens.tasks.methods.all_methods import method_of
from reslens.tasks.methods.diagnosis import diagnose
from reslens.tasks.signals.signals import signals_of
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Bools, Floats

_RESULTS = {True: "held", False: "did not hold", None: "was not put to the test"}
_MADE_ANEW = (
    "an earlier version analysed this run, so its classifiers were fitted anew, and may differ "
    "from those stored then"
)


def analyse(run: StoredRun) -> Analysis:
    answers = Units.of_answers(Traces.of_run(run.info, run.rows))
    signals = _signals(answers)
    judgement = judge_run(run, answers, signals.get("settling_depth"))
    own = user_scores(run, answers.traces)
    scores = signals | judgement.of_answers.probabilities
    scores |= detector_scores(run, answers.traces) | own

    assessor = Assessor(answers, run.summary)
    layer_probes = probes_by_layer(run, answers, assessor)
    metrics = pa.concat_tables([assessor.table(scores), layer_probe_metrics(layer_probes)])
    rankings = assessor.rankings(scores, ["cross_entropy", *PROBABILITIES, *own])
    sentences = analyse_sentences(run, answers, judgement.of_sentences)
    exits = early_exit_of(answers)
    summary = replace(
        _with_findings(outline(run), run, answers, judgement, metrics),
        interval_note=assessor.bootstrap.note() if assessor.bootstrap else None,
        settling=_settling(answers, signals, judgement),
        early_exit=exits.summary if exits else None,
        probe_by_layer=layer_probes,
        sentences=sentences.summary if sentences else None,
        evaluated=evaluate_user_scores(run, answers, own, assessor),
        detector=_promise(run, answers, metrics),
    )
    return Analysis(
        summary=summary,
        n_layers=run.info.n_layers,
        layers_read=answers.traces.layers_read,
        metrics=metrics,
        scores=scores_table(answers.traces, scores),
        examples=AnswerScores(answers.traces.example_ids, answers.labelled, answers.wrong, scores),
        emitted=_bands(answers.traces.mean(answers.traces.by_layer("cross_entropy")), answers),
        expected=_bands(_expected_cross_entropy(answers.traces), answers),
        roc={name: ranking.roc() for name, ranking in rankings.items()},
        risk_coverage={name: ranking.risk_coverage() for name, ranking in rankings.items()},
        reliability=assessor.reliabilities(scores),
        exits=exits,
        sentences=sentences,
        control_reads=Terms.of(answers.fitted).control,
    )


def outline(run: StoredRun) -> RunSummary:
    """What takes no analysis: the counts, the warnings, and which detectors the run has met."""
    reasons = Counter(reason.partition(":")[0] for reason in run.rows.skipped["reason"].to_pylist())
    diagnosis = diagnose(run)
    return RunSummary(
        scored=len(run.rows.predictions),
        skipped=len(run.rows.skipped),
        tokens=len(run.rows.tokens) if method_of(run.info).free_text else None,
        skip_reasons=dict(reasons.most_common()),
        flagged=pc.sum(run.detections["flagged"]).as_py(),
        detector_source=run.summary.detector_source,
        detectors=run.summary.detectors,
        written_by=run.info.settings.server_model,
        cut_off=diagnosis.cut_off,
        empty=diagnosis.empty,
        warnings=tuple(diagnosis.warnings),
    )


def _signals(answers: Units) -> dict[str, Floats]:
    every_answer = np.ones(len(answers.traces), bool)
    commonness = commonness_elsewhere(answers.traces, answers.groups, every_answer)
    return signals_of(answers.traces) | {"token_commonness": commonness}


def _with_findings(
    summary: RunSummary, run: StoredRun, answers: Units, judgement: RunJudgement, metrics: pa.Table
) -> RunSummary:
    """The accuracy, the AUCs, the verdicts and the audit."""
    n_correct, n_wrong, unlabelled = count_labels(run)
    aucs = {name: MetricsRow.find(metrics, name).auc for name in CLASSIFIERS}
    gain, gain_low, gain_high = judgement.baseline_gain or (None, None, None)
    replaces_a_fit = not run.summary.is_current and "baseline" in run.summary.classifier_aucs
    return replace(
        summary,
        n_correct=n_correct,
        n_wrong=n_wrong,
        unlabelled=unlabelled,
        accuracy=n_correct / (n_correct + n_wrong) if n_correct + n_wrong else None,
        **MetricsRow.find(metrics, "cross_entropy", run.info.n_layers).areas(),
        auc_note=_why_no_auc(answers),
        spacing_note=describe_spacing(run),
        classifier_aucs={name: auc for name, auc in aucs.items() if auc is not None},
        verdicts=judgement.of_answers.verdicts,
        baseline_gain=gain,
        baseline_gain_low=gain_low,
        baseline_gain_high=gain_high,
        fold_draws=judgement.fold_draws,
        audit=audit(run.rows.predictions),
        analysis_version=ANALYSIS_VERSION,
        analysis_notes=(_MADE_ANEW,) if replaces_a_fit else (),
    )


def _settling(
    answers: Units, signals: Mapping[str, Floats], judgement: RunJudgement
) -> Settling | None:
    if judgement.settling is None:
        return None
    return settling_of(answers, signals["settling_depth"], judgement.settling)


def _promise(run: StoredRun, answers: Units, metrics: pa.Table) -> Promise | None:
    detections, labelled = answer_detections(run), answers.labelled
    if not len(detections) or not labelled.any():
        return None
    flagged = answers.traces.aligned(detections, "flagged")[labelled]
    source = run.summary.detector_source or DetectorSource()
    row = MetricsRow.find(metrics, "detector")
    promise = promise_kept(
        answers.wrong[labelled], flagged, row.auc, source.max_error, source.recall
    )
    return replace(promise, auc_low=row.auc_low, auc_high=row.auc_high)


def _expected_cross_entropy(traces: Traces) -> Floats:
    """(answer, layer) to the expected answer's first token."""
    return traces.by_layer("expected_cross_entropy")[traces.starts]


def _bands(cross_entropy: Floats, units: Units) -> Bands:
    """`cross_entropy` is (unit, layer)."""
    has_values = np.isfinite(cross_entropy[:, units.traces.layers_read]).all(axis=1)

    def quartiles(of_class: Bools) -> Quartiles | None:
        values = cross_entropy[of_class & has_values]
        if not len(values):
            return None
        low, median, high = np.quantile(values, [0.25, 0.5, 0.75], axis=0)
        return Quartiles(low, median, high, len(values))

    return Bands(
        correct=quartiles(units.labelled & ~units.wrong),
        wrong=quartiles(units.wrong),
        unlabelled=quartiles(~units.labelled),
    )


def _why_no_auc(units: Units) -> str | None:
    wrong = units.wrong[units.labelled]
    if len(units.wrong) == 0:
        return "No example was scored."
    if len(wrong) == 0:
        return UNLABELLED
    if wrong.any() and not wrong.all():
        return None
    kind = "wrong" if wrong.any() else "correct"
    return f"Every answer is {kind}, and an AUC needs both correct and wrong ones."


def promise_kept(
    wrong: Bools, flagged: Floats, auc: float | None, max_error: float | None, recall: float | None
) -> Promise:
    """`flagged` is 1, 0, or NaN for a detector without a threshold."""
    message = "" if auc is None else f"The detector's AUC here is {auc:.3f}. "
    if np.isnan(flagged).all():
        return Promise(auc=auc, message=f"{message}It has no threshold, so it promises nothing.")
    accepted = flagged == 0
    n_accepted, n_wrong = int(accepted.sum()), int(wrong[accepted].sum())
    share_accepted = n_accepted / len(wrong)
    message += f"It accepted {n_accepted:,} of {len(wrong):,} labelled answers "
    message += f"({share_accepted:.1%})"
    share_wrong = None
    if n_accepted:
        share_wrong = n_wrong / n_accepted
        message += f", and {n_wrong:,} of those are wrong ({share_wrong:.1%})"
    message += "."
    share_caught = float((~accepted)[wrong].mean()) if wrong.any() else None
    if max_error is None and share_caught is not None:
        message += f" It flagged {share_caught:.1%} of the wrong answers."
    held = None
    if max_error is not None:
        held = None if share_wrong is None else share_wrong <= max_error
        message += f" Its promise of at most {100 * max_error:g}% wrong {_RESULTS[held]}."
    elif recall is not None:
        held = None if share_caught is None else share_caught >= recall
        message += f" Its promise to flag at least {100 * recall:g}% {_RESULTS[held]}."
    return Promise(
        auc=auc,
        message=message,
        accepted=n_accepted,
        share_accepted=share_accepted,
        wrong_accepted=n_wrong,
        share_wrong=share_wrong,
        max_error=max_error,
        promise_held=held,
        recall=recall,
        share_caught=share_caught,
    )
