"""Named scores of a unit, each meant to rise with uncertainty. None sees the expected answer.

To add one, write a function from `Traces` to a number for each unit, under `@signal`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Floats, Ints

Scorer = Callable[[Traces], Floats]
# A set of features. What needs no layer but the last feeds `baseline`, and so every classifier.
Feeds = Literal["baseline", "trajectory", "samples", "p_true"] | None


@dataclass(frozen=True)
class Signal:
    score: Scorer
    meaning: str
    needs: str  # "table.column": a run that did not store it lacks the signal
    feeds: Feeds
    many_tokens: bool  # it says nothing new where every answer is one token
    extra_tokens: Scorer | None  # what it takes beyond one pass; NaN where that is unknown
    whole_answers: bool  # a sentence has none

    def applies_to(self, traces: Traces) -> bool:
        return traces.has(self.needs) and not (self.whole_answers and traces.sentences is not None)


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
SIGNAL_MEANINGS = {name: measure.meaning for name, measure in MEASURES.items() if measure.meaning}


def signal(
    meaning: str,
    needs: str,
    feeds: Feeds = None,
    many_tokens: bool = False,
    extra_tokens: Scorer | None = None,
    whole_answers: bool = False,
) -> Callable[[Scorer], Scorer]:
    def register(score: Scorer) -> Scorer:
        SIGNALS[score.__name__] = Signal(
            score, meaning, needs, feeds, many_tokens, extra_tokens, whole_answers
        )
        SIGNAL_MEANINGS[score.__name__] = meaning
        return score

    return register


@signal("the first layer from which the emitted token stays on top", "layers.rank", "trajectory")
def settling_depth(traces: Traces) -> Floats:
    """Of the layers that were read. Past the last layer if it ends below."""
    below = traces.at_layers_read("rank") > 1
    next_layer = np.append(traces.layers_read[1:], traces.n_layers + 1.0)
    return traces.mean(np.where(below, next_layer, traces.layers_read[0]).max(axis=1))


@signal("the area under cross-entropy against depth", "layers.cross_entropy", "trajectory")
def cross_entropy_area(traces: Traces) -> Floats:
    area = np.trapezoid(
        traces.at_layers_read("cross_entropy"), np.divide(traces.layers_read, traces.n_layers)
    )
    return traces.mean(np.asarray(area))


@signal("how often the top token changes between layers", "layers.top_token_id", "trajectory")
def top_token_changes(traces: Traces) -> Floats:
    changed = np.diff(traces.at_layers_read("top_token_id")) != 0
    return traces.mean(changed.sum(axis=1, dtype=np.float64))


@signal("how short the steps between layers are", "layers.step_size", "trajectory")
def negative_step_size(traces: Traces) -> Floats:
    return -_relative_step(traces, "step_size")


@signal("how sharp the turns between layers are", "layers.step_angle", "trajectory")
def step_angle(traces: Traces) -> Floats:
    return _relative_step(traces, "step_angle")


def _relative_step(traces: Traces, column: str) -> Floats:
    """Each token's mean step into a layer, as a share of its step from layer 0 to the last."""
    step = traces.at_layers_read(column)[:, int(traces.layers_read[0] == 0) :].mean(axis=1)
    total = traces.by_token(f"total_{column}")
    return traces.mean(np.divide(step, total, out=np.zeros_like(step), where=total > 0))


@signal(
    "how far the answer's mean state turns between layers, less how far it moves",
    "predictions.coe_r",
    whole_answers=True,
)
def negative_coe_r(traces: Traces) -> Floats:
    """arXiv 2410.13640"""
    return -traces.by_answer("coe_r")


@signal(
    "how short the steps of the answer's mean state are, once added up at their angles",
    "predictions.coe_c",
    whole_answers=True,
)
def negative_coe_c(traces: Traces) -> Floats:
    """arXiv 2410.13640"""
    return -traces.by_answer("coe_c")


@signal("how near the final layer's distribution is to a uniform one", "tokens.self_certainty")
def negative_self_certainty(traces: Traces) -> Floats:
    """arXiv 2502.18581"""
    return -traces.mean(traces.by_token("self_certainty"))


@signal(
    "the tokens' doubt, carried along by the attention to the token before",
    "predictions.rauq",
    whole_answers=True,
)
def rauq(traces: Traces) -> Floats:
    """arXiv 2505.20045"""
    return traces.by_answer("rauq")


@signal("the final layer's second logit less its top one", "tokens.margin", "baseline")
def negative_margin(traces: Traces) -> Floats:
    return -traces.mean(traces.by_token("margin"))


@signal(
    "the cross-entropy of the least likely token",
    "tokens.cross_entropy",
    "baseline",
    many_tokens=True,
)
def max_cross_entropy(traces: Traces) -> Floats:
    return traces.max(traces.by_token("cross_entropy"))


@signal("a control: how short the prompt is", "predictions.prompt_tokens", "baseline")
def prompt_shortness(traces: Traces) -> Floats:
    return -np.log1p(traces.prompt_tokens, dtype=np.float64)


@signal("a control: how many tokens were emitted", "tokens.position", "baseline", many_tokens=True)
def answer_length(traces: Traces) -> Floats:
    """Exact matching reads one token, whatever is expected."""
    return np.log(traces.lengths, dtype=np.float64)


@signal("a control: how early the token is in the vocabulary", "tokens.token_id", "baseline")
def low_token_id(traces: Traces) -> Floats:
    """Most tokenizers number their tokens from common to rare."""
    return -traces.mean(np.log1p(traces.by_token("token_id")))


