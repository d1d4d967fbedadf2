"""Named scores of an answer, each meant to rise with uncertainty. None sees the expected answer.

To add one, write a function from `Traces` to a number for each answer, under `@signal`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from reslens.tasks.analysis.results import Floats
from reslens.tasks.analysis.traces import Traces

Score = Callable[[Traces], Floats]
Features = dict[str, NDArray[np.float32]]  # by name, each (answer,)


@dataclass(frozen=True)
class Signal:
    score: Score
    meaning: str
    needs: str  # "table.column": a run that did not store it lacks the signal
    # What needs no layer but the last feeds `baseline`, and so every classifier.
    feeds: Literal["baseline", "trajectory"] | None
    many_tokens: bool  # it says nothing new where every answer is one token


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


def signal(
    meaning: str,
    needs: str,
    feeds: Literal["baseline", "trajectory"] | None = None,
    many_tokens: bool = False,
) -> Callable[[Score], Score]:
    def listed(score: Score) -> Score:
        SIGNALS[score.__name__] = Signal(score, meaning, needs, feeds, many_tokens)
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


def signals_of(traces: Traces) -> dict[str, Floats]:
    return {name: s.score(traces) for name, s in SIGNALS.items() if traces.has(s.needs)}


def features_of(traces: Traces) -> dict[str, Features]:
    """The inputs that depend on no training set, by the classifier that adds them."""
    sets: dict[str, Features] = {"baseline": {}, "trajectory": {}}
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
    for name, entry in SIGNALS.items():
        if entry.feeds and traces.has(entry.needs):
            yield entry.feeds, name, entry.score(traces)
    for column, measure in MEASURES.items():
        if traces.has(f"layers.{column}"):
            # These span orders of magnitude, and a linear model would fit their tails alone.
            by_layer = traces.mean(np.log1p(traces.by_layer(column)[:, measure.read_at]))
            for layer, values in enumerate(by_layer.T, measure.read_at.start or 0):
                yield "trajectory", f"{column}@{layer}", values
