"""Rows that come and go give what each text gives alone, in every way of advancing them."""

import random
from functools import cache, partial

import numpy as np
import pytest
import torch

from reslens import Lens
from reslens.tasks.forward import slot_steps
from reslens.tasks.forward.sampling import hashed_gumbel, numpy_gumbel
from reslens.tasks.forward.sizes import SPARE_COLUMNS, Sizes
from reslens.tasks.forward.slot_steps import SlotSteps
from reslens.tasks.forward.stepping import Stepper, choose_steps
from reslens.tasks.forward.steps import CachedSteps, RecomputedSteps
from reslens.tasks.forward.tree_steps import TreeSteps
from reslens.tasks.lens.engine import Engine
from reslens.tasks.models.blocks import Stack
from reslens.tasks.models.cache_shape import CacheShape, attention_windows, key_value_width
from tests.tiny import FAMILIES, WINDOW, tiny_image_model, tiny_model, tiny_tokenizer

PREAMBLE = tuple(range(100, 118))
ATTENTION = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
MAMBA = {"mamba_n_heads": 4, "mamba_d_ssm": 32, "mamba_d_state": 4, "mamba_chunk_size": 8}
HYBRIDS = {
    "qwen3_5": partial(tiny_image_model, "qwen3_5"),
    "lfm2": partial(tiny_model, "lfm2", full_attn_idxs=[1], **ATTENTION),
    "falcon_h1": partial(tiny_model, "falcon_h1", **ATTENTION, **MAMBA),  # both in each block
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.inference_mode():
        yield


@cache
def model_of(family):
    return HYBRIDS[family]() if family in HYBRIDS else tiny_model(family)


@cache
def engine_of(family):
    return Engine(model_of(family))


def prompts_of(generator, count, longest, start=()):
    """Some share their first tokens, and some are the same."""
    prompts = [
        (*start, *generator.choices(range(2, 5), k=generator.randint(1, longest)))
        for _ in range(count)
    ]
    return sorted(prompts + prompts[:2])


def write(stack, batch, prompts, lengths):
    """Row i gets `lengths[i]` tokens. Checks their vectors, and returns each step's rows."""
    generator = random.Random(0)
    texts, found, by_step = list(prompts), [[] for _ in prompts], []
    residuals = batch.advance({})
    while batch.rows:
        by_step.append(list(batch.rows))
        next_tokens = {}
        for row, vectors in zip(batch.rows, residuals, strict=True):
            found[row].append(vectors)
            if len(found[row]) < lengths[row]:
                next_tokens[row] = generator.randrange(2, 400)
                texts[row] += (next_tokens[row],)
        residuals = batch.advance(next_tokens)
    for text, vectors, length in zip(texts, found, lengths, strict=True):
        expected = stack.read_alone(text)[-length:]
        torch.testing.assert_close(torch.stack(vectors), expected, atol=5e-4, rtol=5e-4)
    return by_step


def limit_sizes(monkeypatch, rows, cache_bytes=10**9, pack_tokens=40):
    sizes = Sizes(pack_tokens, 8, 8, 1000, 1000, 10**4, cache_bytes, rows)
    monkeypatch.setattr(Engine, "sizes", sizes)


@pytest.mark.parametrize("family", [*FAMILIES, *HYBRIDS])
def test_rows_that_come_and_go_equal_each_text_alone_across_the_window(family, monkeypatch):
    engine, generator = engine_of(family), random.Random(family)
    expected_steps = {"mamba": RecomputedSteps, "falcon_h1": CachedSteps}.get(family, SlotSteps)
    assert engine.steps is expected_steps
    limit_sizes(monkeypatch, rows=3)
    monkeypatch.setattr(slot_steps, "SPARE_COLUMNS", 3)
    prompts = [*prompts_of(generator, 4, WINDOW - 2), (5,) * (WINDOW + 5)]
    lengths = [generator.randint(1, 9) for _ in prompts]
    batch = Stepper(engine).batch(prompts, 40, preamble=0)
    assert isinstance(batch.steps, expected_steps)
    write(engine.stack, batch, prompts, lengths)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("family", "new_tokens", "kind"),
    [("llama", 8, TreeSteps), ("llama", 200, SlotSteps), ("gemma3_text", 8, SlotSteps)],
)
def test_a_row_starts_as_soon_as_one_ends(family, new_tokens, kind, seed, monkeypatch):
    engine, generator = engine_of(family), random.Random(seed)
    limit_sizes(monkeypatch, rows=4, pack_tokens=7)
    prompts = prompts_of(generator, 8, 5, PREAMBLE)
    lengths = [generator.randint(1, 8) for _ in prompts]
    batch = Stepper(engine).batch(prompts, new_tokens, len(PREAMBLE))
    assert isinstance(batch.steps, kind)
    started = set()
    for rows in write(engine.stack, batch, prompts, lengths):
        started.update(rows)
        assert len(rows) == 4 or len(started) == len(prompts)


