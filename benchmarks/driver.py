"""What one driver can do: many prompts, many rows, many replicas.

python -m benchmarks.driver [--only prompts|writer|replicas] [--replicas 64] [--tflops 100 400]
"""

import argparse
import json
import random
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import ray

from benchmarks.measure import RESLENS, run_command, spread, timed
from reslens.storage.database import Database
from reslens.storage.records import EXAMPLES, Rows, ShardRows, table_of
from reslens.storage.writes import Writer
from reslens.tasks.prompts.sharding import Shard
from reslens.workflows.cluster.hardware import Node
from reslens.workflows.cluster.local_ray import local_ray
from reslens.workflows.cluster.placement import Placement
from reslens.workflows.cluster.pool import Pool
from reslens.workflows.cluster.replica_actor import ReplicaActor
from tests.synthetic import synthetic_run

# GPT-2 XL on prompts of 20 tokens: what a GPU replica's shard holds, and what a prompt costs.
SHARD, LAYERS, PROMPT_FLOP = 1400, 48, 67e9
SHARDS_EACH = 12


def bench_prompts(folder: Path) -> None:
    from tests.tiny import save_tiny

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
        if "example_id" not in table.column_names or not len(table):
            return table
        return table.set_column(0, "example_id", pc.add(table["example_id"], at * SHARD))

    return ShardRows(Rows(**{name: shifted(table) for name, table in template.tables().items()}))


def template_rows() -> Rows:
    return replace(synthetic_run(SHARD, LAYERS).rows, skipped=Rows().skipped)


def bench_writer(folder: Path) -> None:
    database, template = Database(folder / "rows.duckdb"), template_rows()
    database.prepare()
    count = -(-10_000_000 // len(template.layers))

    def write() -> None:
        with Writer(database, "0" * 12) as writer:
            for at in range(count):
                writer.add(shard_rows(template, at))

    before = time.process_time()
    rows, seconds = count * len(template.layers), timed(write)
    print(f"writer: {(time.process_time() - before) / rows * 1e6:.2f} CPU s for a million rows")
    size = database.path.stat().st_size
    print(
        f"writer: {rows:,} layer rows at {rows / seconds:,.0f} a second, {size / rows:.0f} B each"
    )
    query = "SELECT layer, avg(cross_entropy) FROM layers GROUP BY layer ORDER BY layer"
    times = [run_command([*RESLENS, "sql", query, "--db", database.path]).seconds for _ in range(5)]
    print(f"per-layer mean, with start-up: {spread(times)}")


class StandIn(ReplicaActor):
    """A replica that has no model."""

    def __init__(self) -> None:
        self._replica = SimpleNamespace(engine=SimpleNamespace(paths=set()))

    def load(self) -> None: ...


def wait_as_a_gpu(template: Rows, seconds: float, _: Any, shard: Shard) -> tuple[ShardRows, float]:
    start = time.time()
    rows = shard_rows(template, shard.table["example_id"][0].as_py() // SHARD)
    time.sleep(max(0, start + seconds - time.time()))
    return rows, start


def shards_for(count: int) -> list[Shard]:
    row = {"prompt": "word " * 16, "answers": ["word"], "group_id": "group", "extra": "{}"}
    table = table_of(EXAMPLES, ({"example_id": n} | row for n in range(SHARD)))
    table = table.append_column("prompt_ids", pa.array([[7] * 20] * SHARD, pa.list_(pa.int32())))
    ids = (pc.add(table["example_id"], at * SHARD) for at in range(count))
    return [Shard(table.set_column(0, "example_id", own), ()) for own in ids]


def feed(pool: Pool, database: Database, tflops: float) -> None:
    """Efficiency is the share of the time that replicas spend on shards, first start to last end.

    Each shard counts once and for its nominal time, so every delay counts against it.
    """
    template, seconds = template_rows(), SHARD * PROMPT_FLOP / (tflops * 1e12)
    shards, starts = shards_for(SHARDS_EACH * pool.ready), []
    database.prepare()
    cpu = time.thread_time()
    with Writer(database, "0" * 12) as writer:
        for finished in pool.map(partial(wait_as_a_gpu, template, seconds), shards, keep=True):
            for rows, start in finished:
                writer.add(rows)
                starts.append(start)
        cpu = time.thread_time() - cpu
    fed, stored = max(starts) + seconds - min(starts), time.time() - min(starts)
    rows = len(shards) * len(template.layers)
    print(
        f"{pool.ready} stand-ins at {tflops:g} TFLOP/s, {len(template.layers) / seconds:,.0f} rows "
        f"a second each: {SHARDS_EACH * seconds / fed:.1%} busy for {fed:.1f} s, "
        f"{rows / fed:,.0f} rows a second; the pool's loop takes {cpu / len(shards) * 1e3:.1f} CPU "
        f"ms a shard; all {rows:,} rows are stored after {stored:.1f} s",
        flush=True,
    )


def bench_replicas(folder: Path, replicas: int, rates: list[float]) -> None:
    """Each stand-in is a process of about 100 MB."""
    actor = ray.remote(num_cpus=0)(StandIn)
    placement = Placement(0, 0, 0, replicas, replicas)
    with (
        local_ray(Node(cpus=2), verbose=False, logging_level="ERROR"),
        Pool(lambda *_: actor.remote(), placement, wait=900) as pool,
    ):
        warm_up = partial(wait_as_a_gpu, template_rows(), 1)
        while pool.ready < replicas:
            list(pool.map(warm_up, shards_for(replicas), keep=True))
        list(pool.map(warm_up, shards_for(2 * replicas), keep=True))  # for those that came last
        for tflops in rates:
            feed(pool, Database(folder / f"{tflops}.duckdb"), tflops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["prompts", "writer", "replicas"])
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--tflops", type=float, nargs="+", default=[100, 400])
    args = parser.parse_args()
    replicas = partial(bench_replicas, replicas=args.replicas, rates=args.tflops)
    benches = {"prompts": bench_prompts, "writer": bench_writer, "replicas": replicas}
    with tempfile.TemporaryDirectory() as folder:
        for name, bench in benches.items():
            if args.only in (None, name):
                bench(Path(folder))


if __name__ == "__main__":
    main()
