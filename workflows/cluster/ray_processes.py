"""Ray's processes on this host, where reslens starts them: few, patient, and gone afterwards."""

import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import psutil
import ray
from ray._private import parameter, ray_constants, services
from ray._private.node import Node

from reslens.workflows.cluster import reaper

T = TypeVar("T")
NICENESS = "RAY_worker_niceness"
# Defaults for a machine that others use too.
BUSY_MACHINE_VARIABLES = {
    NICENESS: "0",  # at Ray's 15, a worker gets 3% of a core that is in demand
    # If a first worker misses Ray's own limit, `ray.init` never returns.
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_agent_register_timeout_ms": "600000",
}
# Of an option that it gets twice, a node takes the last. It insists on some process as its agent.
_NO_DASHBOARD_AGENT = (
    '--dashboard_agent_command=sh -c "exec sleep 2000000000"',  # which ignores its arguments
    "--dashboard_agent_listen_port=-1",
    "--metrics_export_port=-1",
)


@contextmanager
def ray_processes(start: Callable[[], T], verbose: bool = False) -> Iterator[T]:
    """Calls `start`, which starts a Ray node. The node ends with the block or this process."""
    this = psutil.Process()
    earlier_children = set(this.children())
    started: set[psutil.Process] = set()
    with ExitStack() as stack:
        agent_port = stack.enter_context(_reserved_port())
        try:
            try:
                with _only_what_a_run_needs(agent_port, verbose), _deaf_to_sigterm():
                    node = start()
            finally:
                started = set(this.children()) - earlier_children
            stack.enter_context(_start_reaper(_with_descendants(started)))
            yield node
        finally:
            _stop(_with_descendants(started))


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def _reserved_port() -> Iterator[int]:
    """The system gives it to nobody else, and a server that names it can still listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


@contextmanager
def _only_what_a_run_needs(agent_port: int, verbose: bool) -> Iterator[None]:
    """No autoscaler, dashboard or metrics, each of which is a Python process to wait for.

    A node gives its agents 15 s to choose their ports, which a busy machine misses. With the ports
    given, it does not wait for them.
    """
    start_process = services.start_ray_process

    class Parameters(parameter.RayParams):
        def __init__(self, **given: Any) -> None:
            given |= {"no_monitor": True, "include_log_monitor": verbose}
            given |= {"runtime_env_agent_port": agent_port, "metrics_agent_port": -1}
            super().__init__(**given)

    def start_without_dashboard_agent(command: list[str], kind: str, **options: Any) -> Any:
        if kind == ray_constants.PROCESS_TYPE_RAYLET:
            command = [*command, *_NO_DASHBOARD_AGENT]
        return start_process(command, kind, **options)

    with (
        replaced(parameter, "RayParams", Parameters),
        replaced(services, "start_api_server", lambda *_, **__: (None, None)),
        replaced(services, "start_ray_process", start_without_dashboard_agent),
    ):
        yield


@contextmanager
def _deaf_to_sigterm() -> Iterator[None]:
    """For the processes that start meanwhile.

    Slurm and systemd signal every process of a job at once, and a node that ends takes its driver
    with it, before that has stored what it has.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_reaper(processes: Iterable[psutil.Process]) -> subprocess.Popen[bytes]:
    """In a session of its own, where Ctrl-C does not reach it."""
    command = [sys.executable, "-P", reaper.__file__, *(str(process.pid) for process in processes)]
    with _deaf_to_sigterm():
        return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    family = set(processes)
    for process in processes:
        with suppress(psutil.Error):
            family.update(process.children(recursive=True))
    return family


def _stop(processes: set[psutil.Process]) -> None:
    try:
        # Ray would send each process a SIGTERM, and wait a second for it.
        with replaced(Node, "kill_all_processes", lambda *_, **__: None):
            ray.shutdown()
    finally:  # also after a second Ctrl-C, or a start that was cut short
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=5)
