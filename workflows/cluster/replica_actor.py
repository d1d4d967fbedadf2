"""A replica as Ray holds it: on the GPUs that Ray gave it, or else on its cores."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from reslens.core.errors import ReslensError
from reslens.core.imports import importing_quickly
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.prompts.sharding import Shard

if TYPE_CHECKING:
    from reslens.tasks.methods.replica import Replica


@dataclass(frozen=True)
class ReplicaSpec:
    files: ModelFiles
    dtype: str
    threads: int
    gpus: float
    work_memory: int | None
    # An argument, not Ray's runtime environment, which is logged and shown on the dashboard.
    hub_token: str | None = field(default=None, repr=False)
    release: str = version("reslens")


class ReplicaActor:
    _replica: "Replica"

    def __init__(self, spec: ReplicaSpec) -> None:
        self._spec = spec

    def placed(self) -> None:
        """Returns once Ray has found this actor a node."""

    def load(self) -> str | None:
        """Load and check the model. Returns a warning, if there is one."""
        spec, node = self._spec, os.uname().nodename
        if spec.release != version("reslens"):
            raise ReslensError(f"{node} has reslens {version('reslens')}, not {spec.release}")
        if spec.hub_token:
            os.environ["HF_TOKEN"] = spec.hub_token
        with importing_quickly():
            import torch

            from reslens.tasks.methods.replica import Replica
            from reslens.tasks.models import loading

        torch.set_num_threads(spec.threads)
        on_gpu = spec.gpus > 0 and torch.cuda.is_available()
        device = "cpu" if not on_gpu else "auto" if spec.gpus > 1 else "cuda"
        if on_gpu and spec.gpus < 1:  # Ray only counts shares; it does not enforce them
            torch.cuda.set_per_process_memory_fraction(spec.gpus)
        model = loading.load_model(spec.files, spec.dtype, device)
        with loading.naming(spec.files.name):
            self._replica = Replica(model, loading.load_tokenizer(spec.files), spec.work_memory)
        if spec.gpus and not on_gpu:
            return f"torch cannot use the GPU that Ray gave it on {node}, so it runs on the CPU"
        return None

    def score(self, shard: Shard, task: Callable[["Replica", Shard], Any]) -> Any:
        return task(self._replica, shard)
