"""One job on Ray: sharding tasks, replica actors, the one writer, the aggregation task."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from huggingface_hub import get_token

from reslens.core.errors import ReslensError, first_line
from reslens.core.imports import importing_quickly
from reslens.core.options import work_memory_bytes
from reslens.storage.database import Database
from reslens.storage.reads import done_examples, read_run
from reslens.storage.records import Rows, RunInfo, ShardRows
from reslens.storage.writer import Writer
from reslens.tasks.detector.detector import Detector
from reslens.tasks.prompts.sharding import Sharded, make_shards, split_for_sharding
from reslens.tasks.report.aggregation import Aggregated, aggregate, import_libraries
from reslens.workflows.cluster.pool import Pool
from reslens.workflows.cluster.ray_session import beside_driver
from reslens.workflows.cluster.replica_actor import ReplicaActor, ReplicaSpec
from reslens.workflows.job import Job
from reslens.workflows.progress import Progress
from reslens.workflows.resources import Resources


def score_missing(job: Job, database: Database, asked: Resources, progress: Progress) -> None:
    """Store every example of the job that the database lacks."""
    with database.reading(patience=None) as connection:
        done = done_examples(connection, job.info.run_id)
    stored, total = len(done), job.info.examples
    if stored == total:
        return
    progress.stage(f"loading {job.info.model}")
    with (
        Pool(_spawner(job, asked), job.placement, asked.wait) as pool,  # loads while we shard
        Writer(database, job.info.run_id) as writer,
    ):
        sharded = _shard(job).without(done)
        beside_driver(_import_for_aggregation).remote()
        writer.add(ShardRows(Rows(skipped=sharded.skipped)))
        stored += len(sharded.skipped)
        for finished in pool.score(sharded.shards):
            for shard in finished:
                writer.add(shard)
                stored += len(shard.rows.predictions) + len(shard.rows.skipped)
            if pool.ready or finished:
                progress.count(stored, total, pool.ready)


def aggregate_on_ray(info: RunInfo, database: Database, detector: Detector | None) -> Aggregated:
    with database.reading(patience=None) as connection:
        run = ray.put(read_run(connection, replace(info, status="complete")))
    result: Aggregated = _result(beside_driver(aggregate).remote(run, detector), "aggregation")
    return result


def _spawner(job: Job, asked: Resources) -> Callable[[], Any]:
    spec = ReplicaSpec(
        job.pair.files,
        job.info.settings["dtype"],
        job.pair.settings,
        threads=math.ceil(job.placement.cpus),
        gpus=job.placement.gpus,
        work_memory=work_memory_bytes(asked.work_memory),
        hub_token=None if job.pair.files.is_folder else get_token(),
    )
    actor = ray.remote(**job.placement.actor_options())(ReplicaActor)
    return lambda: actor.remote(spec)


def _shard(job: Job) -> Sharded:
    task, encoder = beside_driver(make_shards), ray.put(job.pair.encoder)
    at_once = min(os.cpu_count() or 1, 8)  # these tasks reserve no cores, so Ray sets no limit
    calls: list[Any] = []
    for part in split_for_sharding(job.pair.examples.table):
        if len(calls) >= at_once:
            ray.wait([calls[-at_once]])
        calls.append(task.remote(part, encoder, job.shard_tokens, job.pair.positions))
    return Sharded.join([_result(call, "sharding") for call in calls])


def _import_for_aggregation() -> None:
    with importing_quickly():
        import_libraries()


def _result(call: Any, step: str) -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ReslensError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:  # Ray has retried it already
        raise ReslensError(f"the {step} task was lost: {first_line(error)}") from error
