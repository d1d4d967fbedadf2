"""The logit lens: every measure of every layer. Only the final distribution is ever whole."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from reslens.tasks.forward.sizes import Sizes
from reslens.tasks.lens.readout import Readout
from reslens.tasks.lens.state_steps import StateSteps
from reslens.tasks.lens.tiles import (
    Expected,
    Reduced,
    Summer,
    count_above,
    reduce_earlier,
    reduce_final,
    sum_tiles,
)
from reslens.tasks.models.blocks import integers

ALTERNATIVES = 5


class _Observed(NamedTuple):
    logits: Reduced  # (position, layer)
    steps: StateSteps  # (position, layer)
    emitted: Tensor  # (position, 1)


def _cross_entropy(observed: _Observed) -> Tensor:
    return observed.logits.cross_entropy(observed.logits.emitted_logit)


def _kl_to_final(observed: _Observed) -> Tensor:
    final_entropy = observed.logits.entropy[:, -1:]
    return (observed.logits.from_final - final_entropy).clamp(min=0)


def _rank(tokens: Tensor, above: Tensor, top: Tensor) -> Tensor:
    """It is 1 for the top token alone, also in a tie."""
    return torch.where(top == tokens, 1, above.nan_to_num().long().clamp(min=1) + 1)


# Each gives the field of `Reading`, and the column of `layers`, that has its name.
MEASURES: dict[str, Callable[[_Observed], Tensor]] = {
    "cross_entropy": _cross_entropy,
    "entropy": lambda observed: observed.logits.entropy,
    "kl_to_final": _kl_to_final,
    "rank": lambda observed: _rank(observed.emitted, observed.logits.above, observed.logits.top),
    "top_token_id": lambda observed: observed.logits.top,
    "step_size": lambda observed: observed.steps.size,
    "step_angle": lambda observed: observed.steps.angle,
    "top_probability": lambda observed: (-observed.logits.log_total).exp(),
}


@dataclass(frozen=True, eq=False)
class Reading:
    """The lens at some positions, with a row for each token that was expected at each."""

    # (row, layer)
    cross_entropy: Tensor
    expected_cross_entropy: Tensor
    entropy: Tensor
    kl_to_final: Tensor
    rank: Tensor
    top_token_id: Tensor
    top_probability: Tensor
    expected_rank: Tensor
    # From the layer before, whether that was read or not. Layer 0's mean nothing.
    step_size: Tensor
    step_angle: Tensor
    # (row,), from layer 0 to the last
    total_step_size: Tensor
    total_step_angle: Tensor
    # (row,), of the final layer
    token_id: Tensor
    margin: Tensor
    self_certainty: Tensor
    # (row, alternative), of the final layer
    alternative_ids: Tensor
    alternative_probabilities: Tensor

    @staticmethod
    def concat(parts: Sequence["Reading"]) -> "Reading":
        """Also moves them to the CPU."""
        joined = {}
        for name in vars(parts[0]):
            joined[name] = torch.cat([getattr(part, name).cpu() for part in parts])
        return Reading(**joined)

    def take(self, rows: Sequence[int]) -> "Reading":
        index = torch.as_tensor(rows, dtype=torch.long)
        return Reading(**{name: column[index] for name, column in vars(self).items()})

    def finite(self) -> Tensor:
        """(row,): whether all of a row's numbers are usable."""
        by_field = [
            field.reshape(len(field), -1).isfinite().all(1) for field in vars(self).values()
        ]
        return torch.stack(by_field).all(0)


def read_lens(
    readout: Readout,
    residuals: Tensor,
    features: Tensor,
    sizes: Sizes,
    expected: Sequence[Sequence[int]],
    emitted: Sequence[int] | None = None,
    summer: Summer = sum_tiles,
    layers: Sequence[int] | None = None,
) -> Reading:
    """Read (position, layer, width) vectors. Without `emitted`, it is the final layer's top.

    `features` are those of `layers`, which are by default all. A position is read once, and
    returned once for each token that is `expected` there, or else for the emitted one.
    """
    device = features.device
    final = readout.logits(features[:, -1])  # (position, vocabulary), soon probabilities
    best, best_ids = final.topk(ALTERNATIVES)
    # A tie goes to the lowest id, as in argmax. NaN equals nothing, and gets the last.
    top = torch.where(best == best[:, :1], best_ids, readout.vocabulary - 1).amin(1)
    tokens = top if emitted is None else integers(emitted, device)
    wanted = _with_logits(expected, readout, features)
    mean_logit = final.mean(1)

    above = count_above(final[:, None], 0, wanted.at_layers(slice(-1, None)), sizes)
    last = reduce_final(final, top, tokens, sizes)
    logits = Reduced(*(at_end[:, None] for at_end in last))
    if features.shape[1] > 1:
        inner, inner_wanted = features[:, :-1].contiguous(), wanted.at_layers(slice(-1))
        earlier, above_earlier = reduce_earlier(
            readout, inner, tokens, final, inner_wanted, sizes, summer
        )
        logits = Reduced(*(torch.cat(pair, 1) for pair in zip(earlier, logits, strict=True)))
        above = torch.cat([above_earlier, above], 1)

    steps = StateSteps.of(residuals.to(device))
    observed = _Observed(logits, steps if layers is None else steps.at(layers), tokens[:, None])
    by_position = {name: measure(observed) for name, measure in MEASURES.items()}
    by_position |= {
        "total_step_size": steps.size[:, 0],
        "total_step_angle": steps.angle[:, 0],
        "token_id": tokens,
        "margin": best[:, 0] - best[:, 1],
        "self_certainty": last.cross_entropy(mean_logit) - math.log(readout.vocabulary),
        "alternative_ids": best_ids,
        "alternative_probabilities": final.gather(1, best_ids),
    }
    return _with_expected(by_position, expected, wanted, logits, above)


def _with_logits(expected: Sequence[Sequence[int]], readout: Readout, features: Tensor) -> Expected:
    device = features.device
    positions = integers([place for place, ids in enumerate(expected) for _ in ids], device)
    token_ids = integers([token for ids in expected for token in ids], device)
    # In parts, so that the features are never held more than twice.
    parts = zip(positions.split(len(features)), token_ids.split(len(features)), strict=True)
    logits = torch.cat([readout.logit_of(features[part], ids) for part, ids in parts])
    return Expected(positions, token_ids, logits)


def _with_expected(
    by_position: dict[str, Tensor],
    expected: Sequence[Sequence[int]],
    wanted: Expected,
    logits: Reduced,
    above: Tensor,
) -> Reading:
    """Where the expected token is the emitted one, it gets that one's very numbers."""
    places = [place for place, ids in enumerate(expected) for _ in range(max(1, len(ids)))]
    positions = integers(places, above.device)
    by_row = {name: values[positions] for name, values in by_position.items()}
    rows = integers([row for row, place in enumerate(places) if expected[place]], above.device)
    there = Reduced(*(field[wanted.positions] for field in logits))
    is_emitted = (wanted.ids == by_row["token_id"][rows])[:, None]
    for name, computed in (
        ("cross_entropy", there.cross_entropy(wanted.logits)),
        ("rank", _rank(wanted.ids[:, None], above, there.top)),
    ):
        values = torch.where(is_emitted, by_row[name][rows], computed)
        by_row[f"expected_{name}"] = by_row[name].index_copy(0, rows, values)
    return Reading(**by_row)
