"""The Ray that a command uses: started or joined on first need, and left as it was found."""

import logging
import os
import signal
import socket
import sys
import threading
import warnings
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.core.options import Resources
from reslens.workflows.cluster.hardware import Hardware, cluster_hardware, local_hardware

if TYPE_CHECKING:
    from reslens.workflows.cluster.hosts import Hosts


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

    @cached_property
    def hosts(self) -> "Hosts":
        """A Ray of our own has none to watch."""
        from reslens.workflows.cluster.hosts import Hosts

        self.connect()
        return Hosts() if self._local else self.enter_context(Hosts())

    def connect(self) -> None:
        if self.connected:
            return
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
            self._join(address, options)
        else:
            self.enter_context(local_ray(self.hardware.kinds[0], verbose, **options))
        self.connected = True
        # Ray's own handler prints what looks like a crash, and would outlast the run.
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)

    def _join(self, address: str, options: dict[str, Any]) -> None:
        if address == "auto":  # as Ray reads it
            address = os.environ.get("RAY_ADDRESS") or address
        _check_address(address)
        import ray

        from reslens.workflows.cluster.ray_processes import BUSY_MACHINE_VARIABLES, NICENESS

        # Whoever has set it knows better, and Ray refuses it if `ray job submit` has.
        if NICENESS not in os.environ:
            options["runtime_env"] = {"env_vars": {NICENESS: BUSY_MACHINE_VARIABLES[NICENESS]}}
        try:
            ray.init(address, **options)
        except Exception as error:  # Ray raises several kinds, for versions, tokens and more
            raise ReslensError(f"cannot join Ray at {address}: {first_line(error)}") from error
        self.callback(_leave)


def beside_driver(function: Any) -> Any:
    """`function` as a Ray task that stays near the data, and never waits for a replica's cores."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    node_id = ray.get_runtime_context().get_node_id()
    on_this_node = NodeAffinitySchedulingStrategy(node_id, soft=True)
    return ray.remote(function).options(num_cpus=0, scheduling_strategy=on_this_node)


def _leave() -> None:
    import ray
    from ray._private.worker import global_worker as driver

    from reslens.workflows.cluster.hosts import head_answers

    if not head_answers():
        # Ray ends its subscriptions by asking the head, and would wait until it ends this process.
        driver.threads_stopped.set()
        driver.threads_stopped = threading.Event()  # Ray clears it before they have seen it
        for subscription in ("gcs_error_subscriber", "gcs_log_subscriber"):
            vars(driver).pop(subscription, None)
        for thread in ("listener_thread", "logger_thread"):
            vars(driver).pop(thread, None)
    ray.shutdown()


def _check_address(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if address == "auto":
        return
    scheme, has_scheme, _ = address.partition("://")
    try:
        parts = urlsplit(address if has_scheme else f"//{address}")
        host, port = parts.hostname, parts.port
        if not host or not (port or has_scheme):
            raise ValueError(address)
    except ValueError as error:
        raise InputError(f"--address {address} is neither auto nor HOST:PORT") from error
    if has_scheme:
        what = "Ray's dashboard" if scheme.startswith("http") else "a Ray Client address"
        raise InputError(f"{address} is {what}. {_ways_in(f'{host}:6379')}")
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise ReslensError(f"no Ray answers at {address}: {error.strerror or error}") from error

    from ray._private.services import find_node_ids

    if not find_node_ids():
        raise InputError(f"no Ray runs on {socket.gethostname()}. {_ways_in(address)}")


def _ways_in(head: str) -> str:
    return (
        "reslens runs on one of the cluster's hosts: use `ray job submit -- reslens ...`, or make "
        f"this machine one with `ray start --address={head} --num-cpus=0 --num-gpus=0` and give "
        f"--address {head}"
    )
