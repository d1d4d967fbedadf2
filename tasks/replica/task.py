"""What an executor sends to its replicas. The driver imports this, so it loads no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from reslens.tasks.grading.stage import UngradedShard
from reslens.tasks.methods.method import Method
from reslens.tasks.passes.further_pass import Pass
from reslens.tasks.prompts.sharding import Shard

if TYPE_CHECKING:
    from reslens.tasks.replica.replica import Replica


@dataclass(frozen=True)
class ScoringTask:
    method: Method
    passes: tuple[Pass, ...]

    def __call__(self, replica: "Replica", shard: Shard) -> UngradedShard:
        return replica.score(shard, self.method, self.passes)
