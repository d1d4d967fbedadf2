"""What a run's fair share of a busy machine gains, and what it costs on a free one.

python -m benchmarks.busy_machine [--only free|busy] [--repeats 3]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from benchmarks.measure import RESLENS, run_command, spread
from benchmarks.workloads import MODEL
from reslens.core.job_limits import usable_cpus

WORK = {
    "reading": ["--dataset", "epie-sentences", "--limit", "1000"],
    "writing": ["--dataset", "idioms", "--limit", "8", "--match", "text", "--samples", "4"],
}
SETTINGS = {
    "reslens's defaults": {},
    "Ray's and OpenMP's": {"RAY_worker_niceness": "15", "GOMP_SPINCOUNT": "300000"},
}


def seconds_of_run(work: list[str], variables: dict[str, str]) -> float:
    untuned = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, untuned | variables, True):
        command = [*RESLENS, "run", "--model", MODEL, "--device", "cpu", *work]
        return run_command([*command, "--db", Path(folder, "results.duckdb")]).seconds


@contextmanager
def other_programs(count: int) -> Iterator[None]:
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for other in others:
            other.kill()
            other.wait()


def compare(title: str, repeats: int) -> None:
    for name, work in WORK.items():
        times: dict[str, list[float]] = {setting: [] for setting in SETTINGS}
        for _ in range(repeats):
            for setting, variables in SETTINGS.items():
                times[setting].append(seconds_of_run(work, variables))
        ours, theirs = map(statistics.median, times.values())
        each = "; ".join(f"{setting} {spread(seconds)}" for setting, seconds in times.items())
        print(f"{title}, {name}: {each}; {ours / theirs:.3f} times as long", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["free", "busy"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.only != "busy":
        compare("free", args.repeats)
    if args.only != "free":
        with other_programs(max(1, usable_cpus() // 2)):
            compare("half of the cores busy", args.repeats)


if __name__ == "__main__":
    main()
