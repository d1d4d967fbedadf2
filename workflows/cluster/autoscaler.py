"""The node types that a cluster's autoscaler may start.

Ray has no call that lists them, so a task on the head reads the autoscaler's own configuration.
"""

import logging
import os
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

from reslens.core.errors import first_line

NodeType = tuple[dict[str, float], int]  # a node's resources, and the most nodes there may be

_log = logging.getLogger(__name__)
_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PATIENCE_SECONDS = 60


def startable_node_types() -> list[NodeType]:
    """Ray must be connected. A cluster of fixed size has none."""
    on_head = ray.remote(_read_on_head).options(
        num_cpus=0, resources={"node:__internal_head__": 0.001}
    )
    try:
        found: list[NodeType] = ray.get(on_head.remote(), timeout=_PATIENCE_SECONDS)
    except ray.exceptions.RayError as error:
        _log.warning(
            "cannot tell which nodes the cluster may start, so only running ones count; "
            "--device and --workers ask for others (%s)",
            first_line(getattr(error, "cause", error)),
        )
        return []
    return found


def node_types(config: dict[str, Any]) -> list[NodeType]:
    overall = config.get("max_workers", 2)  # Ray's default
    return [
        (kind.get("resources", {}), min(kind.get("max_workers", overall), overall))
        for name, kind in config["available_node_types"].items()
        if name != config["head_node_type"]
    ]


def _read_on_head() -> list[NodeType]:
    config = _launcher_config() or _kubernetes_config()
    return node_types(config) if config else []


def _launcher_config() -> Any:
    """The file that `ray up` gave this cluster's monitor process."""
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
