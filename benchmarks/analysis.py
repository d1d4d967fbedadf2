"""Time and memory of the analysis, on synthetic runs. From the repository's root:

python -m benchmarks.analysis [--sizes 330 20000 200000] [--layers 12 48] [--memory]
python -m benchmarks.analysis --sizes 50000 --layers 80 --probe-width 8192
"""

import argparse
import resource
import statistics
import sys
import time
import tracemalloc
from dataclasses import replace

import numpy as np
import pyarrow as pa

from reslens.storage.records import EMBEDDINGS, StoredRun, column_of
from reslens.tasks.analysis.analyse import analyse
from tests.synthetic import synthetic_run

PROBED_LAYERS = (1, 2, 3, 4)
DISTINCT_TOKENS = 20_000


def probed_run(n: int, n_layers: int, width: int) -> StoredRun:
    """With states, and with as many different tokens as a large run emits."""
    run = synthetic_run(n, n_layers, states=PROBED_LAYERS, width=width)
    rng, ids = np.random.default_rng(0), np.arange(min(n, DISTINCT_TOKENS), dtype=np.int32)
    vectors = column_of(rng.standard_normal((len(ids), width), np.float32))
    tokens = run.rows.tokens
    column = tokens.column_names.index("token_id")
    tokens = tokens.set_column(column, "token_id", pa.array(rng.choice(ids, n)))
    embeddings = pa.table([ids, vectors], schema=EMBEDDINGS)
    return replace(run, rows=replace(run.rows, tokens=tokens, embeddings=embeddings))


def measure(n: int, n_layers: int, repeats: int, memory: bool, width: int | None) -> str:
    run = probed_run(n, n_layers, width) if width else synthetic_run(n, n_layers, width=768)
    seconds, cpu_seconds = [], []
    for _ in range(repeats):
        start, cpu_start = time.perf_counter(), time.process_time()
        analyse(run)
        seconds.append(time.perf_counter() - start)
        cpu_seconds.append(time.process_time() - cpu_start)
    peak = "-"
    if memory:  # in a pass of its own, as tracing slows the work
        tracemalloc.start()
        analyse(run)
        peak = f"{tracemalloc.get_traced_memory()[1] / 1e6:,.0f}"
        tracemalloc.stop()
    rows = sum(table.nbytes for table in run.rows.tables().values()) / 1e6
    times = f"{statistics.median(seconds):.2f} | {statistics.median(cpu_seconds):.2f}"
    return f"| {n:,} | {n_layers + 1} | {times} | {rows:,.0f} | {peak} |"


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the analysis on synthetic runs.")
    parser.add_argument("--sizes", type=int, nargs="+", default=[330, 20_000, 200_000])
    parser.add_argument("--layers", type=int, nargs="+", default=[12, 48], help="blocks")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--memory", action="store_true", help="trace the peak of array memory")
    parser.add_argument("--probe-width", type=int, help="store states of this width")
    options = parser.parse_args()
    print("| examples | layers | seconds | CPU seconds | rows, MB | peak beyond rows, MB |")
    print("| --- | --- | --- | --- | --- | --- |")
    for n_layers in options.layers:
        for n in options.sizes:
            print(
                measure(n, n_layers, options.repeats, options.memory, options.probe_width),
                flush=True,
            )
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    print(f"\nThe process, rows included, held {peak:.2f} GB at most.")


if __name__ == "__main__":
    main()
