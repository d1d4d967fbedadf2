"""What this machine has, or what a cluster has and can start."""

import logging
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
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
