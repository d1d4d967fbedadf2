"""A replica without a model, whose workers import next to nothing."""

import os
import time

from reslens.core.errors import InputError, ReslensError
from reslens.storage.records import EXAMPLES, PREDICTIONS, Rows, ShardRows, table_of
from reslens.tasks.prompts.sharding import Shard


def shards_of(count, size):
    ids = (range(start, min(count, start + size)) for start in range(0, count, size))
    return [Shard(table_of(EXAMPLES, [{"example_id": n} for n in own]), ()) for own in ids]


def scored(shard):
    rows = [{"example_id": n, "prompt_tokens": os.getpid()} for n in shard.example_ids]
    return ShardRows(Rows(table_of(PREDICTIONS, rows)))


class StandIn:
    def __init__(self, loading=0, scoring=0, dies_on=(), fails=None):
        self._loading, self._scoring, self._dies_on, self._fails = loading, scoring, dies_on, fails

    def placed(self):
        pass

    def load(self):
        time.sleep(self._loading)
        if self._fails == "load":
            raise ReslensError("no such weights")
        if self._fails == "refuse":
            raise InputError("it is an encoder")
        if self._fails == "die":
            os._exit(1)

    def begin(self, task):
        self._task = task

    def score(self, shard):
        time.sleep(self._scoring)
        if self._fails == "bug":
            raise ZeroDivisionError
        if set(shard.example_ids) & set(self._dies_on):
            os._exit(1)
        return self._task(shard)
