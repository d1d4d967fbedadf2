"""Writes files_cf38611/ with the released code. It never needs repeating.

    git worktree add ../released cf38611
    cp tests/released/*_cf38611.py ../released/tests/released
    cd ../released && python -m tests.released.make_cf38611

The inputs are model-written, from the sums of the earlier release.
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

import reslens
from reslens.storage.writes import Writer
from reslens.workflows.cluster.hardware import Node
from reslens.workflows.cluster.local_ray import local_ray
from tests.released import usage
from tests.released import usage_cf38611 as uses

KEPT = ("quiz.jsonl", "chats.jsonl", "labels.csv", "scores.csv")
KEPT += ("format1.json", "format2.json", "lens.safetensors")


def write_inputs():
    shutil.copytree(usage.FILES / "model", "model")
    shutil.copy(usage.FILES / "sums.csv", ".")
    with Path("sums.csv").open(encoding="utf-8") as file:
        sums = list(csv.DictReader(file))[2::4]
    quiz, chats = [], []
    for number, row in enumerate(sums):
        mistaken = number % 2 == 1
        quiz.append(
            {
                "prompt": row["prompt"],
                "answer": row["answer"],
                "options": [row["first"], row["answer"]],
                "response": row["first"] if mistaken else row["answer"],
                "mistaken": mistaken,
            }
        )
        turns = [{"role": "user", "content": row["prompt"]}]
        chats.append({"messages": turns, "answer": row["answer"]})
    write_lines("quiz.jsonl", map(json.dumps, quiz))
    write_lines("chats.jsonl", map(json.dumps, chats[:4]))
    write_lines("labels.csv", ["example_id,label", *(f"{n},{int(n < 3)}" for n in range(6))])
    write_lines("scores.csv", ["example_id,mine", *(f"{n},{n % 7}" for n in range(40))])


def write_lines(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines))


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
    results, ids = {"fit-lens": usage.result(uses.FIT_LENS)}, {}
    for name, line in uses.RUNS.items():
        print(name, flush=True)
        if name == "unfinished":
            ids[name] = usage.result(f"{line} --dry-run")["run_id"]
            interrupt(line)
            continue
        results[name] = usage.result(line, ids)
        ids[name] = results[name]["run_id"]
        for later in uses.AFTER.get(name, ()):
            usage.result(later, ids)
    shutil.rmtree(uses.FILES, ignore_errors=True)
    uses.FILES.mkdir()
    for name in KEPT:
        shutil.copy(name, uses.FILES)
    write_packed("results.duckdb.gz", Path("results.duckdb").read_bytes())
    return results, ids


def record(results, ids):
    recorded = {
        "names": sorted(dir(reslens)),
        "signatures": uses.signatures(),
        "flags": {command: usage.flags(command) for command in uses.COMMANDS},
        "ids": ids,
        "columns": {view: uses.columns(view) for view in uses.VIEWS},
        "views": {view: usage.rows(view) for view in uses.VIEWS},
        "plans": {line: usage.result(f"{line} --dry-run") for line in uses.PLANS},
        "table": usage.printed(uses.TABLE.format_map(ids)),
        "stored": {name: usage.result(line, ids) for name, line in uses.STORED.items()},
        "refitted": {name: usage.result(line, ids) for name, line in uses.REFITTED.items()},
        "inspect": usage.result(uses.INSPECT),
        "python": uses.from_python(),
    }
    recorded["results"] = results | {"unfinished": usage.result(uses.RUNS["unfinished"])}
    resumed = f"run_id = '{ids['unfinished']}'"
    recorded["resumed"] = {
        view: usage.rows(view, where=resumed)
        for view in ("predictions", "layers", "tokens", "skipped", "samples", "states")
    }
    write_packed("recorded.json.gz", json.dumps(recorded, indent=1).encode())


def write_packed(name, content):
    (uses.FILES / name).write_bytes(gzip.compress(content, mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["RESLENS_CACHE"] = f"{folder}/cache"
        write_inputs()
        with local_ray(Node(cpus=1), verbose=False, logging_level="ERROR"):
            record(*write_runs())
