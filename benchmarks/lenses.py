"""Fitted lenses: the time to fit and to use one, the memory of a fit, and the peers' numbers.

python -m benchmarks.lenses fit --text FILE [--tokens 50000]
python -m benchmarks.lenses cost --lens FILE [--repeats 5]
python -m benchmarks.lenses memory
python -m benchmarks.lenses peer [--peer-python .venv-peers/bin/python]
python -m benchmarks.lenses parts [--model ID] [--peer-python .venv-peers/bin/python]
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import reslens
from benchmarks import workloads
from benchmarks.measure import RESLENS, megabytes, run_command, spread, timed
from benchmarks.workloads import MODEL
from reslens.tasks.lens import fit_regression, fit_tasks
from reslens.tasks.lens.engine import Engine

TEXT = "The Eiffel Tower is in Paris, and great minds think alike."


def fit(arguments: argparse.Namespace) -> None:
    """The whole command, beside transformers' blocks alone: loaded, and without the head."""
    model, tokenizer = AutoModel.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    count = arguments.tokens + fit_regression.FOLLOWING_TOKENS
    ids = fit_regression.first_tokens(
        [arguments.text.read_text()], tokenizer, len(tokenizer), count
    )
    batches, _ = fit_regression.cut_spans(
        ids, arguments.tokens, tokenizer.bos_token_id, model.config.n_positions
    )

    @torch.inference_mode()
    def forward() -> None:
        for batch in batches:
            model(torch.tensor(batch), use_cache=False)

    alone = timed(forward)
    with tempfile.TemporaryDirectory() as folder:
        options = [
            "--dataset",
            arguments.text,
            "--tokens",
            str(arguments.tokens),
            "--out",
            f"{folder}/lens",
        ]
        whole = run_command([*RESLENS, "fit-lens", "--model", MODEL, *options]).seconds
    print(f"forward passes {alone:.1f} s, fit-lens {whole:.1f} s: {whole / alone:.2f} times")


def cost(arguments: argparse.Namespace) -> None:
    plain, fitted = reslens.Lens(MODEL), reslens.Lens(MODEL, lens=arguments.lens)
    prompts = workloads.idioms(AutoTokenizer.from_pretrained(MODEL))
    for name, argument in (("trace", prompts), ("generate", "Alan Turing")):
        calls = [partial(getattr(lens, name), argument) for lens in (plain, fitted)]
        times = np.array([list(map(timed, calls)) for _ in range(arguments.repeats + 1)])[
            1:
        ].T.tolist()
        ratio = statistics.median(times[1]) / statistics.median(times[0])
        print(f"{name:<9} plain {spread(times[0])}, fitted {spread(times[1])}: {ratio:.2f} times")


@torch.inference_mode()
def rise(width: int, layers: int, at_once: int) -> float:
    """A replica's memory beyond the weights, during one piece of work."""
    sizes = {"n_embd": width, "n_inner": width, "n_layer": layers, "n_head": 2, "vocab_size": 1000}
    engine = Engine(GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval())
    batch = np.random.default_rng(0).integers(1000, size=(4, 256))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    shard = fit_regression.RegressionShard([batch], range(at_once))
    fit_tasks.sum_shard(SimpleNamespace(engine=engine), shard)
    return megabytes("VmHWM") - before


def memory(_: argparse.Namespace) -> None:
    print("width  layers  at once  sums in MB  rise in MB")
    for width, layers, at_once in ((512, 80, 80), (512, 80, 10), (512, 10, 10)):
        with multiprocessing.get_context("fork").Pool(1) as fresh:
            megabytes_risen = fresh.apply(rise, (width, layers, at_once))
        sums = at_once * fit_regression.layer_bytes(width) / 2**20
        print(
            f"{width:>5}  {layers:>6}  {at_once:>7}  {sums:>10.0f}  {megabytes_risen:>10.0f}",
            flush=True,
        )


def peer(arguments: argparse.Namespace) -> None:
    script = Path(__file__).parent / "peers" / "tuned_lens_peer.py"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([arguments.peer_python, script, MODEL, TEXT, folder], check=True)
        theirs = np.load(Path(folder) / "cross_entropy.npy")
        layers = reslens.Lens(MODEL, lens=folder).inspect(TEXT).layers
    ours = layers["cross_entropy"].drop_null().to_numpy().reshape(theirs.shape)
    print(f"largest difference over {theirs.size} cross-entropies: {abs(ours - theirs).max():.1e}")
    if not np.allclose(ours, theirs, rtol=0, atol=5e-3):
        raise SystemExit("reslens and tuned-lens disagree")


def parts(arguments: argparse.Namespace) -> None:
    """`inspect --parts` against TransformerLens's direct logit attribution."""
    text, word = "The Eiffel Tower is in the city of", "Paris"
    command = [*RESLENS, "inspect", text, "--model", arguments.model, "--track", word]
    printed = subprocess.run([*command, "--parts", "--json"], check=True, stdout=subprocess.PIPE)
    view = json.loads(printed.stdout)
    token_ids = [row["token_id"] for row in view["layers"] if row["layer"] == 0]
    word_id = AutoTokenizer.from_pretrained(arguments.model).encode(
        f" {word}", add_special_tokens=False
    )[0]
    script = Path(__file__).parent / "peers" / "transformer_lens_parts.py"
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "parts.npy"
        peer_arguments = [arguments.model, json.dumps(token_ids), str(word_id), out]
        subprocess.run([arguments.peer_python, script, *peer_arguments], check=True)
        theirs = np.load(out)
    ours = [row["centred_contribution"] for row in view["parts"] if row["part"] != "bias"]
    largest = abs(np.reshape(ours, theirs.shape) - theirs).max()
    print(f"largest difference over {theirs.size} parts: {largest:.1e}")
    if not largest <= 5e-3:
        raise SystemExit("reslens and TransformerLens disagree")


def main() -> None:
    benchmarks = {function.__name__: function for function in (fit, cost, memory, peer, parts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tokens", type=int, default=50_000)
    parser.add_argument("--lens")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peer-python", default=".venv-peers/bin/python")
    arguments = parser.parse_args()
    if arguments.benchmark == "fit" and not arguments.text:
        parser.error("fit needs --text")
    if arguments.benchmark == "cost" and not arguments.lens:
        parser.error("cost needs --lens")
    benchmarks[arguments.benchmark](arguments)


if __name__ == "__main__":
    main()
