"""One replica with every core, beside one replica for each core.

python -m benchmarks.replicas [--sentences 1500] [--repeats 2]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.measure import RESLENS, Finished, run_command, spread
from benchmarks.workloads import MODEL
from reslens.workflows.cluster.hardware import local_hardware


def run(workers: int, sentences: str, watch_all: bool = False) -> Finished:
    command = [*RESLENS, "run", "--model", MODEL, "--device", "cpu", "--dataset", "epie-sentences"]
    with tempfile.TemporaryDirectory() as folder:
        options = ["--limit", sentences, "--workers", str(workers)]
        return run_command([*command, *options, "--db", Path(folder, "results.duckdb")], watch_all)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", default="1500")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    cores = local_hardware().kinds[0].cpus
    times: dict[int, list[float]] = {1: [], cores: []}
    for _ in range(args.repeats):
        for workers, seconds in times.items():
            seconds.append(run(workers, args.sentences).seconds)
    for workers, seconds in times.items():
        memory = run(workers, "400", watch_all=True).all_mb  # apart, as watching costs time
        print(f"{workers} x {cores // workers} threads: {spread(seconds)}, {memory:,.0f} MB in all")


if __name__ == "__main__":
    main()
