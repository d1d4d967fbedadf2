"""Uses of reslens, by public names alone, that must go on doing what they did at commit 6b45648.

make.py records their results with that commit's code, and the tests repeat them with today's.
They run in a folder from `unpack`.
"""

import gzip
import inspect
import io
import json
import logging
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import reslens

FILES = Path(__file__).parent / "files"
VIEWS = ("runs", "predictions", "layers", "tokens", "skipped", "metrics")
_RUN = "run --model model --dataset sums.csv --device cpu"
_GENERATE = "generate --model model --device cpu --max-new-tokens 4"
_SIZES = "--workers 1 --work-memory 64 --shard-tokens 60 --wait 600"
_PROMPTING = r"--template 'Q: {prompt}\nA:' --chat --no-bos --dtype bfloat16 --trust-remote-code"
_GPUS = "--dry-run --gpus-per-replica 0.5 --gpu-memory 24 --address local"

# The runs in the database, in order.
RUNS = {
    "exact": _RUN,
    "text": f"{_RUN} --match text --max-new-tokens 4 --limit 30 --group-column first",
    "with a detector": f"{_RUN} --limit 20 --detector detector.json",
    "many prompts": f"{_GENERATE} --dataset sums.csv --limit 4 --top-p 0.9",
    "one prompt": f"{_GENERATE} 'two plus five is' --detector detector.json",
    "sampled": f"{_GENERATE} 'one plus' --temperature 0.8 --top-p 0.9 --seed 3",
    "given text": "generate --model model --device cpu 'six plus one' --text ' is seven'",
    "unfinished": f"{_RUN} --limit 60 {_SIZES} --detector detector.json",
}
# Runs that are only planned, for their ids.
PLANS = [
    f"{_RUN} --match text",
    f"{_RUN} --match exact --max-new-tokens 7 --single-token",
    f"{_RUN} {_PROMPTING} {_SIZES}",
    f"{_RUN} --prompt-column answer --answer-column first --encoding utf-8",
    f"{_RUN} --text-column prompt",
    f"{_RUN} --dataset idioms --limit 50",
    f"run --model model --dataset sums.csv --dtype float16 {_GPUS}",
    "generate --model model --device cpu --dataset sums.csv",
    f"{_GENERATE} --dataset sums.csv --temperature 0.5 --seed 7 {_PROMPTING} {_SIZES}",
    f"{_GENERATE} --dataset sums.csv --temperature 0.5 --prompt-column first --encoding utf-8",
    f"generate --model model --dataset sums.csv --text ' nine' {_GPUS}",
]
# On the database, in order. A name in braces stands for that run's id.
STORED = {
    "runs": "runs",
    "sql": "sql 'SELECT count(*) AS n FROM layers' --format json",
    "report": "report {exact}",
    "report of a generation": "report {one prompt}",
    "report of a part": "report {unfinished}",
    "comparison": "report {exact} {text}",
    "export": "export --out exported",
    "export as CSV": "export {text} --format csv --out exported",
    "calibrate": "calibrate {exact} --out new.json --max-error 0.4",
    "merge": "merge results.duckdb --db merged.duckdb",
    "delete": "delete {text} --yes --db merged.duckdb",
}
_CALLS = ("run", "calibrate", "Lens", "Lens.trace", "Lens.generate", "Generation.save")
_CALLS += ("Detector.load", "Detector.save")
# Each of `reslens.run`'s options.
_KEYWORDS = {"template": "Q: {prompt}", "chat": True, "bos": False, "match": "text"}
_KEYWORDS |= {"max_new_tokens": 5, "single_token": True, "dtype": "float32", "limit": 9}
_KEYWORDS |= {"prompt_column": "prompt", "answer_column": "answer", "group_column": "first"}
_KEYWORDS |= {"encoding": "utf-8", "trust_remote_code": True, "detector": None, "verbose": False}
_KEYWORDS |= {"workers": "1:2", "device": "cpu", "work_memory": 64, "shard_tokens": 99, "wait": 5}
_KEYWORDS |= dict.fromkeys(("revision", "text_column", "dataset_config", "split", "sheet"))
_KEYWORDS |= dict.fromkeys(("address", "gpus_per_replica", "gpu_memory"))


