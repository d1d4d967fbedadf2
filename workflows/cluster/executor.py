"""A job's steps on Ray: sharding tasks, replica actors and the aggregation task."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.core.imports import importing_quickly
from reslens.core.options import Resources
from reslens.core.progress import Progress
from reslens.storage.records import StoredRun
from reslens.tasks.detector.detector import Detector
from reslens.tasks.prompts.sharding import Shard, Sharded, make_shards, split_for_sharding
from reslens.tasks.report.aggregation import Aggregated, aggregate, import_libraries
from reslens.workflows.cluster.placement import Placement, place, uses_gpus
from reslens.workflows.cluster.ray_session import RaySession, beside_driver
from reslens.workflows.cluster.replica_actor import ReplicaActor, ReplicaSpec
from reslens.workflows.job import Job, Workload

if TYPE_CHECKING:
    from reslens.workflows.cluster.pool import Pool

T = TypeVar("T")
W = TypeVar("W", bound=Workload)


class OnRay(RaySession):
    """Ray is started, and imported, only when a step needs it."""

    def __init__(self, asked: Resources, progress: Progress) -> None:
        if asked.device not in (None, "cpu", "cuda"):
            raise InputError(f"--device {asked.device} is neither cpu nor cuda")
        super().__init__(asked)
        self._progress = progress
        self._pool: Pool | None = None

    @property
    def replicas(self) -> int:
        return self._pool.ready if self._pool else 0

    def with_dtype(self, job: W) -> W:
        default = job.model.facts.dtype if uses_gpus(self.hardware, self._asked) else "float32"
        dtype: Any = job.options.dtype or default
        return replace(job, options=replace(job.options, dtype=dtype))

    def shard_tokens(self, job: Workload) -> int:
        """A few seconds of work: little to lose with a replica, and much more than a round trip."""
        size = 8192 if uses_gpus(self.hardware, self._asked) else 1024
        return self._asked.shard_tokens or size * min(job.positions, 4)

    def placement(self, job: Workload) -> Placement:
        shards = math.ceil(job.tokens / self.shard_tokens(job))
        size = (job.model.facts.parameters, str(job.options.dtype))
        return place(*size, self.hardware, self._asked, shards)

    def start(self, job: Workload) -> None:
        self._connect()
        import ray
        from huggingface_hub import get_token

        from reslens.workflows.cluster.pool import Pool

        self._release()
        self._progress.stage(f"loading {job.model.files.name}")
        placement = self.placement(job)
        spec = ReplicaSpec(
            job.model.files,
            str(job.options.dtype),
            threads=math.ceil(placement.cpus),
            gpus=placement.gpus,
            work_memory=self._asked.work_bytes,
            hub_token=None if job.model.files.is_folder else get_token(),
        )
        actor = ray.remote(**placement.actor_options())(ReplicaActor)
        self._pool = Pool(lambda: actor.remote(spec), placement, self._asked.wait).__enter__()
        self.callback(self._release)

    def shard(self, job: Job) -> Sharded:
        import ray

        task, encoder = beside_driver(make_shards), ray.put(job.encoder)
        at_once = min(os.cpu_count() or 1, 8)  # these tasks reserve no cores, so Ray sets no limit
        calls: list[Any] = []
        for part in split_for_sharding(job.data.table):
            if len(calls) >= at_once:
                ray.wait([calls[-at_once]])
            calls.append(task.remote(part, encoder, self.shard_tokens(job)))
        sharded = Sharded.join([_result(call, "sharding") for call in calls])
        beside_driver(_import_for_aggregation).remote()
        return sharded

    def map(
        self, job: Workload, task: Callable[[Any, Shard], T], shards: Sequence[Shard]
    ) -> Iterator[list[T]]:
        if not self._pool:
            self.start(job)
        assert self._pool
        try:
            yield from self._pool.score(shards, task)  # type: ignore[misc]
        finally:
            self._release()

    def aggregate(self, run: StoredRun, detector: Detector | None) -> Aggregated:
        self._connect()
        result: Aggregated = _result(beside_driver(aggregate).remote(run, detector), "aggregation")
        return result

    def _connect(self) -> None:
        if not self.connected:
            self._progress.stage("starting Ray")
            self.connect()

    def _release(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.__exit__()


def _import_for_aggregation() -> None:
    with importing_quickly():
        import_libraries()


def _result(call: Any, step: str) -> Any:
    import ray

    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ReslensError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:  # Ray has retried it already
        raise ReslensError(f"the {step} task was lost: {first_line(error)}") from error
