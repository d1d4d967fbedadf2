"""`reslens run` on epie with all weights in memory, and then with `--weight-memory`.

python -m benchmarks.offloading [--model M] [--weight-memory GB] [--keep FOLDER]

It exits with 1 unless the second has the first's id and numbers, in a replica of at most 3.5 GB and
in at most 1.3 times the CPU seconds.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from benchmarks.measure import RESLENS, megabytes
from reslens.storage.database import Database

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MOST_GIGABYTES, MOST_TIME, MOST_DIFFERENCE = 3.5, 1.3, 1e-3


@dataclass(frozen=True)
class MeasuredRun:
    seconds: float
    cpu_seconds: float  # of all its processes
    replica_cpu_seconds: float
    replica_gigabytes: float  # its greatest resident size, with loading and with mapped files
    layers: pa.Table

    def __str__(self) -> str:
        return (
            f"{self.seconds:.0f} s, {self.cpu_seconds:.0f} CPU s, of which "
            f"{self.replica_cpu_seconds:.0f} in a replica of {self.replica_gigabytes:.2f} GB"
        )


def measure(model: str, db: Path, *options: str) -> MeasuredRun:
    if db.exists():
        raise SystemExit(f"{db} exists, and its run would not be made again")
    command = [*RESLENS, "run", "--model", model, "--device", "cpu", "--workers", "1", "--db", db]
    start = time.perf_counter()
    driver = psutil.Popen([*command, *options], stdout=subprocess.DEVNULL)
    cpu_seconds: dict[psutil.Process, float] = {}
    replica_megabytes: dict[psutil.Process, float] = {}
    while driver.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):  # a process has just ended
            for process in (driver, *driver.children(recursive=True)):
                cpu_seconds[process] = sum(process.cpu_times()[:2])
                if process.name().startswith("ray::Replica"):
                    replica_megabytes[process] = megabytes("VmHWM", process.pid)
        time.sleep(0.25)
    seconds = time.perf_counter() - start
    if driver.returncode:
        raise SystemExit(driver.returncode)
    ((replica, peak),) = replica_megabytes.items()
    with Database(db).reading() as connection:
        layers = pa.table(connection.sql("FROM layers ORDER BY example_id, position, layer"))
    total = sum(cpu_seconds.values())
    return MeasuredRun(seconds, total, cpu_seconds[replica], peak * 2**20 / 1e9, layers)


def greatest_difference(first: pa.Table, second: pa.Table) -> float:
    """Over all columns of floats."""
    names = [field.name for field in first.schema if pa.types.is_floating(field.type)]
    ours, theirs = (
        np.stack([table[name].fill_null(0).to_numpy() for name in names])
        for table in (first, second)
    )
    return float(np.abs(ours - theirs).max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--weight-memory", default="1")
    parser.add_argument("--keep", type=Path, help="a folder for the two databases")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, limit = args.keep or Path(scratch), ["--weight-memory", args.weight_memory]
        resident = measure(args.model, folder / "resident.duckdb")
        print(f"resident:  {resident}", flush=True)
        offloaded = measure(args.model, folder / "offloaded.duckdb", *limit)
        print(f"offloaded: {offloaded}")

    same_id = offloaded.layers["run_id"].equals(resident.layers["run_id"])
    difference = greatest_difference(offloaded.layers, resident.layers)
    ratio = offloaded.cpu_seconds / resident.cpu_seconds
    print(f"{'the same id' if same_id else 'ANOTHER ID'}, and {ratio:.2f} times the CPU seconds")
    print(f"{len(resident.layers):,} layer rows differ by at most {difference:.1g}")
    is_cheap = offloaded.replica_gigabytes <= MOST_GIGABYTES and ratio <= MOST_TIME
    return 0 if same_id and difference <= MOST_DIFFERENCE and is_cheap else 1


if __name__ == "__main__":
    sys.exit(main())
