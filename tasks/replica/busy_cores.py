"""torch's threads spin while the cores are free, and sleep while other programs want them.

A thread that spins at the end of an operation keeps its core from the thread that it waits for. So
beside other programs, spinning makes a model several times slower. Sleeping costs 20 to 50% on free
cores. OpenMP reads its choice only once, but it stops spinning by itself while a process has more
OpenMP threads than cores. So an idle team of threads is kept for as long as the cores are busy.
"""

import ctypes
import os
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

_BUSY = 0.25  # seconds that this process's threads wait for a core, in each second
_LOOK_SECONDS, _RETRY_SECONDS, _LONGEST_SLEEP_SECONDS = 1.0, 0.2, 8.0


@cache
def share_busy_cores() -> None:
    """For the rest of this process. It does nothing off Linux, or if the user has made a choice."""
    if os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
        return
    if Path("/proc/self/schedstat").exists() and hasattr(_torch_libraries(), "GOMP_parallel"):
        threading.Thread(target=_watch, name="reslens-busy-cores", daemon=True).start()


def _watch() -> None:
    while True:
        is_busy, seconds = _cores_are_busy(_LOOK_SECONDS), 1.0
        while is_busy:
            leader = threading.Thread(target=_keep_idle_team, args=(seconds,), daemon=True)
            leader.start()
            leader.join()
            # Only spinning threads tell: those that sleep also wait a moment whenever they wake.
            is_busy = _cores_are_busy(_RETRY_SECONDS)
            seconds = min(2 * seconds, _LONGEST_SLEEP_SECONDS)


def _cores_are_busy(seconds: float) -> bool:
    before = _seconds_waited()
    time.sleep(seconds)
    after = _seconds_waited()
    return sum(after[thread] - before[thread] for thread in after.keys() & before) > _BUSY * seconds


def _seconds_waited() -> dict[str, float]:
    """For a core, by each thread of this process."""
    waited = {}
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has just ended
            waited[thread.name] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    return waited


def _keep_idle_team(seconds: float) -> None:
    """The team lasts as long as the thread that calls this."""
    libraries = _torch_libraries()
    libraries.GOMP_parallel(libraries.getpid, None, (os.cpu_count() or 1) + 1, 0)
    time.sleep(seconds)


def _torch_libraries() -> ctypes.CDLL:
    """Finds a name in the libraries that torch links to. scikit-learn brings another OpenMP."""
    return ctypes.CDLL(torch._C.__file__)
