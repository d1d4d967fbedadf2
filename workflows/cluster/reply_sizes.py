"""Sizing a run that writes: the rows that a replica advances at once, and shards to fill them."""

import math
from dataclasses import dataclass

import pyarrow.compute as pc

from reslens.core.options import DTYPES
from reslens.tasks.forward.sizes import Sizes
from reslens.tasks.models.cache_shape import CacheShape
from reslens.workflows.cluster.placement import Placement
from reslens.workflows.job.job import Job, Workload

# A shard's last rows leave the batch part empty, so a shard holds several times the rows at once.
# A step takes a GPU about as long for one row as for all, so it loses more by that than a CPU.
_BATCHES_ON_A_GPU, _BATCHES_ON_A_CPU = 4, 2
_CHARACTERS_IN_A_TOKEN = 4
_UNKNOWN_CARD = 16 * 2**30  # the work memory that its shards are cut for


@dataclass(frozen=True)
class WritingPlan:
    job: Job
    placement: Placement

    @property
    def sizes(self) -> Sizes:
        facts, placement = self.job.model.facts, self.placement
        return Sizes.within(
            placement.work_memory or _UNKNOWN_CARD,
            facts.n_layers + 1,
            facts.width,
            facts.vocabulary,
            threads=None if placement.gpus else math.ceil(placement.cpus),
            is_offloaded=placement.weight_limit is not None,
        )

    def rows_at_once(self, prompt_tokens: float) -> int:
        """On one replica, which measures its own cache. This goes by the model's config."""
        facts, placement = self.job.model.facts, self.placement
        layer_bytes = facts.key_value_width * DTYPES[str(self.job.options.dtype)]
        on_each_card = math.ceil(layer_bytes / max(1, placement.gpus))
        shape = CacheShape((on_each_card,) * len(facts.windows), tuple(facts.windows))
        length = math.ceil(prompt_tokens) + self.job.method.decoding.planned_tokens
        return self.sizes.rows_at_once(shape, length)

    def shard_examples(self) -> int:
        """Shards are of even size, and each replica gets one before any shard grows."""
        n_examples, n_replicas = max(1, len(self.job.data.table)), self.placement.most
        rows = self.rows_at_once(self._characters() / n_examples / _CHARACTERS_IN_A_TOKEN)
        one_batch = math.ceil(rows / rows_per_example(self.job))
        on_gpus = bool(self.placement.gpus)
        largest = one_batch * (_BATCHES_ON_A_GPU if on_gpus else _BATCHES_ON_A_CPU)
        n_shards = n_replicas * math.ceil(n_examples / (n_replicas * largest))
        even = math.ceil(n_examples / n_shards)
        return max(even, one_batch) if on_gpus else even

    def _characters(self) -> int:
        columns = (self.job.data.table[name] for name in ("prompt", "context"))
        return sum(pc.sum(pc.utf8_length(column)).as_py() or 0 for column in columns)


def rows_per_example(job: Workload) -> int:
    """The texts that a replica writes for one example: its reply, and its samples."""
    return job.method.texts_written if isinstance(job, Job) else 0
