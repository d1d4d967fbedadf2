"""Deciding up to what length packing gives a model's own numbers.

A short comparison cannot reveal a window of 256 tokens, so the evidence is taken at full length,
from the masks that reach attention when two tokens follow a long stand-in cache:

1. Given our mask, every block attends once, with just that mask: no ALiBi, no window of its own.
2. Left to itself, the model shows how far back a token sees. Longer prompts are not packed.
3. It takes positions from `position_ids`, not from the place in the sequence.
4. A small tree gives what its prompts give alone, so nothing but attention mixes tokens.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from reslens.tasks.forward.packed import PackedReader, path_cache, path_of
from reslens.tasks.forward.tree_attention import additive
from reslens.tasks.models.blocks import Stack
from reslens.tasks.models.devices import is_out_of_memory
from reslens.tasks.prompts.encoded import Tokens

LONGEST_PACKED = 4096  # that is tried when a model loads
_log = logging.getLogger(__name__)


class _AttentionSpy(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[int, Tensor | None]] = []  # the number of keys, and the mask

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            self.calls.append((args[1].shape[-2], mask))
        return func(*args, **kwargs)


def check_packing(
    stack: Stack, context_length: int | None, alone: dict[Tokens, Tensor]
) -> tuple[PackedReader | None, int]:
    """A reader and the longest sequence that it may take. `alone` holds the probes' true ends."""
    if not stack.takes_positions or stack.cache_argument is None:
        return None, 0
    longest = _attempt(lambda: _reach(stack, min(context_length or 2**31, LONGEST_PACKED)))
    probes = sorted(probe for probe in alone if len(probe) <= longest)
    if len(probes) < 3:
        return None, 0
    expected = torch.stack([alone[probe] for probe in probes])

    def agrees(reader: PackedReader) -> bool:
        return stack.agree(torch.cat(list(reader.read(probes, pack_size=8, block=2))), expected)

    # Running the last MLP only where it is read is quicker, but not every model allows it.
    for last_mlp in dict.fromkeys([getattr(stack.blocks[-1], "mlp", None), None]):
        reader = PackedReader(stack, last_mlp)
        if _attempt(partial(agrees, reader)):
            return reader, longest
    return None, 0


def packs_longer(stack: Stack, length: int) -> bool:
    """Whether a model that packs `LONGEST_PACKED` tokens does so at `length` too."""
    return _attempt(lambda: _reach(stack, length)) == length


def path_bytes(stack: Stack) -> int:
    """Of the keys and values that packing carries for each token of a sequence."""
    first = stack.tensor([0])
    cache = path_cache(stack, [], first)
    stack.read(lambda stream: stream[0], cache, input_ids=stack.tensor([stack.probe_tokens(1)]))
    return sum(keys.nbytes + values.nbytes for keys, values in path_of(cache))


def _attempt(check: Callable[[], int]) -> int:
    try:
        return check()
    except Exception as error:  # a model that rejects such inputs, in any way, is not packed
        if is_out_of_memory(error):
            raise
        _log.debug("the model cannot be packed", exc_info=True)
        return 0


def _reach(stack: Stack, length: int) -> int:
    """Points 1 to 3, at `length` tokens."""
    ids = stack.tensor([stack.probe_tokens(2)])

    def run(cache: Any, positions: list[int], mask: Tensor) -> Tensor:
        return stack.read(
            lambda stream: stream[0].clone(),
            cache,
            input_ids=ids,
            position_ids=stack.tensor([positions]),
            attention_mask=mask,
        )

    first, nothing = stack.tensor([0]), stack.tensor([])
    causal = additive(stack, torch.ones(2, 2, dtype=torch.bool, device=stack.device).tril())
    seed = path_cache(stack, [], first)
    adjacent, apart = run(seed, [0, 1], causal), run(path_cache(stack, [], first), [0, 3], causal)
    if torch.equal(adjacent, apart):  # it ignores `position_ids`
        return 0
    path = [
        (keys.expand(-1, -1, length - 2, -1), values.expand(-1, -1, length - 2, -1))
        for keys, values in path_of(seed)
    ]

    def attention_under(mask: Tensor) -> list[tuple[int, Tensor | None]]:
        spy = _AttentionSpy()
        with spy:
            run(path_cache(stack, path, nothing), [length - 2, length - 1], mask)
        return spy.calls

    odd_keys = torch.arange(length, device=stack.device) % 3 != 1  # as no model's own mask is
    our_mask = additive(stack, odd_keys.expand(2, -1))
    with_our_mask = attention_under(our_mask)
    left_to_itself = attention_under(ids.new_ones(1, length))
    if not len(with_our_mask) == len(left_to_itself) == len(stack.blocks):
        return 0
    for _, mask in with_our_mask:
        if mask is None or not torch.equal(mask.to(our_mask.device), our_mask):
            return 0
    return min(_keys_in_sight(n_keys, mask) for n_keys, mask in left_to_itself)


def _keys_in_sight(keys: int, mask: Tensor | None) -> int:
    """How many keys the last query sees in an unbroken row, back from itself."""
    if mask is None:
        return keys
    last = mask[..., -1, :].reshape(-1, mask.shape[-1])
    seen = (last if last.dtype == torch.bool else last == 0).all(0)
    return int(seen.flip(0).cumprod(0).sum())
