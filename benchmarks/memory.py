"""Memory beyond the weights, for one long answer, and for prompts of 512 tokens as models grow.

python -m benchmarks.memory
"""

import multiprocessing
import random
from pathlib import Path

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from benchmarks.measure import megabytes
from benchmarks.workloads import MODEL
from reslens import Lens
from reslens.tasks.forward.sizes import MEGABYTE
from reslens.tasks.lens.engine import Engine


@torch.inference_mode()
def rise(vocabulary: int, layers: int, prompts: int, work_memory: int) -> float:
    config = GPT2Config(
        vocab_size=vocabulary, n_layer=layers, n_embd=128, n_head=2, bos_token_id=0, eos_token_id=0
    )
    engine = Engine(GPT2LMHeadModel(config).eval(), work_memory * MEGABYTE)
    rng = random.Random(0)
    sequences = [tuple(rng.choices(range(1000), k=512)) for _ in range(prompts)]
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    for _, group in engine.regroup((r for _, r in engine.residuals(sequences)), prompts):
        engine.read(group, [[0]] * len(group))
    return megabytes("VmHWM") - before


def rise_for_given_answer(tokens: int) -> float:
    """With GPT-2's shape, but a longer context, and the default --work-memory."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    lens = Lens(GPT2LMHeadModel(GPT2Config(n_positions=2048)).eval(), tokenizer)
    lens.score("A", ["word"])
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    assert lens.score("A", [" word" * tokens])["n_tokens"][0].as_py() == tokens
    return megabytes("VmHWM") - before


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        found = fresh.apply(rise_for_given_answer, [2000])
    print(f"a given answer of 2,000 tokens: {found:.0f} MB", flush=True)
    cases = [(8_000, 4, 64, 512), (256_000, 4, 64, 512), (256_000, 48, 64, 512)]
    cases += [(256_000, 4, 640, 512), (256_000, 4, 640, 64)]
    print("vocabulary  layers  prompts  --work-memory  rise in MB")
    for case in cases:
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            found = fresh.apply(rise, case)
        print("{:>10,}  {:>6}  {:>7}  {:>13}  {:>10.0f}".format(*case, found), flush=True)


if __name__ == "__main__":
    main()
