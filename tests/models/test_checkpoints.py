"""Adapters, quantised weights and models for images against the slow twin, and the hub."""

import json
import os
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from reslens import InputError, Lens, ReslensError
from reslens.core.options import Options
from reslens.tasks.models.adapters import files_of
from reslens.tasks.models.facts import ModelFacts, model_facts
from reslens.tasks.models.loading import load_model, load_tokenizer
from reslens.tasks.models.model_files import locate_model
from reslens.workflows.run.sweep import Sweep, check_jobs
from tests.tiny import save_tiny, tiny_image_model, tiny_model, tiny_tokenizer
from tests.twin import assert_layers_match, greedy, twin_trace

TOKENIZER = tiny_tokenizer()
PROMPTS = ["the cat", "the cat sat on", "a stitch in time"]
IDS = [[0, *TOKENIZER.encode(prompt)] for prompt in PROMPTS]


def assert_read_as(model, lens):
    assert_layers_match(lens.trace(PROMPTS), twin_trace(model, IDS))
    said = lens.generate(PROMPTS[0], max_new_tokens=3).tokens["token_id"].to_pylist()
    assert said == greedy(model, IDS[0], 3)
    assert lens._executor.replica.engine.paths == {"packed", "stepped"}


def adapted(seed=1, base="owner/base", targets=("q_proj", "down_proj"), **options):
    model = tiny_model("llama")
    model.name_or_path = str(base)
    torch.manual_seed(seed)
    config = LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, **options)
    return get_peft_model(model, config).eval()


def save_adapter(folder, *arguments, **options):
    model = adapted(*arguments, **options)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), "llama")


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder into an empty cache, as a hub repository that was downloaded whole."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def put(folder, name, commit, branch="main"):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit)

    return put


@pytest.mark.parametrize(
    "options",
    [{}, {"targets": ["v_proj", "lm_head", "embed_tokens"]}, {"modules_to_save": ["lm_head"]}],
)
def test_a_peft_model_is_read_with_its_adapter_on_the_fast_paths(options):
    model = adapted(**options)
    assert_read_as(model, Lens(model, TOKENIZER))
    assert not torch.allclose(
        *(m(torch.tensor(IDS[:1])).logits for m in (model, tiny_model("llama")))
    )


def test_a_loaded_adapter_is_in_the_identity():
    models = [tiny_model("llama"), adapted(), adapted(2), adapted(lora_alpha=3), adapted()]
    revisions = [files_of(model).revision for model in models]
    assert revisions[0] == "" and len(set(revisions)) == 4 and revisions[1] == revisions[4]


def test_a_tuned_prompt_is_refused_and_not_dropped():
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(InputError, match="cannot use"):
        Lens(get_peft_model(tiny_model("llama"), config), TOKENIZER)


@pytest.mark.parametrize("beside", [[], ["config.json"], ["config.json", "model.safetensors"]])
def test_an_adapters_folder_is_read_with_its_base(beside, base, tmp_path):
    whole = "model.safetensors" in beside
    model = save_adapter(tmp_path, base="gone/away" if whole else base)
    for name in beside:
        shutil.copy(base / name, tmp_path)
    if whole:
        TOKENIZER.save_pretrained(tmp_path)
    assert_read_as(model, Lens(tmp_path))
    before = locate_model(tmp_path).revision
    save_adapter(tmp_path, 2, "gone/away" if whole else base)
    assert len({before, locate_model(tmp_path).revision, locate_model(base).revision}) == 3


def test_an_adapter_on_the_hub_is_read_and_its_revision_pins_its_base(base, publish, tmp_path):
    model = save_adapter(tmp_path / "adapter")
    publish(base, "owner/base", "b" * 40)
    publish(tmp_path / "adapter", "owner/adapter", "a" * 40)
    first = locate_model("owner/adapter").revision
    assert (first, locate_model("owner/base").revision) == ("a" * 40 + "+" + "b" * 40, "b" * 40)
    publish(save_tiny(tmp_path / "newer", "llama", seed=5), "owner/base", "c" * 40)
    assert locate_model("owner/adapter").revision == "a" * 40 + "+" + "c" * 40
    assert_read_as(model, Lens("owner/adapter", revision=first))


def test_a_name_may_hold_its_revision_and_the_runs_command_pins_the_commit(base, publish, tmp_path):
    publish(base, "owner/base", "b" * 40, "step1")
    publish(save_tiny(tmp_path / "later", "llama", seed=5), "owner/base", "c" * 40, "step2")
    rows = [{"prompt": "the cat", "answer": "sat"}]
    sweep = Sweep("score", ["owner/base@step1", "owner/base@step2"], [rows], Options())
    first, second = (job.info for job in check_jobs(sweep))
    assert (first.model_revision, second.model_revision) == ("b" * 40, "c" * 40)
    assert f"--model owner/base@step1 --dataset dataset --revision {'b' * 40}" in first.command
    assert locate_model("owner/base@step2", "b" * 40).revision == "b" * 40
    assert_read_as(tiny_model("llama"), Lens("owner/base@step1"))
    refusals = [
        ("owner/base@step1", "step2", "leave out --revision"),
        ("owner/base@", None, "lacks a revision"),
        (f"{base}@step1", None, "is a folder"),
    ]
    for model, revision, cause in refusals:
        with pytest.raises(InputError, match=cause):
            locate_model(model, revision)


