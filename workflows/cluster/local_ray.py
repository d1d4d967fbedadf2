"""A Ray instance of our own: on loopback, silent towards the outside, and gone afterwards."""

import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from reslens.core.errors import ReslensError, first_line
from reslens.workflows.cluster.hardware import Node
from reslens.workflows.cluster.ray_processes import BUSY_MACHINE_VARIABLES, ray_processes, replaced

_LONGEST_TMPDIR = 36  # Ray's sockets go below it, and a socket's path has at most 107 bytes
# These describe a job on another cluster, whose files our Ray does not have.
_RUNTIME_ENVIRONMENT_VARIABLES = ("RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_RUNTIME_ENV_HOOK")


@contextmanager
def local_ray(machine: Node, verbose: bool, **options: Any) -> Iterator[None]:
    """`options` are those of `ray.init`."""
    with tempfile.TemporaryDirectory(prefix="reslens-ray-") as home:
        start = partial(_start, machine, Path(home), {"log_to_driver": verbose} | options)
        try:
            with ray_processes(start, verbose):
                yield
        finally:
            AuthenticationTokenLoader.instance().reset_cache()


def _start(machine: Node, home: Path, options: dict[str, Any]) -> None:
    # Ray asks three clouds' metadata services where it is, unless its HOME has this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with (
        _environment(_variables_for_ray(home)),
        # This process read the variable for loopback when it imported Ray, which is too early.
        replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        AuthenticationTokenLoader.instance().reset_cache()  # it may hold another Ray's token
        try:
            ray.init(
                address="local",
                num_cpus=machine.cpus,
                num_gpus=machine.gpus,
                include_dashboard=False,
                **options,
            )
        except OSError as error:
            raise ReslensError(
                f"cannot start Ray: {first_line(error)}\n"
                "Set RAY_TMPDIR to a writable folder with a short path."
            ) from error
        except Exception as error:  # a bare one, if a process of its own does not come up
            raise ReslensError(
                f"cannot start Ray: {first_line(error)}\n"
                "If the machine is busy or its disk is slow, try again."
            ) from error


def _variables_for_ray(home: Path) -> dict[str, str]:
    """Ray's processes get a throwaway HOME, and still find the user's caches and packages."""
    real_home = Path.home()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or real_home / ".cache")
    defaults = {
        "XDG_CACHE_HOME": str(cache),
        "XDG_CONFIG_HOME": str(real_home / ".config"),
        "XDG_DATA_HOME": str(real_home / ".local" / "share"),
        "HF_HOME": str(cache / "huggingface"),
        "TRITON_HOME": str(real_home),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    if len(os.fsencode(os.environ.get("TMPDIR", ""))) > _LONGEST_TMPDIR:
        defaults["RAY_TMPDIR"] = "/tmp"
    overrides = {
        "HOME": str(home),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only
        "RAY_enable_metrics_collection": "0",
        "RAY_idle_worker_killing_time_threshold_ms": str(10**9),  # keep what a worker imported
    }
    variables = defaults | BUSY_MACHINE_VARIABLES | dict(os.environ) | overrides
    for name in _RUNTIME_ENVIRONMENT_VARIABLES:
        variables.pop(name, None)
    return variables


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """For the processes that start meanwhile. This one gets its own back afterwards."""
    original = dict(os.environ)
    _set_environment(variables)
    try:
        yield
    finally:
        _set_environment(original)


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
