"""`--dry-run`: what a job would take, without weights, replicas or a database."""

from collections import Counter
from collections.abc import Sequence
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
    reasons = sharded.skipped["reason"].to_pylist()
    return {
        "parameters": job.info.parameters,
        "dtype": job.info.settings["dtype"],
        "prompts": prompts,
        "skipped": len(sharded.skipped),
        "skip_reasons": dict(Counter(r.partition(":")[0] for r in reasons).most_common()),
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
        "example": _first_example(job, sharded),
    }


def _first_example(job: Job, sharded: Sharded) -> dict[str, Any] | None:
    """The first that would be scored, spelled out from the tokens that the model would get."""
    if not sharded.shards:
        return None
    shard = min(sharded.shards, key=lambda shard: min(shard.example_ids))
    example = min(shard.examples(), key=lambda example: example["example_id"])

    def spelled(ids: list[int]) -> str:
        """As a continuation, since some tokenizers drop the space that a text begins with."""
        return _decode(job, [*example["context"], *ids])[len(prompt) :]

    prompt = _decode(job, example["context"])
    return {
        "example_id": example["example_id"],
        "prompt": prompt,
        "expected": [spelled(ids) for ids in example["answer_ids"][: len(example["answers"])]],
        "given": [spelled(ids) for ids in example["continuation_ids"]],
        "label": example["label"],
    }


def _decode(job: Job, ids: Sequence[int]) -> str:
    options = {"skip_special_tokens": False, "clean_up_tokenization_spaces": False}
    return str(job.model.tokenizer.decode(list(ids), **options))
