"""A cluster's hosts as they are now: which run, which have gone quiet or away, and the head."""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.core.generated.common_pb2 import NodeDeathInfo  # type: ignore[attr-defined]

from reslens.core.errors import ReslensError
from reslens.workflows.cluster.hardware import HEAD_RESOURCE, Node, node_of

_log = logging.getLogger(__name__)
_HEAD_SECONDS = 35  # after 60 without its head, Ray may end this process
_KNOCK_SECONDS, _UNANSWERED_KNOCKS = 3, 3


@dataclass(frozen=True)
class Host:
    id: str  # Ray's, which is new each time that Ray starts there
    name: str
    address: str
    port: int
    node: Node
    is_head: bool = False


class Hosts:
    """Keeps itself up to date inside a `with` block. Outside one it knows of no host.

    Ray takes a minute to give up on a host whose link is cut, so it knocks at those in `used`.
    """

    def __init__(self) -> None:
        self.running: Mapping[str, Host] = {}  # by id, as are the others
        self.gone: dict[str, Host] = {}
        self.used: set[str] = set()  # those that the user hears of
        self._unanswered: Counter[str] = Counter()
        self._head = "the cluster's head"
        self._asked_head_at: float | None = None  # while it has not answered
        self._closing = threading.Event()

    def __enter__(self) -> "Hosts":
        self._ask_head()
        for step in (self._ask_head, self._knock):  # apart, since a dead head blocks the first
            threading.Thread(target=self._repeat, args=(step,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()

    def is_away(self, host_id: str) -> bool:
        return host_id in self.gone or self._unanswered[host_id] >= _UNANSWERED_KNOCKS

    def name(self, host_id: str) -> str | None:
        host = self.running.get(host_id) or self.gone.get(host_id)
        return host.name if host else None

    def missing(self) -> list[str]:
        """The names of those that were in use, are away, and have not been started again."""
        back = {host.name for host in self.running.values() if not self.is_away(host.id)}
        away = {self.name(host_id) for host_id in self.used if self.is_away(host_id)}
        return sorted(name for name in away - back if name)

    def check_head(self) -> None:
        asked_at = self._asked_head_at
        if asked_at and time.monotonic() > asked_at + _HEAD_SECONDS:
            raise ReslensError(
                f"{self._head} is gone: it has not answered for {_HEAD_SECONDS} s. What was "
                "finished is stored. Start Ray again on every host, and the same command goes on "
                "from there."
            )

    def wait_for_head(self) -> None:
        """Before a call to Ray that a dead head would block for good."""
        while self.running and not head_answers():
            self.check_head()

    def _repeat(self, step: Callable[[], None]) -> None:
        while not self._closing.wait(1):
            step()

    def _ask_head(self) -> None:
        self._asked_head_at = self._asked_head_at or time.monotonic()
        with suppress(ray.exceptions.RayError):  # which counts as no answer
            self._update(ray.nodes())
            self._asked_head_at = None

    def _update(self, entries: list[dict[str, Any]]) -> None:
        running = {entry["NodeID"]: _host(entry) for entry in entries if entry["Alive"]}
        reasons = {entry["NodeID"]: entry["DeathReason"] for entry in entries}
        for host in self.running.values():
            if host.is_head:
                self._head = f"the cluster's head, {host.name},"
            if host.id not in running:
                self.gone[host.id] = host
                self._tell_of_departure(host, reasons.get(host.id))
        self.running = running

    def _tell_of_departure(self, host: Host, reason: int | None) -> None:
        if host.id not in self.used or reason == NodeDeathInfo.AUTOSCALER_DRAIN_IDLE:
            return
        if reason in (NodeDeathInfo.EXPECTED_TERMINATION, NodeDeathInfo.AUTOSCALER_DRAIN_PREEMPTED):
            _log.warning("host %s has left the cluster", host.name)
        else:
            _log.warning("lost host %s; start Ray there again, and this run will use it", host.name)

    def _knock(self) -> None:
        hosts = [host for host in self.running.values() if host.id in self.used]
        for host, answers in zip(hosts, asyncio.run(_which_answer(hosts)), strict=True):
            was_away = self.is_away(host.id)
            self._unanswered[host.id] = 0 if answers else self._unanswered[host.id] + 1
            if self.is_away(host.id) == was_away or self._closing.is_set():
                continue
            if was_away:
                _log.warning("host %s answers again", host.name)
            elif host.is_head:
                _log.warning("%s does not answer", self._head)
            else:
                advice = "if Ray has ended there, start it again, and this run will use it"
                _log.warning("host %s does not answer; %s", host.name, advice)


def head_answers() -> bool:
    answered = threading.Event()

    def ask() -> None:
        with suppress(ray.exceptions.RayError):
            ray.nodes()
            answered.set()

    threading.Thread(target=ask, daemon=True).start()
    return answered.wait(_KNOCK_SECONDS)


def _host(entry: dict[str, Any]) -> Host:
    return Host(
        id=entry["NodeID"],
        name=entry["NodeManagerHostname"],
        address=entry["NodeManagerAddress"],
        port=entry["NodeManagerPort"],
        node=node_of(entry["Resources"]),
        is_head=HEAD_RESOURCE in entry["Resources"],
    )


async def _which_answer(hosts: list[Host]) -> list[bool]:
    """A host's system takes the connection, however busy its cores are."""

    async def answers(host: Host) -> bool:
        try:
            async with asyncio.timeout(_KNOCK_SECONDS):
                _, writer = await asyncio.open_connection(host.address, host.port)
        except OSError:
            return False
        writer.close()
        return True

    return await asyncio.gather(*map(answers, hosts))
