"""Direct logit attribution: how much each layer's attention and MLP add to a word's logit.

The last state is a sum of the embedding and of all that the blocks wrote. With the final norm's
divisor held at its value for that state, the readout is affine, and the logit is the same sum.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from reslens.core.errors import ReslensError, first_line
from reslens.tasks.lens.readout import Readout
from reslens.tasks.models.blocks import Stack, UnsupportedModelError
from reslens.tasks.models.devices import is_out_of_memory
from reslens.tasks.models.sublayers import StreamWrite, find_writes, main_output
from reslens.tasks.prompts.encoded import Tokens


@dataclass(frozen=True, eq=False)
class LogitParts:
    """These sum to the model's logit for each word, before any soft cap."""

    embedding: NDArray[np.float32]  # (position, word)
    attention: NDArray[np.float32]  # (position, block, word); block 0 makes layer 1
    mlp: NDArray[np.float32]  # (position, block, word)
    bias: NDArray[np.float32]  # (word,): the final norm's and the head's

    @property
    def total(self) -> NDArray[np.float32]:
        """(position, word)"""
        total: NDArray[np.float32] = self.embedding + (self.attention + self.mlp).sum(1) + self.bias
        return total


@dataclass(frozen=True, eq=False)
class Attribution:
    logit: LogitParts
    # Of the logit less the vocabulary's mean. What raises all logits alike changes no probability.
    centred: LogitParts


class _FrozenReadout:
    """The readout, with its norm dividing every vector as it divides that position's last state."""

    def __init__(self, readout: Readout, last_states: Tensor) -> None:
        self._readout = readout
        self._last_states = last_states.float()  # (position, width)
        zero = torch.zeros_like(self._last_states[:1])
        self.constant = readout.features(zero).float()  # (1, feature): the norm's bias
        self.last_features = readout.features(last_states).float()
        # A layer norm makes of a constant vector what it makes of zero. An RMS norm does not.
        of_ones = (readout.features(zero + 1).float() - self.constant).norm()
        of_state = (self.last_features[-1] - self.constant).norm()
        self._subtracts_mean = bool(of_ones < 0.01 * of_state)

    def features(self, vectors: Tensor) -> Tensor:
        """(position, width) -> (position, feature). It is linear, so `constant` is left out."""
        vectors = vectors.to(self._last_states)
        share = self._spread(vectors) / self._spread(self._last_states)
        # Scaled to the last state's spread, a vector meets the same divisor in the model's norm.
        features = self._readout.features(vectors / share).float() - self.constant
        return features * share.to(features.device)

    def _spread(self, vectors: Tensor) -> Tensor:
        if self._subtracts_mean:
            vectors = vectors - vectors.mean(1, keepdim=True)
        lengths: Tensor = vectors.norm(dim=1, keepdim=True)
        return lengths.clamp(min=1e-12)


def attribute_logits(
    stack: Stack, readout: Readout, tokens: Tokens, words: Sequence[int]
) -> Attribution:
    """After each of `tokens`. Call it as you would an engine's methods."""
    writes_by_block = _find_writes(stack)
    states = stack.read_alone(tokens)
    frozen = _FrozenReadout(readout, states[:, -1])
    directions, head_bias = _head_rows(readout, words)

    embedding = frozen.features(states[:, 0])
    summed_features = frozen.constant + embedding
    longest = torch.maximum(embedding.norm(dim=1), frozen.last_features.norm(dim=1))
    attention = directions.new_zeros(len(tokens), len(stack.blocks), len(directions))
    mlp = torch.zeros_like(attention)

    def add_write(block: int, write: StreamWrite, _: nn.Module, __: Any, output: Any) -> None:
        features = write.factor * frozen.features(main_output(output).reshape(len(tokens), -1))
        summed_features.add_(features)
        torch.maximum(longest, features.norm(dim=1), out=longest)
        part = attention if write.is_attention else mlp
        part[:, block] += features @ directions.T

    with ExitStack() as hooks:
        for block, writes in enumerate(writes_by_block):
            for write in writes:
                hook = write.module.register_forward_hook(partial(add_write, block, write))
                hooks.enter_context(hook)
        stack.read_alone(tokens)

    # If the head's inputs add up, every word's logit does. Large parts that cancel round as such.
    errors = (summed_features - frozen.last_features).norm(dim=1) / longest
    if not errors.max() <= stack.tolerance:
        raise UnsupportedModelError("its parts do not sum to its logits")

    bias = frozen.constant[0] @ directions.T + head_bias
    parts = [
        part.cpu().numpy() * readout.scale
        for part in (embedding @ directions.T, attention, mlp, bias)
    ]
    return Attribution(
        logit=LogitParts(*(part[..., :-1] for part in parts)),
        centred=LogitParts(*(part[..., :-1] - part[..., -1:] for part in parts)),
    )


def _find_writes(stack: Stack) -> list[list[StreamWrite]]:
    try:
        return find_writes(stack)
    except Exception as error:  # the probes run the model's code, which may raise anything
        if isinstance(error, ReslensError) or is_out_of_memory(error):
            raise
        raise UnsupportedModelError(f"a trial run fails: {first_line(error)}") from error


def _head_rows(readout: Readout, words: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The head's weights and bias for each word, and last their mean over the vocabulary."""
    tiles = readout.weight.split(4096)  # so that the head is never whole in float32
    mean_weight = torch.stack([tile.float().sum(0) for tile in tiles]).sum(0) / readout.vocabulary
    weights = torch.cat([readout.weight[list(words)].float(), mean_weight[None]])
    if readout.bias is None:
        return weights, weights.new_zeros(len(weights))
    bias = readout.bias.float()
    return weights, torch.cat([bias[list(words)], bias.mean()[None]])