@signal(
    "the share of its words that are in neither the context nor the question", "predictions.context"
)
def novel_words(traces: Traces) -> Floats:
    return traces.novelty["novel_words"]


def context_gain(traces: Traces) -> Floats:
    """(token,) by how many nats the context lowers its cross-entropy."""
    return traces.by_token("cross_entropy_without_context") - traces.by_token("cross_entropy")


@signal(
    "the cross-entropy with the context less that without it",
    "tokens.cross_entropy_without_context",
    extra_tokens=lambda traces: traces.lengths.astype(np.float64),
)
def negative_context_gain(traces: Traces) -> Floats:
    return -traces.mean(context_gain(traces))


@signal(
    "the probability that the context does not entail a sentence; of an answer, the highest",
    "sentences.non_entailment",
    extra_tokens=lambda traces: np.full(len(traces), np.nan),  # those of another model
)
def non_entailment(traces: Traces) -> Floats:
    if traces.sentences is not None:
        return traces.by_sentence("non_entailment")
    sentences = traces.sentence_by_sentence()
    highest = np.full(len(traces), np.nan)
    np.fmax.at(highest, sentences.answer_of_unit, non_entailment(sentences))
    return highest


@signal(
    "minus the log-probability of the whole answer",
    "predictions.sequence_cross_entropy",
    whole_answers=True,
)
def sequence_cross_entropy(traces: Traces) -> Floats:
    return traces.by_answer("sequence_cross_entropy")


def _sum_over_samples(traces: Traces, values: Floats) -> Floats:
    """(sample,) -> (answer,)"""
    answer = traces.answer_of_row(traces.rows.samples)
    return np.asarray(np.bincount(answer, values, minlength=len(traces)), np.float64)


def _mean_over_samples(traces: Traces, values: Floats) -> Floats:
    """(sample,) -> (answer,), with NaN for an answer without samples."""
    count = _sum_over_samples(traces, np.ones(len(values)))
    return _sum_over_samples(traces, values) / np.where(count > 0, count, np.nan)


def _by_sample(traces: Traces, column: str) -> Floats:
    return np.asarray(traces.rows.samples[column].to_numpy(), np.float64)


def _sampled_tokens(traces: Traces) -> Floats:
    """The samples share their prompt's cache, so only their own tokens count."""
    return _sum_over_samples(traces, _by_sample(traces, "n_tokens"))


def _signal_from_samples(meaning: str) -> Callable[[Scorer], Scorer]:
    return signal(
        meaning, "samples.sample", "samples", extra_tokens=_sampled_tokens, whole_answers=True
    )


@_signal_from_samples("the share of samples that differ in meaning from the answer")
def self_consistency(traces: Traces) -> Floats:
    return _mean_over_samples(traces, 1 - _by_sample(traces, "agrees"))


@_signal_from_samples("minus the mean log-probability of each sample's meaning")
def semantic_entropy(traces: Traces) -> Floats:
    """arXiv 2302.09664"""
    samples = traces.rows.samples
    answer = traces.answer_of_row(samples)
    answer_and_cluster = np.column_stack([answer, samples["cluster"].to_numpy()])
    _, meaning = np.unique(answer_and_cluster, axis=0, return_inverse=True)  # (sample,)
    if traces.counts_samples:
        surprise = np.log(np.bincount(answer)[answer] / np.bincount(meaning)[meaning])
    else:
        surprise = -_log_probability_of_meanings(traces, meaning)[meaning]
    # The probabilities of "Paris" and "Paris." overlap, so their sum can pass 1.
    return _mean_over_samples(traces, np.maximum(surprise, 0))


def _log_probability_of_meanings(traces: Traces, meaning: Ints) -> Floats:
    """(sample,) -> (meaning,) the probabilities of its distinct texts, summed."""
    text = traces.rows.samples["text"].combine_chunks().dictionary_encode().indices.to_numpy()
    _, distinct = np.unique(np.column_stack([meaning, text]), axis=0, return_index=True)
    of_texts = -_by_sample(traces, "sequence_cross_entropy")[distinct]
    of_meanings = np.full(meaning.max(initial=0) + 1, -np.inf)
    np.logaddexp.at(of_meanings, meaning[distinct], of_texts)
    return of_meanings


@_signal_from_samples("the whole answer's cross-entropy times the samples' dissimilarity from it")
def cocoa(traces: Traces) -> Floats:
    """arXiv 2502.04964"""
    dissimilarity = _mean_over_samples(traces, 1 - _by_sample(traces, "similarity"))
    return sequence_cross_entropy(traces) * dissimilarity


@signal(
    "minus the log-probability that the model, shown its answer, calls it true",
    "predictions.p_true",
    "p_true",
    extra_tokens=lambda traces: traces.by_answer("p_true_tokens"),
    whole_answers=True,
)
def p_true(traces: Traces) -> Floats:
    """arXiv 2207.05221"""
    return traces.by_answer("p_true")


def signals_of(traces: Traces) -> dict[str, Floats]:
    """All that needs no label and no other answer. Of the measures, the final layer's."""
    scores = {}
    for column in ("cross_entropy", "entropy"):
        scores[column] = traces.mean(traces.at_final_layer(column))
    for name, entry in SIGNALS.items():
        if entry.applies_to(traces):
            scores[name] = entry.score(traces)
    return scores
