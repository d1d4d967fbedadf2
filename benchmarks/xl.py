"""A model of GPT-2 XL's shape, with random weights and token ids. It needs no download, Ray or
DuckDB, and runs on CUDA where there is a GPU.

python -m benchmarks.xl [--dtype T] [--prompts 330] [--repeats 3]
python -m benchmarks.xl --whole      `reslens run` on all of epie, with the memory of all processes
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from benchmarks.flops import needed_flops
from benchmarks.measure import RESLENS, matrix_rate, run_command, spread, timed
from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.reading import Reading
from reslens.tasks.models.loading import fuse_activations

CONFIG = GPT2Config(n_layer=48, n_embd=1600, n_head=25)


def random_model(device: str, dtype: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(CONFIG, dtype=getattr(torch, dtype)).eval()


@torch.inference_mode()
def bench_inference(dtype: str, count: int, repeats: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    engine = Engine(fuse_activations(random_model(device, dtype)))
    rng = random.Random(0)  # like idioms: a start token, a common word, and one to three more
    prompts = [
        (50256, rng.randrange(100), *(rng.randrange(50256) for _ in range(rng.randint(1, 3))))
        for _ in range(count)
    ]

    def score() -> None:
        pieces = (residuals for _, residuals in engine.residuals(prompts))
        groups = engine.regroup(pieces, len(set(prompts)))
        Reading.concat([engine.read(group, [[0]] * len(group)) for _, group in groups])

    seconds = [timed(score) for _ in range(repeats + (device == "cuda"))][-repeats:]
    floor = needed_flops(prompts, 48, 1600, 50257) / matrix_rate(device, dtype)
    median = statistics.median(seconds)
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, {dtype}, {engine.sizes}")
    print(f"{count} prompts: {spread(seconds)}, {count / median:,.1f} a second")
    print(f"floor {floor:.2f} s, so {median / floor:.2f} times the floor")
    if device == "cuda":
        print(f"peak GPU memory {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


def bench_whole() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name) / "xl"
        random_model("cpu", "float32").save_pretrained(folder)
        AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
        command = [*RESLENS, "run", "--model", folder, "--db", folder.with_name("xl.duckdb")]
        done = run_command(command, watch_all=True)
    print(f"all of epie: {done.seconds:.0f} s, {done.all_mb / 1000:.2f} GB over all processes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--prompts", type=int, default=330)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--whole", action="store_true")
    args = parser.parse_args()
    bench_whole() if args.whole else bench_inference(args.dtype, args.prompts, args.repeats)


if __name__ == "__main__":
    main()
