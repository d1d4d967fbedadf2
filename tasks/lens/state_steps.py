"""How a state moves from layer to layer, and the Chain-of-Embedding scores made of that."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from reslens.tasks.models.blocks import integers


class StateSteps(NamedTuple):
    """(row, layer), from the layer before. Layer 0 holds the whole way to the last layer."""

    size: Tensor
    angle: Tensor

    @staticmethod
    def of(states: Tensor) -> "StateSteps":
        """`states` are (row, layer, width)."""
        states = states.float()
        size = (states - states.roll(1, dims=1)).norm(dim=-1)
        units = torch.nn.functional.normalize(states, dim=-1)
        before = units.roll(1, dims=1)
        # Unlike acos of the cosine, this stays exact for small angles.
        angle = 2 * torch.atan2((units - before).norm(dim=-1), (units + before).norm(dim=-1))
        return StateSteps(size, angle)

    def at(self, layers: Sequence[int]) -> "StateSteps":
        index = integers(layers, self.size.device)
        return StateSteps(self.size[:, index], self.angle[:, index])


def chain_of_embedding(states: Tensor) -> Tensor:
    """CoE-R and CoE-C (arXiv 2410.13640) as (answer, 2), from (answer, layer, width).

    Each step counts as a share of the whole way, so a sum of states serves as well as their mean.
    """
    size, angle = (
        torch.where(steps[:, :1] > 0, steps[:, 1:] / steps[:, :1], 0)
        for steps in StateSteps.of(states)
    )
    in_plane = torch.hypot((size * angle.cos()).mean(1), (size * angle.sin()).mean(1))
    return torch.stack([(size - angle).mean(1), in_plane], 1)
