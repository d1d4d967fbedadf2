"""A Ray instance of our own: on loopback, silent towards the outside, and gone afterwards."""

import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private import node, ray_constants, services
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from reslens.core.errors import ReslensError, first_line
from reslens.workflows.cluster.hardware import Node

_LONGEST_TMPDIR = 36  # Ray's sockets go below it, and a socket's path has at most 107 bytes
# A raylet insists on two agents, for metrics and for runtime environments. We use neither. They
# are most of Ray's start-up, and outlive a killed driver by a minute. These end with the raylet.
_NO_AGENT = 'sh -c "read line"'
_WITHOUT_AGENTS = [
    *(f"--{agent}_agent_command={_NO_AGENT}" for agent in ("dashboard", "runtime_env")),
    *("--metrics-agent-port=-1", "--metrics_export_port=-1"),
    *("--dashboard_agent_listen_port=-1", "--runtime_env_agent_port=-1"),
]
_RUNTIME_ENVIRONMENTS = {"RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_RUNTIME_ENV_HOOK"}


@contextmanager
def local_ray(machine: Node, verbose: bool, **options: Any) -> Iterator[None]:
    me = psutil.Process()
    before = set(me.children())
    started: set[psutil.Process] = set()
    with tempfile.TemporaryDirectory(prefix="reslens-ray-") as home:
        try:
            try:
                with _quiet_start(Path(home), verbose):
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
            finally:
                started = set(me.children()) - before
            yield
        finally:
            _stop(started)


@contextmanager
def _quiet_start(home: Path, verbose: bool) -> Iterator[None]:
    """The settings that Ray's processes inherit. This process gets its own back afterwards."""
    real = Path.home()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or real / ".cache")
    kept = {
        "XDG_CACHE_HOME": str(cache),
        "XDG_CONFIG_HOME": str(real / ".config"),
        "XDG_DATA_HOME": str(real / ".local" / "share"),
        "HF_HOME": str(cache / "huggingface"),
        "TRITON_HOME": str(real),
        "PYTHONUSERBASE": site.getuserbase(),
        # On a slow disk, a first worker can miss Ray's 60 s, and then `ray.init` never returns.
        "RAY_worker_register_timeout_seconds": "600",
    }
    if len(os.fsencode(os.environ.get("TMPDIR", ""))) > _LONGEST_TMPDIR:
        kept["RAY_TMPDIR"] = "/tmp"
    # Ray asks three clouds' metadata services where it is, unless its HOME has this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    ours = {
        "HOME": str(home),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only
        "RAY_enable_metrics_collection": "0",
        "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
        "RAY_idle_worker_killing_time_threshold_ms": str(10**9),  # keep what a worker imported
    }
    start = services.start_ray_process

    def start_without_agents(command: list[str], kind: str, **options: Any) -> Any:
        return start(command + _WITHOUT_AGENTS * (kind == "raylet"), kind, **options)

    with ExitStack() as changed:
        changed.callback(_set_environment, dict(os.environ))
        wanted = kept | dict(os.environ) | ours
        _set_environment({name: wanted[name] for name in wanted.keys() - _RUNTIME_ENVIRONMENTS})
        changed.enter_context(replaced(services, "start_ray_process", start_without_agents))
        changed.enter_context(replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Services that one machine has no use for, and that Ray has no switch for.
        unused = ["start_monitor", "start_api_server", *([] if verbose else ["start_log_monitor"])]
        for service in unused:
            changed.enter_context(replaced(node.Node, service, lambda *_, **__: None))
        AuthenticationTokenLoader.instance().reset_cache()
        yield


def _set_environment(values: dict[str, str]) -> None:
    for name in os.environ.keys() - values.keys():
        del os.environ[name]
    os.environ.update(values)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _stop(started: set[psutil.Process]) -> None:
    family = set(started)
    for process in started:
        with suppress(psutil.Error):
            family.update(process.children(recursive=True))
    try:
        ray.shutdown()
    finally:  # also after a second Ctrl-C, or a start that was cut short
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=5)
        AuthenticationTokenLoader.instance().reset_cache()
