"""Only a model's own files enter its revision, and released revisions stay."""

import hashlib
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from reslens.tasks.models.model_files import locate_model

SAVED_BY_TRAINER = (
    "config.json generation_config.json model.safetensors model.safetensors.index.json "
    "pytorch_model.bin tokenizer.json tokenizer_config.json special_tokens_map.json "
    "added_tokens.json vocab.json vocab.txt merges.txt tokenizer.model chat_template.jinja "
    "chat_template.json preprocessor_config.json tekken.json training_args.bin trainer_state.json "
    "all_results.json train_results.json eval_results.json zero_to_fp32.py LICENSE.txt"
)
DETECTOR = json.dumps({"format": "reslens-detector", "format_version": 2}, indent=1)


def released_revision(folder):
    """As the first releases computed it, where every file has one of their suffixes."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


@pytest.fixture
def folder(tmp_path):
    for name in SAVED_BY_TRAINER.split():
        (tmp_path / name).write_text(name)
    return tmp_path


def test_a_trainers_folder_keeps_its_released_revision(folder):
    assert locate_model(folder).revision == released_revision(folder)


def test_a_change_in_any_of_the_models_files_changes_the_revision(folder):
    revisions = {locate_model(folder).revision}
    for name in SAVED_BY_TRAINER.split():
        (folder / name).write_text("changed")
        revisions.add(locate_model(folder).revision)
    assert len(revisions) == 1 + len(SAVED_BY_TRAINER.split())


def test_detectors_lenses_and_a_users_files_do_not_change_it(folder):
    before = locate_model(folder).revision
    for name in ("detector.json", "config_detector.json", "detector.bin"):
        (folder / name).write_text(DETECTOR)
    save_file({"head_sample": np.ones(2)}, folder / "lens.safetensors", {"reslens_lens": "1"})
    for name in ("prompts.json", "results.json", "notes.txt", "evaluate.py"):
        (folder / name).write_text("{}")
    assert locate_model(folder).revision == before


def test_a_model_with_code_may_read_any_file_but_ours(folder):
    (folder / "config.json").write_text('{"auto_map": {}}')
    (folder / "words.txt").write_text("a")
    (folder / "layers.py").write_text("pass")
    before = released_revision(folder)
    (folder / "detector.json").write_text(DETECTOR)
    assert locate_model(folder).revision == before
