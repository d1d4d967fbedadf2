"""Reading answers with their context: against a plain script, and in memory.

python -m benchmarks.contexts [--sources 2] [--only speed|memory]

RESLENS_SHARED_DIR names a folder that holds inputs/ragtruth.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import reslens
from benchmarks.measure import megabytes
from benchmarks.workloads import CHAT_MODEL
from reslens.tasks.data.contexts import context_text

OPTIONS: dict[str, Any] = {
    "chat": True,
    "lens_layers": "final",
    "prompt_column": "question",
    "context_column": "context",
    "response_column": "response",
}
LONG_CONTEXT_TOKENS = 8000


def first_sources(folder: Path, count: int) -> list[dict[str, Any]]:
    """All answers to the first sources of each task."""
    rows = []
    for task in ("qa", "summary", "data2txt"):
        lines = (folder / f"{task}.jsonl").read_text().splitlines()
        of_task = [json.loads(line) for line in lines]
        sources = list(dict.fromkeys(row["source_id"] for row in of_task))[:count]
        for row in of_task:
            if row["source_id"] in sources:
                context = context_text(row["context"])
                rows.append({"context": context} | {n: row[n] for n in ("question", "response")})
    return rows


@torch.inference_mode()
def plain_script(model: Any, tokenizer: Any, rows: list[dict[str, Any]]) -> list[float]:
    """Each answer with eager attention, with its context and without. Gives its cross-entropy."""
    cross_entropies = []
    for row in rows:
        answer = tokenizer.encode(row["response"].strip(), add_special_tokens=False)
        log_probabilities = []
        for question in (f"{row['context']}\n\n{row['question']}", row["question"]):
            turns = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
            output = model(
                torch.tensor([prompt + answer]),
                output_attentions=not log_probabilities,
                logits_to_keep=len(answer) + 1,
                use_cache=False,
            )
            log_probabilities.append(output.logits[0, :-1].log_softmax(1))
            for weights in output.attentions or ():
                weights[0, :, len(prompt) :, : len(prompt)].sum(2)
        informed, bare = log_probabilities
        (informed.exp() * (informed - bare)).sum(1)
        cross_entropies.append(-float(informed[range(len(answer)), answer].mean()))
    return cross_entropies


def measured(work: Callable[[], Any]) -> tuple[Any, float, float]:
    """Its result, with the seconds that passed and the CPU seconds that it took."""
    start, cpu_start = time.perf_counter(), time.process_time()
    result = work()
    return result, time.perf_counter() - start, time.process_time() - cpu_start


def bench_speed(lens: reslens.Lens, folder: Path, n_sources: int) -> None:
    rows = first_sources(folder, n_sources)
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    eager = AutoModelForCausalLM.from_pretrained(
        CHAT_MODEL, dtype="float32", attn_implementation="eager"
    )
    table, our_seconds, our_cpu = measured(lambda: lens.score(rows, **OPTIONS))
    expected, seconds, cpu = measured(lambda: plain_script(eager, tokenizer, rows))
    difference = np.abs(table["cross_entropy"].to_numpy() - expected).max()
    print(f"{len(rows)} answers to {n_sources} sources of each task, alike to {difference:.1g}")
    print(f"  reslens       {our_seconds:.1f} s, {our_cpu:.1f} CPU s")
    print(f"  plain script  {seconds:.1f} s, {cpu:.1f} CPU s")
    print(f"  {seconds / our_seconds:.2f} times as fast, and {cpu / our_cpu:.2f} in CPU time")


def bench_memory(lens: reslens.Lens) -> None:
    row = {"context": "the cat sat.", "question": "Who sat?", "response": "The cat sat."}
    lens.score([row], **OPTIONS)
    before = megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    long_row = row | {"context": "the cat sat. " * (LONG_CONTEXT_TOKENS // 4)}
    table, seconds, _ = measured(lambda: lens.score([long_row], **OPTIONS))
    rise = megabytes("VmHWM") - before
    print(f"a prompt of {table['prompt_tokens'][0]} tokens: {rise:.0f} MB more, in {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", type=int, default=2)
    parser.add_argument("--only", choices=["speed", "memory"])
    args = parser.parse_args()
    lens = reslens.Lens(CHAT_MODEL, device="cpu")
    if args.only != "speed":
        bench_memory(lens)
    if args.only != "memory":
        if shared := os.environ.get("RESLENS_SHARED_DIR"):
            bench_speed(lens, Path(shared) / "inputs" / "ragtruth", args.sources)
        else:
            print("no speed is measured, as RESLENS_SHARED_DIR is not set")


if __name__ == "__main__":
    main()
