"""Named scores of an answer, each meant to rise with uncertainty. None sees the expected answer.

To add one, write a function from `Traces` to a number for each answer, under `@signal`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from reslens.tasks.analysis.results import Floats
from reslens.tasks.analysis.traces import Traces

Score = Callable[[Traces], Floats]
Features = dict[str, NDArray[np.floating[Any]]]  # by name, each (answer,)


@dataclass(frozen=True)
class Signal:
    score: Score
    meaning: str
    needs: str  # "table.column": a run that did not store it lacks the signal
    # What needs no layer but the last feeds `baseline`, and so every classifier.
    feeds: Literal["baseline", "trajectory"] | None
    many_tokens: bool  # it says nothing new where every answer is one token
    extra_tokens: Score | None  # what it takes beyond one pass


@dataclass(frozen=True)
class Measure:
    """A column of `layers`, which feeds `trajectory` at the layers that it is `read_at`."""

    read_at: slice
    meaning: str | None = None  # with one, it is also a signal at each layer


_BEFORE_LAST, _AFTER_FIRST = slice(-1), slice(1, None)
MEASURES = {
    "cross_entropy": Measure(_BEFORE_LAST, "minus the log-probability of the emitted token"),
    "entropy": Measure(_BEFORE_LAST, "the entropy of the layer's distribution"),
    "kl_to_final": Measure(_BEFORE_LAST, "how far the layer's distribution is from the final one"),
    "rank": Measure(_BEFORE_LAST),
    "step_size": Measure(_AFTER_FIRST),
    "step_angle": Measure(_AFTER_FIRST),
}
SIGNALS: dict[str, Signal] = {}
# Of all that reslens lists in `metrics`. Any other name there is a user's own.
MEANINGS = {name: measure.meaning for name, measure in MEASURES.items() if measure.meaning}


def signal(
    meaning: str,
    needs: str,
    feeds: Literal["baseline", "trajectory"] | None = None,
    many_tokens: bool = False,
    extra_tokens: Score | None = None,
) -> Callable[[Score], Score]:
    def listed(score: Score) -> Score:
        SIGNALS[score.__name__] = Signal(score, meaning, needs, feeds, many_tokens, extra_tokens)
        MEANINGS[score.__name__] = meaning
        return score

    return listed


@signal("the first layer from which the emitted token stays on top", "layers.rank", "trajectory")
def settling_depth(traces: Traces) -> Floats:
    """Past the last layer if it ends below."""
    below = traces.by_layer("rank") > 1
    return traces.mean((below * np.arange(1.0, traces.n_layers + 2)).max(axis=1))


@signal("the area under cross-entropy against depth", "layers.cross_entropy", "trajectory")
def cross_entropy_area(traces: Traces) -> Floats:
    area = np.trapezoid(traces.by_layer("cross_entropy"), dx=1 / traces.n_layers)
    return traces.mean(np.asarray(area))


@signal("how often the top token changes between layers", "layers.top_token_id", "trajectory")
def top_token_changes(traces: Traces) -> Floats:
    changed = np.diff(traces.by_layer("top_token_id")) != 0
    return traces.mean(changed.sum(axis=1, dtype=np.float64))


@signal("how short the steps between layers are", "layers.step_size", "trajectory")
def negative_step_size(traces: Traces) -> Floats:
    """Chain-of-Embedding (arXiv 2410.13640) expects longer steps on the way to a correct answer."""
    return -_relative_step(traces, "step_size")


@signal("how sharp the turns between layers are", "layers.step_angle", "trajectory")
def step_angle(traces: Traces) -> Floats:
    return _relative_step(traces, "step_angle")


def _relative_step(traces: Traces, column: str) -> Floats:
    """The mean step from layer to layer, as a share of the step from the first to the last."""
    step = traces.by_layer(column)[:, 1:].mean(axis=1)
    total = traces.by_token(f"total_{column}")
    return traces.mean(np.divide(step, total, out=np.zeros_like(step), where=total > 0))


@signal("the final layer's second logit less its top one", "tokens.margin", "baseline")
def negative_margin(traces: Traces) -> Floats:
    return -traces.mean(traces.by_token("margin"))


@signal("the cross-entropy of the least likely token", "tokens.cross_entropy", "baseline", True)
def max_cross_entropy(traces: Traces) -> Floats:
    return traces.max(traces.by_token("cross_entropy"))


@signal("a control: how short the prompt is", "predictions.prompt_tokens", "baseline")
def prompt_shortness(traces: Traces) -> Floats:
    return -np.log1p(traces.prompt_tokens, dtype=np.float64)


@signal("a control: how many tokens were emitted", "tokens.position", "baseline", True)
def answer_length(traces: Traces) -> Floats:
    """Exact matching reads one token, whatever is expected."""
    return np.log(traces.lengths, dtype=np.float64)


@signal("a control: how early the token is in the vocabulary", "tokens.token_id", "baseline")
def low_token_id(traces: Traces) -> Floats:
    """Most tokenizers number their tokens from common to rare."""
    return -traces.mean(np.log1p(traces.by_token("token_id")))


@signal("minus the log-probability of the whole answer", "predictions.sequence_cross_entropy")
def sequence_cross_entropy(traces: Traces) -> Floats:
    return traces.by_answer("sequence_cross_entropy")


def _over_samples(traces: Traces, values: Floats) -> Floats:
    """(sample,) -> (answer,) the mean, or NaN for an answer without samples."""
    owner = traces.place_of(traces.rows.samples)
    total, count = (np.bincount(owner, weights, len(traces)) for weights in (values, None))
    return np.asarray(total / np.where(count, count, np.nan))


def _sampled(traces: Traces, column: str) -> Floats:
    return np.asarray(traces.rows.samples[column].to_numpy(), np.float64)


def _sampled_tokens(traces: Traces) -> Floats:
    """The samples share their prompt's cache, so only their own tokens count."""
    owner = traces.place_of(traces.rows.samples)
    return np.asarray(np.bincount(owner, _sampled(traces, "n_tokens"), len(traces)), np.float64)