def test_as_many_rows_advance_as_their_real_keys_and_values_allow(monkeypatch):
    engine, prompts = engine_of("llama"), [(token, 7, 8) for token in range(2, 12)]
    token_bytes = 3 * 2 * 2 * 8 * 4  # layers, keys and values, heads, features, float32
    limit_sizes(monkeypatch, 64, cache_bytes=6 * (3 + 5 + SPARE_COLUMNS) * token_bytes + 1)
    by_step = write(engine.stack, Stepper(engine).batch(prompts, 5, 0), prompts, [2] * 10)
    assert list(map(len, by_step)) == [6, 6, 4, 4]


@pytest.mark.parametrize("family", [*FAMILIES, *HYBRIDS])
def test_the_config_tells_the_size_of_the_keys_and_values(family):
    config, measured = model_of(family).config, Stepper(engine_of(family)).cache_shape
    windows = tuple(attention_windows(config, n_layers=3))
    token_bytes = (4 * key_value_width(config),) * len(windows)
    assert measured == CacheShape(token_bytes, windows, measured.state_bytes)
    assert bool(measured.state_bytes) == (family in ("mamba", *HYBRIDS))


def test_a_lens_writes_its_prompts_together_however_long_the_replies_may_be():
    model, shapes = tiny_model("llama", eos_token_id=list(range(400))), []
    lens = Lens(model, tiny_tokenizer())
    model.model.layers[0].register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    lens.score([chr(65 + number) for number in range(40)], match="number")
    assert max(n_rows for n_rows, _, _ in shapes) == 40


def test_a_window_holds_no_more_than_its_tokens():
    assert CacheShape((10, 10), (None, 24), 5).row_bytes(100, spare=2) == 1020 + 260 + 5


def test_a_model_that_counts_positions_by_its_cache_gets_no_slots():
    """It is right while all rows start together, since rotary positions are relative."""
    stack = Stack(tiny_model("llama"))
    stack.takes_positions = False
    assert choose_steps(stack) is CachedSteps


def test_a_slot_keeps_nothing_of_a_row_that_overflowed():
    model = tiny_model("llama")
    model.get_input_embeddings().weight[9] = torch.nan
    stack = Stack(model)
    steps = SlotSteps(stack)
    steps.start([(2, 3, 4, 5, 6), (9, 9, 9, 9)])
    steps.keep([0])
    steps.start([(7,)])
    torch.testing.assert_close(steps.advance([2, 3])[1], stack.read_alone((7, 3))[-1])


def new_steps(kind, stack):
    return (
        SlotSteps(stack, 512, partial(TreeSteps, stack, 512, 0, {}))
        if kind is SlotSteps
        else (TreeSteps(stack, 512, 0, {}))
    )


@pytest.mark.parametrize("kind", [SlotSteps, TreeSteps])
def test_a_step_writes_into_the_cache_in_place(kind):
    stack, addresses = Stack(model_of("gpt2")), set()
    steps = new_steps(kind, stack)
    steps.start([tuple(range(2, 100)), (3, 4)])
    held = []  # so that no address is used twice

    def note(_, args, kwargs, output):
        held.append(kwargs[stack.cache_argument].layers[0].keys)
        addresses.add(held[-1].untyped_storage().data_ptr())

    with stack.blocks[0].attn.register_forward_hook(note, with_kwargs=True):
        for _ in range(10):
            steps.advance([5, 6])
    assert len(held) == 10 and len(addresses) == 1


@pytest.mark.parametrize("kind", [SlotSteps, TreeSteps])
def test_rows_start_advance_and_end_without_waiting_for_the_device(kind):
    """A tensor on the meta device has no values, so whatever asks for one fails."""
    steps = new_steps(kind, Stack(tiny_model("llama", num_hidden_layers=1).to("meta")))
    steps.start([(2, 3, 4, 5, 6), (3, 4), (3, 5)])
    steps.keep([1, 2])
    steps.start([(7,)])
    assert steps.advance([2, 3, 4]).shape == (3, 2, 32)
    assert hashed_gumbel([(1, 2), (3, 4)], 400, torch.device("meta")).shape == (2, 400)


def test_a_cpu_draws_numpys_own_noise():
    seeds = [(5, example, 0) for example in range(8)] + [(2**70, 1, 2, 3)]
    expected = np.stack([np.random.default_rng(seed).gumbel(size=50_000) for seed in seeds])
    np.testing.assert_array_equal(numpy_gumbel(seeds, 50_000), expected.astype(np.float32))


def test_a_gpus_noise_is_gumbel_and_depends_on_each_rows_seed_alone():
    from scipy import stats

    seeds, cpu = [(0, example, step) for example in range(40) for step in range(10)], "cpu"
    noise = hashed_gumbel(seeds, 500, torch.device(cpu))
    assert torch.equal(noise[7:9], hashed_gumbel(seeds[7:9], 500, torch.device(cpu)))
    assert stats.kstest(noise.flatten(), "gumbel_r").pvalue > 0.01
    for first, second in ((noise[1:], noise[:-1]), (noise[:, 1:], noise[:, :-1])):
        assert abs(np.corrcoef(first.flatten(), second.flatten())[0, 1]) < 0.01
