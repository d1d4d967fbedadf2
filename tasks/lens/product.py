"""The product with the unembedding, in the shape that runs fastest."""

import torch
from torch import Tensor

# On a CPU, few rows times a whole vocabulary reach about half the rate of a square product.
# A batch of narrow products, one to a thread, does not have that loss.
_FEW_ROWS = 1024
_BLOCK, _BATCH = 128, 64


def unembed(features: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """(row, feature) and (token, feature) -> (row, token), multiplied in their dtype.

    The result is float32, and may use `out`.
    """
    if weight.dtype != torch.float32:
        return torch.mm(features, weight.T).float()
    if not weight.is_cpu or len(features) > _FEW_ROWS:
        return torch.mm(features, weight.T, out=out)
    out = features.new_empty(len(features), len(weight)) if out is None else out
    step = _BLOCK * _BATCH
    for tokens, into in zip(weight.split(step), out.split(step, 1), strict=True):
        if len(tokens) % _BLOCK:
            torch.mm(features, tokens.T, out=into)
            continue
        blocks = tokens.unflatten(0, (-1, _BLOCK))
        found = torch.bmm(features.expand(len(blocks), -1, -1), blocks.mT)
        into.unflatten(1, (-1, _BLOCK)).copy_(found.transpose(0, 1))
    return out