def _from_samples(meaning: str) -> Callable[[Score], Score]:
    return signal(meaning, "samples.sample", extra_tokens=_sampled_tokens)


@_from_samples("the share of samples that differ in meaning from the answer")
def self_consistency(traces: Traces) -> Floats:
    return _over_samples(traces, 1 - _sampled(traces, "agrees"))


@_from_samples("minus the mean log-probability of each sample's meaning")
def semantic_entropy(traces: Traces) -> Floats:
    """A meaning's probability is that of its distinct texts, summed (arXiv 2302.09664)."""
    samples = traces.rows.samples
    keys = np.column_stack([traces.place_of(samples), samples["cluster"].to_numpy()])
    cluster = np.unique(keys, axis=0, return_inverse=True)[1]
    text = samples["text"].combine_chunks().dictionary_encode().indices.to_numpy()
    distinct = np.unique(cluster * len(samples) + text, return_index=True)[1]
    log_probability = np.full(len(samples), -np.inf)
    own = -_sampled(traces, "sequence_cross_entropy")
    np.logaddexp.at(log_probability, cluster[distinct], own[distinct])
    return _over_samples(traces, -log_probability[cluster])


@_from_samples("the whole answer's cross-entropy times the samples' dissimilarity from it")
def cocoa(traces: Traces) -> Floats:
    """arXiv 2502.04964"""
    unlike = _over_samples(traces, 1 - _sampled(traces, "similarity"))
    return sequence_cross_entropy(traces) * unlike


@signal(
    "minus the log-probability that the model, shown its answer, calls it true",
    "predictions.p_true",
    extra_tokens=lambda traces: traces.by_answer("p_true_tokens"),
)
def p_true(traces: Traces) -> Floats:
    """arXiv 2207.05221"""
    return traces.by_answer("p_true")


@dataclass(frozen=True)
class Classifier:
    """The sets of features that it reads. It learns first how far to trust the `tested` ones."""

    meaning: str
    trusted: tuple[str, ...]
    tested: tuple[str, ...] = ()


CONTROL = ("baseline", "control")
CLASSIFIERS = {
    "baseline": Classifier("a classifier on the final layer and simple controls", ("baseline",)),
    "trajectory": Classifier("the baseline with every layer", ("baseline",), ("trajectory",)),
    "control": Classifier("the baseline with which token was emitted, and no layer", CONTROL),
    "control+trajectory": Classifier("the control with every layer", CONTROL, ("trajectory",)),
    "control+probe": Classifier("the control with probes on hidden states", CONTROL, ("probe",)),
}
MEANINGS |= {
    "token_commonness": "a control: how often other groups' answers have the emitted token",
    **{name: classifier.meaning for name, classifier in CLASSIFIERS.items()},
    "detector": "the probability of error that a saved detector gives",
}


def signals_of(traces: Traces) -> dict[str, Floats]:
    """All that needs no label and no other answer. Of the measures, the final layer's."""
    final = {c: traces.mean(traces.by_layer(c)[:, -1].copy()) for c in ("cross_entropy", "entropy")}
    return final | {name: s.score(traces) for name, s in SIGNALS.items() if traces.has(s.needs)}


def features_of(traces: Traces) -> dict[str, Features]:
    """The inputs that depend on no training set, by the classifier that adds them."""
    sets: dict[str, Features] = {"baseline": {}, "control": {}, "trajectory": {}}
    for feeds, name, values in _features(traces):
        sets[feeds][name] = np.where(np.isfinite(values), values, 0).astype(np.float32)
    return sets


def _features(traces: Traces) -> Iterator[tuple[str, str, Floats]]:
    # The baseline gets its measures on two scales. Otherwise late layers, which are curved
    # functions of the last, would be credited with what is only a better fit to the last.
    for column in ("cross_entropy", "entropy"):
        final = np.maximum(traces.by_layer(column)[:, -1], 0)
        yield "baseline", f"final_{column}", traces.mean(final)
        yield "baseline", f"final_log_{column}", traces.mean(np.log(final + 1e-3))
    # A given or chosen answer need not be on top, and a long one is mostly decided by its first
    # token. Layers would be credited with telling what the final one knows of these.
    surprise, rank = np.maximum(traces.by_token("cross_entropy"), 0), traces.by_layer("rank")[:, -1]
    yield "control", "final_log_rank", traces.mean(np.log(rank))
    yield "control", "final_on_top", traces.mean((rank == 1).astype(np.float64))
    yield "control", "first_log_rank", np.log(rank[traces.starts])
    yield "control", "first_cross_entropy", surprise[traces.starts]
    yield "control", "total_cross_entropy", traces.mean(surprise) * traces.lengths
    for name, entry in SIGNALS.items():
        if entry.feeds and traces.has(entry.needs):
            yield entry.feeds, name, entry.score(traces)
    for column, measure in MEASURES.items():
        if traces.has(f"layers.{column}"):
            # These span orders of magnitude, and a linear model would fit their tails alone.
            by_layer = traces.mean(np.log1p(traces.by_layer(column)[:, measure.read_at]))
            for layer, values in enumerate(by_layer.T, measure.read_at.start or 0):
                yield "trajectory", f"{column}@{layer}", values
