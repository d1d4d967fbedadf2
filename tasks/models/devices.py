"""Which device this process uses, how much memory it has there, and how it fails."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from reslens.core.errors import InputError, first_line

# Only torch's own GPU allocator raises OutOfMemoryError. The others say so in a RuntimeError.
_NO_MEMORY = re.compile(
    r"out of memory|_ALLOC(ATION)?_FAILED|cudaErrorMemoryAllocation|DefaultCPUAllocator"
    r"|bad_alloc|Cannot allocate memory"
)
# CUDA's own errors are AcceleratorErrors. Its libraries and Triton raise a RuntimeError.
_DEVICE_FAILURE = re.compile(r"CUDA (driver )?error|CU(BLAS|DNN|SOLVER)_STATUS_|Error \[CUDA\]")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also where a library, or reslens, has raised an error of its own from that one."""
    if error is None:
        return False
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, RuntimeError | OSError) and _NO_MEMORY.search(str(error)):
        return True
    return is_out_of_memory(error.__cause__)


def device_failure(error: BaseException | None) -> str | None:
    """What the GPU reported, if it is behind `error`. This process cannot use it any more."""
    if error is None or is_out_of_memory(error):
        return None
    if isinstance(error, torch.AcceleratorError) or (
        isinstance(error, RuntimeError) and _DEVICE_FAILURE.search(str(error))
    ):
        return first_line(error)
    return device_failure(error.__cause__)


def pick_device(requested: str | None) -> str:
    """What `load_model` takes. A GPU that was asked for has run a product, or this says why not."""
    device = requested or ("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"(cpu|cuda)(:\d+)?", device):
        raise InputError(f"--device {device} is neither cpu nor cuda, and reslens runs on no other")
    if device.startswith("cpu"):
        return "cpu"
    if cause := _why_unusable(device):
        raise InputError(f"--device {device}: torch finds no GPU that it can use: {cause}")
    return device


def free_gpu_memory(device: torch.device) -> int:
    """What this process may still take. That includes what torch keeps from freed tensors."""
    free, total = torch.cuda.mem_get_info(device)
    share = total * torch.cuda.get_per_process_memory_fraction(device)
    within_reach = min(free + torch.cuda.memory_reserved(device), share)
    return int(within_reach - torch.cuda.memory_allocated(device))


@contextmanager
def default_device_aside() -> Iterator[None]:
    """A tensor that names no device is on the CPU, whatever the caller has made torch's default."""
    # It would slow every operation a little, so it is entered only where it changes anything.
    with nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
        yield


def _why_unusable(device: str) -> str | None:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    # An old driver or an unsupported card is named in a warning, and the error says less.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            square = torch.ones(8, 8, device=device)
            (square @ square).cpu()
        except RuntimeError as error:
            causes = [first_line(error)]
            if caught:
                causes.append(first_line(Warning(caught[0].message)))
            return "; ".join(causes)
    return None
