"""What the user asked of the hardware. None of it changes a run's identity."""

import os
import re
from dataclasses import dataclass

from reslens.core.errors import InputError
from reslens.core.options import work_memory_bytes


@dataclass(frozen=True)
class Resources:
    workers: int | str | None = None  # N, or "MIN:MAX"
    address: str | None = None
    device: str | None = None
    gpus_per_replica: float | None = None
    gpu_memory: float | None = None  # GB on each GPU
    work_memory: int | None = None  # MB beyond the weights
    shard_tokens: int | None = None
    wait: float = 900
    verbose: bool = False

    def __post_init__(self) -> None:
        self.worker_range()
        work_memory_bytes(self.work_memory)
        if self.device not in (None, "cpu", "cuda"):
            raise InputError(f"--device {self.device} is neither cpu nor cuda")
        for name in ("gpus_per_replica", "gpu_memory", "shard_tokens", "wait"):
            if (value := getattr(self, name)) is not None and not 0 < value < 1e12:
                raise InputError(f"--{name.replace('_', '-')} must be above 0")
        if self.gpus_per_replica and self.gpus_per_replica > 1 and self.gpus_per_replica % 1:
            raise InputError("--gpus-per-replica is a share of one GPU, or a whole number")
        if self.device == "cpu" and (self.gpus_per_replica or self.gpu_memory):
            raise InputError("--gpus-per-replica and --gpu-memory do not go with --device cpu")

    @property
    def cluster_address(self) -> str | None:
        address = self.address or os.environ.get("RAY_ADDRESS")
        return None if address in ("", "local") else address

    def worker_range(self) -> tuple[int, int | None]:
        if self.workers is None:
            return 1, None
        found = re.fullmatch(r"([0-9]{1,6})(?::([0-9]{1,6}))?", str(self.workers).strip())
        least, most = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
        if most < max(least, 1):
            raise InputError(f"--workers {self.workers}: give a number, or MIN:MAX such as 1:8")
        return max(least, 1), most
