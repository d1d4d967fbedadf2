"""The classifiers' inputs, which saved detectors name. Only commonness needs other answers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reslens.tasks.signals.signals import MEASURES, SIGNALS, context_gain, non_entailment
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Bools, Floats, Ints

Features = dict[str, NDArray[np.floating[Any]]]  # by name, each (unit,)


def features_of(traces: Traces) -> dict[str, Features]:
    """By the set that they belong to."""
    feature_sets = {
        "baseline": _final_layer(traces) | _signals_feeding("baseline", traces),
        "control": _emitted_tokens(traces),
        "words": _place(traces) | _word_overlap(traces),
        "without_context": _without_context(traces),
        "entailment": _entailment(traces),
        "trajectory": _signals_feeding("trajectory", traces) | _every_layer(traces),
    }
    if traces.sentences is None:
        feature_sets |= {name: _signals_feeding(name, traces) for name in ("samples", "p_true")}
    elif claims := traces.claims:
        feature_sets["words"] |= claims.overlap()
        if traces.has("sentences.contradiction"):
            feature_sets["entailment"] |= claims.entailment()
    return feature_sets


def _final_layer(traces: Traces) -> Features:
    # Each measure comes on two scales. Otherwise late layers, which are curved functions of the
    # last, would be credited with what is only a better fit to the last.
    features = {}
    for column in ("cross_entropy", "entropy"):
        final = np.maximum(traces.at_final_layer(column), 0)
        features[f"final_{column}"] = _as_feature(traces.mean(final))
        features[f"final_log_{column}"] = _as_feature(traces.mean(np.log(final + 1e-3)))
    return features


def _emitted_tokens(traces: Traces) -> Features:
    # A given or chosen answer need not be on top, and a long one is mostly decided by its first
    # token. Layers would be credited with telling what the final one knows of these.
    cross_entropy = np.maximum(traces.by_token("cross_entropy"), 0)
    rank = traces.at_final_layer("rank")
    return {
        "final_log_rank": _as_feature(traces.mean(np.log(rank))),
        "final_on_top": _as_feature(traces.mean((rank == 1).astype(np.float64))),
        "first_log_rank": _as_feature(np.log(rank[traces.starts])),
        "first_cross_entropy": _as_feature(cross_entropy[traces.starts]),
        "total_cross_entropy": _as_feature(traces.mean(cross_entropy) * traces.lengths),
    }


def _place(traces: Traces) -> Features:
    """Where a sentence stands in its answer."""
    if traces.sentences is None:
        return {}
    answer = traces.answer_of_unit
    n_before = np.arange(len(traces)) - np.searchsorted(answer, answer)
    n_sentences = np.bincount(answer)[answer]
    return {
        "log_sentences_before": _as_feature(np.log1p(n_before)),
        "share_of_sentences_before": _as_feature(n_before / n_sentences),
        "is_first_sentence": _as_feature(n_before == 0),
        "is_last_sentence": _as_feature(n_before == n_sentences - 1),
    }


def _word_overlap(traces: Traces) -> Features:
    # On several scales, or attention would be credited with a better fit to the same counts.
    if not traces.has("predictions.context"):
        return {}
    features = {}
    for measure, values in traces.novelty.items():
        features[measure] = _as_feature(values)
        features[f"{measure}_root"] = _as_feature(np.sqrt(values))
    return features


def _without_context(traces: Traces) -> Features:
    if not traces.has("tokens.cross_entropy_without_context"):
        return {}
    gain = context_gain(traces)
    kl = np.maximum(traces.by_token("context_kl"), 0)
    return {
        "context_gain": _as_feature(traces.mean(gain)),
        "context_gain_least": _as_feature(-traces.max(-gain)),
        "context_gain_under_0": _as_feature(traces.mean((gain < 0).astype(np.float64))),
        "context_gain_over_2": _as_feature(traces.mean((gain > 2).astype(np.float64))),
        "context_kl": _as_feature(traces.mean(kl)),
        "context_log_kl": _as_feature(traces.mean(np.log(kl + 1e-3))),
    }


def _entailment(traces: Traces) -> Features:
    if not traces.has("sentences.non_entailment"):
        return {}
    probability = np.clip(np.nan_to_num(non_entailment(traces), nan=0.5), 1e-4, 1 - 1e-4)
    return {
        "non_entailment": _as_feature(probability),
        "non_entailment_log_odds": _as_feature(np.log(probability / (1 - probability))),
    }


def _signals_feeding(feature_set: str, traces: Traces) -> Features:
    return {
        name: _as_feature(signal.score(traces))
        for name, signal in SIGNALS.items()
        if signal.feeds == feature_set and signal.applies_to(traces)
    }


def _every_layer(traces: Traces) -> Features:
    features = {}
    for column, measure in MEASURES.items():
        if not traces.has(f"layers.{column}"):
            continue
        layers = np.intersect1d(traces.layers_read, np.arange(traces.n_layers + 1)[measure.read_at])
        # These span orders of magnitude, and a linear model would fit their tails alone.
        values = traces.mean(np.log1p(traces.by_layer(column)[:, layers]))  # (unit, layer)
        for layer, at_layer in zip(layers, values.T, strict=True):
            features[f"{column}@{layer}"] = _as_feature(at_layer)
    return features


def _as_feature(values: Floats | Bools) -> NDArray[np.floating[Any]]:
    return np.where(np.isfinite(values), values, 0).astype(np.float32)


def count_tokens(traces: Traces, counted: Bools) -> dict[int, int]:
    """How often the `counted` units emit each token id."""
    emitted = traces.integers("token_id")[counted[traces.unit_of_token]]
    token_ids, counts = np.unique(emitted, return_counts=True)
    return dict(zip(token_ids.tolist(), counts.tolist(), strict=True))


def commonness(traces: Traces, counts: Mapping[int, int]) -> Floats:
    """The log of each token's smoothed share of `counts`, averaged over the unit."""
    seen = np.array([counts.get(token, 0) for token in traces.integers("token_id").tolist()])
    return traces.mean(np.log((seen + 1) / (sum(counts.values()) + 1)))


def commonness_elsewhere(traces: Traces, groups: Ints, counted: Bools) -> Floats:
    """`commonness` among the `counted` units of the other groups.

    A new answer's group is absent from the counts. Leaving out a training unit's own group makes
    the number mean the same in training as in use.
    """
    unit = traces.unit_of_token
    token_id, group, is_counted = traces.integers("token_id"), groups[unit], counted[unit]

    def count_with_same(key: Ints) -> Floats:
        """(token,) how many counted tokens have this token's key."""
        _, index = np.unique(key, return_inverse=True)
        return np.asarray(np.bincount(index, is_counted)[index], np.float64)

    token_and_group = token_id * (groups.max(initial=0) + 1) + group
    seen_elsewhere = count_with_same(token_id) - count_with_same(token_and_group)
    total_elsewhere = is_counted.sum() - count_with_same(group)
    return traces.mean(np.log((seen_elsewhere + 1) / (total_elsewhere + 1)))
