"""From a stored run to its statistics. The same rows always give the same numbers."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import StoredRun
from reslens.tasks.analysis.feature_gain import UNLABELLED
from reslens.tasks.analysis.last_analysis import (
    analysis_version,
    detector_signals,
    one_pass_scores,
    outdated,
    stored_scores,
)
from reslens.tasks.analysis.layer_probes import layer_probe_metrics
from reslens.tasks.analysis.metrics import PROBABILITIES, Assessor, reliability, scores_table
from reslens.tasks.analysis.results import (
    ANALYSIS_VERSION,
    MEANINGS,
    Analysis,
    AnswerScores,
    Audit,
    Bands,
    Promise,
    Quartiles,
)
from reslens.tasks.analysis.run_verdicts import (
    classifiers_to_fit,
    fit_classifiers,
    judge_user_scores,
    judgement_as_stored,
    judgement_from,
)
from reslens.tasks.analysis.sentence_analysis import analyse_sentences
from reslens.tasks.classify.features import commonness_elsewhere
from reslens.tasks.classify.units import Units
from reslens.tasks.signals.signals import signals_of
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Bools, Floats
from reslens.tasks.stats.ranking import Ranking

_FITTED_ANEW = (
    "the first release analysed this run without a control; its classifiers were fitted anew for "
    "this page, and differ from those stored then"
)

_RESULTS = {True: "held", False: "did not hold", None: "was not put to the test"}


def analyse(run: StoredRun, max_error: float | None = None) -> Analysis:
    """`max_error` is the promise of the detector whose detections the run holds.

    A run that was analysed before keeps its scores and verdicts, whichever release made them.
    """
    traces = Traces.of_run(run.info, run.rows)
    units = Units.of_answers(traces)
    labels = Counter(run.rows.predictions["correct"].to_pylist())
    stored = stored_scores(run, traces)

    scores = signals_of(traces)
    every_answer = np.ones(len(traces), bool)
    scores["token_commonness"] = commonness_elsewhere(traces, units.groups, every_answer)
    with_sentences, draws = units.through_sentences(), None
    is_stored = _holds_its_analysis(run, units, labels, stored)
    if is_stored:
        scores = {name: stored.get(name, score) for name, score in scores.items()}
        judgement = judgement_as_stored(units, stored, run.summary)
        version, notes = analysis_version(run.summary), outdated(run.info, run.summary)
    else:
        draws = fit_classifiers(units)
        judgement = judgement_from(draws[0], units)
        if with_sentences is not units:  # the answers were fitted whole
            draws = fit_classifiers(with_sentences)
        version, notes = ANALYSIS_VERSION, []
        if run.summary.get("gain") is not None and "control_auc" not in run.summary:
            notes.append(_FITTED_ANEW)
    scores |= judgement.probabilities

    sentences = analyse_sentences(run, with_sentences, draws) if with_sentences.sentences else None

    detections = run.detections.filter(pc.field("position").is_null())
    if len(detections):
        scores["detector"] = traces.aligned(detections, "error_probability")
    detectors = detector_signals(run.summary)
    scores |= {name: stored[name] for name in detectors if name in stored}
    ours = {*MEANINGS, *detectors}
    user_scores = {name: score for name, score in stored.items() if name not in ours}
    scores |= user_scores

    rankings, reliabilities = {}, {}
    for name, score in scores.items():
        has_curves = name == "cross_entropy" or name in PROBABILITIES or name in user_scores
        measured = units.labelled & ~np.isnan(score)
        wrong = units.wrong[measured]
        if has_curves and wrong.any() and not wrong.all():
            rankings[name] = Ranking.of(wrong, score[measured])
            if name in PROBABILITIES:
                reliabilities[name] = reliability(wrong, score[measured])

    one_pass = one_pass_scores(run.summary)
    assessor = Assessor(units, one_pass, detectors)
    control_auc = rankings["control"].auc if "control" in rankings else None
    evaluated = judge_user_scores(
        units, user_scores, assessor, run.summary.get("evaluated") or {}, control_auc
    )

    layer_probes = layer_probe_metrics(units, assessor, run.summary if is_stored else {})

    promise = None
    if len(detections) and units.labelled.any():
        flagged = traces.aligned(detections, "flagged")[units.labelled]
        auc = rankings["detector"].auc if "detector" in rankings else None
        recall = (run.summary.get("detector_source") or {}).get("recall")
        promise = promise_kept(units.wrong[units.labelled], flagged, auc, max_error, recall)

    return Analysis(
        n_layers=run.info.n_layers,
        scored=run.rows.predictions.num_rows,
        skipped=run.rows.skipped.num_rows,
        labels=labels,
        metrics=pa.concat_tables([assessor.table(scores), layer_probes]),
        scores=scores_table(traces, scores),
        examples=AnswerScores(
            example_id=traces.example_ids,
            labelled=units.labelled,
            wrong=units.wrong,
            final_score=scores["cross_entropy"],
            settling_depth=scores.get("settling_depth", np.full(len(traces), np.nan)),
            baseline=scores.get("baseline"),
            trajectory=scores.get("trajectory"),
            scores=scores,
        ),
        emitted=_bands(traces.mean(traces.by_layer("cross_entropy")), units),
        expected=_bands(traces.by_layer("expected_cross_entropy")[traces.starts], units),
        roc={name: ranking.roc() for name, ranking in rankings.items()},
        risk_coverage={name: ranking.risk_coverage() for name, ranking in rankings.items()},
        reliability=reliabilities,
        verdict=judgement.layers,
        baseline_verdict=judgement.layers_without_control,
        probe_verdict=judgement.states,
        evaluated=evaluated,
        promise=promise,
        audit=audit(run.rows.predictions),
        auc_note=_why_no_auc(units),
        interval_note=assessor.bootstrap.note() if assessor.bootstrap else None,
        one_pass_scores=one_pass,
        version=version,
        attention_verdict=judgement.attention,
        sentences=sentences,
        inner_layers=traces.inner_layers,
        notes=tuple(notes),
    )


def _holds_its_analysis(
    run: StoredRun, units: Units, labels: Counter[bool | None], stored: Mapping[str, Floats]
) -> bool:
    """Not if answers or embeddings were added since, or if it is of format 1, without scores."""
    counts_then = [run.summary.get(key) for key in ("n_correct", "n_wrong", "unlabelled")]
    if counts_then != [labels[True], labels[False], labels[None]]:
        return False
    return all(name in stored for name in ("cross_entropy", *classifiers_to_fit(units)))


def _bands(cross_entropy: Floats, units: Units) -> Bands:
    """`cross_entropy` is (unit, layer)."""
    stored_layers = slice(None) if units.traces.inner_layers else slice(-1, None)
    has_values = np.isfinite(cross_entropy[:, stored_layers]).all(axis=1)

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


def audit(predictions: pa.Table) -> Audit:
    prompts = predictions["prompt"].to_pylist()
    occurrences = Counter(prompts)
    is_repeated = pa.array([occurrences[prompt] > 1 for prompt in prompts], pa.bool_())
    repeated = predictions.select(["prompt", "answers", "group_id"]).filter(is_repeated)
    # By prompt.
    accepted: dict[str, list[set[str]]] = defaultdict(list)
    groups: dict[str, set[str]] = defaultdict(set)
    for row in repeated.to_pylist():
        groups[row["prompt"]].add(row["group_id"])
        if row["answers"]:
            accepted[row["prompt"]].append({answer.strip() for answer in row["answers"]})
    group_sizes = Counter(predictions["group_id"].to_pylist())
    return Audit(
        duplicate_prompts=len(prompts) - len(occurrences),
        conflicting_prompts=sum(not set.intersection(*answers) for answers in accepted.values()),
        groups=len(group_sizes),
        largest_group=max(group_sizes.values(), default=0),
        prompts_across_groups=sum(len(names) > 1 for names in groups.values()),
    )


def promise_kept(
    wrong: Bools, flagged: Floats, auc: float | None, max_error: float | None, recall: float | None
) -> Promise:
    """`flagged` is 1, 0, or NaN for a detector without a threshold."""
    message = "" if auc is None else f"The detector's AUC here is {auc:.3f}. "
    if np.isnan(flagged).all():
        return Promise(auc, f"{message}It has no threshold, so it promises nothing.")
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
    counts = n_accepted, share_accepted, n_wrong, share_wrong
    return Promise(auc, message, *counts, max_error, held, recall, share_caught)
