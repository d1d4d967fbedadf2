"""How far two right computations of a model's vectors may be apart."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Tolerances, as shares of a vector's length.
EXACT = 1e-3
_TF32 = 1e-2
_HALF = 6e-2
_WIDEST = 0.2
_ROUNDINGS = 32  # a tolerance is about this many roundings of one product


def difference(actual: Tensor, expected: Tensor) -> float:
    """The greatest distance between two vectors, as a share of the expected one's length."""
    actual = actual.double()
    expected = expected.to(actual.device).double()
    lengths = expected.norm(dim=-1).clamp(min=1e-30)
    return float(((actual - expected).norm(dim=-1) / lengths).max())


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """For float32 it is measured, since several settings make a device multiply with fewer bits."""
    if dtype.itemsize < 4:
        return _HALF
    if device.type not in ("cpu", "cuda"):
        return EXACT
    square = torch.randn(256, 256, generator=torch.Generator().manual_seed(0), device="cpu")
    on_device = square.to(device)
    error = difference(torch.mm(on_device, on_device).cpu(), square.double() @ square.double())
    if error < 1e-5:
        return EXACT
    return min(max(_TF32, _ROUNDINGS * error), _HALF)


def widened(allowed: float, embeddings: nn.Module, read: Callable[[], Tensor]) -> float:
    """Some models magnify rounding. This sees what one rounding of the embeddings does."""
    if allowed <= EXACT:
        return allowed

    def nudge(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        is_odd = torch.arange(output.shape[-1], device=output.device) % 2 == 1
        signs = torch.where(is_odd, 1, -1)
        step = max(allowed / _ROUNDINGS, torch.finfo(output.dtype).eps)
        return (output * (1 + step * signs)).to(output.dtype)

    with embeddings.register_forward_hook(nudge):
        nudged = read()
    return max(allowed, min(2 * difference(nudged, read()), _WIDEST))


class FixedRouting(TorchFunctionMode):
    """While it is entered, a mixture of experts sends every token to its first experts.

    Otherwise rounding breaks a near tie, and a token's vectors change as much as by a fault.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func not in (torch.topk, Tensor.topk):
            return result
        scores = args[0]
        if result.values.shape[:-1] != scores.shape[:-1]:
            return result  # a choice among tokens, not among experts, is a fault to be found
        first_experts = torch.arange(result.values.shape[-1], device=scores.device)
        indices = first_experts.expand_as(result.indices).contiguous()
        return torch.return_types.topk((scores.gather(-1, indices), indices))
