"""What a model does after its last block, learnt by watching it run once.

No model family is named here. The modules that the last block's output passes through become
stages, and what happens to the head's output is measured by feeding known values in its place.
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from reslens.tasks.models.blocks import Stack, UnsupportedModelError, residual_of
from reslens.tasks.models.products import by_onednn, linear

_TINY, _HUGE = 2.0**-12, 2.0**30
# On a CPU, few rows times a whole vocabulary reach about half the rate of a square product.
# A batch of narrow products, one to a thread, does not have that loss.
_FEW_ROWS = 1024
_BLOCK, _BATCH = 128, 64


def unembed(features: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """(row, feature) and (token, feature) -> (row, token), in float32. It may use `out`.

    Rounding the product to half precision would make many a top token tie with the next.
    """
    if by_onednn(weight):
        return linear(features, weight)
    if weight.dtype == torch.float32 and (not weight.is_cpu or len(features) > _FEW_ROWS):
        return torch.mm(features, weight.T, out=out)
    nvidia = weight.is_cuda and torch.version.cuda
    if nvidia and torch.cuda.get_device_capability(weight.device) >= (8, 0):
        return torch.mm(features, weight.T, out_dtype=torch.float32)
    features = features.float()
    out = features.new_empty(len(features), len(weight)) if out is None else out
    step = _BLOCK * _BATCH
    for tokens, into in zip(weight.split(step), out.split(step, 1), strict=True):
        tokens = tokens.float()
        if len(tokens) % _BLOCK or len(features) > _FEW_ROWS or not weight.is_cpu:
            torch.mm(features, tokens.T, out=into)
            continue
        blocks = tokens.unflatten(0, (-1, _BLOCK))
        found = torch.bmm(features.expand(len(blocks), -1, -1), blocks.mT)
        into.unflatten(1, (-1, _BLOCK)).copy_(found.transpose(0, 1))
    return out


@dataclass(frozen=True)
class _Stage:
    module: nn.Module
    factor: float  # what the model multiplies by just before the module
    dtype: torch.dtype
    device: torch.device

    def prepare(self, vectors: Tensor) -> Tensor:
        vectors = vectors.to(self.device, self.dtype)
        return vectors if self.factor == 1 else vectors * self.factor


@dataclass(frozen=True)
class Readout:
    """logits = cap * tanh(scale * (features @ weight.T + bias) / cap)"""

    stages: tuple[_Stage, ...]  # norms and projections, and last the head
    weight: Tensor  # (vocabulary, feature)
    bias: Tensor | None
    scale: float = 1.0
    cap: float | None = None

    @property
    def vocabulary(self) -> int:
        return self.weight.shape[0]

    def features(self, residuals: Tensor) -> Tensor:
        """(row, width) -> (row, feature). Each row is normed by its own statistics."""
        vectors = residuals[None]
        for stage in self.stages[:-1]:
            vectors = stage.module(stage.prepare(vectors))
        return self.stages[-1].prepare(vectors)[0]

    def logits(
        self, features: Tensor, tile: slice = slice(None), out: Tensor | None = None
    ) -> Tensor:
        """(row, feature) -> (row, token of the tile), in float32."""
        logits = unembed(features, self.weight[tile], out)
        if self.bias is not None:
            logits += self.bias[tile]
        return self.finish(logits)

    def logit_of(self, features: Tensor, tokens: Tensor) -> Tensor:
        """(position, layer, feature) -> (position, layer), for one token at each position."""
        logits = (features.float() * self.weight[tokens, None].float()).sum(2)
        if self.bias is not None:
            logits += self.bias[tokens, None]
        return self.finish(logits)

    def finish(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def find_readout(stack: Stack) -> Readout:
    head: Any = stack.model.get_output_embeddings()
    adapted = type(head).__module__.startswith("peft.")
    if not (adapted or isinstance(head, nn.Linear)) or not head.weight.is_floating_point():
        raise UnsupportedModelError("its output head is not a plain linear layer")
    if any(parameter.is_meta for parameter in stack.model.parameters()):
        raise UnsupportedModelError("some of its weights are offloaded; keep all in memory")

    ramp = torch.linspace(-200, 200, len(head.weight), dtype=torch.float64)
    ramp[:2] = torch.tensor([_TINY, _HUGE])
    stream, calls, returned = _watch(stack, head, ramp)
    if not stream.isfinite().all():
        raise UnsupportedModelError(overflow_message(stack.dtype))

    unembedding, bias = _as_linear(head) if adapted else (head.weight, head.bias)
    stages = []
    for module, given, result in calls:
        if (factor := _factor(stack, given, stream)) is not None:  # else it is a side branch
            # A tied head stays with the embeddings, which may be on another GPU than its input.
            device = unembedding.device if module is head else given.device
            stages.append(_Stage(module, factor, given.dtype, device))
            stream = result
    if not stages or stages[-1].module is not head:
        raise UnsupportedModelError("what it does between its last block and its head is unknown")

    size = len(returned)  # a head may be padded beyond the vocabulary
    bias = None if bias is None else bias.detach()[:size]
    readout = Readout(tuple(stages), unembedding.detach()[:size], bias)
    scale, far = float(returned[0]) / _TINY, float(returned[1])
    readout = replace(readout, scale=scale, cap=far if far < scale * _HUGE / 2 else None)
    if not torch.allclose(readout.finish(ramp[:size].clone()), returned, rtol=1e-4, atol=1e-4):
        raise UnsupportedModelError("it changes its logits by more than a scale and a soft cap")
    return readout


def overflow_message(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name == "float32":
        return "the model's numbers are not finite, even with --dtype float32"
    wider = "bfloat16 or float32" if name == "float16" else "float32"
    return f"the model's numbers overflow in {name}; use --dtype {wider}"


def _as_linear(head: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of a head together with its adapter, read off its outputs."""
    units = torch.eye(head.weight.shape[1], dtype=head.weight.dtype, device=head.weight.device)
    bias = head(torch.zeros_like(units[:1]))[0]
    weight = torch.cat([(head(some) - bias).T for some in units.split(256)], 1)
    return weight, bias if bias.any() else None


