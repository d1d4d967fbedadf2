"""Each of an engine's fast paths beside the plainest way to the same numbers."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from reslens.tasks.forward.packed import PackedReader
from reslens.tasks.forward.padded import read_padded
from reslens.tasks.forward.slot_steps import SlotSteps
from reslens.tasks.forward.steps import RecomputedSteps, Steps
from reslens.tasks.forward.tree_steps import TreeSteps
from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.fused import sum_fused
from reslens.tasks.lens.reading import read_lens
from reslens.tasks.lens.readout import Readout
from reslens.tasks.lens.tiles import Summer, sum_tiles
from reslens.tasks.models.blocks import Stack
from reslens.tasks.models.rounding import EXACT, difference
from reslens.tasks.prompts.encoded import Tokens

# The lens may err by this share of the largest logit.
_LENS_TOLERANCE = 1e-4
_LENS_TOLERANCE_IN_TF32 = 3e-3
_SHARED_PREFIX = 4  # tokens
_LONGEST_PROMPT = 96


@dataclass(frozen=True)
class PathDeviation:
    path: str
    error: float  # a share of a vector's length, or for the lens nats
    limit: float

    @property
    def is_within_limit(self) -> bool:
        return self.error <= self.limit  # which NaN is not


def compare_paths(engine: Engine, reference: Stack | None = None) -> Iterator[PathDeviation]:
    """`reference` is a sound model's copy on the CPU, and every path must agree with it.

    Without it, the paths that the engine has chosen must agree with one prompt at a time.
    """
    stack = engine.stack
    prompts = _test_prompts(engine)
    every_path = reference is not None
    by_path: dict[str, Tensor] = {}  # (prompt, layer, width)
    with stack.comparing():
        plainest = reference or stack
        expected = torch.stack([plainest.read_alone(prompt)[-1] for prompt in prompts])
        if every_path or engine.longest_packed:
            reader = PackedReader(stack)
            packs = reader.read(prompts, 200, engine.sizes.attention_block, _SHARED_PREFIX)
            by_path["packed"] = torch.cat(list(packs))
            by_path["tree"] = _read_in_steps(TreeSteps(stack, 150, _SHARED_PREFIX, {}), prompts)
        by_path["padded"] = _read_in_batches(stack, prompts)
        steps = SlotSteps if every_path else engine.steps
        if steps is not RecomputedSteps:
            by_path["stepped"] = _read_in_steps(steps(stack), prompts)
        if every_path or steps is RecomputedSteps:
            by_path["recomputed"] = _read_in_steps(RecomputedSteps(stack), prompts)
    for path, residuals in by_path.items():
        yield PathDeviation(path, difference(residuals, expected), engine.tolerance)

    residuals = by_path["padded"][:4]
    yield _compare_lens("lens", engine, residuals, sum_tiles)
    if engine.trial.agreed is not None:
        yield _compare_lens("fused", engine, residuals, sum_fused)


def _test_prompts(engine: Engine) -> list[Tokens]:
    """Of several lengths, with a shared prefix. Each comes with and without its last token."""
    longest = engine.longest_packed or engine.context_length or _LONGEST_PROMPT
    longest = min(longest, _LONGEST_PROMPT)
    words = engine.stack.probe_tokens(200)
    generator = random.Random(0)
    prompts = set()
    for length in torch.linspace(_SHARED_PREFIX + 4, longest, 5).long().tolist():
        prompt = (*words[:_SHARED_PREFIX], *generator.choices(words, k=length - _SHARED_PREFIX))
        prompts.update([prompt, prompt[:-1]])
    return sorted(prompts)


def _read_in_batches(stack: Stack, prompts: list[Tokens]) -> Tensor:
    by_index: dict[int, Tensor] = {}
    for indices, residuals in read_padded(stack, prompts, 300):
        by_index.update(zip(indices, residuals, strict=True))
    return torch.stack([by_index[index] for index in range(len(prompts))])


def _read_in_steps(steps: Steps, prompts: list[Tokens]) -> Tensor:
    """Beside one more row, which ends a step before the others."""
    with_another = [max(prompts, key=len), *prompts]
    steps.start([prompt[:-2] for prompt in with_another])
    steps.advance([prompt[-2] for prompt in with_another])
    steps.keep(list(range(1, len(with_another))))
    return steps.advance([prompt[-1] for prompt in prompts])


def _compare_lens(name: str, engine: Engine, residuals: Tensor, summer: Summer) -> PathDeviation:
    """Against whole distributions in float64, from the same inputs to the head."""
    readout = engine.readout
    features = engine.features(residuals)
    expected_token, emitted_token = 0, 1
    expected = [[expected_token]] * len(residuals)
    emitted = [emitted_token] * len(residuals)
    reading = read_lens(readout, residuals, features, engine.sizes, expected, emitted, summer)

    logits = _logits_in_float64(readout, features)
    log_p = logits.log_softmax(2)  # (position, layer, vocabulary)
    final_log_p = log_p[:, -1:]
    ranked_log_p = log_p.sort(descending=True).values
    # A rank or a top token is as wrong as the token that truly has that place is far.
    ranks = torch.stack([reading.rank, reading.expected_rank], 2).clamp(max=readout.vocabulary)
    log_p_at_rank, log_p_at_expected_rank = ranked_log_p.gather(2, ranks - 1).unbind(2)
    log_p_of_top = log_p.gather(2, reading.top_token_id[..., None])[..., 0]
    errors = [
        reading.cross_entropy + log_p[..., emitted_token],
        reading.expected_cross_entropy + log_p[..., expected_token],
        reading.entropy + (log_p.exp() * log_p).sum(2),
        reading.kl_to_final - (final_log_p.exp() * (final_log_p - log_p)).sum(2),
        log_p_at_rank - log_p[..., emitted_token],
        log_p_at_expected_rank - log_p[..., expected_token],
        log_p_of_top - ranked_log_p[..., 0],
        reading.top_probability.log() - ranked_log_p[..., 0],
    ]

    in_tf32 = features.itemsize == 4 and engine.stack.tolerance > EXACT
    tolerance = _LENS_TOLERANCE_IN_TF32 if in_tf32 else _LENS_TOLERANCE
    limit = tolerance * max(float(logits.abs().max()), 10)
    return PathDeviation(name, float(torch.stack(errors).abs().max()), limit)


def _logits_in_float64(readout: Readout, features: Tensor) -> Tensor:
    tiles = readout.weight.split(4096)  # so that the head is never whole in float64
    logits = torch.cat([features.double() @ tile.double().T for tile in tiles], 2)
    if readout.bias is not None:
        logits += readout.bias
    return readout.finish(logits)
