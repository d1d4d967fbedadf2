"""A job's steps on Ray: sharding tasks, replica actors and the aggregation task."""

import math
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.core.job_limits import usable_cpus
from reslens.core.options import Resources
from reslens.core.progress import Progress
from reslens.storage.records import StoredRun
from reslens.tasks.detector.detector import Detector
from reslens.tasks.forward.sizes import DEFAULT_WORK_MEMORY, Sizes
from reslens.tasks.prompts.sharding import Sharded, make_shards, split_for_sharding
from reslens.tasks.report.aggregation import Aggregated, aggregate, import_libraries
from reslens.workflows.cluster.placement import Placement, place_model, uses_gpus
from reslens.workflows.cluster.ray_session import RaySession, beside_driver
from reslens.workflows.cluster.replica_actor import ReplicaActor, ReplicaSpec
from reslens.workflows.cluster.reply_sizes import WritingPlan, rows_per_example
from reslens.workflows.cluster.same_code import code_here, refuse_other_code
from reslens.workflows.job.job import Job, Workload

if TYPE_CHECKING:
    from reslens.workflows.cluster.hosts import Host
    from reslens.workflows.cluster.pool import Pool

T = TypeVar("T")
W = TypeVar("W", bound=Workload)
_GPU_SHARD = 5 * 10**13  # tokens times parameters: a quarter of a second at 400 TFLOP/s


