"""The same job in this process, on one replica and without Ray."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from reslens.core.errors import InputError, ReslensError
from reslens.core.options import Options
from reslens.storage.records import Rows, StoredRun
from reslens.tasks.data.example import Data
from reslens.tasks.detector.detector import Detector
from reslens.tasks.models.facts import facts_of, model_facts
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.prompts.sharding import Sharded, make_shards
from reslens.tasks.report.aggregation import Aggregated, aggregate
from reslens.workflows.job.job import Job, Model, Workload
from reslens.workflows.job.preparation import lens_for, make_job
from reslens.workflows.job.scoring import graded_shards

T = TypeVar("T")


class Watcher(Protocol):
    def begin(self, job: Job, end_tokens: set[int]) -> None: ...

    def show(self, tokens: pa.Table) -> None:
        """Gets each few tokens' rows."""


class InProcess:
    """Importing this module loads no torch, so that bad input is refused at once."""

    replicas = 1

    def __init__(self, files: ModelFiles, model: Any, tokenizer: Any, options: Options) -> None:
        from reslens.tasks.lens.fitted import load_lens
        from reslens.tasks.models.loading import naming
        from reslens.tasks.replica.replica import Replica

        with naming(files.name):
            self.replica = Replica(model, tokenizer, options.work_bytes)
        facts = facts_of(model, tokenizer)
        lens = lens_for(options, files, facts)
        self.model = Model(files, facts, tokenizer, lens)
        self._loaded_with = options.changed("trust_remote_code", "lens")
        self._loaded_with["dtype"] = facts.dtype
        if lens:
            with self.replica.evaluating():
                self.replica.engine.fitted = load_lens(lens, self.replica.engine)

    @staticmethod
    def load(files: ModelFiles, options: Options) -> "InProcess":
        from reslens.tasks.models.loading import load_tokenizer
        from reslens.tasks.models.local_model import load_here

        if options.lens is not None:  # refused before the weights load
            lens_for(options, files, model_facts(files))
        model = load_here(files, options)
        return InProcess(files, model, load_tokenizer(files), options)

    def job(self, kind: str, data: Data, options: Options) -> Job:
        return make_job(kind, self.model, data, replace(options, **self._loaded_with))

    def start(self, job: Workload) -> None:
        """The model is loaded already."""

    def shard(self, job: Job) -> Sharded:
        return make_shards(job.data.table, job.encoder, job.options.shard_tokens or math.inf)

    def map(
        self,
        job: Workload,
        task: Callable[[Any, Any], T],
        shards: Sequence[Any],
        keep: bool = False,
    ) -> Iterator[list[T]]:
        try:
            for shard in shards:
                yield [task(self.replica, shard)]
        finally:
            self.replica.forget_preamble()  # the caller may change the model next

    def aggregate(self, run: StoredRun, detector: Detector | None) -> Aggregated:
        return aggregate(run, detector)

    def collect(self, job: Job, warn: Callable[[str], None]) -> Rows:
        """All of a job's rows, with no database."""
        sharded = self.shard(job)
        parts = [Rows(skipped=sharded.skipped)]
        for finished in graded_shards(job, self, sharded.shards, warn):
            parts += [shard.rows for shard in finished]
        return Rows.concat(parts)

    def generate(self, job: Job, watcher: Watcher | None = None) -> StoredRun:
        """The job's one text."""
        from reslens.tasks.replica.rows import RowStream

        info, sharded = replace(job.info, status="complete"), self.shard(job)
        if not sharded.shards:
            raise InputError(f"cannot generate: {sharded.skipped['reason'][0]}")
        (shard,) = sharded.shards

        stream = None
        if watcher:
            watcher.begin(job, self.replica.end_tokens)
            stream = RowStream(
                shard.examples()[0],
                self.replica.text,
                lambda rows: watcher.show(rows.tokens),
            )
        try:
            rows = self.replica.score(shard, job.method, job.passes, stream).rows
        finally:
            self.replica.forget_preamble()
        if len(rows.skipped):
            raise ReslensError(f"cannot generate: {rows.skipped['reason'][0]}")
        return StoredRun(info, rows)
