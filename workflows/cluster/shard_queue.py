"""Which shard goes next, and what becomes of one whose replica dies. It knows nothing of Ray."""

import random
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from reslens.core.errors import ReslensError
from reslens.storage.records import Rows, ShardRows
from reslens.tasks.prompts.sharding import KILLS_REPLICA, Shard

_STRIKES = 2  # one death may be chance: a reclaimed node, say
_MOST_ISOLATED_IN_A_ROW = 4


@dataclass(eq=False)
class Work:
    shard: Any  # only a Shard can be split, and its examples skipped
    copies: int = 0  # replicas that hold it now
    strikes: int = 0  # replicas that died on it
    closed: bool = False


class ShardQueue:
    """Every example comes out of `finish` or `leftovers` exactly once."""

    def __init__(self, shards: Iterable[Any]) -> None:
        self._waiting = deque(Work(shard) for shard in shards)
        self._in_flight: list[Work] = []
        # Listed as skipped only once another example has shown that replicas can work at all.
        self._isolated: list[ShardRows] = []

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def open(self) -> int:
        return len(self._waiting) + len(self._in_flight)

    def take(self) -> Work | None:
        """The next shard or, at the end, a second copy of one that may be with a slow replica."""
        if self._waiting:
            work = self._waiting.popleft()
            self._in_flight.append(work)
        else:
            repeatable = [work for work in self._in_flight if work.copies == 1 and not work.strikes]
            if not repeatable:
                return None
            work = repeatable[0]
        work.copies += 1
        return work

    def finish(self, work: Work, result: Any) -> list[Any]:
        """What to store: nothing, if another copy came first."""
        work.copies -= 1
        if work.closed:
            return []
        self._close(work)
        return [result, *self.leftovers()]

    def leftovers(self) -> list[ShardRows]:
        isolated, self._isolated = self._isolated, []
        return isolated

    def lose(self, work: Work, cause: str | None) -> None:
        """Its replica is gone. `cause` is given if the replica was working on it."""
        work.copies -= 1
        if cause is not None:
            work.strikes += 1
        if work.closed or work.copies:
            return
        if work.strikes < _STRIKES:
            self._in_flight.remove(work)
            self._waiting.appendleft(work)
            return
        if not isinstance(work.shard, Shard):
            raise ReslensError(f"one piece of the work keeps killing its replica: {cause}")
        self._close(work)
        if len(work.shard) > 1:
            # One by one, only the culprit costs a reload. Shuffled, since culprits sort together.
            rows = random.Random(0).sample(range(len(work.shard)), len(work.shard))
            self._waiting.extendleft(Work(work.shard.take([row])) for row in rows)
            return
        skipped = work.shard.skip(f"{KILLS_REPLICA}: {cause}")
        self._isolated.append(ShardRows(Rows(skipped=skipped)))
        if len(self._isolated) >= _MOST_ISOLATED_IN_A_ROW:
            raise ReslensError(f"replicas die whatever they are given: {cause}")

    def _close(self, work: Work) -> None:
        work.closed = True
        self._in_flight.remove(work)
