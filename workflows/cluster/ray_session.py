"""The Ray that a command uses: started or joined on first need, and left as it was found."""

import logging
import signal
import socket
import sys
import threading
import warnings
from contextlib import ExitStack
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.core.options import Resources
from reslens.workflows.cluster.hardware import Hardware, cluster_hardware, local_hardware


class RaySession(ExitStack):
    def __init__(self, resources: Resources) -> None:
        super().__init__()
        self._resources = resources
        # A caller who has started Ray keeps it.
        self.connected: bool = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self._local = not self.connected and resources.cluster_address is None

    @cached_property
    def hardware(self) -> Hardware:
        if self._local:
            return local_hardware()
        self.connect()
        return cluster_hardware()

    def connect(self) -> None:
        if self.connected:
            return
        import ray
        from ray._private import ray_constants, worker
        from ray.job_config import JobConfig

        from reslens.workflows.cluster.local_ray import local_ray
        from reslens.workflows.cluster.ray_processes import replaced

        # Under `uv run`, Ray would upload the working directory, databases and .env included.
        self.enter_context(replaced(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        verbose = self._resources.verbose
        # Or it reports a lost worker on standard output, in the middle of --json.
        self.enter_context(replaced(worker, "_worker_logs_enabled", verbose))
        options: dict[str, Any] = {
            "log_to_driver": verbose,
            "logging_level": logging.INFO if verbose else logging.ERROR,
            # Or workers would import from the working folder first, where any name may stand.
            "job_config": JobConfig(_client_job=True),
        }
        # Older Rays announce a change to GPU variables that none of our tasks depends on.
        warnings.filterwarnings("ignore", "Tip: In future versions of Ray", FutureWarning)
        on_sigterm = signal.getsignal(signal.SIGTERM)
        if address := self._resources.cluster_address:
            _check_reachable(address)
            try:
                ray.init(address=address, **options)
            except Exception as error:  # Ray raises several kinds, for versions, tokens and more
                raise ReslensError(f"cannot join Ray at {address}: {first_line(error)}") from error
            self.callback(ray.shutdown)
        else:
            self.enter_context(local_ray(self.hardware.kinds[0], verbose, **options))
        self.connected = True
        # Ray's own handler prints what looks like a crash, and would outlast the run.
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)


def beside_driver(function: Any) -> Any:
    """`function` as a Ray task that stays near the data, and never waits for a replica's cores."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    node_id = ray.get_runtime_context().get_node_id()
    on_this_node = NodeAffinitySchedulingStrategy(node_id, soft=True)
    return ray.remote(function).options(num_cpus=0, scheduling_strategy=on_this_node)


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if address.startswith(("http://", "https://")):
        raise InputError(
            f"{address} is Ray's dashboard: use `ray job submit -- reslens run`, or give the "
            "head's own address, such as HOST:6379"
        )
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError as error:
        raise InputError(f"--address {address} is neither auto nor HOST:PORT") from error
    except OSError as error:
        raise ReslensError(f"no Ray answers at {address}: {error.strerror or error}") from error
