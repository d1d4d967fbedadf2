"""`reslens serve` with the ready detector, through HTTP: one client, sixteen, and a flood.

python -m benchmarks.service [--requests 16]
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import time
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psutil
from transformers import AutoConfig, AutoTokenizer

from benchmarks.measure import RESLENS, matrix_rate, spread
from reslens.tasks.detector.detector import READY_DETECTOR, Detector

CONTEXT_TOKENS, ANSWER_TOKENS = 400, 150
QUESTION = "What happened?"
FLOOD_REQUESTS, FLOOD_BYTES = 600, 500_000
_WORDS = "the river city people work north bridge opened market closed early winter trains school"


def made_up_text(tokenizer: Any, n_tokens: int, generator: random.Random) -> str:
    sentences = (" ".join(generator.choices(_WORDS.split(), k=18)) for _ in range(n_tokens))
    text = " ".join(f"{sentence.capitalize()}." for sentence in sentences)
    return str(tokenizer.decode(tokenizer.encode(text[: n_tokens * 10])[:n_tokens]))


def needed_flops(config: Any, n_around: int) -> float:
    """The products of both passes, their causal attention, and the head at the answer in each."""
    width, head_width = config.hidden_size, config.hidden_size // config.num_attention_heads
    projections = 2 * width * (width + config.num_key_value_heads * head_width)
    weights = projections + 3 * width * config.intermediate_size
    total = 2 * ANSWER_TOKENS * width * config.vocab_size
    for length in (n_around + CONTEXT_TOKENS + ANSWER_TOKENS, n_around + ANSWER_TOKENS):
        total += config.num_hidden_layers * (length * weights + length**2 * width)
    return 2.0 * total


def ask(url: str, body: dict[str, str]) -> tuple[int, Any, float]:
    """The status, the reply, and the seconds that it took."""
    start = time.perf_counter()
    try:
        with urllib.request.urlopen(f"{url}/v1/verify", json.dumps(body).encode()) as reply:
            return reply.status, json.load(reply), time.perf_counter() - start
    except urllib.error.HTTPError as refusal:
        return refusal.code, None, time.perf_counter() - start


def bench(url: str, server: psutil.Process, n_requests: int) -> None:
    model = Detector.load(READY_DETECTOR).model
    tokenizer, generator = AutoTokenizer.from_pretrained(model), random.Random(0)
    bodies = [
        {
            "context": made_up_text(tokenizer, CONTEXT_TOKENS, generator),
            "question": QUESTION,
            "response": made_up_text(tokenizer, ANSWER_TOKENS, generator),
        }
        for _ in range(n_requests)
    ]
    turns = [{"role": "user", "content": QUESTION}]
    n_around = len(tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"])
    flops, rate = needed_flops(AutoConfig.from_pretrained(model), n_around), matrix_rate()

    ask(url, bodies[0])
    alone = [ask(url, body) for body in bodies]
    seconds = [taken for _, _, taken in alone]
    print(f"one client: {spread(seconds)}, {n_requests / sum(seconds):.2f} requests a second")
    print(f"  the floor is {flops / 1e9:.0f} GFLOP at {rate / 1e9:.0f} GFLOP/s", end="; ")
    print(f"{statistics.median(seconds) / (flops / rate):.2f} times that")

    start = time.perf_counter()
    with ThreadPoolExecutor(16) as clients:
        together = list(clients.map(partial(ask, url), bodies))
    rate = n_requests / (time.perf_counter() - start)
    difference = max(
        abs(one["error_probability"] - other["error_probability"])
        for (_, one, _), (_, other, _) in zip(alone, together, strict=True)
    )
    print(f"sixteen clients: {rate:.2f} requests a second, within {difference:.1g} of one's")

    too_long = bodies[0] | {"context": "word " * (FLOOD_BYTES // 5)}
    for _ in range(2):
        with ThreadPoolExecutor(200) as clients:
            replies = clients.map(partial(ask, url), [too_long] * FLOOD_REQUESTS)
            statuses = Counter(status for status, _, _ in replies)
        print(
            f"a flood: {dict(statuses)}; the server holds {server.memory_info().rss / 1e6:.0f} MB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=16)
    args = parser.parse_args()
    command = [*RESLENS, "serve", "--port", "0", "--device", "cpu"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                if listening := re.search(r"listening on (\S+)", line):
                    return bench(listening[1], server, args.requests)
            raise SystemExit("`reslens serve` does not start; run it by hand to see why")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
