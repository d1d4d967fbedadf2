"""What layers, states, attention and single scores add to the control, by answer and by sentence.

A run keeps the verdicts that it was stored with, so a page drawn later says what the database does.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from reslens.storage.records import StoredRun
from reslens.storage.run_summary import Evaluation, Verdict
from reslens.tasks.analysis.feature_gain import (
    ATTENTION,
    LAYERS,
    LAYERS_WITHOUT_CONTROL,
    SETTLING,
    STATES,
    Contrast,
    among_many,
    judge,
    lack_of_labels,
    obstacle,
)
from reslens.tasks.analysis.last_analysis import holds_its_analysis, stored_scores
from reslens.tasks.analysis.metrics import Assessor
from reslens.tasks.analysis.results import MetricsRow
from reslens.tasks.classify.classifiers import CLASSIFIERS, CONTROL, Classifier
from reslens.tasks.classify.cross_validation import Probabilities, cross_validate_with_sentences
from reslens.tasks.classify.units import Units
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Floats
from reslens.tasks.stats.estimates import Estimate
from reslens.tasks.stats.ranking import Ranking


@dataclass(frozen=True)
class Judgement:
    """Of a run's answers, or of their sentences."""

    probabilities: Probabilities  # out of fold, the mean over the draws
    verdicts: dict[str, Verdict]  # by classifier, against `control`
    best: str | None = None  # of sentences, the classifier with the highest AUC


@dataclass(frozen=True)
class RunJudgement:
    of_answers: Judgement
    of_sentences: Judgement | None
    baseline_gain: Estimate | None  # of `trajectory` over `baseline`
    settling: Verdict | None
    fold_draws: int | None


def judge_run(run: StoredRun, answers: Units, settling_depth: Floats | None) -> RunJudgement:
    return _as_stored(run, answers) or _fitted_anew(answers, settling_depth)


def _as_stored(run: StoredRun, answers: Units) -> RunJudgement | None:
    """None unless the run holds today's analysis of these answers."""
    summary, classifiers = run.summary, _classifiers_to_fit(answers)
    if not holds_its_analysis(run):
        return None
    scores = stored_scores(run, answers.traces)
    if not classifiers.keys() <= scores.keys():
        return None
    of_answers = Judgement({name: scores[name] for name in classifiers}, summary.verdicts)
    of_sentences = None
    if summary.sentences:
        with_sentences = answers.through_sentences()
        scores = stored_scores(run, with_sentences.fitted.traces)
        probabilities = {name: scores[name] for name in CLASSIFIERS if name in scores}
        of_sentences = Judgement(
            probabilities, summary.sentences.verdicts, summary.sentences.best_classifier
        )
    gain = summary.baseline_gain
    ends = summary.baseline_gain_low, summary.baseline_gain_high
    return RunJudgement(
        of_answers,
        of_sentences,
        baseline_gain=None if gain is None else Estimate(gain, *ends),
        settling=summary.settling.verdict if summary.settling else None,
        fold_draws=summary.fold_draws,
    )


def _fitted_anew(answers: Units, settling_depth: Floats | None) -> RunJudgement:
    depths = {}
    if settling_depth is not None and not obstacle(answers, SETTLING):
        depths[SETTLING.richer] = settling_depth
    draws, sentence_draws = _fit(answers, _classifiers_to_fit(answers), depths)
    baseline = verdict_from(draws, answers, LAYERS_WITHOUT_CONTROL)
    gain, ends = baseline.gain, (baseline.gain_low, baseline.gain_high)
    of_answers = _judgement(answers, draws, [LAYERS, *_contrasts(answers.fitted)])
    return RunJudgement(
        of_answers,
        _judgement_of_sentences(answers, draws, sentence_draws),
        baseline_gain=None if gain is None else Estimate(gain, *ends),
        settling=None if settling_depth is None else verdict_from(draws, answers, SETTLING),
        fold_draws=len(draws["baseline"]) if draws else None,
    )


def _judgement_of_sentences(
    answers: Units, draws: Probabilities, sentence_draws: Probabilities
) -> Judgement | None:
    if answers.sentences is None:  # they were fitted whole
        answers = answers.through_sentences()
        if answers.sentences is None:
            return None
        draws, sentence_draws = _fit(answers, _classifiers_to_fit(answers), {})
    sentences = answers.fitted.with_own_labels()
    contrasts = _contrasts(sentences) if sentences.labelled.any() else []
    judgement = _judgement(sentences, sentence_draws, contrasts)
    if lack_of_labels(sentences, "classifiers"):
        return replace(judgement, best=_with_highest_auc(answers, _means(draws)))
    return replace(judgement, best=_with_highest_auc(sentences, judgement.probabilities))


def _classifiers_to_fit(units: Units) -> dict[str, Classifier]:
    """A few long answers may hold enough labelled sentences."""
    measured = [units, units.fitted.with_own_labels()]
    if all(lack_of_labels(level, "classifiers") for level in measured):
        return {}
    return {name: entry for name, entry in CLASSIFIERS.items() if units.supports(entry)}


