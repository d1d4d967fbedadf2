"""Time of `reslens diff` on two synthetic runs. From the repository's root:

python -m benchmarks.diff [--examples 100000] [--layers 12] [--tokens 1]
"""

import argparse
import resource
import tempfile
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from benchmarks.measure import RESLENS, run_command
from reslens.storage.records import StoredRun
from reslens.tasks.grading.stage import with_columns
from tests.stored import store
from tests.synthetic import synthetic_run

CASES = {
    "the same data": ["a", "b"],
    "two files, matched by their data": ["a", "c"],
    "two files, with `--on id`": ["a", "c", "--on", "id"],
    "the same data, with `--json`": ["a", "b", "--json"],
}


def made_up(letter: str, data_hash: str, options: argparse.Namespace) -> StoredRun:
    """Runs are drawn independently, so most of their answers differ."""
    n = options.examples
    run = synthetic_run(n, options.layers, seed=ord(letter), max_tokens=options.tokens)
    extra = pa.array(f'{{"id": {number}}}' for number in range(n))
    predictions = with_columns(run.rows.predictions, answers=[["an answer"]] * n, extra=extra)
    info = replace(run.info, run_id=letter * 12, data_hash=data_hash, examples=n)
    return replace(run, info=info, rows=replace(run.rows, predictions=predictions))


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description="Time `reslens diff` on synthetic runs.")
    parser.add_argument("--examples", type=int, default=100_000)
    parser.add_argument("--layers", type=int, default=12, help="blocks")
    parser.add_argument("--tokens", type=int, default=1, help="the most in an answer")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "results.duckdb")
        for letter, data_hash in (("a", "1"), ("b", "1"), ("c", "2")):
            store(db, made_up(letter, data_hash, options), range(options.examples))
        print("| the whole command, for | seconds | CPU seconds | peak, MB |")
        print("| --- | --- | --- | --- |")
        for name, words in CASES.items():
            before = children_cpu_seconds()
            finished = run_command([*RESLENS, "diff", *words, "--db", db])
            cpu_seconds = children_cpu_seconds() - before
            print(
                f"| {name} | {finished.seconds:.1f} | {cpu_seconds:.1f} | {finished.own_mb:,.0f} |"
            )


if __name__ == "__main__":
    main()
