"""How far two right computations of a model's vectors may be apart."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Tolerances, as shares of a vector's length.
EXACT, _TF32, _HALF, _WIDEST = 1e-3, 1e-2, 6e-2, 0.2
_ROUNDINGS = 32  # a tolerance is about this many roundings of one product


def difference(found: Tensor, expected: Tensor) -> float:
    """The greatest distance between two vectors, as a share of the expected one's length."""
    found, expected = found.double(), expected.to(found.device).double()
    lengths = expected.norm(dim=-1).clamp(min=1e-30)
    return float(((found - expected).norm(dim=-1) / lengths).max())


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """For float32 it is measured, since several settings make a device multiply with fewer bits."""
    if dtype.itemsize < 4:
        return _HALF
    if device.type not in ("cpu", "cuda"):
        return EXACT
    square = torch.randn(256, 256, generator=torch.Generator().manual_seed(0), device="cpu")
    there = square.to(device)
    error = difference(torch.mm(there, there).cpu(), square.double() @ square.double())
    return EXACT if error < 1e-5 else min(max(_TF32, _ROUNDINGS * error), _HALF)


def widened(allowed: float, embeddings: nn.Module, read: Callable[[], Tensor]) -> float:
    """Some models magnify rounding. This sees what one rounding of the embeddings does."""
    if allowed <= EXACT:
        return allowed

    def nudge(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        signs = torch.arange(output.shape[-1], device=output.device) % 2 * 2 - 1
        step = max(allowed / _ROUNDINGS, torch.finfo(output.dtype).eps)
        return (output * (1 + step * signs)).to(output.dtype)

    with embeddings.register_forward_hook(nudge):
        moved = read()
    return max(allowed, min(2 * difference(moved, read()), _WIDEST))


class FixedRouting(TorchFunctionMode):
    """While it is entered, a mixture of experts sends every token to its first experts.

    Otherwise rounding breaks a near tie, and a token's vectors change as much as by a fault.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        found = func(*args, **kwargs)
        if func not in (torch.topk, Tensor.topk) or found.values.shape[:-1] != args[0].shape[:-1]:
            return found  # a choice among tokens, not among experts, is a fault to be found
        first = torch.arange(found.values.shape[-1], device=args[0].device)
        indices = first.expand_as(found.indices).contiguous()
        return torch.return_types.topk((args[0].gather(-1, indices), indices))