class OnRay(RaySession):
    """Ray is started, and imported, only when a step needs it."""

    def __init__(self, resources: Resources, progress: Progress) -> None:
        if resources.device not in (None, "cpu", "cuda"):
            raise InputError(f"--device {resources.device} is neither cpu nor cuda")
        super().__init__(resources)
        self._progress = progress
        self._pool: Pool | None = None
        self._code_is_checked = self._local  # our own Ray runs this interpreter
        self._loaded: tuple[ReplicaSpec, Placement] | None = None  # what the pool holds
        # A sweep's jobs, in order. Those of one model share its replicas.
        self.expected: Sequence[Workload] = ()

    @property
    def replicas(self) -> int:
        return self._pool.ready if self._pool else 0

    @property
    def _on_gpus(self) -> bool:
        return uses_gpus(self.hardware, self._resources)

    def with_dtype(self, job: W) -> W:
        dtype: Any = job.model.facts.chosen_dtype(job.options.dtype, self._on_gpus)
        return replace(job, options=replace(job.options, dtype=dtype))

    def shard_tokens(self, job: Workload) -> int:
        """Little to lose with a replica, and much more than a round trip even on a fast card."""
        facts, size = job.model.facts, 1024
        if self._on_gpus:
            size = min(max(_GPU_SHARD // facts.parameters, 8192), 65536)
        elif facts.weight_limit(str(job.options.dtype), False, self._resources.most_weight_bytes):
            memory = self._resources.work_bytes or DEFAULT_WORK_MEMORY
            shape = facts.n_layers + 1, facts.width, facts.vocabulary
            sizes = Sizes.within(memory, *shape, threads=1, is_offloaded=True)
            size = max(size, 2 * sizes.pack_tokens)  # or no pack would be full
        return self._resources.shard_tokens or size * min(job.positions, 4)

    def shard_examples(self, job: Job) -> int:
        """The least in a shard: in a run that writes, enough to keep a replica's batch full."""
        if self._resources.shard_tokens or not rows_per_example(job):
            return 1
        return WritingPlan(job, self.placement(job)).shard_examples()

    def placement(self, job: Workload) -> Placement:
        jobs = [job, *self._sharing(job)]
        shards = max(math.ceil(other.tokens / self.shard_tokens(other)) for other in jobs)
        return place_model(
            job.model.facts,
            str(job.options.dtype),
            self.hardware,
            self._resources,
            shards,
            writes=any(map(rows_per_example, jobs)),
            extra_bytes=max(other.extra_bytes for other in jobs),
        )

    def start(self, job: Workload) -> None:
        self._connect()
        import ray
        from huggingface_hub import get_token
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        from reslens.workflows.cluster.pool import Pool

        placement = self.placement(job)
        spec = ReplicaSpec(
            job.model.files,
            str(job.options.dtype),
            threads=math.ceil(placement.cpus),
            gpus=placement.gpus,
            work_memory=self._resources.work_bytes,
            weight_limit=placement.weight_limit,
            hub_token=get_token() if job.model.files.needs_hub else None,
        )
        if self._pool and self._loaded == (spec, placement):
            return
        self._release()
        self._progress.stage(f"loading {job.model.files.name}")
        actor, seats = ray.remote(**placement.actor_options())(ReplicaActor), placement.seats
        lens = job.model.lens and ray.put(job.model.lens)

        def spawn(seat: int, small_host: "Host | None") -> Any:
            if not small_host:
                return actor.remote(spec, seats[seat] if seats else None, lens)
            cpus, there = small_host.node.cpus, NodeAffinitySchedulingStrategy(small_host.id, False)
            smaller = actor.options(num_cpus=cpus, scheduling_strategy=there)
            return smaller.remote(replace(spec, threads=cpus), None, lens)

        self._pool = Pool(spawn, placement, self._resources.wait, self.hosts).__enter__()
        self._loaded = spec, placement
        self.callback(self._release)

    def shard(self, job: Job) -> Sharded:
        import ray

        task, encoder = beside_driver(make_shards), ray.put(job.encoder)
        at_once = min(usable_cpus(), 8)  # these tasks reserve no cores, so Ray sets no limit
        size = self.shard_tokens(job), self.shard_examples(job)
        calls: list[Any] = []
        for part in split_for_sharding(job.data.table):
            if len(calls) >= at_once:
                self._wait_for(calls[-at_once])
            calls.append(task.remote(part, encoder, *size))
        sharded = Sharded.join([self._result(call, "sharding") for call in calls])
        beside_driver(import_libraries).remote()
        return sharded

    def map(
        self,
        job: Workload,
        task: Callable[[Any, Any], T],
        shards: Sequence[Any],
        keep: bool = False,
    ) -> Iterator[list[T]]:
        """With `keep`, the replicas stay for another call."""
        self.start(job)
        pool = self._pool
        assert pool
        keep = keep or any(
            other is job for other in self._sharing(job)[:-1]
        )  # a later job needs them
        try:
            for finished in pool.map(task, shards, keep):
                self._progress.replicas(pool.ready, 0 if self._local else pool.hosts_at_work)
                yield finished
        except BaseException:
            keep = False
            raise
        finally:
            if not keep:
                self._release()

    def aggregate(self, run: StoredRun, detector: Detector | None) -> Aggregated:
        self._connect()
        call = beside_driver(aggregate).remote(run, detector)
        result: Aggregated = self._result(call, "aggregation")
        return result

    def _sharing(self, job: Workload) -> list[Workload]:
        return [other for other in self.expected if other.model.files == job.model.files]

    def _connect(self) -> None:
        if not self.connected:
            self._progress.stage("starting Ray")
            self.connect()
        self.hosts.wait_for_head()
        if not self._code_is_checked:
            self._check_code_beside_driver()
            self._code_is_checked = True

    def _check_code_beside_driver(self) -> None:
        """The Ray on this host may have been started from another environment than this command."""
        import ray

        try:
            self._result(beside_driver(refuse_other_code).remote(code_here()), "first")
        except ray.exceptions.RayTaskError as error:  # it could not even be imported
            raise ReslensError(
                f"the Ray on {socket.gethostname()} has no reslens, or other code than this command"
            ) from error

    def _release(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.__exit__()

    def _wait_for(self, call: Any) -> None:
        import ray

        while not ray.wait([call], timeout=1)[0]:
            self.hosts.check_head()

    def _result(self, call: Any, step: str) -> Any:
        import ray

        self._wait_for(call)
        try:
            return ray.get(call)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, ReslensError):
                raise error.cause from None
            raise
        except ray.exceptions.RayError as error:  # Ray has retried it already
            raise ReslensError(f"the {step} task was lost: {first_line(error)}") from error
