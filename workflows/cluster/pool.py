"""The elastic pool of replica actors, driven by one loop in the driver."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import exceptions

from reslens.core.errors import ReslensError, first_line
from reslens.storage.records import ShardRows
from reslens.tasks.prompts.sharding import Shard
from reslens.workflows.cluster.placement import Placement
from reslens.workflows.cluster.shard_queue import ShardQueue, Work

_log = logging.getLogger(__name__)
_LOST = (exceptions.RayActorError, exceptions.OutOfMemoryError, exceptions.ObjectLostError)
_MOST_DEATHS_WHILE_LOADING = 3
_NOTICE_SECONDS = 30


@dataclass(eq=False)
class _Slot:
    actor: Any
    # The actor answers in order: "placed", "loaded", then a result for each piece of work.
    calls: deque[tuple[Any, Work | str]] = field(default_factory=deque)
    placed: bool = False
    ready: bool = False


class Pool:
    """Actors have the methods `placed`, `load` and `score`. The first one starts at once."""

    def __init__(self, spawn: Callable[[], Any], placement: Placement, wait: float) -> None:
        self._spawn, self._placement, self._wait = spawn, placement, wait
        self._slots: list[_Slot] = []
        self._deaths_while_loading = 0
        self._enough_at = self._noticed_at = time.monotonic()
        self._warned: set[str] = set()

    def __enter__(self) -> "Pool":
        self._add()
        return self

    def __exit__(self, *_: object) -> None:
        for slot in list(self._slots):
            self._release(slot)

    @property
    def ready(self) -> int:
        return sum(slot.ready for slot in self._slots)

    def score(self, shards: Iterable[Shard], task: Any = None) -> Iterator[list[ShardRows]]:
        """Yields what is finished, at least once a second. Each example comes exactly once."""
        queue = ShardQueue(shards)
        self._enough_at = time.monotonic()
        finished: list[ShardRows] = []
        while queue.open:
            self._resize(queue)
            self._dispatch(queue, task)
            yield finished
            self._check_deadline(queue)
            oldest = {slot.calls[0][0]: slot for slot in self._slots if slot.calls}
            answered, _ = ray.wait(list(oldest), timeout=1)
            finished = [rows for call in answered for rows in self._receive(oldest[call], queue)]
        self.__exit__()
        yield finished + queue.leftovers()

    def _add(self) -> None:
        actor = self._spawn()
        calls = [(actor.placed.remote(), "placed"), (actor.load.remote(), "loaded")]
        self._slots.append(_Slot(actor, deque(calls)))

    def _release(self, slot: _Slot) -> None:
        """An idle actor would keep its node alive, and a pending one would start another."""
        self._slots.remove(slot)
        ray.kill(slot.actor)

    def _resize(self, queue: ShardQueue) -> None:
        if queue.waiting:
            for _ in range(min(self._placement.most, queue.open) - len(self._slots)):
                self._add()
        elif self.ready:
            for slot in [slot for slot in self._slots if not slot.placed]:
                self._release(slot)

    def _dispatch(self, queue: ShardQueue, task: Any) -> None:
        for slot in [slot for slot in self._slots if slot.ready]:
            if slot.calls and all(isinstance(w, Work) and w.closed for _, w in slot.calls):
                self._release(slot)  # others have overtaken it
                continue
            # A second shard hides the round trip, unless another replica could start it sooner.
            while len(slot.calls) < (2 if queue.waiting > len(self._slots) else 1):
                if (work := queue.take()) is None:
                    self._release(slot)
                    break
                slot.calls.append((slot.actor.score.remote(work.shard, task), work))

    def _receive(self, slot: _Slot, queue: ShardQueue) -> list[ShardRows]:
        call, what = slot.calls[0]
        try:
            answer = ray.get(call)
        except exceptions.RayTaskError as error:  # our own exception: a retry would only repeat it
            if isinstance(error.cause, ReslensError):
                raise error.cause from None
            raise
        except _LOST as error:
            self._bury(slot, queue, error)
            return []
        slot.calls.popleft()
        if isinstance(what, Work):
            return queue.finish(what, answer)
        slot.placed = True
        if what == "loaded":
            slot.ready, self._deaths_while_loading = True, 0
            if answer and answer not in self._warned:
                self._warned.add(answer)
                _log.warning("%s", answer)
        return []

    def _bury(self, slot: _Slot, queue: ShardQueue, error: Exception) -> None:
        self._release(slot)
        if getattr(error, "actor_init_failed", False):
            cause = str(error).strip().splitlines()[-1]
            raise ReslensError(f"a replica cannot start; is reslens on every node? {cause}")
        out_of_memory = isinstance(error, exceptions.OutOfMemoryError)
        cause = "its node ran out of memory" if out_of_memory else "its process or node died"
        _log.debug("%s", first_line(error), exc_info=error)
        if not slot.ready:
            self._deaths_while_loading += 1
            hopeless = out_of_memory or self._deaths_while_loading >= _MOST_DEATHS_WHILE_LOADING
            if hopeless and not self.ready:
                raise ReslensError(f"a replica cannot load the model: {cause}")
        _log.warning("lost a replica, as %s; its work goes to another", cause)
        for at, (_, work) in enumerate(slot.calls):
            if isinstance(work, Work):
                queue.lose(work, cause if at == 0 else None)

    def _check_deadline(self, queue: ShardQueue) -> None:
        """Ray cannot tell "never" from "not yet", so a request gets a time limit."""
        now, placed = time.monotonic(), sum(slot.placed for slot in self._slots)
        needed = min(self._placement.least, queue.open) if queue.waiting else 1
        if placed >= needed:
            self._enough_at = self._noticed_at = now
            return
        state = f"room for {placed} of {needed} replicas, each with {self._placement.describe()}"
        if now - self._enough_at > self._wait:
            raise ReslensError(
                f"after {self._wait:g} s Ray has found {state}; see `ray status`, "
                "then ask for less or raise --wait"
            )
        if now - self._noticed_at > _NOTICE_SECONDS:
            self._noticed_at = now
            _log.warning("waiting up to %g s: Ray has %s", self._wait, state)
