"""Timing and memory, measured the same way in every benchmark."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

RESLENS = [sys.executable, "-m", "reslens"]


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def spread(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def megabytes(field: str, pid: int | str = "self") -> float:
    """Of a process, by a field of /proc/self/status such as VmRSS."""
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def matrix_rate(device: str = "cpu", dtype: str = "float32") -> float:
    """FLOP/s of a large product, by the library that reslens uses for it."""
    import torch

    from reslens.tasks.lens import throughput

    return throughput.matrix_rate(torch.device(device), getattr(torch, dtype))


@dataclass(frozen=True)
class Finished:
    seconds: float
    own_mb: float  # the command's own process, at its peak
    all_mb: float  # with all that it started, shared pages counted once; 0 unless asked for


def run_command(command: Sequence[str | Path], watch_all: bool = False) -> Finished:
    """Watching every process's memory costs time, so it is for runs whose time is not the point."""
    import psutil  # benchmarks.xl imports this module on machines without it

    start, own, together = time.perf_counter(), 0, 0
    output = None if os.environ.get("BENCH_VERBOSE") else subprocess.DEVNULL
    process = psutil.Popen(command, stdout=output, stderr=output)
    while True:
        with suppress(psutil.TimeoutExpired):
            if status := process.wait(0.1):
                raise SystemExit(f"exit {status} from {command}; BENCH_VERBOSE=1 shows why")
            return Finished(time.perf_counter() - start, own / 1e6, together / 1e6)
        with suppress(psutil.Error):
            own = max(own, process.memory_info().rss)
            if watch_all:
                family = (process, *process.children(recursive=True))
                together = max(together, sum(p.memory_full_info().pss for p in family))
