"""`--weight-memory`: the resident model's numbers, within the limit, and nothing left on disk."""

import json
import multiprocessing
import os
import re
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from reslens import InputError, Lens, ReslensError
from reslens.core.options import GIGABYTE
from reslens.tasks.models import local_model, offloading
from reslens.tasks.models.facts import ModelFacts, model_facts
from reslens.tasks.models.loading import load_model
from reslens.tasks.models.model_files import locate_model
from tests.tiny import save_tiny, tiny_image_model, tiny_model, tiny_tokenizer
from tests.twin import assert_layers_match, greedy, twin_trace
from tests.workflows.harness import until

TOKENIZER = tiny_tokenizer()
PROMPTS = ["the cat", "the cat sat on", "a stitch in time"]
IDS = [[0, *TOKENIZER.encode(prompt)] for prompt in PROMPTS]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Block 1's name is the start of block 10's, and loading widens the weights."""
    folder = tmp_path_factory.mktemp("deep")
    tiny_model("llama", num_hidden_layers=12).bfloat16().save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def least(folder):
    return 4 * model_facts(locate_model(folder)).least_resident / GIGABYTE


def offloaded(folder):
    lens = Lens(folder, device="cpu", weight_memory=least(folder))
    assert lens._executor.replica.engine.stack.is_offloaded
    return lens


def assert_read_as(model, lens):
    assert_layers_match(lens.trace(PROMPTS), twin_trace(model, IDS))
    said = lens.generate(PROMPTS[0], max_new_tokens=3).tokens["token_id"].to_pylist()
    assert said == greedy(model, IDS[0], 3)


# Mixtral's experts are rewritten on loading, and Mamba uses its modules' weights without a call.
@pytest.mark.parametrize("family", ["gpt2", "opt", "mixtral", "mamba", "mistral3"])
def test_offloaded_blocks_give_the_slow_twins_numbers(family, tmp_path, scratch):
    model = tiny_image_model(family) if family == "mistral3" else tiny_model(family)
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    TOKENIZER.save_pretrained(tmp_path)
    lens = offloaded(tmp_path)
    assert not list(scratch.iterdir())
    shutil.rmtree(tmp_path)  # as when training replaces a checkpoint
    assert_read_as(model, lens)


def test_a_checkpoint_in_torchs_own_format_is_offloaded(tmp_path, scratch):
    weights = save_tiny(tmp_path, "llama") / "model.safetensors"
    torch.save(load_file(weights), tmp_path / "pytorch_model.bin")
    weights.unlink()
    assert_read_as(tiny_model("llama"), offloaded(tmp_path))
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("kind", [{"modules_to_save": ["input_layernorm"]}, {"use_dora": True}])
def test_an_adapter_works_on_offloaded_blocks(kind, tmp_path):
    base = tiny_model("llama")
    base.name_or_path = str(save_tiny(tmp_path / "base", "llama"))
    config = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **kind)
    model = get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert_read_as(model, offloaded(tmp_path / "adapter"))

    config.init_lora_weights = "pissa"
    config.save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match="a pissa adapter changes its base's weights"):
        offloaded(tmp_path / "adapter")


def test_the_weights_stay_within_the_limit_and_give_the_resident_numbers(deep):
    limit, peaks = 260_000, []
    lens = Lens(deep, device="cpu", weight_memory=limit / GIGABYTE)
    resident = Lens(deep, device="cpu")
    model = lens._executor.replica.model

    def note_memory(*_):
        storages = (weight.untyped_storage() for weight in model.parameters())
        peaks.append(sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()))

    for block in model.model.layers:
        block.mlp.register_forward_hook(note_memory)
    assert lens.trace(PROMPTS).drop_null() == resident.trace(PROMPTS).drop_null()
    assert limit - 4 * 2 * 7744 < max(peaks) <= limit  # no room is left for two more blocks
    ours, theirs = (one.inspect("the cat sat", "dog", parts=True) for one in (lens, resident))
    assert ours.layers == theirs.layers and ours.parts == theirs.parts


def test_a_file_that_is_larger_than_memory_is_read(tmp_path):
    """Linux refuses to map it whole. Here its bulk is a hole, which no weight uses."""
    files, path = locate_model(save_tiny(tmp_path, "llama")), tmp_path / "model.safetensors"
    content, hole = path.read_bytes(), 2**40
    data_start = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8:data_start]), content[data_start:]
    header["unused"] = {
        "dtype": "U8",
        "shape": [hole],
        "data_offsets": [len(data), len(data) + hole],
    }
    text = json.dumps(header).encode().ljust(2**13)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    os.truncate(path, path.stat().st_size + hole)
    model = load_model(files, "float32", "cpu", weight_limit=170_000)
    path.unlink()
    assert greedy(model, IDS[0], 3) == greedy(tiny_model("llama"), IDS[0], 3)


def test_a_limit_that_holds_all_weights_offloads_nothing(deep):
    assert not Lens(deep, weight_memory=1)._executor.replica.engine.stack.is_offloaded


def test_a_refusal_names_a_value_that_works(deep, monkeypatch):
    with pytest.raises(InputError, match="the head and one block") as too_low:
        Lens(deep, weight_memory=1e-6)
    monkeypatch.setattr(local_model, "available_memory", lambda: 400_000)
    with pytest.raises(ReslensError, match="its weights take") as too_large:
        Lens(deep, device="cpu")
    for refusal in (too_low, too_large):
        value = re.search(r"(?:give|--weight-memory) (0\.\d+)", str(refusal.value))[1]
        assert len(Lens(deep, device="cpu", weight_memory=float(value)).trace("the")) == 13


def test_what_cannot_be_offloaded_is_refused():
    facts = ModelFacts(70 * 10**9, 80, 8192, 8192, 128_000, "float16", 0, None, "awq", 40 * 10**9)
    assert facts.weight_limit("float16", True, 38 * GIGABYTE) is None
    with pytest.raises(InputError, match=r"quantised .* give 38 or more"):
        facts.weight_limit("float16", True, 20 * GIGABYTE)
    assert facts.offloading_advice("float16", 20 * GIGABYTE) == ""
    with pytest.raises(InputError, match="a model that Lens loads itself"):
        Lens(tiny_model(), TOKENIZER, weight_memory=1)


@pytest.mark.parametrize(("shape", "cause"), [(None, "lacks weights"), ((1, 32), "another shape")])
def test_a_damaged_offloaded_block_is_refused(shape, cause, tmp_path):
    path, name = save_tiny(tmp_path, "llama") / "model.safetensors", "model.layers.2.mlp.up_proj"
    weights = {key: value for key, value in load_file(path).items() if not key.startswith(name)}
    save_file(weights | ({f"{name}.weight": torch.ones(shape)} if shape else {}), path)
    with pytest.raises(ReslensError, match=cause):
        offloaded(tmp_path)


def test_a_full_disk_and_ctrl_c_leave_nothing(tmp_path, scratch, monkeypatch):
    def fill_disk(_, path):
        Path(path).touch()
        Path("/dev/full").write_text("weights")

    def interrupt(_, path):
        Path(path).touch()
        raise KeyboardInterrupt

    save_tiny(tmp_path, "mixtral")
    monkeypatch.setattr(transformers.integrations.accelerate, "save_file", fill_disk)
    with pytest.raises(ReslensError, match=f"the disk that holds {scratch} is full.*set TMPDIR"):
        offloaded(tmp_path)
    monkeypatch.setattr(transformers.integrations.accelerate, "save_file", interrupt)
    with pytest.raises(KeyboardInterrupt):
        offloaded(tmp_path)
    assert not list(scratch.iterdir())


def test_a_process_that_is_killed_with_its_children_leaves_nothing(scratch):
    def die(told):
        os.setsid()
        with offloading._scratch_folder() as folder:
            Path(folder, "block").touch()
            told.send(folder)
            os.killpg(0, signal.SIGKILL)

    heard, told = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=die, args=[told])
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and Path(heard.recv()).parent == scratch
    until(lambda: not list(scratch.iterdir()), "the folder go", patience=30)
