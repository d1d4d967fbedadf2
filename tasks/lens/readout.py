"""What a model does after its last block, learnt by watching it run once.

No model family is named here. The modules that the last block's output passes through become
stages, and what happens to the head's output is measured by feeding known values in its place.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from reslens.tasks.models.blocks import Stack, UnsupportedModelError, residual_of
from reslens.tasks.models.products import by_onednn, linear

# Fed in place of the head's output: a soft cap leaves the first as it is, and flattens the second.
_TINY = 2.0**-12
_HUGE = 2.0**30
# On a CPU, few rows times a whole vocabulary reach about half the rate of a square product.
# A batch of narrow products, one to a thread, does not have that loss.
_FEW_ROWS = 1024
_BLOCK_TOKENS = 128
_BLOCKS_AT_ONCE = 64


def unembed(features: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """(row, feature) and (token, feature) -> (row, token), in float32. It may use `out`.

    Rounding the product to half precision would make many a top token tie with the next.
    """
    if by_onednn(weight):
        return linear(features, weight)
    if weight.dtype == torch.float32 and (not weight.is_cpu or len(features) > _FEW_ROWS):
        return torch.mm(features, weight.T, out=out)
    on_nvidia = weight.is_cuda and torch.version.cuda is not None
    if on_nvidia and torch.cuda.get_device_capability(weight.device) >= (8, 0):
        return torch.mm(features, weight.T, out_dtype=torch.float32)
    features = features.float()
    if out is None:
        out = features.new_empty(len(features), len(weight))
    blocks_are_faster = weight.is_cpu and len(features) <= _FEW_ROWS
    tile_width = _BLOCK_TOKENS * _BLOCKS_AT_ONCE
    for tile, tile_out in zip(weight.split(tile_width), out.split(tile_width, 1), strict=True):
        if blocks_are_faster and len(tile) % _BLOCK_TOKENS == 0:
            blocks = tile.float().unflatten(0, (-1, _BLOCK_TOKENS))  # (block, token, feature)
            logits = torch.bmm(features.expand(len(blocks), -1, -1), blocks.mT)
            tile_out.unflatten(1, (-1, _BLOCK_TOKENS)).copy_(logits.transpose(0, 1))
        else:
            torch.mm(features, tile.float().T, out=tile_out)
    return out


@dataclass(frozen=True)
class _ReadoutStage:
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

    stages: tuple[_ReadoutStage, ...]  # norms and projections, and last the head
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


@dataclass(frozen=True)
class _ModuleCall:
    module: nn.Module
    input: Tensor
    output: Tensor


@dataclass(frozen=True)
class _WatchedPass:
    """The end of one forward pass, at its last position."""

    last_block_output: Tensor
    calls: list[_ModuleCall]  # after the last block
    logits: Tensor  # that the model returned


def find_readout(stack: Stack) -> Readout:
    head: Any = stack.model.get_output_embeddings()
    has_adapter = type(head).__module__.startswith("peft.")
    if not (has_adapter or isinstance(head, nn.Linear)) or not head.weight.is_floating_point():
        raise UnsupportedModelError("its output head is not a plain linear layer")
    if any(parameter.is_meta for parameter in stack.model.parameters()):
        raise UnsupportedModelError(
            "some of its weights are offloaded; have reslens load it, with --weight-memory"
        )

    ramp = torch.linspace(-200, 200, len(head.weight), dtype=torch.float64, device="cpu")
    ramp[0], ramp[1] = _TINY, _HUGE
    watched = _watch(stack, head, ramp)
    if not watched.last_block_output.isfinite().all():
        raise UnsupportedModelError(overflow_message(stack.dtype))

    weight, bias = _as_linear(head) if has_adapter else (head.weight, head.bias)
    vocabulary = len(watched.logits)  # a head may be padded beyond it
    scale = float(watched.logits[0]) / _TINY
    huge_logit = float(watched.logits[1])
    is_capped = huge_logit < scale * _HUGE / 2
    readout = Readout(
        stages=_stages(stack, watched, head, weight.device),
        weight=weight.detach()[:vocabulary],
        bias=None if bias is None else bias.detach()[:vocabulary],
        scale=scale,
        cap=huge_logit if is_capped else None,
    )
    expected_logits = readout.finish(ramp[:vocabulary].clone())
    if not torch.allclose(expected_logits, watched.logits, rtol=1e-4, atol=1e-4):
        raise UnsupportedModelError("it changes its logits by more than a scale and a soft cap")
    return readout


def _stages(
    stack: Stack, watched: _WatchedPass, head: nn.Module, head_device: torch.device
) -> tuple[_ReadoutStage, ...]:
    """The chain of calls from the last block to the head, in which each reads the one before."""
    stages = []
    stream = watched.last_block_output
    for call in watched.calls:
        factor = _factor(stack, call.input, stream)
        if factor is None:  # a side branch
            continue
        # A tied head stays with the embeddings, which may be on another GPU than its input.
        device = head_device if call.module is head else call.input.device
        stages.append(_ReadoutStage(call.module, factor, call.input.dtype, device))
        stream = call.output
    if not stages or stages[-1].module is not head:
        raise UnsupportedModelError("what it does between its last block and its head is unknown")
    return tuple(stages)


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
    weight = torch.cat([(head(rows) - bias).T for rows in units.split(256)], 1)
    return weight, bias if bias.any() else None


def _watch(stack: Stack, head: nn.Module, ramp: Tensor) -> _WatchedPass:
    """Run the model with `ramp` in place of its head's output."""
    block_outputs: list[Tensor] = []
    calls: list[_ModuleCall] = []

    def after_last_block(_: nn.Module, __: Any, output: Any) -> None:
        if residual_of(output).ndim != 3:
            raise UnsupportedModelError("it has no single residual stream")
        block_outputs.append(_last_position(residual_of(output)))

    def after_module(module: nn.Module, args: tuple[Any, ...], output: Any) -> Tensor | None:
        takes_one_tensor = len(args) == 1 and isinstance(args[0], Tensor)
        if block_outputs and takes_one_tensor and isinstance(output, Tensor):
            calls.append(_ModuleCall(module, _last_position(args[0]), _last_position(output)))
        if module is head:
            return ramp.to(output.device).expand(output.shape).clone()
        return None

    with ExitStack() as hooks:
        hooks.enter_context(stack.blocks[-1].register_forward_hook(after_last_block))
        for module in _outside_blocks(stack.model, stack.blocks, head):
            hooks.enter_context(module.register_forward_hook(after_module))
        logits = stack.own_logits(stack.probe_tokens(3))
    if len(block_outputs) != 1:
        raise UnsupportedModelError("it does not run each of its blocks once, in order")
    return _WatchedPass(block_outputs[0], calls, logits.double().cpu())


def _last_position(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])[-1].clone()


def _outside_blocks(module: nn.Module, blocks: nn.Module, head: nn.Module) -> list[nn.Module]:
    """The head, and the outermost modules that hold neither it nor the blocks."""
    if module is blocks:
        return []
    holds_either = any(inner is blocks or inner is head for inner in module.modules())
    if module is head or not (holds_either or isinstance(module, nn.ModuleList)):
        return [module]
    outside = []
    for child in module.children():
        outside += _outside_blocks(child, blocks, head)
    return outside


def _factor(stack: Stack, scaled: Tensor, stream: Tensor) -> float | None:
    """The number that turns `stream` into `scaled`, if there is one."""
    if scaled.shape != stream.shape:
        return None
    if torch.equal(scaled, stream.to(scaled)):
        return 1.0
    scaled = scaled.double()
    stream = stream.to(scaled.device).double()
    factor = float(scaled @ stream / (stream @ stream))
    return factor if stack.agree(stream * factor, scaled) else None
