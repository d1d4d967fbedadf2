"""A run's verdicts: those that it was stored with, and new ones where it has none."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import ndtri

from reslens.tasks.analysis.feature_gain import (
    ATTENTION,
    LAYERS,
    LAYERS_WITHOUT_CONTROL,
    STATES,
    Contrast,
    Terms,
    judge,
    lack_of_labels,
    obstacle,
    worded,
)
from reslens.tasks.analysis.metrics import Assessor, MetricsRow
from reslens.tasks.analysis.results import Verdict
from reslens.tasks.classify.classifiers import CLASSIFIERS, CONTROL, Classifier
from reslens.tasks.classify.cross_validation import (
    Probabilities,
    cross_validate,
    cross_validate_with_sentences,
)
from reslens.tasks.classify.units import Units
from reslens.tasks.stats.arrays import Floats


@dataclass(frozen=True)
class Judgement:
    probabilities: Probabilities  # out of fold, the mean over the draws
    layers: Verdict
    layers_without_control: Verdict
    states: Verdict | None
    attention: Verdict | None


def classifiers_to_fit(units: Units) -> dict[str, Classifier]:
    """A few long answers may hold enough labelled sentences."""
    measured = [units, units.fitted.with_own_labels()]
    if all(lack_of_labels(level, "classifiers") for level in measured):
        return {}
    return {name: entry for name, entry in CLASSIFIERS.items() if units.supports(entry)}


def fit_classifiers(units: Units) -> tuple[Probabilities, Probabilities]:
    """(draw, unit) and (draw, sentence), for all that the run supports."""
    classifiers = classifiers_to_fit(units)
    return cross_validate_with_sentences(units, classifiers) if classifiers else ({}, {})


def verdict_from(draws: Probabilities, units: Units, contrast: Contrast) -> Verdict:
    return obstacle(units, contrast) or judge(
        units, draws[contrast.plainer], draws[contrast.richer], contrast.subject
    )


def judgement_from(draws: Probabilities, units: Units) -> Judgement:
    has_attention = units.fitted.attention is not None
    return Judgement(
        probabilities={name: of_draws.mean(axis=0) for name, of_draws in draws.items()},
        layers=verdict_from(draws, units, LAYERS),
        layers_without_control=verdict_from(draws, units, LAYERS_WITHOUT_CONTROL),
        states=verdict_from(draws, units, STATES) if units.fitted.states else None,
        attention=verdict_from(draws, units, ATTENTION) if has_attention else None,
    )


def judgement_as_stored(
    units: Units, scores: Mapping[str, Floats], summary: Mapping[str, Any]
) -> Judgement:
    """Nothing is fitted, so a page drawn later says what the database does."""
    fold_draws = summary.get("fold_draws", 1)

    def verdict_on(contrast: Contrast, prefix: str, auc_without: str, auc_with: str) -> Verdict:
        """The arguments name keys of the summary."""
        if blocked := obstacle(units, contrast):
            return blocked
        low, high = summary[f"{prefix}gain_low"], summary[f"{prefix}gain_high"]
        aucs = summary[auc_without], summary[auc_with]
        verdict = worded(contrast.subject, *aucs, low, high, fold_draws, Terms.of(units))
        if f"{prefix}outcome" not in summary:
            return verdict
        outcome, text = summary[f"{prefix}outcome"], summary[f"{prefix}verdict"]
        return replace(verdict, outcome=outcome, text=text)  # a gain may have been withheld

    states = attention = None
    if units.fitted.states:
        states = verdict_on(STATES, "probe_", "control_auc", "probe_auc")
    if units.fitted.attention is not None:
        attention = verdict_on(ATTENTION, "attention_", "control_auc", "attention_auc")
    return Judgement(
        probabilities={name: scores[name] for name in classifiers_to_fit(units)},
        layers=verdict_on(LAYERS, "", "control_auc", "control_trajectory_auc"),
        layers_without_control=verdict_on(
            LAYERS_WITHOUT_CONTROL, "baseline_", "baseline_auc", "trajectory_auc"
        ),
        states=states,
        attention=attention,
    )


def judge_user_scores(
    units: Units,
    scores: Mapping[str, Floats],
    assessor: Assessor,
    evaluated: Mapping[str, Mapping[str, Any]],
    control_auc: float | None,
) -> dict[str, Verdict]:
    """Whether each adds to the control. Those that a summary has under `evaluated` keep that."""
    rows = {name: assessor.row(name, score) for name, score in scores.items()}
    verdicts = {}
    unjudged = {}
    blocked = obstacle(units, Contrast("scores", richer=""))
    for name, score in scores.items():
        if _is_verdict_on(rows[name], evaluated.get(name, {})):
            verdicts[name] = _stored_verdict(evaluated[name])
        elif blocked:
            verdicts[name] = _with_remarks(blocked, rows[name], units, control_auc)
        else:
            unjudged[name] = score
    for name, verdict in _against_control(units, unjudged).items():
        verdicts[name] = _with_remarks(verdict, rows[name], units, control_auc)
    return {name: verdicts[name] for name in scores}


def _is_verdict_on(row: MetricsRow, entry: Mapping[str, Any]) -> bool:
    """Whether a stored entry has a verdict, and on scores that rank as these do."""
    if entry.get("gain") is None or entry["auc"] is None or row.auc is None:
        return False
    return math.isclose(entry["auc"], row.auc, abs_tol=1e-9)


def _stored_verdict(entry: Mapping[str, Any]) -> Verdict:
    return Verdict(
        outcome=entry["outcome"],
        text=entry["verdict"],
        gain=entry["gain"],
        gain_low=entry["gain_low"],
        gain_high=entry["gain_high"],
    )


def _against_control(units: Units, scores: Mapping[str, Floats]) -> dict[str, Verdict]:
    """The control is fitted again, to the same folds, since its draws are not stored."""
    if not scores:
        return {}
    features = dict(units.features)
    classifiers = {"control": CLASSIFIERS["control"]}
    keys = {name: f"user's {name}" for name in scores}  # which no name of ours can equal
    for name, key in keys.items():
        features[key] = {key: _normal_scores(scores[name])}
        classifiers[key] = Classifier(f"the control with {name}", CONTROL, (key,))
    draws = cross_validate(replace(units, features=features), classifiers)
    return {
        name: judge(units, draws["control"], draws[key], "scores") for name, key in keys.items()
    }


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


def _with_remarks(
    verdict: Verdict, row: MetricsRow, units: Units, control_auc: float | None
) -> Verdict:
    """`control_auc` is that of the run's own verdict."""
    sentences = [verdict.text]
    if verdict.auc_without is not None and control_auc is not None:
        if round(verdict.auc_without, 3) != round(control_auc, 3):
            sentences.append(
                f"The control was fitted anew for this; the run was stored with {control_auc:.3f}."
            )
        n_labelled = int(units.labelled.sum())
        n_lacking = n_labelled - row.n_correct - row.n_wrong
        if n_lacking:
            sentences.append(
                f"The median stood in where there is no score: for {n_lacking:,} of "
                f"{n_labelled:,} labelled answers."
            )
    if row.auc_high is not None and row.auc_high < 0.5:
        sentences.append("They point the wrong way: a score should rise with doubt.")
    return replace(verdict, text=" ".join(sentences))
