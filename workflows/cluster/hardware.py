"""What this machine has, or what a cluster has and can start."""

import logging
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from reslens.core.errors import first_line

GIGABYTE = 2**30
# Nominal memory by Ray's accelerator type; the smaller, where a name covers two cards.
_GPU_GIGABYTES = {
    **{"T4": 16, "V100": 16, "A10": 24, "A10G": 24, "L4": 24, "A40": 48, "L40": 48, "L40S": 48},
    **{"A100": 40, "A100-40G": 40, "A100-80G": 80, "H100": 80, "H200": 141, "B200": 180},
}
_USABLE = 0.92  # of nominal memory, after error correction and the driver
_RAY_AND_DRIVER = 1.5 * GIGABYTE
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    """Zero stands for a figure that is not known."""

    cpus: int
    memory: int = 0
    gpus: int = 0
    gpu_memory: int = 0
    accelerator: str = ""


@dataclass(frozen=True)
class Card:
    """One of this machine's GPUs. A total of zero stands for a size that is not known."""

    name: str  # as CUDA_VISIBLE_DEVICES takes it
    total: int = 0
    free: int = 0


@dataclass(frozen=True)
class Hardware:
    running: Mapping[Node, int]  # how many there are of each kind
    startable: Mapping[Node, int]  # how many the autoscaler may have at most
    local: bool
    cards: tuple[Card, ...] = ()  # where it is local

    @property
    def kinds(self) -> list[Node]:
        return list({**self.running, **self.startable})


def usable_gpu_memory(gigabytes: float) -> int:
    return int(gigabytes * _USABLE * GIGABYTE)


def local_hardware() -> Hardware:
    memory = _within_limits("memory", psutil.virtual_memory().available) - _RAY_AND_DRIVER
    cards = _local_cards()
    node = Node(usable_cpus(), max(1, int(memory)), len(cards))
    return Hardware({node: 1}, {}, local=True, cards=cards)


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, _within_limits("cpus", cpus or 1))


def _within_limits(kind: str, amount: int) -> int:
    return min([amount, *(n for of, n in (*_cgroup_limits(), *_slurm_limits()) if of == kind)])


def _cgroup_limits() -> Iterator[tuple[str, int]]:
    """A container's or a job's. They may be set on any group above this process's own."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)  # version 2 names no controllers
        for level in (Path(group), *Path(group).parents):
            folder = _CGROUPS / controllers / level.relative_to("/")
            memory = _numbers(folder, "memory.max", "memory.limit_in_bytes")
            yield from (("memory", size) for size in memory)
            if len(cpu := _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")) > 1:
                yield "cpus", cpu[0] // cpu[1]


def _numbers(folder: Path, *files: str) -> list[int]:
    """Without "max" and -1, which say that there is no limit."""
    words = []
    for name in files:
        with suppress(OSError):
            words += (folder / name).read_text().split()
    return [int(word) for word in words if word.isdigit()]


def _slurm_limits() -> Iterator[tuple[str, int]]:
    """What the job was granted, which not every site enforces."""
    names = ("CPUS_PER_TASK", "CPUS_ON_NODE", "MEM_PER_NODE", "MEM_PER_CPU")
    given = (os.environ.get(f"SLURM_{name}", "") for name in names)
    for_task, on_node, megabytes, for_each_cpu = (int(n) if n.isdigit() else 0 for n in given)
    if cpus := for_task or on_node:
        yield "cpus", cpus
    if megabytes := megabytes or for_each_cpu * cpus:
        yield "memory", megabytes * 2**20


def _local_cards() -> tuple[Card, ...]:
    if not (program := shutil.which("nvidia-smi")):
        return ()
    query = [program, "--query-gpu=uuid,memory.total,memory.free", "--format=csv,noheader,nounits"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    cards = []
    for line in answer.stdout.splitlines() if answer.returncode == 0 else []:
        uuid, *sizes = line.split(", ")
        cards.append(Card(uuid, *(int(n) * 2**20 if n.isdigit() else 0 for n in sizes)))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None or not cards:
        return tuple(cards)

    def named(name: str) -> Card:
        found = (c for at, c in enumerate(cards) if name == str(at) or c.name.startswith(name))
        return replace(next(found, Card(name)), name=name)  # a slice of a card is not listed

    return tuple(named(n.strip()) for n in visible.split(",") if n.strip() not in ("", "-1"))


def cluster_hardware() -> Hardware:
    """Ray must be connected."""
    import ray

    running = Counter(_node(node["Resources"]) for node in ray.nodes() if node["Alive"])
    # Ray has no call that lists what may be started, so a task reads the autoscaler's settings.
    on_head = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})(_read_on_head)
    try:
        return Hardware(running, ray.get(on_head.remote(), timeout=60), local=False)
    except ray.exceptions.RayError as error:
        _log.warning(
            "cannot tell which nodes the cluster may start, so only running ones count; "
            "--device and --workers ask for others (%s)",
            first_line(getattr(error, "cause", error)),
        )
        return Hardware(running, {}, local=False)


def startable_nodes(config: dict[str, Any]) -> Counter[Node]:
    overall = config.get("max_workers", 2)  # Ray's default
    found: Counter[Node] = Counter()
    for name, kind in config["available_node_types"].items():
        if name != config["head_node_type"]:
            found[_node(kind.get("resources", {}))] += min(
                kind.get("max_workers", overall), overall
            )
    return +found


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


def _read_on_head() -> Counter[Node]:
    config = _launcher_config() or _kubernetes_config()
    return startable_nodes(config) if config else Counter()


def _launcher_config() -> Any:
    """The file that `ray up` gave this cluster's monitor process."""
    import ray
    import yaml

    node: Any = ray._private.worker.global_worker.node
    ours = f"--logs-dir={node.get_logs_dir_path()}"
    for process in psutil.process_iter(["cmdline"]):
        if ours in (words := process.info["cmdline"] or []):
            for option, _, value in (word.partition("=") for word in words):
                if option == "--autoscaling-config":
                    return yaml.safe_load(Path(process.cwd(), Path(value).expanduser()).read_text())
    return None


def _kubernetes_config() -> Any:
    """The RayCluster resource, which KubeRay lets an autoscaling head read."""
    if not (name := os.environ.get("RAY_CLUSTER_NAME")) or not _NAMESPACE_FILE.exists():
        return None
    from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

    return AutoscalingConfigProducer(name, _NAMESPACE_FILE.read_text().strip())()
