"""Verifiers as a Ray Serve deployment, whose replicas follow the load.

The HTTP application stays in the driver. So its key and its limits are the same as on one machine,
Serve's proxy has no route to the replicas, and a request whose replica dies goes to another.
"""

import asyncio
import logging
import math
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import ray
from huggingface_hub import get_token
from ray import serve
from ray._private.state import jobs
from ray.exceptions import RayActorError, RayError
from ray.serve._private.common import ReplicaState
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle

from reslens.core.errors import ReslensError, first_line
from reslens.core.options import VERIFIER_OPTIONS, Options
from reslens.tasks.detector.detector import Detector
from reslens.tasks.models.entailment import entailment_bytes, locate_entailment_model
from reslens.tasks.models.facts import model_facts
from reslens.tasks.models.model_files import locate_model
from reslens.workflows.cluster.hardware import Hardware
from reslens.workflows.cluster.placement import Placement, place, place_model, uses_gpus
from reslens.workflows.cluster.ray_session import RaySession
from reslens.workflows.cluster.same_code import code_here, refuse_other_code
from reslens.workflows.service.batching import MOST_IN_A_BATCH, Batcher, Outcome, trial_row
from reslens.workflows.service.verifier import Row, Verifier, verifying_options

_TRIES = 3  # a request that kills this many replicas is given up
_WAITING_FOR_A_REPLICA = 4  # on average; with more, another replica starts
_UPSCALE_SECONDS = 10
_HEALTH_CHECK_SECONDS = 1  # Serve replaces a replica that fails three in a row
_STATUS_SECONDS = 5  # that /health waits for Serve's controller
_NAME_PREFIX = "reslens-job-"  # before the id of the Ray job that deployed the application
_PROXY_PORT = 8000  # Serve's default

_log = logging.getLogger(__name__)


class VerifierReplica:
    def __init__(
        self,
        detector: Detector,
        options: dict[str, Any],
        threads: int,
        release: str,
        hub_token: str | None,
    ) -> None:
        refuse_other_code(release)
        import torch

        if hub_token:
            os.environ["HF_TOKEN"] = hub_token
        torch.set_num_threads(threads)
        verifier, trial = Verifier(detector, **options), trial_row(detector)
        verifier.outcomes([trial])  # on a broken device, a replacement does not start
        self._batcher = Batcher(verifier.outcomes, trial)

    async def check(self, row: Row) -> Outcome:
        return await self._batcher(row)

    async def check_health(self) -> None:
        """Serve calls this."""
        if not await self._batcher.is_healthy():
            raise ReslensError("the model fails on every request")


class ServedCheck:
    def __init__(self, handle: DeploymentHandle[Any], most_replicas: int) -> None:
        self._handle = handle
        self.most_replicas = most_replicas

    async def __call__(self, row: Row) -> Outcome:
        for _ in range(_TRIES):
            response = self._handle.check.remote(row)
            try:
                outcome: Outcome = await response
            except RayActorError:
                continue
            except asyncio.CancelledError:
                response.cancel()  # type: ignore[no-untyped-call]
                raise
            return outcome
        return ReslensError(f"{_TRIES} replicas died while they held this request")

    async def is_healthy(self) -> bool:
        """Whether any replica runs."""
        try:
            status = await asyncio.wait_for(asyncio.to_thread(serve.status), _STATUS_SECONDS)
        except (TimeoutError, RayActorError):
            return False
        application = status.applications.get(self._handle.app_name)
        deployments = application.deployments.values() if application else ()
        return any(one.replica_states.get(ReplicaState.RUNNING) for one in deployments)


@contextmanager
def on_ray_serve(detector: Detector, options: Options) -> Iterator[ServedCheck]:
    """Other applications on the cluster are left as they are."""
    with RaySession(options) as session:
        session.connect()
        if not options.verbose:
            logging.getLogger("ray.serve").setLevel(logging.ERROR)
        _delete_abandoned_applications()
        placement = _placement(detector, options, session.hardware)
        deployment = serve.deployment(
            ray_actor_options=_resources(placement),
            max_ongoing_requests=2 * MOST_IN_A_BATCH,
            autoscaling_config={
                "min_replicas": placement.least,
                "max_replicas": placement.most,
                "target_ongoing_requests": _WAITING_FOR_A_REPLICA,
                "upscale_delay_s": _UPSCALE_SECONDS,
            },
            health_check_period_s=_HEALTH_CHECK_SECONDS,
            logging_config={"enable_access_log": False},
        )(VerifierReplica)
        arguments = (detector, options.changed(*VERIFIER_OPTIONS), math.ceil(placement.cpus))
        name = _NAME_PREFIX + ray.get_runtime_context().get_job_id()
        session.enter_context(_running_serve())
        session.callback(serve.delete, name)
        try:
            handle = serve.run(
                deployment.bind(*arguments, code_here(), get_token()), name=name, route_prefix=None
            )
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise ReslensError(f"{first_line(error)} {cause}") from error
        yield ServedCheck(handle, placement.most)


def _delete_abandoned_applications() -> None:
    """Those of a `reslens serve` that was killed. Their replicas still hold their GPUs."""
    abandoned = {_NAME_PREFIX + job["JobID"] for job in jobs() if job["IsDead"]}
    for name in abandoned & serve.status().applications.keys():
        serve.delete(name)


@contextmanager
def _running_serve() -> Iterator[None]:
    """Whoever starts Serve decides on its proxy for all later applications, so it gets one.

    A Serve that is started here is shut down again, unless another application has joined it.
    """
    if _get_global_client(raise_if_no_controller_running=False):
        yield
        return
    port = next(filter(_is_free, count(_PROXY_PORT)))
    if port != _PROXY_PORT:
        _log.warning("port %d is taken, so Ray Serve's own proxy gets %d", _PROXY_PORT, port)
    try:
        try:
            serve.start(proxy_location="HeadOnly", http_options={"port": port})
        except (RayError, TimeoutError) as error:
            advice = "start it yourself, with `serve start`"
            raise ReslensError(
                f"Ray Serve does not start: {first_line(error)}; {advice}"
            ) from error
        yield
    finally:
        if not serve.status().applications:
            serve.shutdown()


def _is_free(port: int) -> bool:
    """Without SO_REUSEADDR, so that the port that this command has reserved counts as taken."""
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False


def _placement(detector: Detector, given: Options, hardware: Hardware) -> Placement:
    """For the models that the detector reads."""
    options = verifying_options(detector, given)
    name, is_trusted, classifier_bytes = options.entailment_model, options.trust_remote_code, 0
    if name:
        classifier_bytes = entailment_bytes(locate_entailment_model(name, is_trusted))
    # A card to each replica, as where a run writes: a verifier takes most of what it finds free.
    _, most = options.worker_range()
    if detector.reads_model:
        name = detector.model
        facts = model_facts(locate_model(name, options.revision, is_trusted))
        dtype = facts.chosen_dtype(options.dtype, uses_gpus(hardware, options))
        placement = place_model(
            facts,
            dtype,
            hardware,
            options,
            most or 2**20,
            writes=True,
            extra_bytes=classifier_bytes,
        )
    else:
        placement = place(classifier_bytes, hardware, options, most or 2**20, writes=True)
    if placement.problem:
        raise ReslensError(f"{name}: {placement.problem}")
    if placement.gpus > 1:
        raise ReslensError(f"{name} needs several GPUs, and a served replica has one")
    return placement


def _resources(placement: Placement) -> dict[str, Any]:
    options = placement.actor_options()
    options.pop("scheduling_strategy", None)  # Serve spreads its replicas itself
    return options
