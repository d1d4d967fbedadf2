"""What each block adds to the residual stream, found by watching the model run.

No model family is named here. A sublayer is a child of a block that holds matrices. It is attention
if it carries anything from one position to the next, and otherwise an MLP. Of all the outputs from
its start to the next sublayer's, the one that it writes is that which makes the block add up. So a
norm after it, a factor and a sublayer that adds the stream itself need no rule of their own.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from reslens.tasks.models.blocks import Stack, UnsupportedModelError

_PROBE_LENGTH = 6


@dataclass(frozen=True)
class StreamWrite:
    """A block adds `factor` times the output of `module` to the stream."""

    module: nn.Module
    factor: float
    is_attention: bool


@dataclass(frozen=True)
class _SublayerOutput:
    sublayer: nn.Module  # the last one that had started
    module: nn.Module
    vectors: Tensor  # (position, width)


def find_writes(stack: Stack) -> list[list[StreamWrite]]:
    """For each block. A model with a block that does not add up is refused."""
    tokens = stack.probe_tokens(_PROBE_LENGTH)
    states = stack.read_alone(tokens).cpu().double()  # (position, layer, width)
    outputs_by_block = _record_outputs(stack, tokens, width=states.shape[2])
    attentions = _find_attentions(stack, tokens)
    writes_by_block = []
    for index, outputs in enumerate(outputs_by_block):
        terms, error = _best_sum(outputs, before=states[:, index], after=states[:, index + 1])
        if not error <= stack.tolerance:
            raise UnsupportedModelError(
                f"layer {index + 1} is not the layer before plus its attention and its MLP"
            )
        writes = [
            StreamWrite(output.module, factor, output.sublayer in attentions)
            for output, factor in terms
        ]
        writes_by_block.append(writes)
    return writes_by_block


def main_output(output: Any) -> Any:
    """Attention may also return its weights, and a mixture of experts its routing."""
    return output[0] if isinstance(output, tuple | list) and output else output


def _sublayers(block: nn.Module) -> Iterator[nn.Module]:
    for child in block.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):  # which is never called itself
            yield from _sublayers(child)
        elif any(tensor.ndim > 1 for tensor in (*child.parameters(), *child.buffers())):
            yield child


def _record_outputs(
    stack: Stack, tokens: tuple[int, ...], width: int
) -> list[list[_SublayerOutput]]:
    """For each block, the outputs that have the stream's size, in the order of their making."""
    outputs_by_block: list[list[_SublayerOutput]] = [[] for _ in stack.blocks]
    started: dict[int, nn.Module] = {}  # by block

    def before_sublayer(index: int, sublayer: nn.Module, _: Any) -> None:
        started[index] = sublayer

    def after_module(index: int, module: nn.Module, _: Any, output: Any) -> None:
        output = main_output(output)
        if index not in started or not isinstance(output, Tensor):
            return
        if output.numel() == len(tokens) * width and output.shape[-1] == width:
            vectors = output.reshape(-1, width).to("cpu", torch.float64, copy=True)
            outputs_by_block[index].append(_SublayerOutput(started[index], module, vectors))

    with ExitStack() as hooks:
        for index, block in enumerate(stack.blocks):
            for sublayer in _sublayers(block):
                hook = sublayer.register_forward_pre_hook(partial(before_sublayer, index))
                hooks.enter_context(hook)
            for module in block.modules():
                if module is not block:
                    hooks.enter_context(module.register_forward_hook(partial(after_module, index)))
        stack.read_alone(tokens)
    return [_without_repeats(outputs) for outputs in outputs_by_block]


def _without_repeats(outputs: list[_SublayerOutput]) -> list[_SublayerOutput]:
    """A module that runs twice, such as a shared dropout, does not stand for one write."""
    modules = [output.module for output in outputs]
    return [output for output in outputs if modules.count(output.module) == 1]


def _find_attentions(stack: Stack, tokens: tuple[int, ...]) -> set[nn.Module]:
    """The sublayers in which a NaN at one position reaches the next, however little it weighs."""
    attentions = set()

    def run_with_nan(
        sublayer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any
    ) -> None:
        if args:
            args = (_with_nan(args[0]), *args[1:])
        else:
            kwargs = kwargs | {"hidden_states": _with_nan(kwargs["hidden_states"])}
        output = main_output(sublayer.forward(*args, **kwargs))  # `forward` passes by this hook
        if output.reshape(-1, output.shape[-1])[-1].isnan().any():
            attentions.add(sublayer)

    with ExitStack() as hooks:
        for block in stack.blocks:
            for sublayer in _sublayers(block):
                hooks.enter_context(sublayer.register_forward_hook(run_with_nan, with_kwargs=True))
        stack.read_alone(tokens)
    return attentions


def _with_nan(vectors: Tensor) -> Tensor:
    """A copy with NaN at the position before the last."""
    copy = vectors.clone(memory_format=torch.contiguous_format)
    copy.view(-1, copy.shape[-1])[-2] = torch.nan
    return copy


def _best_sum(
    outputs: list[_SublayerOutput], before: Tensor, after: Tensor
) -> tuple[list[tuple[_SublayerOutput, float]], float]:
    """The output of each sublayer, with its factor, whose sum best turns `before` into `after`.

    Also the greatest error that remains, as a share of a vector's length.
    """
    # The last first, so that of equal outputs the outermost module's is taken.
    by_sublayer: dict[nn.Module, list[_SublayerOutput]] = {}
    for output in reversed(outputs):
        by_sublayer.setdefault(output.sublayer, []).append(output)
    if not by_sublayer:
        return [], torch.inf

    lengths = after.norm(dim=1, keepdim=True).clamp(min=1e-30)
    added = ((after - before) / lengths).flatten()
    best_terms: list[tuple[_SublayerOutput, float]] = []
    best_error = torch.inf
    for choice in itertools.product(*by_sublayer.values()):
        columns = torch.stack([(output.vectors / lengths).flatten() for output in choice], 1)
        factors = torch.linalg.pinv(columns.T @ columns) @ (columns.T @ added)  # least squares
        error = float((columns @ factors - added).view_as(after).norm(dim=1).max())
        if error < best_error:
            best_terms = list(zip(choice, factors.tolist(), strict=True))
            best_error = error
    return best_terms, best_error
