"""Finding a model's blocks by structure, and reading the residual stream between them."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from reslens.core.errors import InputError
from reslens.tasks.models import rounding
from reslens.tasks.models.products import FastProducts, by_onednn

Select = Callable[[Tensor], Tensor]  # (batch, sequence, width) -> (position, width)
_LENGTH_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions")
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# Not cuDNN's, which torch prefers on an H100: it plans anew for each shape, and no two of our
# batches have the same.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class UnsupportedModelError(InputError):
    """reslens cannot read this model correctly, so it does not read it at all."""


class _LastBlockDone(Exception):
    """Ends a forward pass before the model builds logits that nobody reads."""


def refuse_other_kinds(config: Any) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    has_masked_head = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if getattr(config, "is_encoder_decoder", False):
        kind = "an encoder-decoder"
    elif has_masked_head and not getattr(config, "is_decoder", False):
        kind = "an encoder"
    else:
        return
    raise UnsupportedModelError(
        f"it is {kind} ({config.model_type}), and reslens reads decoder-only language models"
    )


def context_length(config: Any) -> int | None:
    """The longest sequence whose numbers do not depend on what it is batched with."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Beyond this the model changes its frequencies for every row of the batch.
        return int(rope.get("original_max_position_embeddings") or config.max_position_embeddings)
    for name in _LENGTH_NAMES:
        length = getattr(config, name, None)
        if isinstance(length, int) and length > 0:
            return length
    return None


def find_blocks(model: Any) -> nn.ModuleList:
    """The heaviest list of modules in the text decoder."""
    text_config = model.config.get_text_config()
    is_text_only = text_config is model.config
    decoder = model if is_text_only else model.get_decoder()  # without a vision tower
    lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    depth = getattr(text_config, "num_hidden_layers", None)
    candidates = [modules for modules in lists if len(modules) == depth] or lists
    if all(len(modules) == 0 for modules in candidates):
        raise UnsupportedModelError("it has no list of blocks to read between")
    return max(candidates, key=_count_parameters)


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def block_matrices(block: nn.Module) -> list[int]:
    """The sizes of the weights that offloading leaves on disk. Norms and biases stay in memory."""
    return [weight.numel() for weight in block.parameters() if weight.ndim > 1]


def least_resident(model: Any) -> int:
    """The parameters in memory if all blocks are offloaded: one runs, and one matrix is read."""
    by_block = [block_matrices(block) for block in find_blocks(model)]
    in_use = max(sum(matrices) + max(matrices, default=0) for matrices in by_block)
    return _count_parameters(model) - sum(map(sum, by_block)) + in_use


def vocabulary_of(model: Any) -> int:
    """How many token ids the model can both read and predict."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    return int(min(table.weight.shape[0] for table in tables if table is not None))


def residual_of(output: Any) -> Tensor:
    stream: Tensor = output if isinstance(output, Tensor) else output[0]
    return stream


def integers(values: Any, device: torch.device) -> Tensor:
    """On `device`, without waiting for it."""
    tensor = torch.as_tensor(values, dtype=torch.long, device="cpu")
    if device.type == "cuda":  # a copy from ordinary memory may wait all the same
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


def _unwrapped(model: Any) -> Any:
    """A PeftModel hides what its model takes. With LoRA that model holds all of the adapter."""
    if not hasattr(model, "get_base_model"):
        return model
    config = model.active_peft_config
    if config.peft_type == "LORA" and not getattr(config, "alora_invocation_tokens", None):
        return model.get_base_model()
    return model


class Stack:
    """A model seen as a stack of blocks."""

    def __init__(self, model: Any) -> None:
        model = _unwrapped(model)
        self.model = model
        self.blocks = find_blocks(model)
        self.device: torch.device = model.get_input_embeddings().weight.device
        self.dtype: torch.dtype = model.dtype
        self.tolerance = rounding.tolerance(self.dtype, self.device)
        self.is_offloaded: bool = getattr(self.blocks, "are_offloaded", False)
        self._by_onednn = self.is_offloaded or any(map(by_onednn, self.blocks.parameters()))
        arguments = inspect.signature(model.forward).parameters
        self.takes_positions = "position_ids" in arguments
        self.cache_argument = next((name for name in _CACHE_NAMES if name in arguments), None)

    def tensor(self, values: Any) -> Tensor:
        return integers(values, self.device)

    def read(self, select: Select, cache: Any = None, **inputs: Any) -> Tensor:
        """Run the blocks, and keep the selected positions' vectors: (position, layer, width)."""
        kept: list[Tensor] = []

        def before_first(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            kept.append(select(args[0] if args else kwargs["hidden_states"]))

        def after_each(block: nn.Module, _: Any, output: Any) -> None:
            kept.append(select(residual_of(output)))
            if block is self.blocks[-1]:
                raise _LastBlockDone

        if cache is not None:
            inputs[str(self.cache_argument)] = cache
        with ExitStack() as hooks, suppress(_LastBlockDone), sdpa_kernel(_ATTENTION):
            if self._by_onednn:
                hooks.enter_context(FastProducts())
            hooks.enter_context(
                self.blocks[0].register_forward_pre_hook(before_first, with_kwargs=True)
            )
            for block in self.blocks:
                hooks.enter_context(block.register_forward_hook(after_each))
            self.model(**inputs, use_cache=cache is not None)
        if len(kept) != len(self.blocks) + 1:
            raise UnsupportedModelError("it does not run each of its blocks once, in order")
        last_device = kept[-1].device
        return torch.stack([vectors.to(last_device) for vectors in kept], dim=1)

    def read_alone(self, tokens: tuple[int, ...]) -> Tensor:
        """Every position of one sequence, run in the plainest way. The checks compare with this."""
        ids = self.tensor([tokens])
        return self.read(
            lambda stream: stream[0].clone(), input_ids=ids, attention_mask=torch.ones_like(ids)
        )

    def own_logits(self, tokens: tuple[int, ...]) -> Tensor:
        """What the model itself returns at the last position."""
        ids = self.tensor([tokens])
        with sdpa_kernel(_ATTENTION):
            output = self.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        logits: Tensor = output.logits[0, -1]
        return logits

    def probe_tokens(self, count: int) -> tuple[int, ...]:
        """Distinct, ordinary token ids for the checks."""
        # Special tokens lie at a vocabulary's ends, so these step through the middle of its start.
        span = min(vocabulary_of(self.model), 5000) // 2
        return tuple(span // 2 + (37 * index + 11) % span for index in range(count))

    def agree(self, actual: Tensor, expected: Tensor) -> bool:
        """Whether each vector is the same but for rounding."""
        return rounding.difference(actual, expected) <= self.tolerance

    def comparing(self) -> AbstractContextManager[Any]:
        """Enter this to compute two results that should agree."""
        return rounding.FixedRouting() if self.tolerance > rounding.EXACT else nullcontext()
