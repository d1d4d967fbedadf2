"""The elastic pool of replica actors, driven by one loop in the driver."""

import itertools
import logging
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import ray
from ray import exceptions

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.workflows.cluster.hosts import Host, Hosts
from reslens.workflows.cluster.placement import Placement
from reslens.workflows.cluster.replica_actor import BrokenDevice, Place
from reslens.workflows.cluster.shard_queue import ShardQueue, Work

_log = logging.getLogger(__name__)
_LOST = (
    exceptions.RayActorError,
    exceptions.ActorUnschedulableError,
    exceptions.OutOfMemoryError,
    exceptions.ObjectLostError,
)
_MOST_TRIES_TO_LOAD = 3
_NOTICE_SECONDS = 30


@dataclass(frozen=True)
class _ActorCall:
    result: Any  # Ray's reference to it
    purpose: Work | Literal["place", "load", "begin"]


@dataclass(eq=False)
class _Slot:
    """One replica, from the request for it until its release."""

    actor: Any
    seat: int
    small_host: Host | None  # the one that it was sized for, if it is smaller than the others
    calls: deque[_ActorCall] = field(default_factory=deque)  # which the actor answers in order
    place: Place | None = None
    ready: bool = False
    task: Any = None  # the last that it was sent

    @property
    def work(self) -> list[Work]:
        return [call.purpose for call in self.calls if isinstance(call.purpose, Work)]


