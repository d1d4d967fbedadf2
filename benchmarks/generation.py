"""64 tokens with every layer scored, beside transformers' plain `generate`.

python -m benchmarks.generation [--repeats 9]
"""

import argparse
import statistics
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.measure import spread, timed
from benchmarks.workloads import MODEL
from reslens.core.options import Options
from reslens.tasks.models.model_files import locate_model
from reslens.workflows.job.in_process import InProcess
from reslens.workflows.job.job_data import one_prompt

PROMPT, TOKENS = "Alan Turing", 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(PROMPT)]])
    ours = InProcess.load(locate_model(MODEL), Options(device="cpu"))
    job = ours.job("generate", one_prompt(PROMPT), Options(max_new_tokens=TOKENS))
    watcher = SimpleNamespace(begin=lambda *_: None, show=lambda *_: None)
    plain = {"attention_mask": torch.ones_like(ids), "pad_token_id": tokenizer.eos_token_id}
    contenders = {
        "transformers": lambda: model.generate(ids, max_new_tokens=TOKENS, **plain),
        "Lens.generate": lambda: ours.generate(job, None),
        "streaming": lambda: ours.generate(job, None, watcher),
    }
    theirs = contenders["transformers"]()[0, ids.shape[1] :].tolist()
    found = contenders["Lens.generate"]().rows.tokens["token_id"].to_pylist()
    if found != theirs or len(found) != TOKENS:
        raise SystemExit("the two do not generate the same tokens")
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, work in contenders.items():
            times[name].append(timed(work))
    for name, seconds in times.items():
        ratio = statistics.median(seconds) / statistics.median(times["transformers"])
        print(f"{name:<14} {spread(seconds)}  {ratio:.2f} times")


if __name__ == "__main__":
    main()
