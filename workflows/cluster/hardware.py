"""What this machine has, or what a cluster has and can start."""

import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

GIGABYTE = 2**30
# Nominal memory by Ray's accelerator type; the smaller, where a name covers two cards.
_GPU_GIGABYTES = {
    **{"T4": 16, "V100": 16, "A10": 24, "A10G": 24, "L4": 24, "A40": 48, "L40": 48, "L40S": 48},
    **{"A100": 40, "A100-40G": 40, "A100-80G": 80, "H100": 80, "H200": 141, "B200": 180},
}
_USABLE = 0.92  # of nominal memory, after error correction and the driver
_RAY_AND_DRIVER = 1.5 * GIGABYTE


@dataclass(frozen=True)
class Node:
    """Zero stands for a figure that is not known."""

    cpus: int
    memory: int = 0
    gpus: int = 0
    gpu_memory: int = 0
    accelerator: str = ""


@dataclass(frozen=True)
class Hardware:
    running: Mapping[Node, int]  # how many there are of each kind
    startable: Mapping[Node, int]  # how many the autoscaler may have at most
    local: bool

    @property
    def kinds(self) -> list[Node]:
        return list({**self.running, **self.startable})


def usable_gpu_memory(gigabytes: float) -> int:
    return int(gigabytes * _USABLE * GIGABYTE)


def local_hardware() -> Hardware:
    memory, cpus = psutil.virtual_memory().available, os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cpus = len(os.sched_getaffinity(0))
    # A container's limits, where there are any. Both files say "max" otherwise.
    with suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cpus = max(1, min(cpus, quota // period))
    gpus = _local_gpus()
    node = Node(cpus, max(1, int(memory - _RAY_AND_DRIVER)), len(gpus), min(gpus, default=0))
    return Hardware({node: 1}, {}, local=True)


def _local_gpus() -> list[int]:
    """Each visible GPU's memory."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    query = [program, "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    lines = answer.stdout.splitlines() if answer.returncode == 0 else []
    sizes = [int(line) * 2**20 if line.strip().isdigit() else 0 for line in lines]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None or not sizes:
        return sizes
    # A GPU named by its UUID, or a slice of one, has no place in that list.
    chosen = [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1")]
    return [sizes[int(n)] if n.isdigit() and int(n) < len(sizes) else 0 for n in chosen]


def cluster_hardware() -> Hardware:
    """Ray must be connected."""
    import ray

    from reslens.workflows.cluster.autoscaler import startable_node_types

    running = Counter(_node(node["Resources"]) for node in ray.nodes() if node["Alive"])
    startable: Counter[Node] = Counter()
    for resources, most in startable_node_types():
        startable[_node(resources)] += most
    return Hardware(running, +startable, local=False)


def _node(resources: Mapping[str, float]) -> Node:
    types = (name.partition(":")[2] for name in resources if name.startswith("accelerator_type:"))
    accelerator = next(types, "")
    return Node(
        cpus=int(resources.get("CPU", 0)),
        memory=int(resources.get("memory", 0)),
        gpus=int(resources.get("GPU", 0)),
        gpu_memory=usable_gpu_memory(_GPU_GIGABYTES.get(accelerator, 0)),
        accelerator=accelerator,
    )