class Pool:
    """`spawn(seat, small_host)` gives an actor like `ReplicaActor`. The first starts at once."""

    def __init__(
        self,
        spawn: Callable[[int, Host | None], Any],
        placement: Placement,
        wait: float,
        hosts: Hosts | None = None,
    ) -> None:
        self._spawn, self._placement, self._wait = spawn, placement, wait
        self._hosts = hosts or Hosts()
        self._slots: list[_Slot] = []
        # Those that cannot work, and why. They stay, or Ray would put the next in their place.
        self._failed: dict[_Slot, str] = {}
        self._deaths_while_loading = 0
        self._enough_at = time.monotonic()  # when it last had enough replicas
        self._noticed_at = self._enough_at  # when it last said that it waits

    def __enter__(self) -> "Pool":
        self._add()
        return self

    def __exit__(self, *_: object) -> None:
        self._slots += self._failed
        self._failed.clear()
        self._hosts.used.clear()
        for slot in list(self._slots):
            self._release(slot)

    @property
    def ready(self) -> int:
        return sum(slot.ready for slot in self._present())

    @property
    def hosts_at_work(self) -> int:
        return len({slot.place.host for slot in self._present() if slot.ready and slot.place})

    def map(self, task: Any, shards: Iterable[Any], keep: bool = False) -> Iterator[list[Any]]:
        """Yields what is finished, at least once a second. Each example comes exactly once.

        With `keep`, idle replicas stay for another call.
        """
        queue, task = ShardQueue(shards), ray.put(task)
        self._enough_at = time.monotonic()
        finished: list[Any] = []
        while queue.open:
            self._resize(queue, keep)
            self._dispatch(queue, task, keep)
            yield finished
            self._hosts.check_head()
            self._check_deadline(queue)
            finished = []
            for slot in self._wait_for_answers():
                finished += self._receive(slot, queue)
        if not keep:
            self.__exit__()
        yield finished + queue.leftovers()

    def _present(self) -> list[_Slot]:
        """Those that have a place, on a host that answers."""
        return [s for s in self._slots if s.place and not self._hosts.is_away(s.place.host)]

    def _most(self) -> int:
        placement, hosts = self._placement, self._hosts.running.values()
        if not placement.grows:
            return placement.most
        return max(placement.most, sum(placement.replicas_on(host.node) for host in hosts))

    def _unused_small_host(self) -> Host | None:
        placement = self._placement
        used = [slot.small_host for slot in (*self._slots, *self._failed)]
        for host in self._hosts.running.values():
            is_small = host.node.cpus < placement.cpus and placement.replicas_on(host.node)
            if placement.grows and is_small and host not in used:
                return host
        return None

    def _wait_for_answers(self) -> list[_Slot]:
        """Those whose oldest call is answered, after at most a second."""
        slots = {slot.calls[0].result: slot for slot in self._slots if slot.calls}
        ray.wait(list(slots), timeout=1)
        answered, _ = ray.wait(list(slots), num_returns=len(slots), timeout=0)
        return [slots[result] for result in answered]

    def _add(self) -> None:
        taken = {slot.seat for slot in (*self._slots, *self._failed)}
        seat = next(seat for seat in itertools.count() if seat not in taken)
        small_host = self._unused_small_host()
        actor = self._spawn(seat, small_host)
        calls = [
            _ActorCall(actor.placed.remote(), "place"),
            _ActorCall(actor.load.remote(), "load"),
        ]
        self._slots.append(_Slot(actor, seat, small_host, deque(calls)))

    def _release(self, slot: _Slot) -> None:
        """An idle actor would keep its node alive, and a pending one would start another."""
        self._slots.remove(slot)
        ray.kill(slot.actor)

    def _resize(self, queue: ShardQueue, keep: bool) -> None:
        for slot in [s for s in self._failed if s.place and s.place.host in self._hosts.gone]:
            del self._failed[slot]  # the host may come back mended
        room = self._most() - len(self._failed)
        if room <= 0 and not self._slots:
            raise ReslensError(list(self._failed.values())[-1])
        if queue.waiting:
            for _ in range(min(room, queue.open) - len(self._slots)):
                self._add()
        elif self.ready and not keep:
            for slot in [slot for slot in self._slots if not slot.place]:
                self._release(slot)

    def _dispatch(self, queue: ShardQueue, task: Any, keep: bool) -> None:
        for slot in [slot for slot in self._present() if slot.ready]:
            is_overtaken = any(work.closed for work in slot.work)  # another replica finished it
            if not is_overtaken:
                self._feed(slot, queue, task)
            if not keep and not queue.waiting and all(work.closed for work in slot.work):
                self._release(slot)

    def _feed(self, slot: _Slot, queue: ShardQueue, task: Any) -> None:
        # The next shard waits at the replica, unless another replica could start it sooner.
        depth = 2 if queue.waiting > len(self._slots) else 1
        for _ in range(depth - len(slot.work)):
            work = queue.take()
            if work is None:
                return
            if slot.task is not task:
                slot.task = task
                slot.calls.append(_ActorCall(slot.actor.begin.remote(task), "begin"))
            slot.calls.append(_ActorCall(slot.actor.score.remote(work.shard), work))

    def _receive(self, slot: _Slot, queue: ShardQueue) -> list[Any]:
        call = slot.calls[0]
        try:
            answer = ray.get(call.result)
        except exceptions.RayTaskError as error:  # our own exception: a retry would only repeat it
            if not isinstance(error.cause, ReslensError):
                raise
            if call.purpose != "load" or isinstance(error.cause, InputError):
                raise error.cause from None
            self._give_up(slot, str(error.cause))  # the fault may be its card's, or its node's
            return []
        except _LOST as error:
            self._handle_death(slot, queue, error)
            return []
        if isinstance(answer, BrokenDevice):
            self._handle_broken_device(slot, queue, answer.cause)
            return []
        slot.calls.popleft()
        if isinstance(call.purpose, Work):
            return queue.finish(call.purpose, answer)
        if call.purpose == "place":
            slot.place = answer
            self._hosts.used.add(answer.host)
        elif call.purpose == "load":
            slot.ready = True
            self._deaths_while_loading = 0
        return []

    def _give_up(self, slot: _Slot, cause: str) -> None:
        self._slots.remove(slot)
        self._failed[slot] = cause
        enough = min(self._most(), _MOST_TRIES_TO_LOAD)
        if len(self._failed) >= enough and not any(slot.place for slot in self._slots):
            raise ReslensError(cause)
        _log.warning("going on without one replica: %s", cause)

    def _handle_death(self, slot: _Slot, queue: ShardQueue, error: Exception) -> None:
        _log.debug("%s", first_line(error), exc_info=error)
        if getattr(error, "actor_init_failed", False):
            self._give_up(slot, self._why_it_cannot_start(error))
            return
        out_of_memory = isinstance(error, exceptions.OutOfMemoryError)
        cause = "its node ran out of memory" if out_of_memory else "its process or node died"
        if not slot.ready and not out_of_memory and self._may_be_its_hosts_loss(slot):
            self._release(slot)
            return
        if not slot.ready:
            self._deaths_while_loading += 1
            if out_of_memory or self._deaths_while_loading >= _MOST_TRIES_TO_LOAD:
                self._give_up(slot, f"a replica cannot load the model: {cause}")
                return
        self._release(slot)
        _log.warning("lost a replica%s, as %s; its work goes to another", self._where(slot), cause)
        was_preempted = getattr(error, "preempted", False)
        _hand_back(slot, queue, None if was_preempted else cause)

    def _may_be_its_hosts_loss(self, slot: _Slot) -> bool:
        """Until Ray gives up on a host, it goes on putting new replicas there."""
        return self._hosts.is_away(slot.place.host) if slot.place else bool(self._hosts.running)

    def _handle_broken_device(self, slot: _Slot, queue: ShardQueue, failure: str) -> None:
        """The fault may be the card's or the shard's, so the shard is tried on another card.

        Where there is none, it is tried in a new process, as after a death.
        """
        cause = f"its GPU failed{self._where(slot)}: {failure}"
        is_known_card = any(other.place == slot.place for other in self._failed)
        if any(other.place != slot.place for other in self._present()):
            self._give_up(slot, cause)
        else:
            self._release(slot)
            _log.warning("lost a replica, as %s; its work goes to another", cause)
        _hand_back(slot, queue, None if is_known_card else cause)

    def _where(self, slot: _Slot) -> str:
        name = slot.place and self._hosts.name(slot.place.host)
        return f" on {name}" if name else ""

    def _why_it_cannot_start(self, error: Exception) -> str:
        """Only Ray's message says where it was."""
        names = {host.address: host.name for host in self._hosts.running.values()}
        address = re.search(r"\bip=([^,)]+)", str(error))
        host = names.get(address[1], address[1]) if address else "a host"
        cause = str(error).strip().splitlines()[-1]
        return f"{host} has no reslens, or other code than this command: {cause}"

    def _check_deadline(self, queue: ShardQueue) -> None:
        """Ray cannot tell "never" from "not yet", so a request gets a time limit."""
        now = time.monotonic()
        placed = len(self._present())
        needed = 1
        if queue.waiting:
            needed = max(1, min(self._placement.least - len(self._failed), queue.open))
        if placed >= needed:
            self._enough_at = self._noticed_at = now
            return
        state = f"room for {placed} of {needed} replicas, each with {self._placement.describe()}"
        advice = "see `ray status`, then ask for less or raise --wait"
        if missing := self._hosts.missing():
            state += f", since it lost {', '.join(missing)}"
            advice = "start Ray there again, and the same command goes on"
        if now - self._enough_at > self._wait:
            raise ReslensError(f"after {self._wait:g} s Ray has found {state}; {advice}")
        if now - self._noticed_at > _NOTICE_SECONDS:
            self._noticed_at = now
            _log.warning("waiting up to %g s: Ray has %s", self._wait, state)


def _hand_back(slot: _Slot, queue: ShardQueue, cause: str | None) -> None:
    """With a `cause`, the shard that the replica was working on may be to blame."""
    for position, work in enumerate(slot.work):
        queue.lose(work, cause if position == 0 else None)
