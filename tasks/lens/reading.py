"""The logit lens: every measure of every layer. Only the final distribution is ever whole."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from reslens.tasks.forward.sizes import Sizes
from reslens.tasks.lens.readout import Readout
from reslens.tasks.lens.tiles import Reduced, Summer, reduce_earlier, reduce_final, sum_tiles
from reslens.tasks.models.blocks import integers

ALTERNATIVES = 5


class _Seen(NamedTuple):
    logits: Reduced  # (position, layer)
    residuals: Tensor  # (position, layer, width)
    emitted: Tensor  # (position, 1)


def _rank(seen: _Seen) -> Tensor:
    beaten = seen.logits.above.nan_to_num().long().clamp(min=1)
    return torch.where(seen.logits.top == seen.emitted, 1, beaten + 1)


def _step_angle(seen: _Seen) -> Tensor:
    units = torch.nn.functional.normalize(seen.residuals, dim=-1)
    before = units.roll(1, dims=1)
    # Unlike acos of the cosine, this stays exact for small angles.
    return 2 * torch.atan2((units - before).norm(dim=-1), (units + before).norm(dim=-1))


# Each gives (position, layer), and is stored in the column of `layers` that has its name.
# Layer 0 has no step, and holds the whole way to the last layer in its place.
MEASURES: dict[str, Callable[[_Seen], Tensor]] = {
    "cross_entropy": lambda s: s.logits.cross_entropy(s.logits.emitted_logit),
    "entropy": lambda s: s.logits.entropy,
    "kl_to_final": lambda s: (s.logits.from_final - s.logits.entropy[:, -1:]).clamp(min=0),
    "rank": _rank,
    "top_token_id": lambda s: s.logits.top,
    "step_size": lambda s: (s.residuals - s.residuals.roll(1, dims=1)).norm(dim=-1),
    "step_angle": _step_angle,
}


class Reading(SimpleNamespace):
    """The lens at some positions: a tensor for each measure, and those that `read_lens` adds."""

    @staticmethod
    def concat(parts: Sequence["Reading"]) -> "Reading":
        """Also moves them to the CPU: the one point at which a GPU is waited for."""
        names = vars(parts[0])
        return Reading(**{n: torch.cat([getattr(p, n).cpu() for p in parts]) for n in names})

    def take(self, positions: Sequence[int] | Tensor) -> "Reading":
        rows = torch.as_tensor(positions, dtype=torch.long)
        return Reading(**{name: column[rows] for name, column in vars(self).items()})

    def finite(self) -> Tensor:
        """(position,): whether all of a position's numbers are usable."""
        columns = vars(self).values()
        return torch.stack([c.reshape(len(c), -1).isfinite().all(1) for c in columns]).all(0)


def read_lens(
    readout: Readout,
    residuals: Tensor,
    features: Tensor,
    sizes: Sizes,
    expected: Sequence[Sequence[int]],
    emitted: Sequence[int] | None = None,
    summer: Summer = sum_tiles,
) -> Reading:
    """Read (position, layer, width) vectors. Without `emitted`, it is the final layer's top.

    A position is read once, and returned once for each token that is `expected` there.
    """
    device = features.device
    final = readout.logits(features[:, -1])  # (position, vocabulary), soon probabilities
    best, best_ids = final.topk(ALTERNATIVES)
    # A tie goes to the lowest id, as in argmax. NaN equals nothing, and gets the last.
    top = torch.where(best == best[:, :1], best_ids, readout.vocabulary - 1).amin(1)
    tokens = top if emitted is None else integers(emitted, device)

    last = reduce_final(final, top, tokens, sizes)
    earlier = reduce_earlier(readout, features[:, :-1].contiguous(), tokens, final, sizes, summer)
    layers = Reduced(*(torch.cat([e, f[:, None]], 1) for e, f in zip(earlier, last, strict=True)))
    seen = _Seen(layers, residuals.to(device).float(), tokens[:, None])
    rows = integers([at for at, own in enumerate(expected) for _ in own], device)
    reading = Reading(
        **{name: measure(seen) for name, measure in MEASURES.items()},
        token_id=tokens,
        margin=best[:, 0] - best[:, 1],
        alternative_ids=best_ids,
        alternative_probabilities=final.gather(1, best_ids),
    ).take(rows)

    wanted = integers([token for own in expected for token in own], device)
    spans = zip(rows.split(len(features)), wanted.split(len(features)), strict=True)
    logits = torch.cat([readout.logit_of(features[at], token) for at, token in spans])
    other = Reduced(*(column[rows] for column in layers)).cross_entropy(logits)
    is_emitted = (wanted == reading.token_id)[:, None]
    reading.expected_cross_entropy = torch.where(is_emitted, reading.cross_entropy, other)
    return reading
