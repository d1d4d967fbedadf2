"""Replies of uneven length, with every layer stored, beside transformers, which stores nothing.

python -m benchmarks.replies [--questions 200] [--only reslens generate]

transformers is timed at each batch size that is given, and its best time counts.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)

from reslens.core.options import Options
from reslens.core.progress import Progress
from reslens.storage.database import Database
from reslens.storage.reads import read_run
from reslens.storage.records import StoredRun
from reslens.tasks.data.example import Example
from reslens.tasks.models.model_files import locate_model
from reslens.workflows.job.in_process import InProcess
from reslens.workflows.job.job_data import given_data
from reslens.workflows.run.run import run_job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 128
# Model-written. Some get a sentence in reply, and some run to the limit.
QUESTIONS = (
    "What is the capital of {}?",
    "Which continent is {} in? Answer in one sentence.",
    "What is the currency of {}? Answer in one sentence.",
    "Name one city in {}.",
    "Tell me about the history of {}.",
)
COUNTRIES = (
    "Argentina Australia Austria Belgium Brazil Canada Chile China Colombia Cuba Denmark Egypt "
    "Finland France Germany Ghana Greece Hungary Iceland India Indonesia Iran Ireland Italy Japan "
    "Kenya Mexico Morocco Nepal Nigeria Norway Peru Poland Portugal Spain Sweden Thailand Turkey "
    "Uganda Vietnam"
)
LENS_LAYERS = {"reslens": "all", "four": "8,16,24,30", "final": "final"}
KINDS = (*LENS_LAYERS, "generate", "generate_batch")
Replies = list[list[int]]  # each question's tokens, with the one that ends them


def questions(count: int) -> list[str]:
    """In rounds of one of each form, so that a few are as mixed as all."""
    generator, countries = random.Random(0), COUNTRIES.split()
    asked = [
        form.format(country) for country in countries for form in generator.sample(QUESTIONS, 5)
    ]
    if not 2 <= count <= len(asked):
        raise SystemExit(f"--questions must be from 2 to {len(asked)}")
    return asked[:count]


def generated(executor: InProcess, asked: Sequence[str], options: Options) -> StoredRun:
    """A whole run in this process: it ends with its database and its report written."""
    data = given_data([Example(example_id=0, prompt=question) for question in asked])
    job = executor.job("generate", data, options)
    with tempfile.TemporaryDirectory() as folder:
        database = Database(Path(folder) / "replies.duckdb")
        database.prepare()
        run_job(job, database, executor, None, Progress())
        with database.reading() as connection:
            return read_run(connection, job.info)


def replies_of(run: StoredRun) -> Replies:
    replies: Replies = [[] for _ in range(run.info.examples)]
    for token in run.rows.tokens.select(["example_id", "token_id"]).to_pylist():
        replies[token["example_id"]].append(token["token_id"])
    return replies


def by_reslens(executor: InProcess, asked: Sequence[str], lens_layers: str) -> Replies:
    options = Options(chat=True, max_new_tokens=MAX_TOKENS, lens_layers=lens_layers)
    return replies_of(generated(executor, asked, options))


def by_generate(model: Any, prompts: list[list[int]], batch_size: int) -> Replies:
    """Sorted by length, which pads least. Here it also brings like replies together."""
    end, replies = model.generation_config.eos_token_id, {}
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        width = len(prompts[batch[-1]])
        padding = [width - len(prompts[index]) for index in batch]
        ids = [[end] * n + prompts[index] for n, index in zip(padding, batch, strict=True)]
        mask = [[0] * n + [1] * (width - n) for n in padding]
        written = model.generate(
            torch.tensor(ids), attention_mask=torch.tensor(mask), max_new_tokens=MAX_TOKENS
        )
        for index, tokens in zip(batch, written[:, width:].tolist(), strict=True):
            replies[index] = tokens[: tokens.index(end) + 1] if end in tokens else tokens
    return [replies[index] for index in range(len(prompts))]


def by_generate_batch(model: Any, prompts: list[list[int]], batch_size: int) -> Replies:
    """Pages are small enough for the prompts' common start to be shared."""
    end = model.generation_config.eos_token_id
    generation = GenerationConfig(max_new_tokens=MAX_TOKENS, eos_token_id=end, do_sample=False)
    batching = ContinuousBatchingConfig(
        page_size=8, num_blocks=2048, max_batch_tokens=256, max_requests_per_batch=batch_size
    )
    outputs = model.generate_batch(prompts, generation, batching)
    return [output.generated_tokens for output in outputs.values()]


def contenders(arguments: argparse.Namespace) -> Iterator[tuple[str, Callable[[], Replies]]]:
    """Each is loaded, and has answered two questions, before it is timed."""
    asked = questions(arguments.questions)
    executor = InProcess.load(locate_model(MODEL), Options(device="cpu"))
    by_reslens(executor, [QUESTIONS[0].format("Peru")] * 2, "all")
    for kind, layers in LENS_LAYERS.items():
        if kind in arguments.only:
            yield f"reslens, {layers}", partial(by_reslens, executor, asked, layers)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    turns = [[{"role": "user", "content": question}] for question in asked]
    prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    model.generate(torch.tensor(prompts[:1]), max_new_tokens=2)
    for size in arguments.generate_rows if "generate" in arguments.only else ():
        yield f"generate, {size} rows", partial(by_generate, model, prompts, size)
    for size in arguments.batch_rows if "generate_batch" in arguments.only else ():
        yield f"generate_batch, {size} rows", partial(by_generate_batch, model, prompts, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--generate-rows", nargs="+", type=int, default=[20, 40])
    parser.add_argument("--batch-rows", nargs="+", type=int, default=[32, 64])
    arguments = parser.parse_args()

    first: Replies = []
    seconds: dict[str, float] = {}
    for name, work in contenders(arguments):
        cpu_start, wall_start = time.process_time(), time.perf_counter()
        replies = work()
        seconds[name], wall = time.process_time() - cpu_start, time.perf_counter() - wall_start
        if not first:
            first, lengths = replies, list(map(len, replies))
            print(
                f"{len(replies)} replies of {min(lengths)} to {max(lengths)} tokens, median "
                f"{statistics.median(lengths):g}, {sum(lengths):,} in all; "
                f"threads: {torch.get_num_threads()}"
            )
        n_same = sum(ours == theirs for ours, theirs in zip(first, replies, strict=True))
        print(
            f"{name:<26} {seconds[name]:6.1f} CPU s {wall:6.1f} s  {n_same} replies the same",
            flush=True,
        )
    theirs = [taken for name, taken in seconds.items() if name.startswith("generate")]
    for name, taken in seconds.items():
        if theirs and name.startswith("reslens"):
            ratio = taken / min(theirs)
            print(f"{name}: {ratio:.2f} times their best: {'met' if ratio <= 1 else 'MISSED'}")


if __name__ == "__main__":
    main()
