"""Reductions over the vocabulary that never leave the cache.

A product is fastest when it is large, and the passes over its result when they are small. So the
logits come a tile of the vocabulary at a time, and are reduced a strip of rows at a time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from reslens.tasks.forward.sizes import Sizes
from reslens.tasks.lens.readout import Readout

# exp() of anything lower adds nothing to a float32 sum, and on a CPU an underflow takes a
# hundred times as long as an ordinary value.
_FLOOR = -60.0
_BIT = math.log(2)


class Reduced(NamedTuple):
    """One number for each row. Logits are kept apart from their peak, to lose no digits."""

    peak: Tensor
    log_total: Tensor  # the log-sum-exp is peak + log_total
    emitted_logit: Tensor
    entropy: Tensor
    from_final: Tensor  # the cross-entropy from the final layer's whole distribution
    above: Tensor  # how many tokens beat the emitted one
    top: Tensor

    def cross_entropy(self, logit: Tensor) -> Tensor:
        return self.log_total + (self.peak - logit).clamp(min=0)


class TileSums(NamedTuple):
    """(tile, position, layer). With x a logit less its tile's peak, and p its final probability:"""

    peak: Tensor
    total: Tensor  # of exp(x)
    weighted: Tensor  # of x exp(x)
    crossed: Tensor  # of x p
    mass: Tensor  # of p
    above: Tensor
    emitted_logit: Tensor  # 0 in the tiles that lack it
    top: Tensor


Summer = Callable[[Readout, Tensor, Tensor, Tensor, Tensor, Sizes], TileSums]


def reduce_final(logits: Tensor, top: Tensor, emitted: Tensor, sizes: Sizes) -> Reduced:
    """Reduce (position, vocabulary) logits, and turn them into probabilities in place."""
    peak, emitted_logit = logits.gather(1, top[:, None]), logits.gather(1, emitted[:, None])
    above, total, weighted = logits.new_empty(3, len(logits))
    step = max(1, sizes.strip // logits.shape[1])
    buffer = torch.empty_like(logits[:step])
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        strip = logits[rows]
        scratch = buffer[: len(strip)]
        torch.sum(torch.gt(strip, emitted_logit[rows], out=scratch), 1, out=above[rows])
        torch.exp(strip.sub_(peak[rows]).clamp_(min=_FLOOR), out=scratch)
        torch.sum(scratch, 1, out=total[rows])
        torch.sum(strip.mul_(scratch), 1, out=weighted[rows])
        torch.div(scratch, total[rows, None], out=strip)
    entropy = total.log() - weighted / total
    return Reduced(peak[:, 0], total.log(), emitted_logit[:, 0], entropy, entropy, above, top)


def reduce_earlier(
    readout: Readout, features: Tensor, emitted: Tensor, final: Tensor, sizes: Sizes, summer: Summer
) -> Reduced:
    """Reduce the logits of (position, layer, feature). `final` is (position, vocabulary)."""
    bar = readout.logit_of(features, emitted)
    tiles = summer(readout, features, emitted, bar, final, sizes)
    peak, highest = tiles.peak.max(0)
    drops = tiles.peak - peak
    shares = drops.clamp(min=_FLOOR).exp()
    total = (tiles.total * shares).sum(0)
    emitted_logit = tiles.emitted_logit.sum(0)
    return Reduced(
        peak,
        total.log(),
        emitted_logit,
        total.log() - ((tiles.weighted + tiles.total * drops) * shares).sum(0) / total,
        total.log() - (tiles.crossed + tiles.mass * drops).sum(0),
        # The bar was rounded apart from its tile, so the token may have beaten itself.
        tiles.above.sum(0) - (emitted_logit > bar).float(),
        tiles.top.gather(0, highest[None])[0].long(),
    )


def sum_tiles(
    readout: Readout, features: Tensor, emitted: Tensor, bar: Tensor, final: Tensor, sizes: Sizes
) -> TileSums:
    """`bar` is the (position, layer) logit that `above` counts against."""
    size = min(readout.vocabulary, sizes.tile_width(bar.numel()))
    starts = range(0, readout.vocabulary, size)
    step = max(1, sizes.strip // (bar.shape[1] * size))
    tiles = TileSums(*final.new_zeros(len(TileSums._fields), len(starts), *bar.shape))
    product, scratch = (
        final.new_empty(bar.numel() * size),
        final.new_empty(bar[:step].numel() * size),
    )
    highest = torch.full_like(bar, -torch.inf)
    for at, start in enumerate(starts):
        tile, sums = slice(start, start + size), TileSums(*(column[at] for column in tiles))
        weights = final[:, None, tile]
        width = weights.shape[2]
        out = product[: bar.numel() * width].view(-1, width)
        logits = readout.logits(features.flatten(0, 1), tile, out).view(*bar.shape, width)
        offsets = (emitted - start)[:, None, None].expand(*bar.shape, 1)
        inside = offsets.clamp(0, width - 1)
        sums.emitted_logit[:] = torch.where(inside == offsets, logits.gather(2, inside), 0)[..., 0]
        sums.mass[:] = weights.sum(2)
        strips = (whole.split(step) for whole in (logits, weights, bar, *sums))
        for strip, weight, level, *into in zip(*strips, strict=True):
            _sum_strip(strip, weight, level, scratch, TileSums(*into))
        sums.top[:] = _top(logits, needed=sums.peak > highest) + start
        torch.maximum(highest, sums.peak, out=highest)
    return tiles


def _sum_strip(logits: Tensor, weights: Tensor, bar: Tensor, room: Tensor, sums: TileSums) -> None:
    """Changes `logits` in place, but keeps each row's highest where it is."""
    scratch = room[: logits.numel()].view_as(logits)
    torch.amax(logits, 2, out=sums.peak)
    torch.sum(torch.gt(logits, bar[..., None], out=scratch), 2, out=sums.above)
    logits.sub_(sums.peak[..., None])
    torch.sum(torch.mul(logits, weights, out=scratch), 2, out=sums.crossed)
    bits = logits.mul_(1 / _BIT).clamp_(min=_FLOOR / _BIT)  # exp2 is the quicker on a CPU
    torch.sum(torch.exp2(bits, out=scratch), 2, out=sums.total)
    torch.sum(scratch.mul_(bits), 2, out=sums.weighted).mul_(_BIT)


def _top(logits: Tensor, needed: Tensor) -> Tensor:
    if not logits.is_cpu:  # picking rows would wait for the device
        return logits.argmax(2)
    # After the first tiles few rows reach a new peak, and numpy's argmax is vectorised.
    top = torch.zeros_like(needed, dtype=torch.long)
    top[needed] = torch.from_numpy(logits[needed].numpy().argmax(1))
    return top
