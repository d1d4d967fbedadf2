"""Ray on one host, until it is killed: python -m tests.testbed.ray_node CPUS [HEAD]

`ray start` would do, but it fails on a machine so busy that its agents need over 15 s to start.
"""

import os
import signal
import socket
import sys

from ray._private import parameter
from ray._private.node import Node

from reslens.workflows.cluster.ray_processes import ray_processes


def start(cpus, head=None):
    parameters = parameter.RayParams(
        gcs_address=head,
        node_ip_address=socket.gethostbyname(socket.gethostname()),
        num_cpus=int(cpus),
        object_store_memory=200_000_000,
    )
    return Node(parameters, head=not head, shutdown_at_exit=False, spawn_reaper=False)


if __name__ == "__main__":
    os.environ["RAY_worker_register_timeout_seconds"] = "600"  # noqa: SIM112
    os.environ["RAY_agent_register_timeout_ms"] = "600000"  # noqa: SIM112
    with ray_processes(lambda: start(*sys.argv[1:])) as node:
        print(node.gcs_address, flush=True)
        signal.pause()
