"""A replica without a model, whose workers import next to nothing."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from reslens.core.errors import InputError, ReslensError
from reslens.storage.records import EXAMPLES, PREDICTIONS, Rows, ShardRows, table_of
from reslens.tasks.prompts.sharding import Shard
from reslens.workflows.cluster.replica_actor import BrokenDevice, Place

FOREVER = 10_000


def shards_of(count, size):
    ids = (range(start, min(count, start + size)) for start in range(0, count, size))
    return [Shard(table_of(EXAMPLES, [{"example_id": n} for n in own]), ()) for own in ids]


def scored(shard):
    rows = [{"example_id": n, "prompt_tokens": os.getpid()} for n in shard.example_ids]
    return ShardRows(Rows(table_of(PREDICTIONS, rows)))


@dataclass
class StandIn:
    loading: float = 0
    scoring: float = 0
    dies_on: tuple[int, ...] = ()
    fails: str | None = None
    card: str = "0"
    loads_after: Path | None = None  # this file exists
    stalls_after: int = 10**9  # so many shards

    def placed(self):
        if self.fails == "arrive":
            os._exit(1)
        return Place("host", self.card)

    def load(self):
        time.sleep(self.loading)
        while self.loads_after and not self.loads_after.exists():
            time.sleep(0.05)
        if self.fails == "load":
            raise ReslensError("no such weights")
        if self.fails == "refuse":
            raise InputError("it is an encoder")
        if self.fails == "die":
            os._exit(1)

    def begin(self, task):
        self._task = task

    def score(self, shard):
        time.sleep(self.scoring if self.stalls_after else FOREVER)
        self.stalls_after -= 1
        if self.fails == "bug":
            raise ZeroDivisionError
        if not shard:  # while a test waits for all to load
            return None
        if self.fails == "device":
            return BrokenDevice("CUDA error: uncorrectable ECC error encountered")
        if set(shard.example_ids) & set(self.dies_on):
            os._exit(1)
        return self._task(shard)
