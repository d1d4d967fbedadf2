"""The examples that a run's page lists, all or a stated sample, and the slider over them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

import numpy as np
import pyarrow.compute as pc
from markupsafe import Markup

from reslens.storage.records import StoredRun
from reslens.tasks.analysis.last_analysis import answer_detections
from reslens.tasks.analysis.results import Analysis
from reslens.tasks.report.pages.detector_facts import DetectorFacts, detector_facts
from reslens.tasks.report.pages.document import embed
from reslens.tasks.report.pages.example_json import TextLimits, pack_examples
from reslens.tasks.report.pages.token_json import (
    MAX_BYTES,
    MAX_CELLS,
    MAX_CHARACTERS,
    MAX_EXAMPLES,
    TokenPacker,
    shrunk_to_fit,
)
from reslens.tasks.report.wording import signal_title
from reslens.tasks.stats.arrays import Floats, Ints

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

_TOKEN_BYTES = 120  # about what one takes with a single layer
_SHORTEST_LIMIT = 100  # characters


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
    scores = [SliderScore("cross_entropy", signal_title("cross_entropy"), "nats", final)]
    for name, values in analysis.examples.scores.items():
        if not np.isfinite(values).all():
            continue
        if name in analysis.summary.evaluated:
            scores.append(SliderScore(name, f"score “{name}”", None, values))
        elif name == "detector" or name in analysis.reliability:
            title = f"probability of error, by the {signal_title(name)}"
            scores.append(SliderScore(name, title, "probability", values))
        elif name in _OFFERED_SIGNALS and not np.allclose(values, final):
            scores.append(SliderScore(name, signal_title(name), _OFFERED_SIGNALS[name], values))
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


@dataclass(frozen=True)
class ExampleSample:
    indices: Ints  # into the analysis's examples, ascending
    extremes: dict[str, int]  # how many of them were chosen as each of these, and not at random

    @property
    def n_random(self) -> int:
        return len(self.indices) - sum(self.extremes.values())


@dataclass(frozen=True)
class Listing:
    sample: ExampleSample
    scores: list[SliderScore]
    by_detector: bool  # whether it opens with the detector's likeliest errors
    data: Markup


def list_examples(run: StoredRun, analysis: Analysis) -> Listing:
    """A page that is too large lists fewer examples. Their texts are cut only after that."""
    scores_by_name = slider_scores(analysis)
    scores = list(scores_by_name.values())
    detector = detector_facts(run, answer_detections(run))
    sliders = [slider_of(score, analysis, detector) for score in scores]
    by_detector = "detector" in scores_by_name and not analysis.examples.labelled.all()
    doubt = scores_by_name["detector" if by_detector else "cross_entropy"].values

    max_bytes = MAX_BYTES // 2 if analysis.sentences else MAX_BYTES  # they have a list too
    count = _count_that_may_fit(run, len(doubt), max_bytes)
    limits = TextLimits()
    while True:
        sample = _choose_sample(analysis, doubt, count)
        packer = TokenPacker()
        examples = pack_examples(run, _scores_by_id(analysis, scores, sample), limits, packer)
        if (depths := analysis.examples.scores.get("settling_depth")) is not None:
            for example, depth in zip(examples, depths[sample.indices].tolist(), strict=True):
                example["settles"] = round(depth, 3)
        words = packer.words
        data = embed(
            {"sliders": sliders, "byDetector": by_detector, "examples": examples, "words": words}
        )
        size = len(data.encode())
        if size <= max_bytes or limits.characters <= _SHORTEST_LIMIT:
            return Listing(sample, scores, by_detector, data)
        if len(examples) > 1:
            count = shrunk_to_fit(len(examples), size, max_bytes)
        else:
            limits = limits.halved()


def _count_that_may_fit(run: StoredRun, total: int, max_bytes: int) -> int:
    """By the mean example's size, so that the first try is not far too large."""
    by_layers = MAX_CELLS * total / max(len(run.rows.layers), 1)
    by_tokens = max_bytes * total / max(_TOKEN_BYTES * len(run.rows.tokens), 1)
    prompt_lengths = pc.utf8_length(run.rows.predictions["prompt"]).to_numpy()
    by_prompts = max_bytes / max(np.minimum(prompt_lengths, MAX_CHARACTERS).mean(), 1)
    return max(1, int(min(MAX_EXAMPLES, by_layers, by_tokens, by_prompts)))


def _choose_sample(analysis: Analysis, doubt: Floats, count: int) -> ExampleSample:
    """The examples that a reader looks for first, and the rest by lot."""
    everything = np.arange(len(doubt))
    if len(doubt) <= count:
        return ExampleSample(everything, {})
    wrong, labelled = analysis.examples.wrong, analysis.examples.labelled
    correct = labelled & ~wrong
    rising = np.argsort(doubt, kind="stable")
    falling = rising[::-1]
    extremes = {
        "surest wrong answers": rising[wrong[rising]][: count // 20],
        "least sure correct ones": falling[correct[falling]][: count // 20],
        "most doubtful unlabelled answers": falling[~labelled[falling]][: count // 2],
    }
    chosen = np.concatenate(list(extremes.values()))
    others = np.random.default_rng(0).permutation(np.setdiff1d(everything, chosen))
    indices = np.sort(np.concatenate([chosen, others[: count - len(chosen)]]))
    return ExampleSample(indices, {name: len(part) for name, part in extremes.items() if len(part)})


def _scores_by_id(
    analysis: Analysis, scores: Sequence[SliderScore], sample: ExampleSample
) -> dict[int, list[float]]:
    example_ids = analysis.examples.example_id[sample.indices].tolist()
    values = np.column_stack([score.values[sample.indices] for score in scores])
    return dict(zip(example_ids, values.tolist(), strict=True))
