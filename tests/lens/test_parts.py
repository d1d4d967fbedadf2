"""The parts of a logit, against each family's modules by name and its norm written out."""

import numpy as np
import pytest
import torch

from reslens.tasks.lens.parts import attribute_logits
from reslens.tasks.lens.readout import find_readout
from reslens.tasks.models.blocks import Stack, UnsupportedModelError
from tests.tiny import FAMILIES, tiny_image_model, tiny_model

TOKENS, WORDS = (0, 45, 301, 77, 120), [9, 250]
LLAMA_SIZES = FAMILIES["llama"]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# The modules whose outputs a block adds to the stream, read from each family's source.
WRITERS = {
    "gpt2": ("attn", "mlp"),
    "gpt_neox": ("attention", "mlp"),
    "gemma2": ("post_attention_layernorm", "post_feedforward_layernorm"),
    "gemma3_text": ("post_attention_layernorm", "post_feedforward_layernorm"),
    "olmo2": ("post_attention_layernorm", "post_feedforward_layernorm"),
    "opt": ("self_attn", "fc2"),
    "bloom": ("self_attention.dense", "mlp.dense_4h_to_h"),
    "gpt_neo": ("attn", "mlp"),
    "falcon": ("self_attention", "mlp"),
    "mamba": ("mixer", None),
}
CHANGES = {
    "granite": {"residual_multiplier": 0.4, "embedding_multiplier": 3.0},
    "olmo2": LLAMA_SIZES,
    "qwen2_moe": LLAMA_SIZES | EXPERTS | {"shared_expert_intermediate_size": 32},
}


@torch.inference_mode()
def attribute(model, tokens=TOKENS):
    stack = Stack(model)
    return attribute_logits(stack, find_readout(stack), tokens, WORDS)


@torch.no_grad()
def by_name(model, family):
    """The model's logits before its cap, and attention's and the MLP's (position, block, token)."""
    blocks, written = Stack(model).blocks, {}

    def keep(module, _, output):
        output = output[0] if isinstance(output, tuple) else output
        written[module] = output.reshape(len(TOKENS), -1).clone()

    for module in blocks.modules():
        module.register_forward_hook(lambda m, a, o: keep(m, a, o) if m in wanted else None)
    names = WRITERS.get(family, ("self_attn", "mlp"))
    wanted = [block.get_submodule(name) for block in blocks for name in names if name]
    wanted.append(blocks[-1])
    if hasattr(model.config, "final_logit_softcapping"):
        model.config.final_logit_softcapping = None
    logits = model(torch.tensor([TOKENS]), use_cache=False).logits[0]

    decoder = model.model.decoder if family == "opt" else model.base_model
    norm_names = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f")
    norm = next(getattr(decoder, name) for name in norm_names if hasattr(decoder, name))

    def centre(vectors):
        is_layer_norm = "LayerNorm" in type(norm).__name__
        return vectors - vectors.mean(1, keepdim=True) if is_layer_norm else vectors

    divisor = centre(written[blocks[-1]]).square().mean(1, keepdim=True).sqrt()
    gain = norm.weight + 1 if "gemma" in family else norm.weight
    head = model.get_output_embeddings().weight
    if family == "opt":
        head = head @ decoder.project_out.weight
    factor = {"granite": 0.4 / 4.0, "cohere": 0.3}.get(family, 1)

    def part(name):
        if name is None:
            return torch.zeros(len(TOKENS), len(blocks), len(head))
        vectors = [centre(written[block.get_submodule(name)]) for block in blocks]
        return factor * torch.stack([vector / divisor * gain for vector in vectors], 1) @ head.T

    return logits, part(names[0]), part(names[1])


@pytest.mark.parametrize("family", [*FAMILIES, "olmo2", "qwen2_moe"])
def test_the_parts_are_the_named_modules_and_sum_to_the_logit(family):
    model = tiny_model(family, **CHANGES.get(family, {}))
    attribution = attribute(model)
    for name, expected in zip(("total", "attention", "mlp"), by_name(model, family), strict=True):
        centred = expected - expected.mean(-1, keepdim=True)
        for parts, values in ((attribution.logit, expected), (attribution.centred, centred)):
            np.testing.assert_allclose(getattr(parts, name), values[..., WORDS], atol=3e-4)


@torch.no_grad()
def test_linear_attention_counts_as_attention_and_a_silent_mlp_adds_nothing():
    model = tiny_image_model("qwen3_5")
    for block in model.model.language_model.layers:
        block.mlp.down_proj.weight.zero_()
    parts = attribute(model).logit
    assert abs(parts.attention).min() > 0 and abs(parts.mlp).max() < 1e-6
    logits = model(torch.tensor([TOKENS])).logits[0]
    np.testing.assert_allclose(parts.total, logits[:, WORDS], atol=3e-4)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_half_precision_and_a_single_token_give_the_same_parts(family):
    exact = attribute(tiny_model(family)).logit
    half = attribute(tiny_model(family).bfloat16()).logit
    np.testing.assert_allclose(half.attention, exact.attention, atol=0.1)
    np.testing.assert_allclose(half.mlp, exact.mlp, atol=0.1)
    first = attribute(tiny_model(family), TOKENS[:1]).logit
    np.testing.assert_allclose(first.mlp, exact.mlp[:1], atol=1e-4)


def test_a_model_that_norms_the_stream_itself_is_refused():
    with pytest.raises(UnsupportedModelError, match="layer 1 is not the layer before plus"):
        attribute(tiny_model("opt", do_layer_norm_before=False))


def test_a_readout_that_is_not_a_norm_and_a_linear_map_is_refused():
    model = tiny_model("llama")
    model.model.norm = torch.nn.Sequential(model.model.norm, torch.nn.GELU())
    with pytest.raises(UnsupportedModelError, match="do not sum to its logits"):
        attribute(model)