def _watch(
    stack: Stack, head: nn.Module, ramp: Tensor
) -> tuple[Tensor, list[tuple[nn.Module, Tensor, Tensor]], Tensor]:
    """At the last position: the last block's output, each later module's input and output, and
    the logits that the model returns when its head's output is `ramp`."""
    streams: list[Tensor] = []
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []

    def last(tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, tensor.shape[-1])[-1].clone()

    def after_block(_: nn.Module, __: Any, output: Any) -> None:
        if residual_of(output).ndim != 3:
            raise UnsupportedModelError("it has no single residual stream")
        streams.append(last(residual_of(output)))

    def after_module(module: nn.Module, args: tuple[Any, ...], output: Any) -> Tensor | None:
        if streams and len(args) == 1 and all(isinstance(t, Tensor) for t in (args[0], output)):
            calls.append((module, last(args[0]), last(output)))
        return ramp.to(output.device).expand(output.shape).clone() if module is head else None

    with ExitStack() as hooks:
        hooks.enter_context(stack.blocks[-1].register_forward_hook(after_block))
        for module in _outside_blocks(stack.model, stack.blocks, head):
            hooks.enter_context(module.register_forward_hook(after_module))
        logits = stack.own_logits(stack.probe_tokens(3))
    if len(streams) != 1:
        raise UnsupportedModelError("it does not run each of its blocks once, in order")
    return streams[0], calls, logits.double().cpu()


def _outside_blocks(module: nn.Module, blocks: nn.Module, head: nn.Module) -> list[nn.Module]:
    """The head, and the outermost modules that hold neither it nor the blocks."""
    if module is blocks:
        return []
    holds_one = any(inner is blocks or inner is head for inner in module.modules())
    if module is head or not (holds_one or isinstance(module, nn.ModuleList)):
        return [module]
    return [found for child in module.children() for found in _outside_blocks(child, blocks, head)]


def _factor(stack: Stack, given: Tensor, stream: Tensor) -> float | None:
    """The number that turns `stream` into `given`, if there is one."""
    if given.shape != stream.shape:
        return None
    if torch.equal(given, stream.to(given)):
        return 1.0
    given, stream = given.double(), stream.to(given.device).double()
    factor = float(given @ stream / (stream @ stream))
    return factor if stack.agree(stream * factor, given) else None
