"""The examples that a run's page lists: all of them, or a stated sample that fits the page."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc
from markupsafe import Markup

from reslens.storage.records import StoredRun
from reslens.tasks.analysis.results import Analysis, Floats, Ints
from reslens.tasks.report.pages.detector_facts import answer_detections, detector_facts
from reslens.tasks.report.pages.document import embed
from reslens.tasks.report.pages.example_json import TextLimits, pack_examples
from reslens.tasks.report.pages.packing import (
    MAX_BYTES,
    MAX_CELLS,
    MAX_CHARACTERS,
    MAX_EXAMPLES,
    TokenPacker,
    shrunk_to_fit,
)
from reslens.tasks.report.pages.slider import SliderScore, slider_of, slider_scores

_TOKEN_BYTES = 120  # about what one takes with a single layer
_SHORTEST_LIMIT = 100  # characters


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
