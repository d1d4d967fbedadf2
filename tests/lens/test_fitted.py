"""Lens files of each kind, against their definitions worked out with the model's own modules."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from reslens import InputError
from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.fitted import head_sample, load_lens
from reslens.tasks.lens.fitted_file import AffineMap, LensFile, locate_lens, save_lens
from reslens.tasks.models.model_files import ModelFiles
from tests.tiny import tiny_model

FILES = ModelFiles("owner/tiny", "owner/tiny", "a" * 40, False)
RANDOM = torch.Generator().manual_seed(0)
WEIGHTS = torch.randn(3, 32, 32, generator=RANDOM) / 8
BIASES = torch.randn(3, 32, generator=RANDOM)


def engine_of(model):
    with torch.inference_mode():
        return Engine(model)


@pytest.fixture(scope="module")
def engine():
    return engine_of(tiny_model())


def ours(folder, engine):
    maps = {at: AffineMap(WEIGHTS[at].numpy(), BIASES[at].numpy()) for at in range(3)}
    save_lens(folder / "own", LensFile("own", maps, head_sample(engine.readout)), FILES, {})
    return folder / "own"


def tuned(folder, engine=None, **changes):
    config = {"base_model_name_or_path": "tiny", "d_model": 32, "num_hidden_layers": 3} | changes
    (folder / "config.json").write_text(json.dumps(config))
    saved = {f"{at}.weight": WEIGHTS[at] for at in range(3)}
    torch.save(saved | {f"{at}.bias": BIASES[at] for at in range(3)}, folder / "params.pt")
    return folder


def jacobian(folder, engine=None, matrices=None):
    torch.save({"J": matrices or dict(enumerate(WEIGHTS)), "d_model": 32}, folder / "lens.pt")
    return folder / "lens.pt"


DEFINITIONS = {
    ours: lambda h, at, norm: h / h.square().mean(1, True).sqrt() @ WEIGHTS[at].T + BIASES[at],
    tuned: lambda h, at, norm: norm(h + h @ WEIGHTS[at].T + BIASES[at]),
    jacobian: lambda h, at, norm: norm(h @ WEIGHTS[at - 1].T if at else h),
}


@pytest.mark.parametrize("write", DEFINITIONS)
def test_a_lens_reads_as_defined_and_leaves_the_last_layer(write, engine, tmp_path, monkeypatch):
    file = pickle.loads(pickle.dumps(locate_lens(write(tmp_path, engine), FILES, 3, 32)))
    for path in tmp_path.iterdir():  # as on a node with a disk of its own
        path.unlink()
    monkeypatch.setattr(engine, "fitted", load_lens(file, engine))
    model, tokens = engine.stack.model, (5, 90, 17, 230)
    with torch.inference_mode():
        states = engine.stack.read_alone(tokens)
        found = engine.read(states, [[7]] * 4).expected_cross_entropy
        at_some = engine.read(states, [[7]] * 4, layers=[2, 3]).expected_cross_entropy
        norm = model.transformer.ln_f
        logits = [model.lm_head(DEFINITIONS[write](states[:, at], at, norm)) for at in range(3)]
        logits.append(model(torch.tensor([tokens])).logits[0])
    expected = -torch.stack(logits, 1).log_softmax(-1)[..., 7]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(at_some, expected[:, 2:], atol=1e-4, rtol=1e-4)


def test_the_digest_follows_the_numbers_and_not_the_name(tmp_path):
    first = locate_lens(path := jacobian(tmp_path), FILES, 3)
    renamed = locate_lens(path.rename(tmp_path / "other.pt"), FILES, 3)
    moved = locate_lens(jacobian(tmp_path, matrices={1: WEIGHTS[0], 0: WEIGHTS[1]}), FILES, 3)
    assert (first.name, renamed.name) == ("lens.pt", "other.pt")
    assert first.digest == renamed.digest != moved.digest


def test_a_lens_for_another_model_is_refused(engine, tmp_path):
    own = ours(tmp_path, engine)
    for path, files, layers, width, cause in [
        (own, replace(FILES, revision="b" * 40), 3, 32, "owner/tiny at revision aaaa"),
        (own, replace(FILES, revision=""), 4, 32, "3 layers"),
        (own, FILES, 3, 64, "width is 32"),
        (tuned(tmp_path), replace(FILES, location="owner/else"), 3, 32, "tuned for tiny"),
        (tmp_path, FILES, 2, 32, "3 layers"),
        (jacobian(tmp_path), FILES, 2, 32, "reads layer 3"),
    ]:
        with pytest.raises(InputError, match=f"for another model.*{cause}"):
            locate_lens(path, files, layers, width)


def test_a_model_without_a_revision_is_known_by_its_weights(engine, tmp_path):
    file = locate_lens(ours(tmp_path, engine), replace(FILES, revision=""), 3)
    assert load_lens(file, engine_of(tiny_model().bfloat16()))
    for other, cause in [({"seed": 1}, "other weights"), ({"hidden_size": 16}, "width is 32")]:
        with pytest.raises(InputError, match=cause):
            load_lens(file, engine_of(tiny_model(**other)))


@pytest.mark.parametrize("from_end", [4096, 8192, 13_000])
def test_a_lens_with_some_numbers_zeroed_is_refused(from_end, engine, tmp_path):
    path = ours(tmp_path, engine)
    content = bytearray(path.read_bytes())
    start = len(content) - from_end
    content[start : start + 4096] = bytes(4096)
    path.write_bytes(content)
    with pytest.raises(InputError, match="is damaged: its numbers do not have the hash"):
        locate_lens(path, FILES, 3)


def test_a_released_lens_has_no_hash_and_opens(engine, tmp_path):
    path = ours(tmp_path, engine)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    del metadata["sha256"]
    save_file(load_file(path), tmp_path / "released", metadata)
    assert locate_lens(tmp_path / "released", FILES, 3).digest == locate_lens(path, FILES, 3).digest


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(("write", "pickled"), [(tuned, "params.pt"), (jacobian, "lens.pt")])
def test_code_in_a_lens_is_not_run(write, pickled, tmp_path):
    path = write(tmp_path)
    torch.save({"J": LeavesAMark(tmp_path / "mark")}, tmp_path / pickled)
    with pytest.raises(InputError, match="holds code"):
        locate_lens(path, FILES, 3)
    assert not (tmp_path / "mark").exists()


def test_what_is_no_lens_is_refused_with_its_cause(engine, tmp_path):
    def refused(path, cause):
        with pytest.raises(InputError, match=cause):
            locate_lens(path, FILES, 3)

    refused(tmp_path / "absent", "no such lens")
    refused(tmp_path, "needs config.json")
    own = ours(tmp_path, engine)
    own.write_bytes(own.read_bytes()[:5000])
    refused(own, "damaged")
    save_file({"weight": np.ones(3)}, tmp_path / "model.safetensors")
    refused(tmp_path / "model.safetensors", "no usable lens")
    refused(jacobian(tmp_path, matrices={0: WEIGHTS[0] / 0}), "layer 1 is not finite")
    refused(jacobian(tmp_path, matrices={0: WEIGHTS[0, :5]}), r"shape \(5, 32\)")
    refused(jacobian(tmp_path, matrices={2: WEIGHTS[0]}), "no layer before the last")
    refused(tuned(tmp_path) / "params.pt", "lacks 'J'")
