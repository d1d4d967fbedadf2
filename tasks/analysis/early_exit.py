"""Early exit: how many layers could have been left out, and what that would have changed.

The view `early_exit` has the same numbers for all tokens. The choice of a rule needs them by group.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from reslens.storage.exit_rules import CONFIDENCES
from reslens.storage.run_summary import EarlyExit
from reslens.tasks.classify.units import Units
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Bools, Floats, Ints
from reslens.tasks.stats.bootstrap import bootstrap_of
from reslens.tasks.stats.estimates import Estimate

SAME_TOKENS = 0.95  # the share that a chosen rule must keep
MIN_GROUPS = 10


class Rule(NamedTuple):
    name: Literal["layer", "confidence"]
    threshold: float


class Outcome(NamedTuple):
    """Shares. An answer is the same if all its tokens are."""

    layers_saved: float
    same_token: float
    same_answer: float
    accuracy: float | None


@dataclass(frozen=True)
class ExitCurves:
    by_rule: dict[Rule, Outcome]  # in the order of each kind's thresholds
    oracle: Outcome  # each token leaves at the first layer after 0 that has it on top
    summary: EarlyExit


class _Exits:
    """A token's exit is its place among the layers that were read."""

    def __init__(self, answers: Units) -> None:
        self._answers, self._traces = answers, answers.traces
        top_tokens = self._traces.at_layers_read("top_token_id")
        self._is_same = top_tokens == top_tokens[:, -1:]  # (token, place)
        self._layers = np.array(self._traces.layers_read)
        self._is_correct = self._correct_at_each_place()

    def of_each_rule(self) -> Iterator[tuple[Rule, Ints]]:
        for place, layer in enumerate(self._traces.layers_read):
            yield Rule("layer", layer), np.full(len(self._is_same), place)
        confidence = self._traces.at_layers_read("top_probability")
        if not np.isnan(confidence).any():
            confidence[:, self._layers == 0], confidence[:, -1] = 0, 1
            for threshold in CONFIDENCES:
                yield Rule("confidence", threshold), (confidence >= threshold).argmax(axis=1)

    def of_oracle(self) -> Ints:
        return np.asarray((self._is_same & (self._layers > 0)).argmax(axis=1))

    def saved(self, places: Ints) -> Floats:
        """(token,) as a share of the layers."""
        return np.asarray(1 - self._layers[places] / self._traces.n_layers)

    def same(self, places: Ints) -> Bools:
        """(token,)"""
        return np.asarray(self._is_same[np.arange(len(places)), places])

    def outcome(self, places: Ints) -> Outcome:
        same, accuracy = self.same(places), None
        if self._is_correct is not None:
            is_correct = self._is_correct[np.arange(len(places)), places]
            accuracy = float(is_correct[self._answers.labelled].mean())
        same_answer = np.logical_and.reduceat(same, self._traces.starts).mean()
        saved = self.saved(places).mean()
        return Outcome(float(saved), float(same.mean()), float(same_answer), accuracy)

    def _correct_at_each_place(self) -> Bools | None:
        """(answer, place), if each answer was read at one token, and that is the top one."""
        traces, labelled = self._traces, self._answers.labelled
        if traces.lengths.max() > 1 or (traces.at_final_layer("rank") > 1).any():
            return None
        expected_rank = traces.at_layers_read("expected_rank")
        if not labelled.any() or np.isnan(expected_rank[labelled]).any():
            return None
        return np.where(self._is_same, ~self._answers.wrong[:, None], expected_rank == 1)


def early_exit_of(answers: Units) -> ExitCurves | None:
    """None without a token or an inner layer."""
    traces = answers.traces
    if not len(traces) or not traces.inner_layers:
        return None
    exits = _Exits(answers)
    groups = answers.groups[traces.unit_of_token]
    chooses = _half_of(groups)
    by_rule, candidates = {}, []
    for rule, places in exits.of_each_rule():
        by_rule[rule] = exits.outcome(places)
        if exits.same(places)[chooses].mean() >= SAME_TOKENS:  # as it is at the last layer
            candidates.append((exits.saved(places)[chooses].mean(), rule))
    oracle = exits.outcome(exits.of_oracle())
    cautions = " ".join(_cautions(traces, by_rule))
    if len(np.unique(groups)) < MIN_GROUPS:
        text = f"It takes {MIN_GROUPS} groups of examples to choose an early exit and to test it."
        summary = EarlyExit(oracle_layers_saved=oracle.layers_saved, text=f"{text} {cautions}")
        return ExitCurves(by_rule, oracle, summary)

    _, best = max(candidates)
    places = next(places for rule, places in exits.of_each_rule() if rule == best)
    saved = float(exits.saved(places)[~chooses].mean())
    same = _share_with_interval(exits.same(places)[~chooses], groups[~chooses])
    summary = EarlyExit(
        rule=best.name,
        threshold=best.threshold,
        layers_saved=saved,
        same_token=same.value,
        low=same.low,
        high=same.high,
        oracle_layers_saved=oracle.layers_saved,
        text=f"{_describe(best, traces.n_layers, saved, same)} {cautions}",
    )
    return ExitCurves(by_rule, oracle, summary)


def _half_of(groups: Ints) -> Bools:
    """Whether each is among a seeded half of the groups, which has at least one."""
    distinct = np.random.default_rng(0).permutation(np.unique(groups))
    return np.isin(groups, distinct[::2])


def _share_with_interval(same: Bools, groups: Ints) -> Estimate:
    bootstrap = bootstrap_of(~same, groups)
    if bootstrap is None:
        return Estimate(float(same.mean()))
    resampled = bootstrap.means(same.astype(np.float64), np.ones_like(same))
    return bootstrap.estimate(float(same.mean()), resampled)


def _describe(rule: Rule, n_layers: int, saved: float, same: Estimate) -> str:
    aim = f"{SAME_TOKENS:.0%} of tokens the same"
    if rule == Rule("layer", n_layers):
        return f"No early exit saves a layer and keeps {aim}, on half of the data."
    if rule.name == "layer":
        stop = f"after layer {rule.threshold} of {n_layers}"
    else:
        stop = f"once a layer's top token has a probability of {rule.threshold:g}"
    kept = f"{same.value:.1%} of cases"
    if same.low is not None:
        kept += f" (95% interval {same.low:.1%} to {same.high:.1%})"
    return (
        f"Stopping early, {stop}, skips {saved:.1%} of the layers and gives the same token in "
        f"{kept}. The rule was chosen on half of the data to keep {aim}, and measured on "
        "the other half."
    )


def _cautions(traces: Traces, by_rule: dict[Rule, Outcome]) -> Iterator[str]:
    yield "These are layers counted, not seconds."
    if traces.lengths.max() > 1:
        yield "A reply's later tokens saw the full model's earlier ones."
    if len(traces.layers_read) <= traces.n_layers:
        yield f"Only layers {', '.join(map(str, traces.layers_read))} were read."
    if all(rule.name == "layer" for rule in by_rule):
        yield "The run lacks the top tokens' probabilities, so only fixed layers are tried."
