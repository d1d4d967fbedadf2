"""Launching the fused kernel, and the trial that it must pass on a card before it is used."""

import logging
import math
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reslens.core.errors import first_line
from reslens.tasks.forward.sizes import Sizes
from reslens.tasks.lens.readout import Readout
from reslens.tasks.lens.tiles import Expected, Reduced, Summer, TileSums, reduce_earlier, sum_tiles

LAUNCH = {"num_warps": 8, "num_stages": 3, "enable_fp_fusion": True}
_ROW_BLOCKS = 16  # that run together
_TOLERANCE_NATS = 2e-3
_log = logging.getLogger(__name__)


class Trial(NamedTuple):
    finding: str
    agreed: bool | None = None  # None where it did not run
    use: bool = False


def constants(readout: Readout, depth: int) -> dict[str, Any]:
    """What the kernel is compiled for. Its blocks fit the registers, and 99 KB of shared memory."""
    vocabulary, features = readout.weight.shape
    weight_bytes = readout.weight.itemsize
    return {
        "DEPTH": depth,
        "FEATURES": features,
        "VOCABULARY": vocabulary,
        "ROWS": 128,
        "TOKENS": 256 // weight_bytes,
        "STEPS": 4 * weight_bytes,
        "CHUNK": 128 // weight_bytes,
        "SCALE": readout.scale,
        "CAP": readout.cap,
    }


def sum_fused(
    readout: Readout,
    features: Tensor,
    emitted: Tensor,
    bar: Tensor,
    final: Tensor,
    expected: Expected,
    sizes: Sizes,
) -> tuple[TileSums, Tensor]:
    """`sum_tiles`, with no logit written to memory. So `sizes` have no bearing on it."""
    from reslens.tasks.lens.kernel import sum_logits

    fixed = constants(readout, bar.shape[1])
    tiles = math.ceil(readout.vocabulary / (fixed["TOKENS"] * fixed["STEPS"]))
    row_blocks = math.ceil(bar.numel() / fixed["ROWS"])
    grid = (min(row_blocks, _ROW_BLOCKS), tiles, math.ceil(row_blocks / _ROW_BLOCKS))
    out = final.new_empty(len(TileSums._fields), tiles, *bar.shape)
    above_expected = final.new_zeros(expected.logits.shape)
    starts = torch.searchsorted(expected.positions, torch.arange(len(bar) + 1, device=bar.device))
    inputs = (features, readout.weight, readout.bias, emitted, bar, final)
    tensors = [tensor if tensor is None else tensor.contiguous() for tensor in inputs]
    # Copies are aligned, so that the kernel is not compiled anew for a view.
    tensors += [starts, expected.ids.clone(), expected.logits.flatten().clone(), above_expected]
    with torch.cuda.device_of(final):
        sum_logits[grid](*tensors, out, bar.numel(), **fixed, **LAUNCH)
    return TileSums(*out), above_expected


def try_kernel(readout: Readout, sizes: Sizes, depth: int, kernel: Summer = sum_fused) -> Trial:
    """Compare it with the plain path, on the model's own head: one position, then a full batch."""
    try:
        for positions in (1, sizes.lens_positions):
            inputs = (readout, *_random_inputs(readout, positions, depth), sizes)
            fused, plain = (_by_name(*reduce_earlier(*inputs, way)) for way in (kernel, sum_tiles))
            if wrong := _disagreement(fused, plain, readout.vocabulary):
                _log.warning("the fused kernel is not used, as its %s is wrong on this GPU", wrong)
                return Trial(f"its {wrong} differs from the plain path's", agreed=False)
        fused_seconds = min(_seconds(inputs, kernel) for _ in range(3))
        plain_seconds = min(_seconds(inputs, sum_tiles) for _ in range(3))
    except Exception as error:  # no Triton, no C compiler, or a card that it does not serve
        _log.debug("the fused kernel does not run", exc_info=True)
        return Trial(f"it does not run: {first_line(error)}")
    finding = f"it agrees, and takes {fused_seconds / plain_seconds:.2f} of the plain time"
    return Trial(finding, agreed=True, use=fused_seconds < plain_seconds)


def _random_inputs(
    readout: Readout, positions: int, depth: int
) -> tuple[Tensor, Tensor, Tensor, Expected]:
    """What `reduce_earlier` reads, with logits that spread as real ones do."""
    weight = readout.weight
    generator = torch.Generator(weight.device).manual_seed(0)
    shape = (positions, depth + 1, weight.shape[1])
    features = torch.randn(shape, generator=generator, device=weight.device)
    features *= 3 / (abs(readout.scale) * weight[:4096].float().norm(dim=1).mean())
    features = features.to(weight.dtype)
    final = readout.logits(features[:, -1]).softmax(1)
    emitted = torch.linspace(len(weight) - 1, 0, positions, device=weight.device).long()
    inner = features[:, :-1].contiguous()
    owners = torch.arange(0, positions, 2, device=weight.device).repeat_interleave(2)
    ids = torch.randint(len(weight), owners.shape, generator=generator, device=weight.device)
    return inner, emitted, final, Expected(owners, ids, readout.logit_of(inner[owners], ids))


def _by_name(reduced: Reduced, above_expected: Tensor) -> dict[str, Tensor]:
    return reduced._asdict() | {"above_expected": above_expected}


def _disagreement(
    fused: dict[str, Tensor], plain: dict[str, Tensor], vocabulary: int
) -> str | None:
    """The first field that differs. Tokens that all but tie may change places."""
    for name in plain:
        gaps = (fused[name] - plain[name]).abs().float()
        if name == "top":
            close = (gaps != 0).float().mean() <= 0.01
        elif name in ("above", "above_expected"):
            close = gaps.max() <= 1 + vocabulary / 1000
        else:
            close = gaps.max() <= _TOLERANCE_NATS
        if not close:
            return name
    return None


def _seconds(
    inputs: tuple[Readout, Tensor, Tensor, Tensor, Expected, Sizes], summer: Summer
) -> float:
    start = time.perf_counter()
    reduce_earlier(*inputs, summer)[0].peak.cpu()  # waits for the card
    return time.perf_counter() - start
