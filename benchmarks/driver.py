"""What one driver can do: many prompts, many rows, many replicas.

python -m benchmarks.driver [--only prompts|writer|replicas]
"""

import argparse
import json
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import ray

from benchmarks.measure import RESLENS, run_command, spread, timed
from reslens.storage.database import Database
from reslens.storage.records import EXAMPLES, Rows, ShardRows
from reslens.storage.writes import Writer
from reslens.tasks.prompts.sharding import Shard
from reslens.workflows.cluster.hardware import Node
from reslens.workflows.cluster.local_ray import local_ray
from reslens.workflows.cluster.placement import Placement
from reslens.workflows.cluster.pool import Pool
from tests.synthetic import synthetic_run
from tests.tiny import save_tiny

SHARD = 400  # examples, each with GPT-2 XL's 49 layers: about what a GPU replica is given
WAIT = 0.5  # seconds for which a stand-in replica holds a shard


def bench_prompts(folder: Path) -> None:
    model = save_tiny(folder / "tiny")
    words = ["the", "cat", "dog", "river", "city", "time", "cloud", "people", "work", "fox"]
    run = [*RESLENS, "run", "--model", model, "--dataset"]
    rng = random.Random(0)
    for count in (20_000, 200_000):
        file = folder / f"{count}.jsonl"
        rows = (
            {"prompt": " ".join(rng.choices(words, k=8)), "answer": rng.sample(words, 5)}
            for _ in range(count)
        )
        file.write_text("\n".join(map(json.dumps, rows)))
        done = run_command([*run, file, "--db", folder / f"{count}.duckdb"])
        print(f"{count:,} prompts: {done.seconds:.1f} s, driver's peak {done.own_mb:,.0f} MB")


def shard_rows(template: Rows, at: int) -> ShardRows:
    def shifted(table: pa.Table) -> pa.Table:
        return table.set_column(0, "example_id", pc.add(table["example_id"], at * SHARD))

    return ShardRows(Rows(**{name: shifted(table) for name, table in template.tables().items()}))


def template_rows() -> Rows:
    return replace(synthetic_run(SHARD, 48).rows, skipped=Rows().skipped)


def bench_writer(folder: Path) -> None:
    database, template = Database(folder / "rows.duckdb"), template_rows()
    database.prepare()
    count = -(-10_000_000 // len(template.layers))

    def write() -> None:
        with Writer(database, "0" * 12) as writer:
            for at in range(count):
                writer.add(shard_rows(template, at))

    rows, seconds = count * len(template.layers), timed(write)
    size = database.path.stat().st_size
    print(
        f"writer: {rows:,} layer rows at {rows / seconds:,.0f} a second, {size / rows:.0f} B each"
    )
    query = "SELECT layer, avg(cross_entropy) FROM layers GROUP BY layer ORDER BY layer"
    times = [run_command([*RESLENS, "sql", query, "--db", database.path]).seconds for _ in range(5)]
    print(f"per-layer mean, with start-up: {spread(times)}")


class StandIn:
    """Waits, and returns rows of a real shard's size."""

    def __init__(self, template: Rows) -> None:
        self._template = template

    def placed(self) -> None: ...

    def load(self) -> None: ...

    def score(self, shard: Shard, task: None) -> ShardRows:
        time.sleep(WAIT)
        return shard_rows(self._template, shard.example_ids[0] // SHARD)


def pool_rate(folder: Path, replicas: int) -> float:
    """Shards a second through pool and writer, from when all are ready until the queue drains."""
    database, template = Database(folder / f"pool-{replicas}.duckdb"), ray.put(template_rows())
    database.prepare()
    ids = ([{"example_id": at * SHARD + n} for n in range(SHARD)] for at in range(60 * replicas))
    shards = [Shard(pa.Table.from_pylist(rows, EXAMPLES), ()) for rows in ids]
    actor = ray.remote(StandIn).options(num_cpus=0)
    placement, ends = Placement(0, 0, 0, replicas, replicas), []
    with (
        Pool(lambda: actor.remote(template), placement, wait=60) as pool,
        Writer(database, "0" * 12) as writer,
    ):
        for finished in pool.score(shards):
            for shard in finished:
                writer.add(shard)
                if pool.ready == replicas:
                    ends.append(time.perf_counter())
    return (len(ends) - 1) / (ends[-1] - ends[0])


def bench_replicas(folder: Path) -> None:
    with local_ray(Node(cpus=2), verbose=False, logging_level="ERROR"):
        one, eight = pool_rate(folder, 1), pool_rate(folder, 8)
    print(f"stand-ins: 1 takes {one:.2f} shards a second, 8 take {eight:.2f}", end=", ")
    print(f"which is {eight / one / 8:.1%} of 8 times as many")


def main() -> None:
    benches = {"prompts": bench_prompts, "writer": bench_writer, "replicas": bench_replicas}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(benches))
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        for name, bench in benches.items():
            if only in (None, name):
                bench(Path(folder))


if __name__ == "__main__":
    main()
