"""Loading a model in this process, where no placement has chosen its dtype and its devices."""

from typing import Any

import torch

from reslens.core.errors import ReslensError
from reslens.core.job_limits import available_memory
from reslens.core.options import GIGABYTE, Options
from reslens.tasks.models import devices, loading
from reslens.tasks.models.facts import model_facts
from reslens.tasks.models.model_files import ModelFiles

_MOST_OF_ONE_CARD = 2 / 3  # larger weights are spread, to leave room for the work


def load_here(files: ModelFiles, options: Options) -> Any:
    """A model that does not fit is refused before its weights are fetched."""
    device, facts = devices.pick_device(options.device), model_facts(files)
    on_gpu = device != "cpu"
    dtype = facts.chosen_dtype(options.dtype, on_gpu)
    limit = facts.weight_limit(dtype, on_gpu, options.most_weight_bytes)
    weights = limit or facts.weight_bytes(dtype, on_gpu)

    free = _free_memory(device)
    if limit is None and len(free) > 1 and weights > _MOST_OF_ONE_CARD * free[0]:
        device = "auto"
    room = sum(free) if device == "auto" else free[0]
    if weights > room:
        raise ReslensError(
            f"{files.name}: its weights take {weights / GIGABYTE:.1f} GB in {dtype}, and "
            f"{room / GIGABYTE:.1f} GB is free{facts.offloading_advice(dtype, free[0])}"
        )
    return loading.load_model(files, dtype, device, limit)


def _free_memory(device: str) -> list[int]:
    """On each device that the name stands for. A plain "cuda" stands for all that are visible."""
    if device == "cpu":
        return [available_memory()]
    names = [device]
    if device == "cuda":
        names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [devices.free_gpu_memory(torch.device(name)) for name in names]
