"""Reductions over the vocabulary that never leave the cache.

A product is fastest when it is large, and the passes over its result when they are small. So the
logits come a tile of the vocabulary at a time, and are reduced a strip of rows at a time.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from reslens.tasks.forward.sizes import Sizes
from reslens.tasks.lens.readout import Readout

# exp() of anything lower adds nothing to a float32 sum, and on a CPU an underflow takes a
# hundred times as long as an ordinary value.
_FLOOR = -60.0


class Reduced(NamedTuple):
    """One number for each row. Logits are kept apart from their peak, to lose no digits."""

    peak: Tensor
    log_total: Tensor  # the log-sum-exp is peak + log_total
    emitted_logit: Tensor
    entropy: Tensor
    cross_entropy_of_final: Tensor  # to the final layer's whole distribution
    above: Tensor  # how many tokens beat the emitted one
    top: Tensor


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
    readout: Readout, features: Tensor, emitted: Tensor, final: Tensor, sizes: Sizes
) -> Reduced:
    """Reduce the logits of (position, layer, feature). `final` is (position, vocabulary)."""
    positions, depth, _ = features.shape
    rows = positions * depth
    size = min(readout.vocabulary, sizes.tile_width(rows))
    starts = range(0, readout.vocabulary, size)
    step = min(positions, max(1, sizes.strip // (depth * size)))
    emitted = emitted[:, None, None].expand(-1, depth, 1)
    offsets = emitted % size
    threshold = readout.logit_of(features, emitted[:, 0, 0])[..., None]

    # (tile, position, layer). Sums are taken of the logits less their tile's peak.
    peaks, sums, weighted, crossed, above, picked = final.new_empty(
        6, len(starts), positions, depth
    )
    masses = final.new_empty(len(starts), positions, 1)
    top = _RunningTop(rows, final.device)
    product, buffer = final.new_empty(rows * size), final.new_empty(step * depth * size)
    for at, start in enumerate(starts):
        width = min(size, readout.vocabulary - start)
        tile = slice(start, start + width)
        flat = readout.logits(features.flatten(0, 1), tile, product[: rows * width].view(rows, -1))
        logits, weights = flat.view(positions, depth, width), final[:, None, tile]
        picked[at] = logits.gather(2, offsets.clamp(max=width - 1))[..., 0]
        torch.sum(weights, 2, out=masses[at])
        parts = (
            logits,
            weights,
            threshold,
            peaks[at],
            above[at],
            crossed[at],
            sums[at],
            weighted[at],
        )
        for strip, weight, bar, peak, *out in zip(*(p.split(step) for p in parts), strict=True):
            scratch = buffer[: strip.numel()].view_as(strip)
            torch.amax(strip, 2, out=peak)
            torch.sum(torch.gt(strip, bar, out=scratch), 2, out=out[0])
            torch.sum(torch.mul(strip.sub_(peak[..., None]), weight, out=scratch), 2, out=out[1])
            torch.sum(torch.exp(strip.clamp_(min=_FLOOR), out=scratch), 2, out=out[2])
            torch.sum(scratch.mul_(strip), 2, out=out[3])
        top.update(flat, peaks[at].flatten(), start)

    peak = peaks.amax(0)
    drops = peaks - peak
    shares = drops.clamp(min=_FLOOR).exp()
    total = (sums * shares).sum(0)
    emitted_logit = picked.gather(0, emitted[None, ..., 0] // size)[0]
    return Reduced(
        peak,
        total.log(),
        emitted_logit,
        total.log() - ((weighted + sums * drops) * shares).sum(0) / total,
        total.log() - (crossed + masses * drops).sum(0),
        # The threshold was rounded apart from its tile, so the token may have beaten itself.
        above.sum(0) - (emitted_logit > threshold[..., 0]).float(),
        top.ids.view(positions, depth),
    )


class _RunningTop:
    def __init__(self, rows: int, device: torch.device) -> None:
        self.ids = torch.zeros(rows, dtype=torch.long, device=device)
        self._best = torch.full((rows,), -torch.inf, device=device)

    def update(self, logits: Tensor, peaks: Tensor, start: int) -> None:
        improved = peaks > self._best
        if logits.is_cpu:  # after the first tiles few rows need it, and numpy's is vectorised
            rows = improved.nonzero()[:, 0]
            self.ids[rows] = torch.from_numpy(logits[rows].numpy().argmax(1)) + start
        else:  # nonzero() would wait for the device
            self.ids = torch.where(improved, logits.argmax(1) + start, self.ids)
        torch.maximum(self._best, peaks, out=self._best)
