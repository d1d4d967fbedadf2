"""Matrix products on a CPU, by the faster of the two libraries that torch has for them.

torch gives float32 products to MKL. On AMD's processors with AVX-512, oneDNN is up to twice as
fast, in the same precision.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_SMALLEST_WEIGHT = 2**16  # a smaller product is over before oneDNN has planned it
_PLANS_KEPT = "32"  # there is one for each shape, and the usual 1,024 come to 700 MB


@cache
def suits_processor() -> bool:
    if not hasattr(torch.cpu, "get_capabilities"):  # an older torch
        return False
    processor = torch.cpu.get_capabilities()
    if not (str(processor.get("cpu_name")).startswith("AMD") and processor.get("avx512_f")):
        return False
    return bool(torch.backends.mkldnn.is_available())


def by_onednn(weight: Tensor) -> bool:
    """Whether `linear` gives this weight's products to oneDNN."""
    return (
        _is_plain_float32(weight)
        and weight.ndim == 2
        and weight.numel() >= _SMALLEST_WEIGHT
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and suits_processor()
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's `linear`, without gradients."""
    is_ordinary = _is_plain_float32(inputs) and inputs.ndim > 1 and inputs.numel() > 0
    if bias is not None:
        is_vector = bias.shape == weight.shape[:1] and bias.is_contiguous()
        is_ordinary = is_ordinary and is_vector and _is_plain_float32(bias)
    if not (is_ordinary and by_onednn(weight)):
        return nn.functional.linear(inputs, weight, bias)
    _limit_plans()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return product


class FastProducts(TorchFunctionMode):
    """While it is entered, a model's layers multiply through `linear`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.linear and not kwargs:
            return linear(*args)
        if func is torch.addmm and not kwargs and len(args) == 3:  # GPT-2's layers
            bias, inputs, weight = args
            if by_onednn(weight):
                return linear(inputs, weight.T, bias)
        return func(*args, **(kwargs or {}))


def _is_plain_float32(tensor: Tensor) -> bool:
    """A quantised weight may be of a subclass, which has its own way to multiply."""
    ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return ordinary and tensor.is_cpu and tensor.dtype == torch.float32


@cache
def _limit_plans() -> None:
    """oneDNN and torch each keep them, and read their limit at the first product."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, _PLANS_KEPT)
