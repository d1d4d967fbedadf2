"""`--dry-run`: what a job would take, without weights, replicas or a database."""

from typing import Any

from reslens.tasks.prompts.sharding import Sharded, make_shards, split_for_sharding
from reslens.workflows.cluster.executor import OnRay
from reslens.workflows.job import Job

# Measured on GPT-2's rows, as DuckDB compresses them.
_LAYER_BYTES, _TOKEN_BYTES, _EXAMPLE_BYTES = 30, 80, 30


def plan(job: Job, executor: OnRay) -> dict[str, Any]:
    table, placement, size = job.data.table, executor.placement(job), executor.shard_tokens(job)
    sharded = Sharded.join([make_shards(p, job.encoder, size) for p in split_for_sharding(table)])
    prompts, positions = sum(map(len, sharded.shards)), sharded.positions
    rows = positions * (job.info.n_layers + 1)
    text = table.nbytes + prompts * _EXAMPLE_BYTES
    return {
        "parameters": job.info.parameters,
        "dtype": job.info.settings["dtype"],
        "prompts": prompts,
        "skipped": len(sharded.skipped),
        "tokens": sharded.tokens,
        "distinct_tokens": sharded.nodes,
        "shards": len(sharded.shards),
        "replicas": min(placement.most, len(sharded.shards)),
        "replica": placement.describe(),
        "replica_memory": placement.memory,
        "replica_cpus": placement.cpus,
        "replica_gpus": placement.gpus,
        "rows": rows,
        "bytes": rows * _LAYER_BYTES + positions * _TOKEN_BYTES + text,
        "problem": placement.problem,
    }
