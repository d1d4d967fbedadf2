"""How large a replica is and how many there can be, from the model's size alone."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from reslens.core.options import GIGABYTE, Resources
from reslens.tasks.forward.sizes import DEFAULT_WORK_MEMORY, GPU_WORK_SHARE
from reslens.tasks.models.facts import ModelFacts
from reslens.workflows.cluster.hardware import Card, Hardware, Node, usable_gpu_memory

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
    least: int = 1  # replicas
    most: int = 1
    grows: bool = False  # past `most`, when hosts join
    accelerator: str = ""  # set where the cluster has several, to get the one that was sized for
    reserve_memory: bool = False
    seats: tuple[Seat, ...] = ()  # in the order in which they are taken
    work_memory: int | None = None  # that a replica will find, where its device's size is known
    weight_limit: int | None = None  # in bytes, where some blocks are offloaded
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

    def replicas_on(self, node: Node) -> int:
        """On a cluster's node. One with fewer cores than a CPU replica's gets a smaller replica."""
        if self.accelerator and node.accelerator != self.accelerator:
            return 0
        if self.gpus:
            return int(min(node.gpus / self.gpus, node.cpus / self.cpus))
        by_cores = int(node.cpus // self.cpus) or min(node.cpus, 1)
        return min(by_cores, node.memory // self.memory) if self.reserve_memory else by_cores

    def describe(self) -> str:
        memory = gigabytes(self.memory)
        if not self.gpus:
            unit = "CPU" if self.cpus == 1 else "CPUs"
            return f"{self.cpus:g} {unit} and {memory}"
        count = f"{self.gpus:.2g} of one" if self.gpus < 1 else f"{self.gpus:g}"
        unit = "GPUs" if self.gpus > 1 else "GPU"
        if self.accelerator:
            unit = f"{self.accelerator} {unit}"
        return f"{count} {unit} and {memory} there"


def gigabytes(size: float) -> str:
    return f"{size / GIGABYTE:.1f} GB"


def uses_gpus(hardware: Hardware, resources: Resources) -> bool:
    if resources.device:
        return resources.device == "cuda"
    if resources.gpus_per_replica or resources.gpu_memory:
        return True
    return any(node.gpus for node in hardware.kinds)


def place_model(
    facts: ModelFacts,
    dtype: str,
    hardware: Hardware,
    resources: Resources,
    shards: int,
    writes: bool = False,
    extra_bytes: int = 0,
) -> Placement:
    """`place`, under --weight-memory. A problem ends with the value of it that would do."""

    def keeping(weights: int, is_offloaded: bool) -> Placement:
        # Two that offload on one card would halve each other's packs, and share one bus.
        placement = place(
            weights + extra_bytes, hardware, resources, shards, writes or is_offloaded
        )
        if is_offloaded and placement.gpus > 1:
            problem = f"a replica that offloads has one GPU, and this needs {placement.describe()}"
            return replace(placement, problem=problem)
        return placement

    on_gpus = uses_gpus(hardware, resources)
    limit = facts.weight_limit(dtype, on_gpus, resources.most_weight_bytes)
    weights = limit or facts.weight_bytes(dtype, on_gpus)
    placement = replace(keeping(weights, limit is not None), weight_limit=limit)
    if not placement.problem:
        return placement
    room = bisect_left(range(1, weights), True, key=lambda size: bool(keeping(size, True).problem))
    return replace(placement, problem=placement.problem + facts.offloading_advice(dtype, room))


def place(
    weights: int, hardware: Hardware, resources: Resources, shards: int, writes: bool = False
) -> Placement:
    """`weights` is in bytes. `shards`, an estimate, keeps a small job's replicas few and large.

    A replica that `writes` gets a card to itself, where --workers allows. A second copy of the
    weights would take the room of the cache, and would have to be read at every step too.
    """
    overhead = _PROCESS_MEMORY + (resources.work_bytes or _GPU_WORK_MEMORY)  # on each GPU
    if not uses_gpus(hardware, resources):
        placement, capacity = _on_cpus(weights, hardware, resources, shards)
    elif hardware.cards:
        placement, capacity = _on_cards(weights, overhead, hardware, resources, writes)
    else:
        placement, capacity = _on_gpu_nodes(weights, overhead, hardware, resources, shards, writes)
    if resources.work_bytes or not placement.gpus:
        placement = replace(placement, work_memory=resources.work_bytes or DEFAULT_WORK_MEMORY)
    least, most = resources.worker_range()
    if hardware.local and least > capacity and not placement.problem:
        problem = (
            f"--workers asks for {least} replicas, each with {placement.describe()}, "
            f"but this machine has room for {capacity}"
        )
        placement = replace(placement, problem=problem)
    if most is None:
        most = capacity
        placement = replace(placement, grows=not hardware.local)
    elif hardware.local:  # a cluster may grow past what is known of it, so there `most` stands
        most = min(most, capacity)
    return replace(placement, least=least, most=max(least, most))


def _capacity(hardware: Hardware, per_node: Callable[[Node], int]) -> int:
    """How many replicas fit on the nodes that run, or on those that may be started."""
    running = sum(per_node(node) * count for node, count in hardware.running.items())
    startable = sum(per_node(node) * count for node, count in hardware.startable.items())
    return max(running, startable)


def _gpu_work_memory(weights: int, gpus: float, card_memory: float) -> int | None:
    """What a replica takes by default on each of its cards, which have `card_memory` in all."""
    if not 0 < card_memory < math.inf:
        return None
    free = card_memory * min(gpus, 1) - weights / math.ceil(gpus) - _PROCESS_MEMORY
    return max(1, int(free * GPU_WORK_SHARE))


def _on_cpus(
    weights: int, hardware: Hardware, resources: Resources, shards: int
) -> tuple[Placement, int]:
    """A replica's size, and how many of that size fit."""
    memory = weights + _PROCESS_MEMORY + (resources.work_bytes or DEFAULT_WORK_MEMORY)

    def replicas_on(node: Node, cpus: int) -> int:
        by_cores = node.cpus // cpus
        return min(by_cores, node.memory // memory) if node.memory else by_cores

    def replicas_by_default(node: Node) -> int:
        return replicas_on(node, max(1, min(node.cpus, _THREADS)))

    def capacity(cpus: int) -> int:
        return _capacity(hardware, lambda node: replicas_on(node, cpus))

    nodes = [node for node in hardware.kinds if replicas_on(node, 1)]
    if not nodes:
        free = max((node.memory for node in hardware.kinds if node.cpus), default=0)
        problem = (
            f"a replica needs {gigabytes(memory)} of memory, and {gigabytes(free)} is free; "
            "use --dtype bfloat16, a smaller model or GPUs"
        )
        if free:
            return Placement(memory, cpus=1, gpus=0, problem=problem), 0
        return Placement(memory, cpus=1, gpus=0, reserve_memory=True), 0  # for hosts yet to join

    least, most = resources.worker_range()
    useful = min(most or _capacity(hardware, replicas_by_default), shards)
    wanted = min(max(least, useful), capacity(1))
    # The most threads with which that many replicas still fit.
    cpus = min(node.cpus for node in nodes)
    while capacity(cpus) < wanted:
        cpus -= 1
    reserve = not hardware.local and all(node.memory for node in nodes)
    return Placement(memory, cpus, gpus=0, reserve_memory=reserve), capacity(cpus)


def _on_cards(
    weights: int, overhead: int, hardware: Hardware, resources: Resources, writes: bool
) -> tuple[Placement, int]:
    """On this machine's GPUs. A group is the cards of one replica."""
    room = {card: _room_on(card, resources) for card in hardware.cards}
    cards = sorted(hardware.cards, key=lambda card: room[card], reverse=True)
    gpus_asked = resources.gpus_per_replica
    groups = _one_card_each(cards, room, weights, overhead, gpus_asked)
    if not groups:
        groups = _several_cards_each(cards, room, weights, overhead, gpus_asked)
    if not groups:
        free = ", ".join(gigabytes(room[card]) for card in cards)
        where = f" on {gpus_asked:g} GPUs" if gpus_asked else ""
        problem = (
            f"a replica needs {gigabytes(weights + overhead)}{where}, and the GPUs here have "
            f"{free} free; end what else uses them, or use a narrower --dtype or --device cpu"
        )
        return Placement(weights + overhead, cpus=1, gpus=1, problem=problem), 0

    least, most = resources.worker_range()
    n_cards = len({group[0] for group in groups})
    if writes and not gpus_asked:
        most = max(least, min(most or n_cards, n_cards))
    elif most is None:
        # Replicas beyond the first on each card only hide each other's work on the host, so they
        # are of no use without a core each.
        most = max(least, hardware.kinds[0].cpus, n_cards)
    groups = groups[:most]

    seats = tuple(_seat(group, sharers=groups.count(group)) for group in groups)
    memory = weights + overhead * len(groups[0])
    gpus = len(groups[0]) / groups.count(groups[0])
    work_memory = _gpu_work_memory(weights, gpus, room[groups[0][-1]])
    return Placement(memory, cpus=1, gpus=gpus, seats=seats, work_memory=work_memory), len(seats)


def _room_on(card: Card, resources: Resources) -> float:
    if resources.gpu_memory:
        return usable_gpu_memory(resources.gpu_memory)
    return card.free if card.total else math.inf


def _one_card_each(
    cards: list[Card], room: dict[Card, float], weights: int, overhead: int, share: float | None
) -> list[list[Card]]:
    """Each card that has room gets a replica before any gets a second."""

    def replicas_on(card: Card) -> int:
        if share:
            return int(1 / share) if room[card] >= weights else 0
        if math.isinf(room[card]):
            return 1
        return min(_MOST_ON_A_CARD, int(room[card] // (weights + overhead)))

    groups = []
    for turn in range(max(map(replicas_on, cards))):
        groups += [[card] for card in cards if replicas_on(card) > turn]
    return groups


def _several_cards_each(
    cards: list[Card], room: dict[Card, float], weights: int, overhead: int, count: float | None
) -> list[list[Card]]:
    groups = []
    group: list[Card] = []
    for card in cards:
        if room[card] <= overhead:
            continue
        group.append(card)
        if count:
            is_complete = len(group) == count
        else:
            is_complete = sum(room[member] - overhead for member in group) >= weights * _UNEVEN
        if is_complete:
            groups.append(group)
            group = []
    return groups


def _seat(group: list[Card], sharers: int) -> Seat:
    free_share = 1.0
    if len(group) == 1 and group[0].total:
        free_share = group[0].free / group[0].total
    return Seat(tuple(card.name for card in group), free_share / sharers)


def _on_gpu_nodes(
    weights: int, overhead: int, hardware: Hardware, resources: Resources, shards: int, writes: bool
) -> tuple[Placement, int]:
    """On a cluster's GPUs, of which only the type is known."""
    least, _ = resources.worker_range()
    n_cards = _gpu_capacity(hardware, accelerator="", gpus=1)
    shares = (1,) if writes and least <= max(1, n_cards) else (0.25, 0.5, 1)

    def card_memory(node: Node) -> int:
        return usable_gpu_memory(resources.gpu_memory) if resources.gpu_memory else node.gpu_memory

    def gpus_needed(node: Node) -> float:
        if resources.gpus_per_replica:
            return resources.gpus_per_replica
        if not card_memory(node):
            return 1
        for share in shares:
            if weights + overhead <= share * card_memory(node):
                return share
        return math.ceil(weights * _UNEVEN / max(card_memory(node) - overhead, 1))

    def sized_for(node: Node, gpus: float | None = None) -> Placement:
        gpus = gpus or gpus_needed(node)
        memory = weights + overhead * math.ceil(gpus)
        work_memory = _gpu_work_memory(weights, gpus, card_memory(node))
        return Placement(memory, cpus=min(gpus, 1), gpus=gpus, work_memory=work_memory)

    def preference(node: Node) -> tuple[bool, int, float]:
        """Nodes that run already cost nothing more; after them, the smallest that will do."""
        return node not in hardware.running, node.gpus * card_memory(node), -gpus_needed(node)

    kinds = [node for node in hardware.kinds if node.gpus]
    if not kinds:  # on a cluster, such nodes may yet join
        problem = "GPUs were asked for, and this machine has none" if hardware.local else None
        return replace(sized_for(Node(cpus=0)), problem=problem), 0
    fitting = [node for node in kinds if gpus_needed(node) <= node.gpus]
    if not fitting:
        largest = max(kinds, key=lambda node: node.gpus * (card_memory(node) or 1))
        problem = (
            f"a replica needs {sized_for(largest).describe()}, all on one node, and the largest "
            f"has {largest.gpus}; use a narrower --dtype, or set --gpu-memory or --gpus-per-replica"
        )
        return replace(sized_for(largest), problem=problem), 0

    chosen = min(fitting, key=preference)
    gpus, accelerator = gpus_needed(chosen), ""
    has_several_types = len({node.accelerator for node in kinds}) > 1
    if has_several_types and not resources.gpus_per_replica and not resources.gpu_memory:
        accelerator = chosen.accelerator
    if not resources.gpus_per_replica:
        gpus = _largest_share(gpus, accelerator, hardware, resources, 1 if writes else shards)
    placement = replace(sized_for(chosen, gpus), accelerator=accelerator)
    return placement, _gpu_capacity(hardware, accelerator, gpus)


def _largest_share(
    gpus: float, accelerator: str, hardware: Hardware, resources: Resources, shards: int
) -> float:
    """Ray fills one card before it uses the next, so shares are as large as leaves none idle."""
    least, most = resources.worker_range()
    wanted = max(least, min(most or shards, shards))
    running = replace(hardware, startable={})
    while (
        gpus < 1
        and _gpu_capacity(running, accelerator, gpus) > wanted
        and _gpu_capacity(running, accelerator, 2 * gpus) >= least
    ):
        gpus *= 2
    return gpus


def _gpu_capacity(hardware: Hardware, accelerator: str, gpus: float) -> int:
    def replicas_on(node: Node) -> int:
        if accelerator and node.accelerator != accelerator:
            return 0
        by_cores = node.cpus / min(gpus, 1) if node.cpus else math.inf
        return int(min(node.gpus / gpus, by_cores))

    return _capacity(hardware, replicas_on)