def test_an_adapters_own_tokenizer_wins(base, tmp_path):
    save_adapter(tmp_path, base=base)
    tiny_tokenizer(chat_template="mine").save_pretrained(tmp_path)
    files = locate_model(tmp_path)
    assert load_tokenizer(files).chat_template == "mine" and model_facts(files).n_layers == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"target_modules": ["q_proj"]}, "does not fit its base model, at .*down_proj"),
        ({"target_modules": ["q_proj", "down_proj", "k_proj"]}, "does not fit .* at .*k_proj"),
        ({"base_model_name_or_path": "/no/such"}, "is an adapter for '/no/such'.*no such model"),
        ({"peft_type": "PREFIX_TUNING"}, "plain LoRA only"),
    ],
)
def test_an_adapter_that_cannot_be_applied_whole_is_refused(change, cause, base, tmp_path):
    save_adapter(tmp_path, base=base)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        Lens(tmp_path)


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl"])
def test_the_text_decoder_of_a_model_for_images_is_read(family, tmp_path):
    model = tiny_image_model(family)
    model.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    assert_read_as(model, Lens(tmp_path))


@pytest.mark.parametrize(
    ("trained_on", "targets"),
    [
        (AutoModelForImageTextToText, ["q_proj", "down_proj"]),
        (AutoModelForImageTextToText, "all-linear"),  # which takes in the vision tower
        (AutoModelForCausalLM, ["q_proj", "down_proj"]),
    ],
)
def test_an_adapter_is_read_with_the_class_that_it_was_trained_on(trained_on, targets, tmp_path):
    tiny_image_model("qwen3_5").save_pretrained(tmp_path / "base")
    TOKENIZER.save_pretrained(tmp_path / "base")
    config = LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(trained_on.from_pretrained(tmp_path / "base"), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    assert model_facts(locate_model(tmp_path / "adapter")).n_layers == 3
    expected = twin_trace(model.get_base_model(), IDS)  # which holds the adapter
    assert_layers_match(Lens(tmp_path / "adapter").trace(PROMPTS), expected)


def test_a_compressed_tensors_checkpoint_is_sized_as_it_is_once_widened():
    parameters, stored = 14_770_000_000, 9_900_000_000
    facts = ModelFacts(
        parameters, 40, 5120, 40_960, 151_936, "bfloat16", None, None, "compressed-tensors", stored
    )
    for on_gpu in (True, False):
        assert facts.weight_bytes("bfloat16", on_gpu) / 2**30 == pytest.approx(27.5, abs=0.05)


def test_a_quantised_checkpoint_is_sized_by_its_files_and_read_as_its_values(base, tmp_path):
    shutil.copytree(base, tmp_path, dirs_exist_ok=True)
    model, weights = tiny_model("llama"), load_file(base / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([n // 16 for n in weights[name].shape], 1 / 64)
        model.get_parameter(name).data = weights[name].float() / 64
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    shutil.copy(base / "model.safetensors", tmp_path / "consolidated.safetensors")
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    model.config.dtype = torch.float32
    model.config.save_pretrained(tmp_path)

    facts = model_facts(locate_model(tmp_path))
    assert facts.weight_bytes("float32") == (tmp_path / "model.safetensors").stat().st_size
    assert facts.weight_bytes("float32", on_gpu=False) == 4 * model.num_parameters()
    assert_read_as(model, Lens(tmp_path, device="cpu"))


def test_a_70b_model_in_four_bits_fits_a_48_gb_card(base, publish, tmp_path):
    shards = {"a": "one.safetensors", "b": "two.safetensors", "c": "two.safetensors"}
    (folder := tmp_path / "awq").mkdir()
    shutil.copy(base / "config.json", folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for name in ("one", "two", "unused"):
        (folder / f"{name}.safetensors").write_bytes(bytes(1000))
    publish(folder, "owner/awq", "d" * 40)
    assert locate_model("owner/awq").stored_bytes() == 2000
    facts = ModelFacts(70 * 10**9, 80, 8192, 8192, 128_000, "float16", 0, None, "awq", 40 * 10**9)
    assert facts.weight_bytes("float16") == 40e9
    assert facts.weight_bytes("float32") == 40e9 + 2 * 2 * 128_000 * 8192  # two tables widen


def test_a_rate_limit_is_named_and_no_conversion_is_asked_for(base, monkeypatch):
    asked = []

    def limited(*_, **__):
        asked.append(os.environ.get("DISABLE_SAFETENSORS_CONVERSION"))
        refusal = OSError()
        refusal.response = SimpleNamespace(status_code=429)
        raise errors.LocalEntryNotFoundError("check your connection") from refusal

    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", limited)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", limited)
    with pytest.raises(ReslensError, match="owner/model: the hub's rate limit"):
        locate_model("owner/model")
    with pytest.raises(ReslensError, match="rate limit"):
        load_model(locate_model(base), "float32", "cpu")
    assert asked == [None, "1"]
