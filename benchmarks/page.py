"""The cost of a report, the size of its page and the time to open it. From the repository's root:

python -m benchmarks.page [--sizes 330 200000] [--layers 12] [--prompts 5000]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from playwright.sync_api import Browser, sync_playwright

from reslens.core.files import PAGE
from reslens.storage.records import StoredRun
from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.report.report_files import generation_report, run_report
from tests.report.chromium import QUIET, find_chromium
from tests.synthetic import synthetic_run

LIMIT = 10_000_000
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def with_real_bulk(run: StoredRun) -> StoredRun:
    """Prompts of 200 characters and 50,000 distinct tokens, so that sizes are not flattered."""
    predictions, layers = run.rows.predictions, run.rows.layers
    prompts = [prompt.rjust(200, "x") for prompt in predictions["prompt"].to_pylist()]
    vocabulary = pa.array([f" word{index}" for index in range(50_000)])
    top = vocabulary.take(np.random.default_rng(0).integers(len(vocabulary), size=len(layers)))
    predictions = predictions.set_column(
        predictions.column_names.index("prompt"), "prompt", [prompts]
    )
    layers = layers.set_column(layers.column_names.index("top_token"), "top_token", top)
    return replace(run, rows=replace(run.rows, predictions=predictions, layers=layers))


def seconds_to_open(browser: Browser, content: bytes) -> float:
    """The median of three, from navigation to the first frame with a token's layers in it."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / PAGE
        path.write_bytes(content)
        for _ in range(3):
            page = browser.new_page()
            start = time.perf_counter()
            page.goto(path.as_uri())
            page.locator(".rl-layer").first.wait_for()
            page.evaluate(PAINTED)
            seconds.append(time.perf_counter() - start)
            page.close()
    return statistics.median(seconds)


def measure(browser: Browser, name: str, report: Callable[[], dict[str, bytes]]) -> None:
    start = time.process_time()
    content = report()[PAGE]
    drawing = time.process_time() - start
    opening = seconds_to_open(browser, content)
    print(f"| {name} | {drawing:.1f} | {len(content) / 1e6:.1f} | {opening:.2f} |", flush=True)
    if len(content) >= LIMIT:
        raise SystemExit("the page is not under 10 MB")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the reports of synthetic runs.")
    parser.add_argument("--sizes", type=int, nargs="+", default=[330, 200_000])
    parser.add_argument("--layers", type=int, default=12, help="blocks")
    parser.add_argument("--prompts", type=int, default=5000, help="of the larger generation")
    options = parser.parse_args()
    if (chromium := find_chromium()) is None:
        raise SystemExit("chromium is not on PATH")
    print("| report | CPU seconds to draw | page, MB | seconds to open |")
    print("| --- | --- | --- | --- |")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        for size in options.sizes:
            run = with_real_bulk(synthetic_run(size, options.layers))
            measure(browser, f"{size:,} examples", partial(run_report, run, analyse(run)))
        for prompts, tokens in ((1, 500), (options.prompts, 64)):
            run = synthetic_run(prompts, options.layers, kind="generate", max_tokens=tokens)
            report = partial(generation_report, with_real_bulk(run))
            measure(browser, f"generation, {prompts:,} × {tokens} tokens", report)
        browser.close()


if __name__ == "__main__":
    main()
