"""What a GPU changes: rounding, attention, memory and waiting. Most of it shows on a CPU."""

import warnings
from contextlib import nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode

from reslens import InputError, Lens, ReslensError
from reslens.tasks.forward.packed import PackedReader
from reslens.tasks.forward.sizes import Sizes
from reslens.tasks.forward.slot_steps import SlotSteps
from reslens.tasks.forward.steps import RecomputedSteps
from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.reading import read_lens
from reslens.tasks.lens.readout import Readout
from reslens.tasks.models.blocks import Stack
from reslens.tasks.models.devices import is_out_of_memory, pick_device
from reslens.tasks.models.rounding import EXACT, widened
from tests.tiny import tiny_model, tiny_tokenizer
from tests.twin import assert_layers_match, greedy, twin_trace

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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom", "mistral"])
def test_cuda_equals_the_slow_twin(family):
    model = tiny_model(family)
    twins, said = twin_trace(model, IDS), greedy(model, IDS[0], 6)
    lens = Lens(model.cuda(), TOKENIZER)
    assert_layers_match(lens.trace(PROMPTS), twins)
    assert lens.generate("the cat", max_new_tokens=6).tokens["token_id"].to_pylist() == said
    assert len({lens.generate("the cat", max_new_tokens=6, seed=1).text for _ in range(2)}) == 1
    half = Lens(model.bfloat16(), TOKENIZER).trace(PROMPTS)["entropy"].to_pylist()
    assert half == pytest.approx([value for twin in twins for value in twin["entropy"]], abs=0.1)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("head", [0, 1])
def test_blocks_spread_over_two_gpus_equal_the_slow_twin(tmp_path, head):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path)
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
    places |= {"model.layers.1": 1, "model.layers.2": 1, "model.norm": 1, "lm_head": head}
    spread = type(model).from_pretrained(tmp_path, device_map=places)
    assert_layers_match(Lens(spread, TOKENIZER).trace(PROMPTS), twin_trace(model, IDS))
