"""Data sets from memory, from folders and from a stand-in for the hub."""

import hashlib
import json
import os
import re
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import datasets
import pyarrow as pa

from tests.data.loading import extras, load, pairs, refused
from tests.data.test_forms import RECORDS, json_lines, parquet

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
HUB = {
    "lab/quiz": {name: text.encode() for name, text in REPOSITORY.items()},
    "lab/table": {"test.parquet": parquet(RECORDS)},
    "lab/lines": {"test.jsonl": json_lines(RECORDS).encode()},
}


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
    assert "not set" in refused({"Great minds think alike"})


def test_a_saved_folder_loads_by_split(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [f"the {name}"]}) for name in ("a", "b")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert pairs(tmp_path, split="b") == pairs(tmp_path / "b") == [("the", ["b"])]
    assert "'a', 'b'; choose one with --split" in refused(tmp_path)


def test_a_folder_laid_out_like_a_repository_loads_by_config(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "repository"
    folder.mkdir()
    assert "no readable data set" in refused(folder)
    for name, content in REPOSITORY.items():
        (folder / name).write_text(content)
    assert pairs(folder, dataset_config="codes", split="test") == TEST_SPLIT
    assert pairs(folder, dataset_config="more") == [("One and one", ["2"])]
    assert refused(folder).endswith("--dataset-config must be one of 'codes', 'more'")
    assert refused(folder, dataset_config="x").endswith(
        "--dataset-config must be one of 'codes', 'more'"
    )
    assert "no split 'dev'" in refused(folder, dataset_config="codes", split="dev")


def hub(url):
    """Enough of the hub's API to serve HUB. It takes lab/busy for one request too many."""
    path, commit = unquote(urlsplit(url).path), "c" * 40
    name = re.search(r"lab/\w+|$", path)[0]
    if name == "lab/busy":
        return 429, {}, b""
    if not (repository := HUB.get(name)):
        return 404, {"X-Error-Code": "RepoNotFound"}, b""
    if "/resolve/" in path:
        content = repository.get(path.rpartition("/")[2], b"")
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
        return (200, headers, content) if content else (404, {"X-Error-Code": "EntryNotFound"}, b"")
    files = [
        {"type": "file", "path": file, "size": len(content), "oid": "0" * 40}
        for file, content in repository.items()
    ]
    listed = "/tree/" in path or "/paths-info/" in path
    return 200, {}, json.dumps(files if listed else {"id": name, "sha": commit}).encode()


# In a process of its own, since the hub's address is read on import.
SESSION = """
import json, pathlib, sys, time

hosts = set()

def allow_only_the_stand_in(event, arguments):
    if event == "socket.getaddrinfo":
        hosts.add(arguments[0])
        if arguments[0] != "127.0.0.1":
            raise OSError("not the stand-in")

sys.addaudithook(allow_only_the_stand_in)

from reslens.core.errors import ReslensError
from reslens.tasks.data.load import DataSource, load_examples

def attempt(name, **options):
    options |= {"dataset_config": "codes"} if name == "lab/quiz" else {}
    try:
        examples = load_examples(DataSource(name, split="test", **options))
        return [examples.digest, *([r["prompt"], r["answers"]] for r in examples.table.to_pylist())]
    except ReslensError as error:
        return [error.exit_code, str(error)]

light = "datasets" not in sys.modules
import datasets, huggingface_hub

time.sleep = lambda seconds: None  # between the retries of a rate limit
names = ["lab/quiz", "lab/table", "lab/lines"]
result = {"light": light, "streamed": [attempt(name, limit=2) for name in names]}
result["prepared"] = len(list(pathlib.Path(datasets.config.HF_CACHE_HOME).rglob("*.arrow")))
result |= {"online": attempt("lab/quiz"), "unknown": attempt("lab/none")}
result["busy"] = attempt("lab/busy")
for name in names[1:]:
    attempt(name)
datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = True
result |= {"cached": attempt("lab/quiz"), "offline": attempt("lab/other"), "hosts": sorted(hosts)}
result["cut"] = [attempt(name, limit=2) for name in names]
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
    assert result["online"] == result["cached"]
    assert result["online"][1:] == [list(row) for row in TEST_SPLIT]
    assert result["streamed"] == result["cut"]
    assert [len(rows) for _, *rows in result["streamed"]] == [2, 2, 2]
    assert (result["prepared"], result["light"]) == (0, True)
    assert result["busy"][0] == 1
    assert "rate limit" in result["busy"][1]
    assert result["unknown"][0] == 2
    assert "no such file, nor a hub data set" in result["unknown"][1]
    assert result["offline"][0] == 1
    assert result["hosts"] == ["127.0.0.1"]
    assert result["heavy"] == []
