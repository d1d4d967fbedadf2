"""How large a replica is and how many there can be, from the model's size alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from reslens.core.options import Resources
from reslens.tasks.forward.sizes import DEFAULT_WORK_MEMORY
from reslens.workflows.cluster.hardware import GIGABYTE, Card, Hardware, Node, usable_gpu_memory

_PROCESS_MEMORY = int(0.6 * GIGABYTE)  # Python with torch and transformers, or a CUDA context
_GPU_WORK_MEMORY = GIGABYTE  # the least; a replica takes more where there is room
_UNEVEN = 1.1  # blocks do not divide evenly over several GPUs
_THREADS = 4  # for each replica, where the cores allow more than one
_MOST_ON_A_CARD = 4


@dataclass(frozen=True)
class Seat:
    """Where on this machine a replica goes. Ray would count a card that others fill as free."""

    cards: tuple[str, ...]
    share: float  # of a card's total memory


@dataclass(frozen=True)
class Placement:
    memory: int  # for each replica
    cpus: float
    gpus: float
    least: int
    most: int
    accelerator: str = ""  # set where the cluster has several, to get the one that was sized for
    reserve_memory: bool = False
    seats: tuple[Seat, ...] = ()  # in the order in which they are taken
    problem: str | None = None  # why this cannot run

    def actor_options(self) -> dict[str, Any]:
        # With seats, a token share only gets the replica a worker that has not touched CUDA.
        options: dict[str, Any] = {"num_cpus": self.cpus, "num_gpus": self.gpus}
        if self.seats:
            options |= {"num_cpus": 0, "num_gpus": 0.001}
        elif self.gpus:
            options["scheduling_strategy"] = "SPREAD"
        if self.accelerator:
            options["accelerator_type"] = self.accelerator
        if self.reserve_memory:
            options["memory"] = self.memory
        return options

    def describe(self) -> str:
        if not self.gpus:
            return f"{self.cpus:g} CPU{'s' * (self.cpus != 1)} and {gigabytes(self.memory)}"
        kind = f" {self.accelerator}" if self.accelerator else ""
        count = f"{self.gpus:.2g} of one" if self.gpus < 1 else f"{self.gpus:g}"
        return f"{count}{kind} GPU{'s' * (self.gpus > 1)} and {gigabytes(self.memory)} there"


def gigabytes(size: float) -> str:
    return f"{size / GIGABYTE:.1f} GB"


def uses_gpus(hardware: Hardware, asked: Resources) -> bool:
    if asked.device:
        return asked.device == "cuda"
    return bool(asked.gpus_per_replica or asked.gpu_memory or any(n.gpus for n in hardware.kinds))


def place(weights: int, hardware: Hardware, asked: Resources, shards: int) -> Placement:
    """`weights` is in bytes. `shards`, an estimate, keeps a small job's replicas few and large."""
    overhead = _PROCESS_MEMORY + (asked.work_bytes or _GPU_WORK_MEMORY)
    if not uses_gpus(hardware, asked):
        placement, capacity = _on_cpus(weights, hardware, asked, shards)
    elif hardware.cards:
        placement, capacity = _on_cards(weights, overhead, hardware, asked)
    else:
        placement, capacity = _on_gpu_nodes(weights, overhead, hardware, asked, shards)
    least, most = asked.worker_range()
    if hardware.local and least > capacity and not placement.problem:
        problem = (
            f"--workers asks for {least} replicas, each with {placement.describe()}, "
            f"but this machine has room for {capacity}"
        )
        placement = replace(placement, problem=problem)
    # A cluster may grow past what is known of it, so there an explicit maximum stands.
    most = min(most, capacity) if most and hardware.local else most or capacity
    return replace(placement, least=least, most=max(least, most))


def _capacity(hardware: Hardware, per_node: Callable[[Node], int]) -> int:
    return max(
        sum(per_node(node) * count for node, count in nodes.items())
        for nodes in (hardware.running, hardware.startable)
    )


