"""How large a replica is and how many there can be, from the model's size alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from reslens.core.options import DTYPES, Resources
from reslens.tasks.forward.sizes import DEFAULT_WORK_MEMORY
from reslens.workflows.cluster.hardware import GIGABYTE, Hardware, Node, usable_gpu_memory

_PROCESS_MEMORY = int(0.6 * GIGABYTE)  # Python with torch and transformers, or a CUDA context
_GPU_WORK_MEMORY = GIGABYTE  # the least; a replica takes more where there is room
_UNEVEN = 1.1  # blocks do not divide evenly over several GPUs
_THREADS = 4  # for each replica, where the cores allow more than one


@dataclass(frozen=True)
class Placement:
    memory: int  # for each replica
    cpus: float
    gpus: float
    least: int
    most: int
    accelerator: str = ""  # set where the cluster has several, to get the one that was sized for
    reserve_memory: bool = False
    problem: str | None = None  # why this cannot run

    def actor_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"num_cpus": self.cpus, "num_gpus": self.gpus}
        if self.accelerator:
            options["accelerator_type"] = self.accelerator
        if self.reserve_memory:
            options["memory"] = self.memory
        return options

    def describe(self) -> str:
        if not self.gpus:
            return f"{self.cpus:g} CPU{'s' * (self.cpus != 1)} and {gigabytes(self.memory)}"
        kind = f" {self.accelerator}" if self.accelerator else ""
        count = f"{self.gpus:g} of one" if self.gpus < 1 else f"{self.gpus:g}"
        return f"{count}{kind} GPU{'s' * (self.gpus > 1)} and {gigabytes(self.memory)} there"


def gigabytes(size: float) -> str:
    return f"{size / GIGABYTE:.1f} GB"


def uses_gpus(hardware: Hardware, asked: Resources) -> bool:
    if asked.device:
        return asked.device == "cuda"
    return bool(asked.gpus_per_replica or asked.gpu_memory or any(n.gpus for n in hardware.kinds))


def place(
    parameters: int, dtype: str, hardware: Hardware, asked: Resources, shards: int
) -> Placement:
    """`shards` is an estimate. It keeps a small job's cores together in few replicas."""
    weights = parameters * DTYPES[dtype]
    if uses_gpus(hardware, asked):
        placement, capacity = _on_gpus(weights, hardware, asked)
    else:
        placement, capacity = _on_cpus(weights, hardware, asked, shards)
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


def _on_gpus(weights: int, hardware: Hardware, asked: Resources) -> tuple[Placement, int]:
    overhead = _PROCESS_MEMORY + (asked.work_bytes or _GPU_WORK_MEMORY)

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

    def fit(node: Node) -> int:
        if placement.accelerator not in ("", node.accelerator):
            return 0
        return int(min(node.gpus / placement.gpus, (node.cpus or math.inf) / placement.cpus))

    return placement, _capacity(hardware, fit)
