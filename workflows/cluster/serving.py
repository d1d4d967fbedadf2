"""Verifiers as a Ray Serve deployment, whose replicas follow the load.

The HTTP application stays in the driver. So its key and its limits are the same as on one machine,
the cluster opens no port, and a request whose replica dies goes to another.
"""

import logging
import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import get_token
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle

from reslens.core.errors import ReslensError, first_line
from reslens.core.options import VERIFIER_OPTIONS, Options
from reslens.tasks.detector.detector import Detector
from reslens.tasks.models.facts import model_facts
from reslens.tasks.models.model_files import locate_model
from reslens.workflows.cluster.placement import Placement, place_model, uses_gpus
from reslens.workflows.cluster.ray_session import RaySession
from reslens.workflows.service.batching import MOST_IN_A_BATCH, Batcher, Outcome
from reslens.workflows.service.verifier import Row, Verifier, verifying_options

_TRIES = 3  # a request that kills this many replicas is given up
_WAITING_FOR_A_REPLICA = 4  # on average; with more, another replica starts
_UPSCALE_SECONDS = 10


class VerifierReplica:
    def __init__(
        self, detector: Detector, options: dict[str, Any], threads: int, hub_token: str | None
    ) -> None:
        import torch

        if hub_token:
            os.environ["HF_TOKEN"] = hub_token
        torch.set_num_threads(threads)
        self._batcher = Batcher(Verifier(detector, **options).outcomes)

    async def check(self, row: Row) -> Outcome:
        return await self._batcher(row)


class ServedCheck:
    def __init__(self, handle: DeploymentHandle[Any], most_replicas: int) -> None:
        self._handle = handle
        self.most_replicas = most_replicas

    async def __call__(self, row: Row) -> Outcome:
        for _ in range(_TRIES):
            try:
                outcome: Outcome = await self._handle.check.remote(row)
            except RayActorError:
                continue
            return outcome
        return ReslensError(f"{_TRIES} replicas died while they held this request")


@contextmanager
def on_ray_serve(detector: Detector, options: Options) -> Iterator[ServedCheck]:
    """Other applications on the cluster are left as they are."""
    with RaySession(options) as session:
        placement = _placement(detector, options, session)
        session.connect()
        name = f"reslens-{secrets.token_hex(4)}"
        deployment = serve.deployment(
            ray_actor_options=_resources(placement),
            max_ongoing_requests=2 * MOST_IN_A_BATCH,
            autoscaling_config={
                "min_replicas": placement.least,
                "max_replicas": placement.most,
                "target_ongoing_requests": _WAITING_FOR_A_REPLICA,
                "upscale_delay_s": _UPSCALE_SECONDS,
            },
            logging_config={"enable_access_log": False},
        )(VerifierReplica)
        arguments = (detector, options.changed(*VERIFIER_OPTIONS), math.ceil(placement.cpus))
        if not options.verbose:
            logging.getLogger("ray.serve").setLevel(logging.ERROR)
        serve.start(proxy_location="Disabled")
        try:
            try:
                handle = serve.run(
                    deployment.bind(*arguments, get_token()), name=name, route_prefix=None
                )
            except RuntimeError as error:
                cause = str(error).strip().splitlines()[-1]
                raise ReslensError(f"{first_line(error)} {cause}") from error
            yield ServedCheck(handle, placement.most)
        finally:
            serve.delete(name)


def _placement(detector: Detector, given: Options, session: RaySession) -> Placement:
    options = verifying_options(detector, given)
    facts = model_facts(locate_model(detector.model, options.revision, options.trust_remote_code))
    dtype = facts.chosen_dtype(options.dtype, uses_gpus(session.hardware, options))
    _, most = options.worker_range()
    # A card to each replica, as where a run writes: a verifier takes most of what it finds free.
    placement = place_model(facts, dtype, session.hardware, options, most or 2**20, writes=True)
    if placement.problem:
        raise ReslensError(f"{detector.model}: {placement.problem}")
    if placement.gpus > 1:
        raise ReslensError(f"{detector.model} needs several GPUs, and a served replica has one")
    return placement


def _resources(placement: Placement) -> dict[str, Any]:
    options = placement.actor_options()
    options.pop("scheduling_strategy", None)  # Serve spreads its replicas itself
    return options
