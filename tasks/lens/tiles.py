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
_NATS_PER_BIT = math.log(2)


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


class Expected(NamedTuple):
    """Tokens whose rank is wanted beside the emitted one's. A position may have any number."""

    positions: Tensor  # (token,), ascending
    ids: Tensor  # (token,)
    logits: Tensor  # (token, layer)

    def at_layers(self, layers: slice) -> "Expected":
        return self._replace(logits=self.logits[:, layers])


# It also gives, as (token, layer), how many others beat each of the expected tokens.
Summer = Callable[
    [Readout, Tensor, Tensor, Tensor, Tensor, Expected, Sizes], tuple[TileSums, Tensor]
]


def count_above(logits: Tensor, first_id: int, expected: Expected, sizes: Sizes) -> Tensor:
    """(token, layer): how many of a tile's (position, layer, id) logits beat each expected one."""
    above = torch.empty_like(expected.logits)
    if not len(above):
        return above
    step = max(1, sizes.strip // logits[0].numel())
    buffer = logits.new_empty(min(step, len(above)), *logits.shape[1:])
    strips = (whole.split(step) for whole in (expected.positions, expected.logits, above))
    for positions, bar, counts in zip(*strips, strict=True):
        strip = torch.index_select(logits, 0, positions, out=buffer[: len(positions)])
        torch.sum(strip.gt_(bar[..., None]), 2, out=counts)
    columns = expected.ids - first_id
    clamped = columns.clamp(0, logits.shape[2] - 1)
    # As it may, since its logit was rounded apart from the tile.
    beat_itself = logits[expected.positions, :, clamped] > expected.logits
    return above - (beat_itself & (clamped == columns)[:, None]).float()


def reduce_final(logits: Tensor, top: Tensor, emitted: Tensor, sizes: Sizes) -> Reduced:
    """Reduce (position, vocabulary) logits, and turn them into probabilities in place."""
    peak = logits.gather(1, top[:, None])
    emitted_logit = logits.gather(1, emitted[:, None])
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
    return Reduced(
        peak=peak[:, 0],
        log_total=total.log(),
        emitted_logit=emitted_logit[:, 0],
        entropy=entropy,
        from_final=entropy,
        above=above,
        top=top,
    )


def reduce_earlier(
    readout: Readout,
    features: Tensor,
    emitted: Tensor,
    final: Tensor,
    expected: Expected,
    sizes: Sizes,
    summer: Summer,
) -> tuple[Reduced, Tensor]:
    """Reduce the logits of (position, layer, feature), and count those above each expected one.

    `final` is (position, vocabulary).
    """
    bar = readout.logit_of(features, emitted)
    tiles, above_expected = summer(readout, features, emitted, bar, final, expected, sizes)
    # Each tile's sums were taken from its own peak, and move down to the highest of them.
    peak, peak_tile = tiles.peak.max(0)
    drops = tiles.peak - peak
    shares = drops.clamp(min=_FLOOR).exp()
    total = (tiles.total * shares).sum(0)
    weighted = ((tiles.weighted + tiles.total * drops) * shares).sum(0)
    crossed = (tiles.crossed + tiles.mass * drops).sum(0)
    log_total = total.log()
    emitted_logit = tiles.emitted_logit.sum(0)
    beat_itself = emitted_logit > bar  # as it may, since the bar was rounded apart from its tile
    reduced = Reduced(
        peak=peak,
        log_total=log_total,
        emitted_logit=emitted_logit,
        entropy=log_total - weighted / total,
        from_final=log_total - crossed,
        above=tiles.above.sum(0) - beat_itself.float(),
        top=tiles.top.gather(0, peak_tile[None])[0].long(),
    )
    return reduced, above_expected


def sum_tiles(
    readout: Readout,
    features: Tensor,
    emitted: Tensor,
    bar: Tensor,
    final: Tensor,
    expected: Expected,
    sizes: Sizes,
) -> tuple[TileSums, Tensor]:
    """`bar` is the (position, layer) logit that `above` counts against."""
    n_positions, n_layers = bar.shape
    n_rows = n_positions * n_layers
    tile_width = min(readout.vocabulary, sizes.tile_width(n_rows))
    starts = range(0, readout.vocabulary, tile_width)
    strip_positions = min(n_positions, max(1, sizes.strip // (n_layers * tile_width)))

    tiles = TileSums(*final.new_zeros(len(TileSums._fields), len(starts), n_positions, n_layers))
    tile_buffer = final.new_empty(n_rows * tile_width)
    strip_buffer = final.new_empty(strip_positions * n_layers * tile_width)
    above_expected = torch.zeros_like(expected.logits)
    highest_so_far = torch.full_like(bar, -torch.inf)
    for index, start in enumerate(starts):
        tile = slice(start, start + tile_width)
        sums = TileSums(*(field[index] for field in tiles))  # views, which are filled in place
        final_p = final[:, None, tile]
        width = final_p.shape[2]  # the last tile may be narrower
        out = tile_buffer[: n_rows * width].view(n_rows, width)
        logits = readout.logits(features.flatten(0, 1), tile, out).view(*bar.shape, width)
        sums.emitted_logit[:] = _pick(logits, emitted - start)
        above_expected += count_above(logits, start, expected, sizes)
        sums.mass[:] = final_p.sum(2)
        # One split of each is quicker than a slice of each for every strip.
        strips = [whole.split(strip_positions) for whole in (logits, final_p, bar, *sums)]
        for strip_logits, strip_p, strip_bar, *strip_sums in zip(*strips, strict=True):
            _sum_strip(strip_logits, strip_p, strip_bar, strip_buffer, TileSums(*strip_sums))
        sums.top[:] = _top(logits, needed=sums.peak > highest_so_far) + start
        torch.maximum(highest_so_far, sums.peak, out=highest_so_far)
    return tiles, above_expected


def _pick(logits: Tensor, columns: Tensor) -> Tensor:
    """(position, layer): the logit in each position's column, or 0 where the tile lacks that."""
    columns = columns[:, None, None].expand(*logits.shape[:2], 1)
    clamped = columns.clamp(0, logits.shape[2] - 1)
    return torch.where(clamped == columns, logits.gather(2, clamped), 0)[..., 0]


def _sum_strip(
    logits: Tensor, final_p: Tensor, bar: Tensor, buffer: Tensor, sums: TileSums
) -> None:
    """Changes `logits` in place, but keeps each row's highest where it is."""
    scratch = buffer[: logits.numel()].view_as(logits)
    torch.amax(logits, 2, out=sums.peak)
    torch.sum(torch.gt(logits, bar[..., None], out=scratch), 2, out=sums.above)
    logits.sub_(sums.peak[..., None])
    torch.sum(torch.mul(logits, final_p, out=scratch), 2, out=sums.crossed)
    # In bits, since exp2 is the quicker on a CPU.
    bits = logits.mul_(1 / _NATS_PER_BIT).clamp_(min=_FLOOR / _NATS_PER_BIT)
    torch.sum(torch.exp2(bits, out=scratch), 2, out=sums.total)
    torch.sum(scratch.mul_(bits), 2, out=sums.weighted).mul_(_NATS_PER_BIT)


def _top(logits: Tensor, needed: Tensor) -> Tensor:
    if not logits.is_cpu:  # picking rows would wait for the device
        return logits.argmax(2)
    # After the first tiles few rows reach a new peak, and numpy's argmax is vectorised.
    top = torch.zeros_like(needed, dtype=torch.long)
    top[needed] = torch.from_numpy(logits[needed].numpy().argmax(1))
    return top
