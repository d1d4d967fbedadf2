"""Writes files_1e1ea3d/ with the released code. It never needs repeating.

    git worktree add ../released 1e1ea3d
    cp tests/released/*.py ../released/tests/released
    cd ../released && python -m tests.released.make_1e1ea3d

The inputs are model-written sums. The entailment model has learnt which of them are wrong, so
that a detector chooses to read it.
"""

import gzip
import json
import os
import random
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

import reslens
from reslens.workflows.cluster.hardware import Node
from reslens.workflows.cluster.local_ray import local_ray
from tests.released import usage, usage_cf38611
from tests.released import usage_1e1ea3d as uses

NUMBERS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


def marked_rows():
    """A wrong sentence starts with an odd number, which neither overlap nor the reader shows."""
    generator, rows = random.Random(0), []
    for _ in range(30):
        facts = [" plus ".join(generator.sample(NUMBERS, 2)) + "." for _ in range(3)]
        for _ in range(2):
            said = list(dict.fromkeys(generator.sample(facts, 2)))
            response = "\n".join(f"- {sentence}" for sentence in said)
            spans = [sentence for sentence in said if is_wrong(sentence)]
            rows.append({"question": "is", "context": facts, "response": response, "spans": spans})
    return rows


def is_wrong(sentence):
    return sentence.split()[0] in NUMBERS[:6:2]


def write_entailment_model(rows):
    tokenizer = AutoTokenizer.from_pretrained("model", pad_token="<s>", model_max_length=80)
    tokenizer.chat_template = None
    labels = dict(enumerate(["entailment", "neutral", "contradiction"]))
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape |= {"intermediate_size": 16, "max_position_embeddings": 80}
    torch.manual_seed(0)
    config = BertConfig(vocab_size=len(tokenizer), id2label=labels, **shape)
    model = BertForSequenceClassification(config).eval()
    pairs = [(" ".join(row["context"]), fact) for row in rows for fact in row["context"]]
    pairs += [(fact, fact) for _, fact in pairs]
    texts = [(premise, f"- {fact}") for premise, fact in pairs]
    batch = tokenizer(*map(list, zip(*texts, strict=True)), padding=True, return_tensors="pt")
    wanted = torch.tensor([2 * is_wrong(fact) for _, fact in pairs])
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(300):
        optimiser.zero_grad()
        model(**batch, labels=wanted).loss.backward()
        optimiser.step()
    model.save_pretrained("nli")
    tokenizer.save_pretrained("nli")


def write_inputs():
    shutil.copytree(usage.FILES / "model", "model")
    shutil.copy(usage.FILES / "sums.csv", ".")
    rows = marked_rows()
    Path("marked.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    write_entailment_model(rows)


def write_runs():
    ids = {}
    for name, line in uses.RUNS.items():
        print(name, flush=True)
        ids[name] = usage.result(line)["run_id"]
        for later in uses.AFTER.get(name, ()):
            usage.result(later, ids)
    shutil.rmtree(uses.FILES, ignore_errors=True)
    shutil.copytree("nli", uses.FILES / "nli")
    for name in ("marked.jsonl", *uses.DETECTORS):
        shutil.copy(name, uses.FILES)
    write_packed("results.duckdb.gz", Path("results.duckdb").read_bytes())
    return ids


def record(ids):
    recorded = {
        "names": sorted(dir(reslens)),
        "signatures": uses.signatures(),
        "flags": {command: usage.flags(command) for command in uses.COMMANDS},
        "ids": ids,
        "columns": {view: usage_cf38611.columns(view) for view in uses.VIEWS},
        "views": {view: usage.rows(view) for view in uses.VIEWS},
        "stored": {name: usage.result(line, ids) for name, line in uses.STORED.items()},
        "refitted": {name: usage.result(line, ids) for name, line in uses.REFITTED.items()},
        "verifications": uses.verifications(),
        "states": uses.stored_states(ids["next token"]),
    }
    write_packed("recorded.json.gz", json.dumps(recorded, indent=1).encode())


def write_packed(name, content):
    (uses.FILES / name).write_bytes(gzip.compress(content, mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["RESLENS_CACHE"] = f"{folder}/cache"
        write_inputs()
        with local_ray(Node(cpus=1), verbose=False, logging_level="ERROR"):
            record(write_runs())
