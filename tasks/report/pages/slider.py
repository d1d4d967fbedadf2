"""The slider of a run's page: the scores that it offers, and what each threshold keeps."""

from dataclasses import dataclass
from typing import Literal, TypedDict

import numpy as np

from reslens.tasks.analysis.results import Analysis, Floats
from reslens.tasks.report.pages.detector_facts import DetectorFacts

MAX_STOPS = 1000

ScoreUnit = Literal["nats", "probability"] | None
# The signals that the slider offers, beside the classifiers and the user's own.
_OFFERED_SIGNALS: dict[str, ScoreUnit] = {
    "sequence_cross_entropy": "nats",
    "self_consistency": "probability",
    "semantic_entropy": "nats",
    "cocoa": None,
    "p_true": "nats",
}


@dataclass(frozen=True)
class SliderScore:
    name: str
    title: str
    unit: ScoreUnit
    values: Floats  # for each of the analysis's examples


class SliderJson(TypedDict):
    """The lists have an entry for each stop, and count all of the run's answers."""

    name: str
    unit: ScoreUnit
    thresholds: list[float]  # rising
    kept: list[int]  # answers that score at most the threshold
    labelled: list[int]  # of those
    wrong: list[int]  # likewise
    start: int  # the stop that the page opens at


def slider_scores(analysis: Analysis) -> dict[str, SliderScore]:
    """By name, those that every answer has. The final layer's is first."""
    final = analysis.examples.final_score
    scores = [SliderScore("cross_entropy", "final-layer cross-entropy", "nats", final)]
    for name, values in analysis.examples.scores.items():
        if not np.isfinite(values).all():
            continue
        if name in analysis.evaluated:
            scores.append(SliderScore(name, name, None, values))
        elif name == "detector" or name in analysis.reliability:
            title = f"{name}'s probability of error"
            scores.append(SliderScore(name, title, "probability", values))
        elif name in _OFFERED_SIGNALS and not np.allclose(values, final):
            scores.append(SliderScore(name, name, _OFFERED_SIGNALS[name], values))
    return {score.name: score for score in scores}


def slider_of(score: SliderScore, analysis: Analysis, detector: DetectorFacts | None) -> SliderJson:
    """A detector's starts at its threshold, any other where as many are kept as are correct."""
    total = len(score.values)
    if score.name == "detector" and detector and detector.n_flagged:
        slider = _stops(score, analysis, total - detector.n_flagged)
        if detector.threshold and detector.n_flagged < total:
            # That stop keeps the same answers, and the reader looks for the detector's number.
            slider["thresholds"][slider["start"]] = detector.threshold
        return slider
    share_kept = 0.5
    if analysis.n_correct and analysis.n_wrong:
        share_kept = analysis.n_correct / (analysis.n_correct + analysis.n_wrong)
    return _stops(score, analysis, round(total * share_kept))


def _stops(score: SliderScore, analysis: Analysis, kept_at_start: int) -> SliderJson:
    order = np.argsort(score.values, kind="stable")
    rising = score.values[order]
    thresholds = np.unique(rising)
    if len(thresholds) > MAX_STOPS:
        ranks = np.linspace(0, len(rising) - 1, MAX_STOPS - 1).astype(int)
        starting_rank = max(kept_at_start - 1, 0)
        thresholds = np.unique(rising[np.append(ranks, starting_rank)])
    kept = np.searchsorted(rising, thresholds, side="right")
    return SliderJson(
        name=score.name,
        unit=score.unit,
        thresholds=thresholds.tolist(),
        kept=kept.tolist(),
        labelled=np.cumsum(analysis.examples.labelled[order])[kept - 1].tolist(),
        wrong=np.cumsum(analysis.examples.wrong[order])[kept - 1].tolist(),
        start=int(np.searchsorted(kept, kept_at_start)),
    )
