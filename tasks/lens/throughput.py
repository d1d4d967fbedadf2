"""How fast an engine reads short prompts, and how fast its device multiplies matrices."""

import random
import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch

from reslens.tasks.forward.prefix_tree import PrefixTree
from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.reading import Reading
from reslens.tasks.models.blocks import vocabulary_of
from reslens.tasks.models.products import linear
from reslens.tasks.prompts.encoded import Tokens

_SHORTEST_TIMING = 1.0  # seconds
_MOST_PROMPTS = 2**15


@dataclass(frozen=True)
class LensRate:
    prompts_per_second: float
    flops_per_second: float  # counting only those that the result needs


def lens_rate(engine: Engine, block_weights: int) -> LensRate:
    """On prompts like idioms, with every layer read. `block_weights` is from `weights_met`."""
    vocabulary = vocabulary_of(engine.stack.model)
    generator = random.Random(0)
    count, seconds = 8, 0.0
    while seconds < _SHORTEST_TIMING and count < _MOST_PROMPTS:  # small rounds warm the device up
        count *= 4
        prompts = sorted({_short_prompt(generator, vocabulary) for _ in range(count)})
        seconds = _seconds_to_read(engine, prompts)
    in_blocks = len(PrefixTree.of(prompts)) * block_weights
    in_lens = len(prompts) * (len(engine.stack.blocks) + 1) * engine.readout.weight.numel()
    flops = 2 * (in_blocks + in_lens)  # a multiplication and an addition for each weight
    return LensRate(len(prompts) / seconds, flops / seconds)


def weights_met(blocks: Any, config: Any) -> int:
    """How many weights of the blocks one token meets. Of a stack of experts, it meets only some."""
    experts_chosen = getattr(config.get_text_config(), "num_experts_per_tok", None)
    count = 0
    for weights in blocks.parameters():
        if experts_chosen and weights.ndim == 3:
            count += experts_chosen * weights[0].numel()
        elif weights.ndim > 1:
            count += weights.numel()
    return count


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second in a large product: the median of several."""
    if device.type == "cuda":
        size = 8192
    elif dtype == torch.float32:
        size = 2048
    else:
        size = 512  # a CPU is slow in half precision
    square = torch.randn(size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(7):
        start = time.perf_counter()
        linear(square, square)[0, 0].item()  # waits for the device
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / statistics.median(seconds)


def _short_prompt(generator: random.Random, vocabulary: int) -> Tokens:
    """A start token, one of a hundred first words, and up to three more."""
    first_word = generator.randrange(100)
    return (0, first_word, *generator.choices(range(vocabulary), k=generator.randint(1, 3)))


def _seconds_to_read(engine: Engine, prompts: list[Tokens]) -> float:
    start = time.perf_counter()
    pieces = (residuals for _, residuals in engine.residuals(prompts))
    groups = engine.regroup(pieces, len(prompts))
    Reading.concat([engine.read(group, [[0]] * len(group)) for _, group in groups])
    return time.perf_counter() - start