def _fit(
    answers: Units, classifiers: Mapping[str, Classifier], scores: Mapping[str, Floats]
) -> tuple[Probabilities, Probabilities]:
    """(draw, answer) and (draw, sentence). Each of `scores` names the control with that score."""
    features, classifiers = dict(answers.features), dict(classifiers)
    for name, score in scores.items():
        features[name] = {name: _normal_scores(score)}
        classifiers[name] = Classifier("the control with one score", CONTROL, (name,))
    if not classifiers:
        return {}, {}
    return cross_validate_with_sentences(replace(answers, features=features), classifiers)


def _contrasts(units: Units) -> list[Contrast]:
    """Those whose subject the run stored."""
    is_stored = {
        ATTENTION: units.attention is not None,
        STATES: bool(units.states),
        LAYERS: units.traces.inner_layers,
    }
    return [contrast for contrast, stored in is_stored.items() if stored]


def _judgement(units: Units, draws: Probabilities, contrasts: list[Contrast]) -> Judgement:
    verdicts = {one.richer: verdict_from(draws, units, one) for one in dict.fromkeys(contrasts)}
    return Judgement(_means(draws), verdicts)


def verdict_from(draws: Probabilities, units: Units, contrast: Contrast) -> Verdict:
    if blocked := obstacle(units, contrast):
        return blocked
    plainer, richer = draws[contrast.plainer], draws[contrast.richer]
    return judge(units, plainer, richer, contrast.subject)


def _means(draws: Probabilities) -> Probabilities:
    return {name: of_one.mean(axis=0) for name, of_one in draws.items() if name in CLASSIFIERS}


def _with_highest_auc(units: Units, probabilities: Probabilities) -> str | None:
    def auc(name: str) -> float:
        return Ranking.of(units.wrong[units.labelled], probabilities[name][units.labelled]).auc

    return max(probabilities, key=auc, default=None)


def against_control(answers: Units, scores: Mapping[str, Floats]) -> dict[str, Verdict]:
    """What each score adds. The control is fitted again, to the folds that it always meets."""
    if not scores:
        return {}
    if blocked := obstacle(answers, Contrast("scores", richer="")):
        return dict.fromkeys(scores, blocked)
    contrasts = {name: Contrast("scores", f"control with {name}") for name in scores}
    tested = {contrasts[name].richer: score for name, score in scores.items()}
    draws, _ = _fit(answers, {"control": CLASSIFIERS["control"]}, tested)
    return {name: verdict_from(draws, answers, one) for name, one in contrasts.items()}


def judge_signals(run: StoredRun, names: Collection[str]) -> dict[str, Verdict]:
    """What each of a run's stored signals adds to the control, allowing for how many are tested.

    A classifier has seen other answers' labels, so it is no feature. One that extends the control
    has the verdict that the run was stored with, and any other has none.
    """
    answers = Units.of_answers(Traces.of_run(run.info, run.rows))
    scores = stored_scores(run, answers.traces)
    plain = {name: scores[name] for name in names if name in scores and name not in CLASSIFIERS}
    verdicts = against_control(answers, plain)
    verdicts |= {name: run.summary.verdicts[name] for name in names if name in run.summary.verdicts}
    return among_many(verdicts, answers)


def _normal_scores(score: Floats) -> Floats:
    """Only the order is kept, so that a score is judged the same on any scale."""
    has_value = ~np.isnan(score)
    values = score[has_value]
    in_order = np.sort(values)
    n_below = np.searchsorted(in_order, values, "left")
    n_up_to = np.searchsorted(in_order, values, "right")
    quantile = np.full(len(score), 0.5)
    quantile[has_value] = (n_below + n_up_to) / 2 / len(values)
    return np.asarray(ndtri(quantile))


def evaluate_user_scores(
    run: StoredRun, answers: Units, scores: Mapping[str, Floats], assessor: Assessor
) -> dict[str, Evaluation]:
    """Those that the run has a verdict on keep it."""
    rows = {name: assessor.row(name, score) for name, score in scores.items()}
    stored = run.summary.evaluated if holds_its_analysis(run) else {}
    evaluated = {name: one for name, one in stored.items() if _is_of(one, rows.get(name))}
    unjudged = {name: score for name, score in scores.items() if name not in evaluated}
    for name, verdict in against_control(answers, unjudged).items():
        evaluated[name] = Evaluation(
            **rows[name].areas(),
            gain=verdict.gain,
            gain_low=verdict.gain_low,
            gain_high=verdict.gain_high,
            outcome=verdict.outcome,
            verdict=" ".join([verdict.text, *_remarks(verdict, rows[name], answers)]),
            one_pass=name in run.summary.one_pass_scores,
        )
    return {name: evaluated[name] for name in scores}


def _is_of(evaluation: Evaluation, row: MetricsRow | None) -> bool:
    """Whether it has a verdict, and on scores that rank as the row's do."""
    if evaluation.gain is None or evaluation.auc is None or row is None or row.auc is None:
        return False
    return math.isclose(evaluation.auc, row.auc, abs_tol=1e-9)


def _remarks(verdict: Verdict, row: MetricsRow, answers: Units) -> list[str]:
    remarks = []
    n_labelled = int(answers.labelled.sum())
    n_lacking = n_labelled - row.n_correct - row.n_wrong
    if verdict.gain is not None and n_lacking:
        remarks.append(
            f"The median stood in where there is no score: for {n_lacking:,} of "
            f"{n_labelled:,} labelled answers."
        )
    if row.auc_high is not None and row.auc_high < 0.5:
        remarks.append("They point the wrong way: a score should rise with doubt.")
    return remarks
