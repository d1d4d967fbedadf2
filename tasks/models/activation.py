"""A quicker spelling of the tanh approximation of GELU, which GPT-2 and its kin use."""

import math
from typing import Any

import torch
from torch import Tensor, nn

# transformers computes these as a chain of eight operations.
_UNFUSED = ("NewGELUActivation", "FastGELUActivation")
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


class _Gelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and x.dtype == torch.float32):
            return nn.functional.gelu(x, approximate="tanh")
        # (1 + tanh(u)) / 2 is sigmoid(2u), and on a CPU torch's tanh is the slower of the two.
        return torch.addcmul(x.new_tensor(_LINEAR), x, x, value=_CUBIC).mul_(x).sigmoid_().mul_(x)


def fuse_activations(model: Any) -> Any:
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child).__name__ in _UNFUSED:
                setattr(module, name, _Gelu())
    return model
