"""Data sets from memory, from folders and from a stand-in for the hub."""

import hashlib
import json
import os
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import datasets
import pyarrow as pa

from tests.data.loading import extras, load, pairs, refused

REPOSITORY = {
    "README.md": """---
configs:
- config_name: codes
  data_files:
  - {split: train, path: train.csv}
  - {split: test, path: test.csv}
- config_name: more
  data_files: train.csv
---
""",
    "train.csv": "question,answer\nOne and one,2\n",
    "test.csv": "question,answer\nBond is,007\nR writes,NA\n",
}
TEST_SPLIT = [("Bond is", ["007"]), ("R writes", ["NA"])]


def test_a_dataset_from_python_keeps_its_order_and_names_its_labels():
    dataset = datasets.Dataset.from_dict(
        {
            "prompt": ["a", "b", "c"],
            "answer": [0, 1, -1],
            "score": pa.array([0.1, float("nan"), 3], pa.float32()),
            "image": [b"x"] * 3,
        }
    ).cast_column("answer", datasets.ClassLabel(names=["no", "yes"]))
    view = dataset.select([2, 1, 0]).with_format("numpy")
    assert load(view).name == "dataset"
    assert pairs(view) == [("c", []), ("b", ["yes"]), ("a", ["no"])]
    assert extras(view) == [{"score": "3"}, {"score": None}, {"score": "0.1"}]
    assert view.format["type"] == "numpy"


def test_another_kind_of_object_is_refused():
    assert "not list" in refused(["Great minds think alike"])


def test_a_saved_folder_loads_by_split(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [f"the {name}"]}) for name in ("a", "b")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert pairs(tmp_path, split="b") == pairs(tmp_path / "b") == [("the", ["b"])]
    assert "'a', 'b'; choose one with --split" in refused(tmp_path)
    assert load(tmp_path / "a").dataset.cache_files == []


def test_a_folder_laid_out_like_a_repository_loads_by_config(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "repository"
    folder.mkdir()
    assert "no readable data set" in refused(folder)
    for name, content in REPOSITORY.items():
        (folder / name).write_text(content)
    assert pairs(folder, dataset_config="codes", split="test") == TEST_SPLIT
    assert pairs(folder, config="more") == [("One and one", ["2"])]
    assert refused(folder).endswith("--dataset-config must be one of 'codes', 'more'")
    assert refused(folder, config="x").endswith("--dataset-config must be one of 'codes', 'more'")
    assert "no split 'dev'" in refused(folder, dataset_config="codes", split="dev")


def hub(url):
    """Enough of the hub's API to serve REPOSITORY as lab/quiz."""
    path, commit = unquote(urlsplit(url).path), "c" * 40
    if "/lab/quiz" not in path:
        return 404, {"X-Error-Code": "RepoNotFound"}, b""
    if "/resolve/" in path:
        content = REPOSITORY.get(path.rpartition("/")[2], "").encode()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
        return (200, headers, content) if content else (404, {"X-Error-Code": "EntryNotFound"}, b"")
    files = [
        {"type": "file", "path": name, "size": len(text), "oid": "0" * 40}
        for name, text in REPOSITORY.items()
    ]
    listed = "/tree/" in path or "/paths-info/" in path
    return 200, {}, json.dumps(files if listed else {"id": "lab/quiz", "sha": commit}).encode()


# In a process of its own, since the hub's address is read on import.
SESSION = """
import json, sys

hosts = set()

def allow_only_the_stand_in(event, arguments):
    if event == "socket.getaddrinfo":
        hosts.add(arguments[0])
        if arguments[0] != "127.0.0.1":
            raise OSError("not the stand-in")

sys.addaudithook(allow_only_the_stand_in)

import datasets, huggingface_hub
from reslens.core.errors import ReslensError
from reslens.tasks.data.load import DataSource, load_examples

def attempt(name):
    try:
        rows = load_examples(DataSource(name, dataset_config="codes", split="test")).dataset
        return [[row["prompt"], row["answers"]] for row in rows]
    except ReslensError as error:
        return [error.exit_code, str(error)]

result = {"online": attempt("lab/quiz"), "unknown": attempt("lab/none")}
datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = True
result |= {"cached": attempt("lab/quiz"), "offline": attempt("lab/other"), "hosts": sorted(hosts)}
print(json.dumps(result | {"heavy": sorted({"torch", "transformers"} & set(sys.modules))}))
"""


def test_a_hub_data_set_loads_from_the_hub_alone_and_then_offline(serve, tmp_path):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": serve(hub), "HF_HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", SESSION], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["online"] == result["cached"] == [list(row) for row in TEST_SPLIT]
    assert result["unknown"][0] == 2
    assert "no such file, nor a hub data set" in result["unknown"][1]
    assert result["offline"][0] == 1
    assert result["hosts"] == ["127.0.0.1"]
    assert result["heavy"] == []
