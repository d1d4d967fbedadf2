"""Each of an engine's fast paths beside the plainest way to the same numbers, and its speed."""

import random
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reslens.tasks.forward.packed import PackedReader
from reslens.tasks.forward.padded import read_padded
from reslens.tasks.forward.prefix_tree import PrefixTree
from reslens.tasks.forward.stepping import CachedSteps, RecomputedSteps, Steps, TreeSteps
from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.fused import sum_fused
from reslens.tasks.lens.reading import Reading, read_lens
from reslens.tasks.lens.tiles import Summer, sum_tiles
from reslens.tasks.models.blocks import Stack, vocabulary_of
from reslens.tasks.models.products import linear
from reslens.tasks.models.rounding import EXACT, difference
from reslens.tasks.prompts.encoding import Tokens

_OF_A_LOGIT, _IN_TF32 = 1e-4, 3e-3  # the lens may err by this share of the largest logit
_PREAMBLE = 4
_SECONDS = 1.0  # the shortest timing that counts


class Compared(NamedTuple):
    path: str
    error: float  # a share of a vector's length, or for the lens nats
    limit: float


def compare_paths(engine: Engine, reference: Stack | None = None) -> Iterator[Compared]:
    """`reference` is a sound model's copy on the CPU, and every path must agree with it.

    Without it, the paths that the engine has chosen must agree with one prompt at a time.
    """
    stack, sizes = engine.stack, engine.sizes
    longest = min(96, engine.longest_packed or engine.context_length or 96)
    words, draw = stack.probe_tokens(200), random.Random(0)
    lengths = torch.linspace(_PREAMBLE + 4, longest, 5).long().tolist()
    drawn = (words[:_PREAMBLE] + tuple(draw.choices(words, k=n - _PREAMBLE)) for n in lengths)
    prompts = sorted({part for prompt in drawn for part in (prompt, prompt[:-1])})

    found = {}
    with stack.comparing():
        expected = torch.stack([(reference or stack).read_alone(p)[-1] for p in prompts])
        if reference or engine.longest_packed:
            packs = PackedReader(stack).read(prompts, 200, sizes.attention_block, _PREAMBLE)
            found["packed"] = torch.cat([*packs])
            found["tree"] = _stepped(TreeSteps(stack, 150, _PREAMBLE, {}), prompts)
        padded = {at: v for b in read_padded(stack, prompts, 300) for at, v in zip(*b, strict=True)}
        found["padded"] = torch.stack([padded[at] for at in range(len(prompts))])
        if reference or engine.steps is CachedSteps:
            found["stepped"] = _stepped(CachedSteps(stack), prompts)
        if reference or engine.steps is RecomputedSteps:
            found["recomputed"] = _stepped(RecomputedSteps(stack), prompts)
    for path, vectors in found.items():
        yield Compared(path, difference(vectors, expected), engine.tolerance)

    yield _compare_lens("lens", engine, found["padded"][:4], sum_tiles)
    if engine.trial.agreed is not None:
        yield _compare_lens("fused", engine, found["padded"][:4], sum_fused)


def _stepped(steps: Steps, prompts: list[Tokens]) -> Tensor:
    rows = list(range(len(prompts)))
    steps.start([prompt[:-2] for prompt in prompts])
    steps.advance(rows, [prompt[-2] for prompt in prompts])
    return steps.advance(rows, [prompt[-1] for prompt in prompts])


def _compare_lens(name: str, engine: Engine, residuals: Tensor, summer: Summer) -> Compared:
    """Against whole distributions in float64, from the same inputs to the head."""
    readout, features, count = engine.readout, engine.features(residuals), len(residuals)
    found = read_lens(
        readout, residuals, features, engine.sizes, [[0]] * count, [1] * count, summer
    )
    logits = torch.cat([features.double() @ w.double().T for w in readout.weight.split(4096)], 2)
    logits = readout.finish(logits if readout.bias is None else logits + readout.bias)
    log_p = logits.log_softmax(2)  # (position, layer, vocabulary)
    final, ranked = log_p[:, -1:], log_p.sort(descending=True).values
    errors = [
        found.cross_entropy + log_p[..., 1],
        found.expected_cross_entropy + log_p[..., 0],
        found.entropy + (log_p.exp() * log_p).sum(2),
        found.kl_to_final - (final.exp() * (final - log_p)).sum(2),
        # A rank or a top token is as wrong as the token that truly has that place is far.
        ranked.gather(2, found.rank.clamp(max=readout.vocabulary)[..., None] - 1)[..., 0]
        - log_p[..., 1],
        log_p.gather(2, found.top_token_id[..., None])[..., 0] - ranked[..., 0],
    ]
    rounded = features.itemsize == 4 and engine.stack.tolerance > EXACT
    limit = (_IN_TF32 if rounded else _OF_A_LOGIT) * max(float(logits.abs().max()), 10)
    return Compared(name, float(torch.stack(errors).abs().max()), limit)


def lens_rate(engine: Engine, block_weights: int) -> tuple[float, float]:
    """Prompts and needed FLOPs a second, on prompts like idioms, with every layer read.

    `block_weights` is how many weights of the blocks one token meets.
    """
    vocabulary, draw = vocabulary_of(engine.stack.model), random.Random(0)

    def prompt() -> Tokens:
        return (0, draw.randrange(100), *draw.choices(range(vocabulary), k=draw.randint(1, 3)))

    def score(prompts: list[Tokens]) -> float:
        start = time.perf_counter()
        groups = engine.regroup((found for _, found in engine.residuals(prompts)), len(prompts))
        Reading.concat([engine.read(group, [[0]] * len(group)) for _, group in groups])
        return time.perf_counter() - start

    count, seconds = 8, 0.0
    while seconds < _SECONDS and count < 2**15:  # the smaller rounds warm the device up
        count *= 4
        seconds = score(prompts := sorted({prompt() for _ in range(count)}))
    lens = len(prompts) * (len(engine.stack.blocks) + 1) * engine.readout.weight.numel()
    flops = 2 * (len(PrefixTree.of(prompts)) * block_weights + lens)
    return len(prompts) / seconds, flops / seconds


def weights_met(blocks: Any, config: Any) -> int:
    """Of a stack of experts' matrices, a token meets only some."""
    chosen = getattr(config.get_text_config(), "num_experts_per_tok", None)
    matrices = (weights for weights in blocks.parameters() if weights.ndim > 1)
    return sum(w[0].numel() * chosen if chosen and w.ndim == 3 else w.numel() for w in matrices)


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second in a large product: the median of several."""
    size = 8192 if device.type == "cuda" else 2048 if dtype == torch.float32 else 512
    square = torch.randn(size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(7):
        start = time.perf_counter()
        linear(square, square)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / sorted(seconds)[3]
