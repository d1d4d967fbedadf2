"""What this machine has, or what a cluster has and can start."""

import logging
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from reslens.core.errors import first_line
from reslens.core.job_limits import available_memory, usable_cpus
from reslens.core.options import GIGABYTE

HEAD_RESOURCE = "node:__internal_head__"  # which Ray gives to the head alone
# Nominal memory by Ray's accelerator type; the smaller, where a name covers two cards.
_GPU_GIGABYTES = {
    "T4": 16,
    "V100": 16,
    "A10": 24,
    "A10G": 24,
    "L4": 24,
    "A40": 48,
    "L40": 48,
    "L40S": 48,
    "A100": 40,
    "A100-40G": 40,
    "A100-80G": 80,
    "H100": 80,
    "H200": 141,
    "B200": 180,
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
    cards = _local_cards()
    node = Node(usable_cpus(), max(1, int(available_memory() - _RAY_AND_DRIVER)), len(cards))
    return Hardware({node: 1}, {}, local=True, cards=cards)


def _local_cards() -> tuple[Card, ...]:
    cards = _installed_cards()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not cards:
        return tuple(cards)
    names = [name.strip() for name in visible.split(",")]
    return tuple(_card_named(name, cards) for name in names if name not in ("", "-1"))


def _installed_cards() -> list[Card]:
    program = shutil.which("nvidia-smi")
    if not program:
        return []
    query = [program, "--query-gpu=uuid,memory.total,memory.free", "--format=csv,noheader,nounits"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    if answer.returncode:
        return []
    cards = []
    for line in answer.stdout.splitlines():
        uuid, *megabytes = line.split(", ")
        sizes = [int(size) * 2**20 if size.isdigit() else 0 for size in megabytes]
        cards.append(Card(uuid, *sizes))
    return cards


def _card_named(name: str, cards: list[Card]) -> Card:
    """CUDA takes a card's index, or the start of its UUID."""
    for index, card in enumerate(cards):
        if name == str(index) or card.name.startswith(name):
            return replace(card, name=name)
    return Card(name)  # a MIG slice of a card is not listed


def cluster_hardware() -> Hardware:
    """Ray must be connected."""
    import ray

    running = Counter(node_of(node["Resources"]) for node in ray.nodes() if node["Alive"])
    # Ray has no call that lists what may be started, so a task reads the autoscaler's settings.
    on_head = ray.remote(num_cpus=0, resources={HEAD_RESOURCE: 0.001})(_read_on_head)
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
    cluster_maximum = config.get("max_workers", 2)  # Ray's default
    startable: Counter[Node] = Counter()
    for name, node_type in config["available_node_types"].items():
        maximum = min(node_type.get("max_workers", cluster_maximum), cluster_maximum)
        if name != config["head_node_type"] and maximum > 0:
            startable[node_of(node_type.get("resources", {}))] += maximum
    return startable


def node_of(resources: Mapping[str, float]) -> Node:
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
    of_this_cluster = f"--logs-dir={node.get_logs_dir_path()}"
    for process in psutil.process_iter(["cmdline"]):
        arguments = process.info["cmdline"] or []
        if of_this_cluster not in arguments:
            continue
        for argument in arguments:
            option, _, value = argument.partition("=")
            if option == "--autoscaling-config":
                return yaml.safe_load(Path(process.cwd(), Path(value).expanduser()).read_text())
    return None


def _kubernetes_config() -> Any:
    """The RayCluster resource, which KubeRay lets an autoscaling head read."""
    name = os.environ.get("RAY_CLUSTER_NAME")
    if not name or not _NAMESPACE_FILE.exists():
        return None
    from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

    return AutoscalingConfigProducer(name, _NAMESPACE_FILE.read_text().strip())()
