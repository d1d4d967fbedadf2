"""What a GPU changes: rounding, attention, memory and waiting. Most of it shows on a CPU."""

import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from reslens import InputError, Lens, ReslensError
from reslens.core.options import GIGABYTE, Options
from reslens.tasks.forward.packed import PackedReader
from reslens.tasks.forward.sizes import Sizes
from reslens.tasks.forward.slot_steps import SlotSteps
from reslens.tasks.forward.steps import RecomputedSteps
from reslens.tasks.lens.engine import Engine, default_work_memory
from reslens.tasks.lens.reading import read_lens
from reslens.tasks.lens.readout import Readout
from reslens.tasks.models import devices, loading, local_model
from reslens.tasks.models.blocks import Stack
from reslens.tasks.models.devices import is_out_of_memory, pick_device
from reslens.tasks.models.facts import ModelFacts
from reslens.tasks.models.rounding import EXACT, widened
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer
from tests.twin import assert_layers_match, twin_trace

TOKENIZER = tiny_tokenizer()
PROMPTS = ["the cat", "the dog sat", "a stitch in time", "zq"]
IDS = [[0, *TOKENIZER.encode(prompt)] for prompt in PROMPTS]


class Tf32(TorchFunctionMode):
    """Products that keep ten bits, and differ from call to call as a GPU's kernels do."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        found = func(*args, **kwargs or {})
        if func in (torch.mm, torch.addmm, torch.nn.functional.linear) and found.itemsize == 4:
            found *= 1 + 2**-11 * torch.randn_like(found)
        return found


def engine_in(precision, model):
    with torch.inference_mode(), Tf32() if precision == "tf32" else nullcontext():
        engine = Engine(model.to(getattr(torch, precision, torch.float32)))
        return engine, engine.steps


@pytest.mark.parametrize("seed", range(8))
def test_a_sound_mixture_of_experts_passes_in_bfloat16(seed):
    """Its routers all but tie, and every run rounds in its own way."""
    model = tiny_model("mixtral", seed)
    for block in model.model.layers:
        block.mlp.gate.weight.data = block.mlp.gate.weight[:1] + 0.01 * block.mlp.gate.weight
        block.mlp.register_forward_pre_hook(lambda _, a: a[0] * (1 + torch.randn_like(a[0]) / 256))
    engine, steps = engine_in("bfloat16", model)
    assert engine.longest_packed == 512 and steps is SlotSteps


@pytest.mark.parametrize(
    ("gain", "least", "most"), [(1, 0.06, 0.06), (8, 0.1, 0.15), (99, 0.2, 0.2)]
)
def test_the_tolerance_grows_with_what_a_model_makes_of_one_rounding(gain, least, most):
    embeddings, ones = torch.nn.Identity(), torch.ones(8, dtype=torch.bfloat16)

    def read():
        return 1 + gain * (embeddings(ones).float() - 1)

    assert least <= widened(0.06, embeddings, read) <= most
    assert widened(EXACT, embeddings, read) == EXACT


def test_a_sound_model_passes_under_tf32():
    engine, steps = engine_in("tf32", tiny_model("llama"))
    assert engine.longest_packed == 512 and steps is SlotSteps
    assert 1e-3 < engine.stack.tolerance < 0.06


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16", "float16"])
def test_the_checks_catch_their_faults_in_every_precision(precision):
    def faulty(change):
        model = tiny_model("mixtral")
        model.model.layers[0].mlp.register_forward_hook(lambda _, args, output: change(output))
        return model

    with pytest.raises(InputError, match="not causal"):
        engine_in(precision, faulty(lambda output: output + output.mean(1, keepdim=True)))
    with pytest.raises(InputError, match="in a batch"):
        engine_in(precision, faulty(lambda output: output.roll(1, 0)))
    mixing = faulty(lambda output: output + torch.nn.functional.pad(output, (0, 0, 1, -1)))
    engine, steps = engine_in(precision, mixing)  # causal, but not through attention
    assert engine.longest_packed == 0 and steps is RecomputedSteps


@pytest.mark.parametrize("rows", [3, 1100])
def test_logits_in_half_precision_are_not_rounded(rows):
    torch.manual_seed(0)
    features, weight = torch.randn(rows, 16).bfloat16(), torch.randn(256, 16).bfloat16()
    found = Readout((), weight, None).logits(features)
    torch.testing.assert_close(found, (features.double() @ weight.double().T).float())


def test_attention_never_takes_cudnn_and_the_callers_choice_returns():
    model, allowed = tiny_model(), []
    enabled = torch.backends.cuda.cudnn_sdp_enabled
    model.transformer.h[0].register_forward_hook(lambda *_: allowed.append(enabled()))
    Lens(model, TOKENIZER).generate("the cat", max_new_tokens=2)
    assert allowed and not any(allowed) and enabled()


@torch.inference_mode()
def test_packs_and_the_lens_never_wait_for_the_device():
    """A tensor on the meta device has no values, so whatever asks for one fails."""
    stack = Stack(tiny_model("llama").to("meta"))
    reader = PackedReader(stack, stack.blocks[-1].mlp)
    residuals = torch.cat([*reader.read(sorted(map(tuple, IDS)), 8, 2, preamble=1)])
    readout, sizes = Readout((), stack.model.lm_head.weight, None), Sizes(1, 1, 1, 2000, 2000, 1)
    assert read_lens(readout, residuals, residuals, sizes, [[1, 2]] * 4).entropy.shape == (8, 4)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        MemoryError(),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        OSError(12, "Cannot allocate memory"),
    ],
)
def test_running_out_of_memory_is_known_in_every_form_and_is_no_fault_of_the_model(error):
    wrapped = ReslensError("cannot load the weights")
    wrapped.__cause__ = error
    assert is_out_of_memory(error) and is_out_of_memory(wrapped)
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access"))

    def fail(*_):
        raise error

    model = tiny_model()
    model.transformer.h[0].register_forward_hook(fail)
    with pytest.raises(type(error)):
        Engine(model)


def test_a_gpu_that_cannot_be_used_is_refused_with_the_cause(monkeypatch):
    def old_driver(*_, **__):
        warnings.warn("The NVIDIA driver on your system is too old", stacklevel=1)
        raise RuntimeError("CUDA unknown error")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(InputError, match="built without CUDA"):
        pick_device("cuda")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch, "ones", old_driver)
    with pytest.raises(InputError, match=r"CUDA unknown error; The NVIDIA driver .* too old"):
        pick_device("cuda:0")
    with pytest.raises(InputError, match="--device mps is neither cpu nor cuda"):
        pick_device("mps")


@pytest.fixture
def two_cards(monkeypatch):
    """Pretend cards of 44 GiB. A test sets the GiB that torch has allocated and reserved there."""
    allocated, reserved = [0, 0], [0, 0]
    answers = {
        "device_count": lambda: 2,
        "mem_get_info": lambda card: ((44 - reserved[card.index]) * GIGABYTE, 44 * GIGABYTE),
        "memory_allocated": lambda card: allocated[card.index] * GIGABYTE,
        "memory_reserved": lambda card: reserved[card.index] * GIGABYTE,
        "get_per_process_memory_fraction": lambda card: 1.0,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(devices, "pick_device", lambda asked: asked or "cuda")
    return allocated, reserved


def budget_on(*cards):
    weights = [SimpleNamespace(is_cuda=True, device=torch.device("cuda", card)) for card in cards]
    return default_work_memory(weights) / GIGABYTE


def test_the_budget_is_the_tightest_cards_and_counts_torchs_cache_as_free(two_cards, monkeypatch):
    allocated, reserved = two_cards
    allocated[:], reserved[:] = [14, 35], [44, 35]  # as training leaves the first
    assert (budget_on(0), budget_on(1), budget_on(0, 1)) == (20, 6, 6)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda card: 0.5)
    assert budget_on(0) == pytest.approx((22 - 14) * 2 / 3)


def test_weights_are_spread_once_they_would_crowd_a_card(two_cards, monkeypatch):
    def loaded(billions, **options):
        shape = billions * 10**9, 64, 5120, None, 152_000
        facts = ModelFacts(*shape, "bfloat16", None, least_resident=2 * 10**9)
        monkeypatch.setattr(local_model, "model_facts", lambda _: facts)
        return local_model.load_here(SimpleNamespace(name="large"), Options(**options))

    monkeypatch.setattr(loading, "load_model", lambda _, *how: how)
    assert loaded(8) == ("bfloat16", "cuda", None)
    assert loaded(20) == loaded(32) == ("bfloat16", "auto", None)
    assert loaded(70, weight_memory=22) == ("bfloat16", "cuda", 22 * GIGABYTE)
    with pytest.raises(
        ReslensError, match=r"130.4 GB in bfloat16, and 88.0 .* --weight-memory 22 "
    ):
        loaded(70)
    with pytest.raises(ReslensError, match=r"44.0 GB is free"):
        loaded(32, device="cuda:1")


def test_torchs_default_device_decides_nothing(tmp_path):
    """`meta` stands in for a GPU: whatever lands there has no values."""
    twins = twin_trace(tiny_model("llama"), IDS)
    save_tiny(tmp_path, "llama")
    with torch.device("meta"):  # as set_default_device, which torch 2.9 cannot undo
        lens = Lens(tmp_path, device="cpu")
        assert_layers_match(lens.trace(PROMPTS), twins)
        assert len(lens.generate("the cat", max_new_tokens=3, seed=1).tokens) == 3
        assert len(lens.inspect("the cat sat", "dog", parts=True).parts)
        rows = [{"question": "what", "context": "the cat sat", "response": "the dog. the cat."}]
        assert len(lens.score(rows, response_column="response", context_column="context")) == 1