def unpack(folder):
    shutil.copytree(FILES, folder, dirs_exist_ok=True)
    packed = (folder / "results.duckdb.gz").read_bytes()
    (folder / "results.duckdb").write_bytes(gzip.decompress(packed))
    return folder


def printed(line):
    """What `python -m reslens` prints, run in this process to spare the imports."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        patch.multiple(sys, argv=["reslens", *shlex.split(line)], stdout=out, stderr=err),
        patch.multiple(logging.getLogger("reslens"), handlers=[], propagate=True),
        patch.dict(os.environ, RESLENS_DB="results.duckdb"),
        patch("signal.signal"),
    ):
        try:
            runpy.run_module("reslens", run_name="__main__")
        except SystemExit as ended:
            assert not ended.code, f"{line}: exit {ended.code}\n{err.buffer.getvalue().decode()}"
    return out.buffer.getvalue().decode()


def result(line, ids=None):
    """A command's `--json`, with paths from the working folder."""
    line = line.format_map(ids) if ids else line
    return json.loads(printed(f"{line} --json").replace(f"{Path.cwd()}/", ""))


def rows(view, columns="*", where="true", db="results.duckdb"):
    return result(f'sql "SELECT {columns} FROM {view} WHERE {where} ORDER BY ALL" --db {db}')


def flags(command):
    """Each flag in the help, and whether it takes a value."""
    found = re.findall(r"^  (?:(-\w), )?(--\S+)( \S)?", printed(f"{command} --help"), re.MULTILINE)
    return {name: bool(value) for *names, value in found for name in names if name}


def signatures():
    """Each parameter's kind, and its default where it has one."""
    found = {}
    for name in _CALLS:
        owner, _, method = name.partition(".")
        call = getattr(getattr(reslens, owner), method) if method else getattr(reslens, owner)
        found[name] = {
            key: [p.kind.name, *([] if p.default is p.empty else [p.default])]
            for key, p in inspect.signature(call).parameters.items()
            if p.kind is not p.VAR_KEYWORD
        }
    return found


def from_python(run_id):
    """What the Python names give, as JSON."""
    lens = reslens.Lens("model", revision=None, dtype="float32", device="cpu", work_memory=64)
    prompting = {"bos": False, "template": "Q: {prompt}", "chat": True}
    detector = reslens.Detector.load("detector.json")
    detector.save("copy.json")
    said = lens.generate("two plus five is", max_new_tokens=4)
    drawn = lens.generate("one", max_new_tokens=3, temperature=0.7, top_p=0.9, seed=5, **prompting)
    plan = reslens.run("model", "sums.csv", "new.duckdb", dry_run=True, progress=False, **_KEYWORDS)
    made = reslens.calibrate(run_id, db="results.duckdb", out="made.json", max_error=None)
    fields = ("model", "model_revision", "n_layers", "run_id", "dataset", "threshold", "max_error")
    results = ("run_id", "model", "dataset", "status", "report", "comparison", "reused", "error")
    return {
        "trace": lens.trace(["two plus two is", "ten"], ["four", ["plus", "is"]]).to_pylist(),
        "trace of a chat": lens.trace("one plus", **prompting).to_pylist(),
        "generation": [said.text, said.seed, said.tokens.to_pylist(), said.layers.to_pylist()],
        "sample": [drawn.text, drawn.seed],
        "given text": lens.generate("six", text=" plus one").tokens.to_pylist(),
        "saved": [said.save("saved").name, "five" in said._repr_html_()],
        "result": [plan.db.name, plan.summary["prompts"], *(getattr(plan, n) for n in results)],
        "detectors": [[getattr(one, name) for name in fields] for one in (detector, made)],
    }
