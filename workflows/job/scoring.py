"""A job's shards through the replicas and then the grader, on either executor."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from reslens.storage.records import ShardRows, StoredRun
from reslens.tasks.detector.detector import Detector
from reslens.tasks.grading.stage import UngradedShard, grade_shard
from reslens.tasks.grading.submission import Grader
from reslens.tasks.prompts.sharding import Shard, Sharded
from reslens.tasks.replica.task import ScoringTask
from reslens.tasks.report.aggregation import Aggregated
from reslens.workflows.job.job import Job, Workload

T = TypeVar("T")


class Executor(Protocol):
    """Where a job's steps run: `OnRay`, or `InProcess`."""

    @property
    def replicas(self) -> int:
        """How many are ready."""

    def start(self, job: Workload) -> None:
        """Begin to load the model."""

    def shard(self, job: Job) -> Sharded: ...

    def map(
        self,
        job: Workload,
        task: Callable[[Any, Any], T],
        shards: Sequence[Any],
        keep: bool = False,
    ) -> Iterator[list[T]]:
        """`task(replica, shard)` for each shard, exactly once, as they finish.

        With `keep`, the replicas stay for another call.
        """

    def aggregate(self, run: StoredRun, detector: Detector | None) -> Aggregated: ...


def graded_shards(
    job: Job,
    executor: Executor,
    shards: Sequence[Shard],
    warn: Callable[[str], None],
    grader: Grader | None = None,
) -> Iterator[list[ShardRows]]:
    """As they finish. The replicas go on with their next shards while these are graded."""
    warnings: Counter[str] = Counter()

    def graded(shard: ShardRows) -> ShardRows:
        if not isinstance(shard, UngradedShard):  # the pool has skipped its examples
            return shard
        warnings.update(shard.warnings)
        return grade_shard(shard, grader or job.grader, keep_labels=job.method.labelled)

    for finished in executor.map(job, ScoringTask(job.method, job.passes), shards):
        yield [graded(shard) for shard in finished]
    for sentence, count in warnings.items():
        warn(sentence.format(count=count))
