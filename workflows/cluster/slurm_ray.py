"""Ray on the nodes of a Slurm job, with what the job was given, for as long as one command runs.

The head belongs to the driver's process, so it outlasts the driver's last commit however the job
ends. Each other node runs this module as a program, until its standard input closes.
"""

import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from reslens.core.errors import ReslensError, first_line
from reslens.core.job_limits import available_memory, usable_cpus

_START_SECONDS, _STOP_SECONDS = 600, 30
_REPLICAS_SHARE, _OBJECT_STORE_SHARE = 0.7, 0.2  # of a node's memory


@contextmanager
def ray_on_job_nodes() -> Iterator[None]:
    """Sets $RAY_ADDRESS. Ray must not be imported yet, since it reads its variables then."""
    listing = subprocess.check_output(["scontrol", "show", "hostnames"], text=True)
    others = [name for name in listing.split() if name != os.environ["SLURMD_NODENAME"]]
    if not others:
        with _folder_for_ray() as folder:
            os.environ.update(RAY_ADDRESS="local", RAY_TMPDIR=folder)
            yield
        return
    # Others share these nodes and their network, so the job has its own token.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with _ray_here(head=None, neighbour=f"{others[0]}:22") as address, _ray_on(others, address):
        os.environ["RAY_ADDRESS"] = address
        yield


@contextmanager
def _ray_here(head: str | None, neighbour: str) -> Iterator[str]:
    """Gives the head's address. Ray listens on the network that leads to `neighbour`."""
    from ray._private import parameter, services
    from ray._private.node import Node

    from reslens.workflows.cluster.ray_processes import (
        BUSY_MACHINE_VARIABLES,
        ray_processes,
        replaced,
    )

    os.environ.update(BUSY_MACHINE_VARIABLES | dict(os.environ))
    memory, gpus = available_memory(), int(os.environ.get("SLURM_GPUS_ON_NODE", 0))

    def start(folder: str) -> Node:
        address = services.get_node_ip_address(neighbour)
        parameters = parameter.RayParams(
            gcs_address=head,
            node_ip_address=address,
            num_cpus=max(usable_cpus(), gpus),  # or a GPU would be idle for want of a core
            num_gpus=gpus,
            memory=int(memory * _REPLICAS_SHARE),
            object_store_memory=int(memory * _OBJECT_STORE_SHARE),
            temp_dir=folder,
        )
        # Or Ray looks for a way to the internet, and warns on a node that has none.
        with replaced(services, "get_node_ip_address", lambda *_: address):
            return Node(parameters, head=not head, shutdown_at_exit=False, spawn_reaper=False)

    with ExitStack() as stack:
        try:
            folder = stack.enter_context(_folder_for_ray())
            node = stack.enter_context(ray_processes(partial(start, folder)))
        except Exception as error:  # Ray raises several kinds, a bare one among them
            here = os.environ["SLURMD_NODENAME"]
            raise ReslensError(f"cannot start Ray on {here}: {first_line(error)}") from error
        yield node.gcs_address


def _folder_for_ray() -> "tempfile.TemporaryDirectory[str]":
    """Not in $TMPDIR, which under Slurm is often too long a path for Ray's sockets."""
    return tempfile.TemporaryDirectory(prefix="reslens-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))


@contextmanager
def _ray_on(others: list[str], head: str) -> Iterator[None]:
    """Entered once all have started, since a run sizes its replicas by the nodes that it finds."""
    this_node = shlex.quote(os.environ["SLURMD_NODENAME"])
    program = shlex.join([sys.executable, "-P", "-m", __name__, head])
    script = f"""
        trap : TERM  # or the step would end before the program has cleared up
        [ "$SLURMD_NODENAME" = {this_node} ] || {program} || echo "$SLURMD_NODENAME failed"
    """
    # A step on every node fits however the job's GPUs and memory were asked for.
    count = len(others) + 1
    step = [f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--overlap"]
    step += ["--export=ALL", "--no-kill", "--wait=0", "--kill-on-bad-exit=0"]
    command = ["srun", *step, "sh", "-c", script]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as srun:
        assert srun.stdin and srun.stdout
        try:
            _wait_until_started(srun, others)
            yield
        finally:
            srun.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                srun.wait(_STOP_SECONDS)
            srun.terminate()


def _wait_until_started(srun: "subprocess.Popen[str]", nodes: list[str]) -> None:
    assert srun.stdout
    starting = set(nodes)
    deadline = threading.Timer(_START_SECONDS, srun.terminate)
    deadline.start()
    try:
        for line in srun.stdout:
            name, _, outcome = line.strip().partition(" ")
            if outcome == "failed":
                starting = {name}
                break
            if outcome == "started":
                starting.discard(name)
            if not starting:
                return
    finally:
        deadline.cancel()
    names = ", ".join(sorted(starting))
    raise ReslensError(f"Ray did not start on {names}; any messages from there are above")


def _serve_until_input_closes(head: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), _ray_here(head, neighbour=head):
            print(os.environ["SLURMD_NODENAME"], "started", flush=True)
            sys.stdin.read()
    except ReslensError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    _serve_until_input_closes(sys.argv[1])