def _on_cpus(
    weights: int, hardware: Hardware, asked: Resources, shards: int
) -> tuple[Placement, int]:
    memory = weights + _PROCESS_MEMORY + (asked.work_bytes or DEFAULT_WORK_MEMORY)

    def fit(node: Node, cpus: int) -> int:
        return min(node.cpus // cpus, node.memory // memory if node.memory else node.cpus)

    least, most = asked.worker_range()
    nodes = [node for node in hardware.kinds if fit(node, 1)]
    if not nodes:
        room = max((node.memory for node in hardware.kinds if node.cpus), default=0)
        problem = (
            f"a replica needs {gigabytes(memory)} of memory, and {gigabytes(room)} is free; "
            "use --dtype bfloat16, a smaller model or GPUs"
        )
        return Placement(memory, 1, 0, 1, 1, problem=problem if room else None), 0

    # The most threads with which the wanted number of replicas still fits.
    by_default = _capacity(hardware, lambda node: fit(node, max(1, min(node.cpus, _THREADS))))
    wanted = min(
        max(least, min(most or by_default, shards)), _capacity(hardware, lambda n: fit(n, 1))
    )
    cpus = next(
        cpus
        for cpus in range(min(node.cpus for node in nodes), 0, -1)
        if _capacity(hardware, lambda node: fit(node, cpus)) >= wanted  # noqa: B023
    )
    reserve = not hardware.local and all(node.memory for node in nodes)
    placement = Placement(memory, cpus, 0, 1, 1, reserve_memory=reserve)
    return placement, _capacity(hardware, lambda node: fit(node, cpus))


def _on_cards(
    weights: int, overhead: int, hardware: Hardware, asked: Resources
) -> tuple[Placement, int]:
    """Each card that has room gets a replica before any gets a second."""

    def room(card: Card) -> float:
        if asked.gpu_memory:
            return usable_gpu_memory(asked.gpu_memory)
        return card.free if card.total else math.inf

    def holds(card: Card) -> int:
        if share := asked.gpus_per_replica:
            return int(1 / share) if room(card) >= weights else 0
        if math.isinf(room(card)):
            return 1
        return min(_MOST_ON_A_CARD, int(room(card) // (weights + overhead)))

    cards = sorted(hardware.cards, key=room, reverse=True)
    turns = range(max(map(holds, cards)))
    groups = [[card] for turn in turns for card in cards if holds(card) > turn]
    if not groups:  # several cards for each replica
        group: list[Card] = []
        for card in (card for card in cards if room(card) > overhead):
            group.append(card)
            fits = sum(room(own) - overhead for own in group) >= weights * _UNEVEN
            if len(group) == asked.gpus_per_replica if asked.gpus_per_replica else fits:
                groups.append(group)
                group = []
    if not groups:
        free = ", ".join(gigabytes(room(card)) for card in cards)
        wanted = f" on {asked.gpus_per_replica:g} GPUs" if asked.gpus_per_replica else ""
        problem = (
            f"a replica needs {gigabytes(weights + overhead)}{wanted}, and the GPUs here have "
            f"{free} free; end what else uses them, or use a narrower --dtype or --device cpu"
        )
        return Placement(weights + overhead, 1, 1, 1, 1, problem=problem), 0

    least, most = asked.worker_range()
    # Replicas beyond the first on each card are there to hide each other's work on the host.
    cores = max(least, hardware.kinds[0].cpus, len({group[0] for group in groups}))
    groups = groups[: min(most or cores, len(groups))]

    def seat(group: list[Card]) -> Seat:
        free = group[0].free / group[0].total if len(group) == 1 and group[0].total else 1
        return Seat(tuple(card.name for card in group), free / groups.count(group))

    gpus = len(groups[0]) / groups.count(groups[0])
    memory, seats = weights + overhead * len(groups[0]), tuple(map(seat, groups))
    return Placement(memory, 1, gpus, 1, 1, seats=seats), len(seats)


def _on_gpu_nodes(
    weights: int, overhead: int, hardware: Hardware, asked: Resources, shards: int
) -> tuple[Placement, int]:
    def size(node: Node) -> int:
        return usable_gpu_memory(asked.gpu_memory) if asked.gpu_memory else node.gpu_memory

    def needed(node: Node) -> float:
        if asked.gpus_per_replica or not size(node):
            return asked.gpus_per_replica or 1
        share = (weights + overhead) / size(node)
        if share <= 1:
            return next(step for step in (0.25, 0.5, 1) if share <= step)
        return math.ceil(weights * _UNEVEN / max(size(node) - overhead, 1))

    def placed(node: Node, **more: Any) -> Placement:
        gpus = needed(node)
        return Placement(weights + overhead * math.ceil(gpus), min(gpus, 1), gpus, 1, 1, **more)

    kinds = [node for node in hardware.kinds if node.gpus]
    if not kinds:  # on a cluster, such nodes may yet join
        problem = "GPUs were asked for, and this machine has none" if hardware.local else None
        return placed(Node(0), problem=problem), 0
    fitting = [node for node in kinds if needed(node) <= node.gpus]
    if not fitting:
        largest = max(kinds, key=lambda node: node.gpus * (size(node) or 1))
        problem = (
            f"a replica needs {placed(largest).describe()}, all on one node, and the largest has "
            f"{largest.gpus}; use a narrower --dtype, or set --gpu-memory or --gpus-per-replica"
        )
        return placed(largest, problem=problem), 0

    # Nodes that run already cost nothing more; after them, the smallest that will do.
    chosen = min(fitting, key=lambda n: (n not in hardware.running, n.gpus * size(n), -needed(n)))
    mixed = len({node.accelerator for node in kinds}) > 1
    overridden = asked.gpus_per_replica or asked.gpu_memory
    placement = placed(chosen, accelerator=chosen.accelerator if mixed and not overridden else "")

    def capacity(nodes: Hardware, gpus: float) -> int:
        def fit(node: Node) -> int:
            suits = placement.accelerator in ("", node.accelerator)
            return suits * int(min(node.gpus / gpus, (node.cpus or math.inf) / min(gpus, 1)))

        return _capacity(nodes, fit)

    # Ray fills one card before it uses the next, so shares are as large as leaves none idle.
    least, most = asked.worker_range()
    wanted, running = max(least, min(most or shards, shards)), replace(hardware, startable={})
    gpus = placement.gpus
    while not asked.gpus_per_replica and gpus < 1 and wanted < capacity(running, gpus):
        if capacity(running, 2 * gpus) < least:
            break
        gpus *= 2
    placement = replace(placement, gpus=gpus, cpus=min(gpus, 1))
    return placement, capacity(hardware, gpus)
