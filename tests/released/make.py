"""Writes files/ with the released code. Its results are the promise, so it never needs repeating.

    git worktree add ../released 6b45648
    PYTHONPATH=$PWD/../released python tests/released/make.py

The prompts are model-written sums, and the model has learnt about half of them.
"""

import csv
import gzip
import itertools
import json
import os
import shutil
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import torch
import usage
from tokenizers import ByteLevelBPETokenizer
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import reslens
from reslens.storage.writes import Writer
from reslens.workflows.cluster.hardware import Node
from reslens.workflows.cluster.local_ray import local_ray

NUMBERS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
NUMBERS += ["eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen"]
NUMBERS += ["eighteen", "nineteen", "twenty"]
COMMANDS = (
    "",
    "run",
    "generate",
    "sql",
    "runs",
    "report",
    "calibrate",
    "export",
    "merge",
    "delete",
)


def write_inputs():
    pairs = itertools.product(range(10), repeat=2)
    sums = [
        (f"{NUMBERS[a]} plus {NUMBERS[b]} is", NUMBERS[a + b + 1], NUMBERS[a]) for a, b in pairs
    ]
    odd = [("café 東京 is", "two and a half", "none"), ("one plus " * 40, "forty", "none")]
    with Path("sums.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [("prompt", "answer", "first"), *odd, *sums]
        )

    texts = [f"{prompt} {answer}\n" for prompt, answer, _ in sums]
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(texts * 2, special_tokens=["<s>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<s>")
    tokenizer.chat_template = "{% for turn in messages %}user: {{ turn.content }}\n{% endfor %}bot:"
    torch.manual_seed(0)
    shape = {"n_embd": 16, "n_layer": 3, "n_head": 2, "n_positions": 80, "n_inner": 32}
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **shape)
    ).eval()
    ids = torch.tensor([[0, *tokenizer.encode(text)] for text in texts])
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    while ((out := model(ids, labels=ids)).logits[:, -3].argmax(-1) == ids[:, -2]).sum() < 55:
        optimiser.zero_grad()
        out.loss.backward()
        optimiser.step()
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")


def interrupt(line):
    """Ctrl-C after a few shards."""
    add, calls = Writer.add, itertools.count()

    def add_a_few(writer, shard):
        if next(calls) == 4:
            raise KeyboardInterrupt
        add(writer, shard)

    with patch.object(Writer, "add", add_a_few), suppress(AssertionError):
        usage.result(line)


def write_runs():
    results = {}
    for name, line in usage.RUNS.items():
        if name == "unfinished":
            interrupt(line)
            continue
        results[name] = usage.result(line)
        if name == "exact":
            usage.result(f"calibrate {results[name]['run_id']} --out detector.json --max-error 0.4")
    shutil.rmtree(usage.FILES, ignore_errors=True)
    shutil.copytree("model", usage.FILES / "model")
    for name in ("sums.csv", "detector.json"):
        shutil.copy(name, usage.FILES)
    write_packed("results.duckdb.gz", Path("results.duckdb").read_bytes())
    return results


def record(results):
    ids = dict(zip(usage.RUNS, (run["run_id"] for run in usage.result("runs")), strict=True))
    found = {
        "names": sorted(dir(reslens)),
        "signatures": usage.signatures(),
        "flags": {command: usage.flags(command) for command in COMMANDS},
        "ids": ids,
        "views": {view: usage.rows(view) for view in usage.VIEWS},
        "plans": {line: usage.result(f"{line} --dry-run") for line in usage.PLANS},
        "stored": {name: usage.result(line, ids) for name, line in usage.STORED.items()},
        "python": usage.from_python(ids["exact"]),
    }
    found["results"] = results | {"unfinished": usage.result(usage.RUNS["unfinished"])}
    own = f"run_id = '{ids['unfinished']}'"
    found["resumed"] = {view: usage.rows(view, where=own) for view in usage.VIEWS[1:5]}
    write_packed("recorded.json.gz", json.dumps(found, indent=1).encode())


def write_packed(name, content):
    (usage.FILES / name).write_bytes(gzip.compress(content, mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["RESLENS_CACHE"] = f"{folder}/cache"
        write_inputs()
        with local_ray(Node(cpus=1), verbose=False, logging_level="ERROR"):
            record(write_runs())
