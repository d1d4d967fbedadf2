"""Every model family against the slow twin."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, BertLMHeadModel
from transformers.activations import ACT2FN

from reslens import InputError, Lens
from reslens.tasks.forward.slot_steps import SlotSteps
from reslens.tasks.forward.steps import RecomputedSteps
from reslens.tasks.models.loading import fuse_activations
from tests.tiny import FAMILIES, WINDOW, tiny_model, tiny_tokenizer
from tests.twin import assert_layers_match, greedy, layer_logits, measures, twin_trace

LONG = "Zq xv 7 jk! " * 5
PROMPTS = ["the cat", "the cat sat on", "the dog", "x", LONG + "the fox", LONG + "a dog", "the cat"]
NEVER_PACKED = {"bloom", "gpt_neo", "falcon", "mamba", "gemma2"}
WINDOWED = {"mistral", "gemma3_text"}


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="module", params=FAMILIES)
def loaded(request, tokenizer):
    model = tiny_model(request.param)
    return request.param, model, Lens(model, tokenizer)


def ids_of(tokenizer, prompt):
    return [0, *tokenizer.encode(prompt)]


def test_trace_equals_the_slow_twin_beyond_the_window(loaded, tokenizer):
    _, model, lens = loaded
    sequences = [ids_of(tokenizer, p) for p in PROMPTS]
    assert max(map(len, sequences)) > 2 * WINDOW
    assert_layers_match(lens.trace(PROMPTS), twin_trace(model, sequences))


def test_generation_equals_the_slow_twin_across_the_window(loaded, tokenizer):
    (_, model, lens), prompt = loaded, "Zq xv 7 jk! Zq xv 7"
    ids = ids_of(tokenizer, prompt)
    found = lens.generate(prompt, max_new_tokens=12)
    emitted = found.tokens["token_id"].to_pylist()
    assert len(ids) < WINDOW < len(ids) + len(emitted)
    assert emitted == greedy(model, ids, len(emitted))
    logits, vectors = layer_logits(model, ids + emitted[:-1])
    places = range(len(ids) - 1, logits.shape[1])
    assert_layers_match(found.layers, [measures(logits[:, at], vectors[:, at]) for at in places])


def test_each_family_takes_the_fastest_path_that_is_right(loaded):
    family, _, lens = loaded
    engine = lens._executor.replica.engine
    longest = 0 if family in NEVER_PACKED else WINDOW if family in WINDOWED else 512
    assert engine.longest_packed == longest
    with torch.inference_mode():
        assert engine.steps is (RecomputedSteps if family == "mamba" else SlotSteps)


@pytest.mark.parametrize(
    ("family", "window"), [("mistral", "sliding_window"), ("gpt_neo", "window_size")]
)
def test_a_window_of_256_tokens_is_not_missed(family, window, tokenizer):
    model = tiny_model(family, **{window: 256})
    prompts = ["Zq xv 7 jk! " * 30 + ending for ending in ("a", "the dog")] + ["the cat"]
    sequences = [ids_of(tokenizer, prompt) for prompt in prompts]
    assert len(sequences[0]) > 300
    assert_layers_match(Lens(model, tokenizer).trace(prompts), twin_trace(model, sequences))


def test_a_family_nobody_listed_may_scale_before_its_head(tokenizer):
    model = tiny_model("llama")
    model.lm_head.register_forward_pre_hook(lambda _, args: (args[0].clone(),))
    inner = model.model.forward

    def scaled(*args, **kwargs):
        output = inner(*args, **kwargs)
        output.last_hidden_state = output.last_hidden_state / 3
        return output

    model.model.forward = scaled
    expected = twin_trace(model, [ids_of(tokenizer, "the cat")])
    assert_layers_match(Lens(model, tokenizer).trace(["the cat"]), expected)


def test_logits_changed_in_an_unknown_way_are_refused(tokenizer):
    model = tiny_model()

    def bend(_, __, output):
        output.logits = output.logits.sin()
        return output

    model.register_forward_hook(bend)
    with pytest.raises(InputError, match="more than a scale and a soft cap"):
        Lens(model, tokenizer)


def test_a_head_that_is_not_its_weights_is_refused(tokenizer):
    model = tiny_model()
    model.lm_head.forward = lambda x: 2 * x @ model.lm_head.weight.T
    with pytest.raises(InputError, match="differs from its own logits"):
        Lens(model, tokenizer)


def test_a_model_that_looks_ahead_is_refused(tokenizer):
    model = tiny_model()
    model.transformer.h[0].mlp.register_forward_hook(lambda _, a, o: o + o.mean(1, keepdim=True))
    with pytest.raises(InputError, match="not causal"):
        Lens(model, tokenizer)


def test_a_loaded_encoder_is_refused(tokenizer):
    small = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    model = BertLMHeadModel(AutoConfig.for_model("bert", num_hidden_layers=1, **small))
    with pytest.raises(InputError, match="it is an encoder"):
        Lens(model, tokenizer)


@pytest.mark.parametrize(
    ("family", "cause"),
    [("bert", "an encoder"), ("t5", "an encoder-decoder"), ("bart", "an encoder-decoder")],
)
def test_other_kinds_of_model_are_refused_from_their_config(family, cause, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"it is {cause} "):
        Lens(tmp_path)


def test_a_checkpoint_without_a_head_is_refused(tmp_path, tokenizer):
    tiny_model("llama").model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"lacks weights, such as lm_head\.weight"):
        Lens(tmp_path)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="no tokenizer"):
        Lens(tmp_path)


def test_remote_code_runs_only_on_request(tmp_path, tokenizer):
    folder, mark = tmp_path / "model", tmp_path / "ran"
    model = tiny_model()
    model.config.auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"model_type": "gpt2"', '"model_type": "own"'))
    (folder / "own.py").write_text(
        "from transformers import GPT2Config, GPT2LMHeadModel\n"
        f"open({str(mark)!r}, 'w').close()\n"
        "class Config(GPT2Config):\n    model_type = 'own'\n"
        "class Model(GPT2LMHeadModel):\n    config_class = Config\n"
    )
    with pytest.raises(InputError, match="--trust-remote-code"):
        Lens(folder)
    assert not mark.exists()
    expected = twin_trace(model, [ids_of(tokenizer, "the cat")])
    assert_layers_match(Lens(folder, trust_remote_code=True).trace(["the cat"]), expected)


@pytest.mark.parametrize("name", ["EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_equal_the_slow_twin(name, hub_model):
    from transformers import AutoTokenizer

    prompts = ["Great minds think", "Great oaks from little acorns", "The capital of France is"]
    lens, tokenizer = Lens(hub_model(name), device="cpu"), AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    sequences = [[tokenizer.bos_token_id, *tokenizer.encode(prompt)] for prompt in prompts]
    twins = twin_trace(model, sequences)
    for twin in twins:  # among 50,000 tokens, many are all but tied
        del twin["rank"]
    assert_layers_match(lens.trace(prompts), twins, tolerance=5e-3)


def test_the_quicker_gelu_is_transformers_own():
    values = torch.linspace(-40, 40, 2001)
    fused = fuse_activations(torch.nn.Sequential(ACT2FN["gelu_new"]))
    assert type(fused[0]) is not type(ACT2FN["gelu_new"])
    assert torch.allclose(fused(values), ACT2FN["gelu_new"](values), atol=1e-6)
