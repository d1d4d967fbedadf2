"""`--dry-run`: what a job would take, without weights, replicas or a database."""

import math
from collections import Counter
from collections.abc import Sequence

from reslens.tasks.prompts.encoded import Tokens
from reslens.tasks.prompts.sharding import Sharded, make_shards, split_for_sharding
from reslens.workflows.cluster.executor import OnRay
from reslens.workflows.cluster.placement import Placement
from reslens.workflows.cluster.reply_sizes import WritingPlan, rows_per_example
from reslens.workflows.job.job import Job
from reslens.workflows.job.run_result import Plan, PlannedExample

# Measured on GPT-2's rows, as DuckDB compresses them.
_LAYER_BYTES, _TOKEN_BYTES, _EXAMPLE_BYTES = 30, 80, 30
_TOKENS_IN_A_SENTENCE = 20
# The forward passes with which a replica checks its model, and then its ways to write.
_LOADING_CHECKS, _WRITING_CHECKS = 13, 8


def plan(job: Job, executor: OnRay) -> Plan:
    """Where the model writes, the counts are those of replies of the planned length."""
    placement = executor.placement(job)
    shard_size = executor.shard_tokens(job), executor.shard_examples(job)
    parts = split_for_sharding(job.data.table)
    sharded = Sharded.join([make_shards(part, job.encoder, *shard_size) for part in parts])
    n_prompts = sum(map(len, sharded.shards))
    reasons = Counter(reason.partition(":")[0] for reason in sharded.skipped["reason"].to_pylist())

    answer_tokens = sharded.positions if job.method.from_server else sharded.answer_tokens
    costs = [further.cost for further in job.passes]
    n_rereads = sum(cost.rereads for cost in costs)
    pass_tokens = n_prompts * sum(cost.tokens for cost in costs)
    pass_tokens += n_rereads * (sharded.prompt_tokens + sharded.positions)
    pass_tokens += sum(cost.rereads_answer for cost in costs) * sharded.positions
    layer_rows = sharded.positions * len(job.options.layers_read(job.info.n_layers))
    size = job.data.table.nbytes + layer_rows * _LAYER_BYTES + sharded.positions * _TOKEN_BYTES
    pass_bytes = n_prompts * sum(cost.bytes for cost in costs)
    n_sentences = max(n_prompts, sharded.positions // _TOKENS_IN_A_SENTENCE)
    pass_bytes += n_sentences * sum(cost.sentence_bytes for cost in costs)
    size += n_prompts * _EXAMPLE_BYTES + pass_bytes
    return Plan(
        parameters=job.info.parameters,
        dtype=job.info.settings.dtype,
        prompts=n_prompts,
        skipped=len(sharded.skipped),
        skip_reasons=dict(reasons.most_common()),
        tokens=sharded.prompt_tokens,
        distinct_tokens=sharded.distinct_tokens,
        answer_tokens=answer_tokens,
        pass_tokens=pass_tokens,
        total_tokens=sharded.prompt_tokens + answer_tokens + pass_tokens,
        shards=len(sharded.shards),
        replicas=min(placement.most, len(sharded.shards)),
        replica=placement.describe(),
        replica_memory=placement.memory,
        replica_cpus=placement.cpus,
        replica_gpus=placement.gpus,
        reply_tokens=_reply_tokens(job),
        rows_at_once=_rows_at_once(job, placement, sharded),
        weight_passes=_weight_passes(job, placement, sharded, answer_tokens),
        rows=layer_rows,
        pass_rows=n_prompts * sum(cost.rows for cost in costs),
        pass_bytes=pass_bytes,
        bytes=size,
        server_requests=n_prompts * job.method.server_requests,
        problem=placement.problem,
        example=_first_example(job, sharded),
    )


def _reply_tokens(job: Job) -> dict[str, int] | None:
    method, decoding = job.method, job.method.decoding
    if not decoding.usual_tokens or not (method.texts_written or method.from_server):
        return None
    most = decoding.max_tokens if method.from_server else decoding.limit_after(())
    return {"planned": decoding.planned_tokens, "most": most}


def _rows_at_once(job: Job, placement: Placement, sharded: Sharded) -> int | None:
    """For prompts of the mean length. 0 if nothing is written, and None on an unknown card."""
    shard_sizes = [len(shard) for shard in sharded.shards]
    if not rows_per_example(job) or not shard_sizes:
        return 0
    if placement.work_memory is None:
        return None
    rows = WritingPlan(job, placement).rows_at_once(sharded.prompt_tokens / sum(shard_sizes))
    if len(shard_sizes) > 1:  # then it may be the shards that limit them
        rows = min(rows, max(shard_sizes) * rows_per_example(job))
    return rows


def _weight_passes(
    job: Job, placement: Placement, sharded: Sharded, answer_tokens: int
) -> dict[str, int] | None:
    """About how often offloaded weights are read: by all replicas, and by each for its checks."""
    if placement.weight_limit is None or not sharded.shards:
        return None
    method, writing = job.method, WritingPlan(job, placement)
    n_shards, n_prompts = len(sharded.shards), sum(map(len, sharded.shards))

    def packs(tokens: int) -> int:
        return n_shards * math.ceil(tokens / n_shards / writing.sizes.pack_tokens)

    given_tokens = 0 if method.writes and method.texts_written else answer_tokens
    n_rereads = sum(further.cost.rereads + further.cost.rereads_answer for further in job.passes)
    reading = packs(sharded.distinct_tokens + given_tokens)
    reading += n_rereads * packs(sharded.distinct_tokens + sharded.positions)
    if not method.texts_written:
        return {"reading": reading, "writing": 0, "checks": _LOADING_CHECKS}
    rows_at_once = writing.rows_at_once(sharded.prompt_tokens / n_prompts)
    n_batches = sum(
        math.ceil(len(shard) * method.texts_written / rows_at_once) for shard in sharded.shards
    )
    return {
        "reading": reading,
        "writing": n_batches * method.decoding.planned_tokens,
        "checks": _LOADING_CHECKS + _WRITING_CHECKS,
    }


def _first_example(job: Job, sharded: Sharded) -> PlannedExample | None:
    """The first that would be scored, spelled out from the tokens that the model would get."""
    if not sharded.shards:
        return None
    shard = min(sharded.shards, key=lambda shard: min(shard.example_ids))
    encoded = min(shard.examples(), key=lambda encoded: encoded.example.example_id)
    example, prompt = encoded.example, _decode(job, encoded.prompt_ids)

    def spelled(token_ids: Tokens) -> str:
        """As a continuation, since some tokenizers drop the space that a text begins with."""
        return _decode(job, encoded.prompt_ids + token_ids)[len(prompt) :]

    return {
        "example_id": example.example_id,
        "prompt": prompt,
        "expected": [spelled(ids) for ids in encoded.answer_ids[: len(example.answers)]],
        "given": [spelled(ids) for ids in encoded.continuation_ids],
        "label": example.label,
    }


def _decode(job: Job, ids: Sequence[int]) -> str:
    options = {"skip_special_tokens": False, "clean_up_tokenization_spaces": False}
    return str(job.model.tokenizer.decode(list(ids), **options))
