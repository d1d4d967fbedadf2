"""Benchmarks as researchers run them, beside lm-evaluation-harness. `make bench` runs it.

python -m benchmarks.evaluation [--repeats 2] [--scale 1] [--peer-python PATH]

Both have GPT-2 loaded already. reslens reads every layer and stores it in DuckDB; the harness
returns its numbers. $RESLENS_SHARED_DIR names the folder whose inputs/ has the data.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import spread, timed
from benchmarks.workloads import MODEL
from reslens.core.option_parsing import parse_options
from reslens.storage import writes
from reslens.storage.database import Database
from reslens.storage.records import Rows
from reslens.tasks.models.model_files import locate_model
from reslens.workflows.job.in_process import InProcess
from reslens.workflows.job.scoring import graded_shards
from reslens.workflows.run.sweep import Sweep, check_jobs

Row = dict[str, Any]
Ask = Callable[[Row, int], Row]
SHOTS, TOLERANCE = 5, 5e-3
BATCH_SIZES = (4, 8, 16, 32, 64)


def ours(executor: InProcess, rows: list[Row], shots: list[Row], **options: Any) -> Rows:
    options |= {"shots": len(shots), "shots_from": shots} if shots else {}
    asked = parse_options(bos=False, dtype="float32", shard_tokens=8192, **options)
    (job,) = check_jobs(Sweep("score", [MODEL], [rows], asked))
    with tempfile.TemporaryDirectory() as folder:
        (database := Database(Path(folder) / "results.duckdb")).prepare()
        parts = []
        with writes.Writer(database, job.info.run_id) as writer:
            for (done,) in graded_shards(job, executor, executor.shard(job).shards, print):
                writer.add(done)
                parts.append(done.rows)
    return Rows.concat(parts)


def arc_request(rows: list[Row], shots: list[Row]) -> Row:
    before = "".join(f"{s['query']}\nAnswer: {s['choices'][s['gold']]}\n\n" for s in shots)
    asked = [(f"{before}{row['query']}\nAnswer:", row["choices"]) for row in rows]
    return {"pairs": [(context, f" {choice}") for context, choices in asked for choice in choices]}


def facts_request(rows: list[Row], shots: list[Row]) -> Row:
    before = "".join(f"{shot['context']} {shot['continuation']}\n\n" for shot in shots)
    return {"prompts": [before + row["context"] for row in rows]}


def check_agreement(title: str, rows: Rows, theirs: list[Any]) -> None:
    if len(rows.choices):
        found = rows.choices.sort_by([("example_id", "ascending"), ("choice", "ascending")])
        agree = np.abs(found["log_probability"].to_numpy() - theirs).max() <= TOLERANCE
    else:
        agree = rows.predictions.sort_by("example_id")["emitted"].to_pylist() == theirs
    if not agree:
        raise SystemExit(f"the harness differs from reslens on {title}")


def best_batch_size(ask: Ask, request: Row) -> int:
    """On the first requests, doubling for as long as that is quicker."""
    part = {name: values[: BATCH_SIZES[-1]] for name, values in request.items()}
    best, seconds = 0, np.inf
    for size in BATCH_SIZES:
        if (found := ask(part, size)["seconds"]) > seconds:
            break
        best, seconds = size, found
    return best


def compare(title: str, run: Callable[[], Rows], ask: Ask, request: Row, repeats: int) -> None:
    size = best_batch_size(ask, request)
    own, theirs = [], []
    for _ in range(repeats):
        found: list[Rows] = []
        own.append(timed(lambda found=found: found.append(run())))
        reply = ask(request, size)
        check_agreement(title, found[0], reply["found"])
        theirs.append(reply["seconds"])
    print(f"\n{title}; both agree\n  {'reslens':<16} {spread(own)}")
    print(f"  {'harness':<16} {spread(theirs)}, at its best batch size of {size}")
    print(f"  {statistics.median(theirs) / statistics.median(own):.2f} times as fast", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--scale", type=float, default=1, help="of each number of questions")
    parser.add_argument("--peer-python", default=".venv-peers/bin/python")
    args = parser.parse_args()
    if not (shared := os.environ.get("RESLENS_SHARED_DIR")):
        raise SystemExit("set RESLENS_SHARED_DIR to the folder whose inputs/ has the data")
    arc, facts = (
        list(map(json.loads, Path(shared, "inputs", name).read_text().splitlines()))
        for name in ("arc_easy/arc_easy.jsonl", "wikidata_qa/qa_wikidata.jsonl")
    )
    choices = {"choices_column": "choices", "answer_column": "gold", "template": "{query}\nAnswer:"}
    replies = {"match": "text", "max_new_tokens": 32}  # as the peer has it
    work = {
        "ARC-Easy, no shots": (arc, 0, 100, arc_request, choices),
        "ARC-Easy, 5 shots": (arc, SHOTS, 40, arc_request, choices),
        "wikidata_qa, 5 shots": (facts, SHOTS, 200, facts_request, replies),
    }
    executor = InProcess.load(locate_model(MODEL), parse_options(device="cpu"))
    command = [args.peer_python, Path(__file__).with_name("peers") / "lm_eval_peer.py", MODEL]
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    peer: Any
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet, text=True) as peer:

        def ask(request: Row, batch_size: int) -> Row:
            print(json.dumps(request | {"batch_size": batch_size}), file=peer.stdin, flush=True)
            return dict(json.loads(peer.stdout.readline()))

        ask(facts_request(facts[:2], []), 2)  # both warm up
        ours(executor, facts[:2], [], match="text")
        for name, (data, count, size, request, options) in work.items():
            shots, rows = data[:count], data[count : count + round(size * args.scale)]
            run = partial(ours, executor, rows, shots, **options)
            compare(f"{name}, {len(rows)} questions", run, ask, request(rows, shots), args.repeats)


if __name__ == "__main__":
    main()
