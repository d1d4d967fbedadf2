"""The cores and memory that this machine, its container or its Slurm job allows this process."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIPS = Path("/proc/self/cgroup")


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cpus or 1, *_cpu_limits()]))


def available_memory() -> int:
    import psutil  # `reslens.workflows.check` imports this module on machines without it

    return min([psutil.virtual_memory().available, *_memory_limits()])


def _cpu_limits() -> Iterator[int]:
    for folder in _cgroup_folders():
        numbers = _numbers_in(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(numbers) > 1:  # without a limit there is only the period
            quota, period = numbers[:2]
            yield quota // period
    if cpus := _slurm_cpus():
        yield cpus


def _memory_limits() -> Iterator[int]:
    """In bytes. Slurm's grant counts too, since not every site enforces it with a cgroup."""
    for folder in _cgroup_folders():
        yield from _numbers_in(folder, "memory.max", "memory.limit_in_bytes")
    megabytes = _slurm_number("MEM_PER_NODE") or _slurm_number("MEM_PER_CPU") * _slurm_cpus()
    if megabytes:
        yield megabytes * 2**20


def _cgroup_folders() -> Iterator[Path]:
    """A limit may be set on this process's groups, or on any group above them."""
    if not _CGROUP_MEMBERSHIPS.exists():
        return
    for line in _CGROUP_MEMBERSHIPS.read_text().splitlines():
        _, controllers, group = line.split(":", 2)  # version 2 names no controllers
        for level in (Path(group), *Path(group).parents):
            yield _CGROUP_ROOT / controllers / level.relative_to("/")


def _numbers_in(folder: Path, *files: str) -> list[int]:
    """Without "max" and -1, which say that there is no limit."""
    words = []
    for name in files:
        with suppress(OSError):
            words += (folder / name).read_text().split()
    return [int(word) for word in words if word.isdigit()]


def _slurm_cpus() -> int:
    return _slurm_number("CPUS_PER_TASK") or _slurm_number("CPUS_ON_NODE")


def _slurm_number(name: str) -> int:
    """Zero where the variable is not set."""
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdigit() else 0
