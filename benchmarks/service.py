"""The ready detector's speed: in this process, and through HTTP with one client, 16 and a flood.

python -m benchmarks.service [--requests 16] [--no-http]
"""

import argparse
import json
import random
import re
import subprocess
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psutil
from transformers import AutoTokenizer, pipeline

import reslens
from benchmarks.detector_data import ENTAILMENT_MODEL
from benchmarks.measure import RESLENS, spread
from reslens.tasks.sentences.splitting import split_sentences

CONTEXT_TOKENS, ANSWER_TOKENS = 400, 150
QUESTION = "What happened?"
FLOOD_REQUESTS, FLOOD_BYTES = 600, 500_000
_WORDS = "the river city people work north bridge opened market closed early winter trains school"


def made_up_text(tokenizer: Any, n_tokens: int, generator: random.Random) -> str:
    sentences = (" ".join(generator.choices(_WORDS.split(), k=18)) for _ in range(n_tokens))
    text = " ".join(f"{sentence.capitalize()}." for sentence in sentences)
    return str(
        tokenizer.decode(
            tokenizer.encode(text[: n_tokens * 10], add_special_tokens=False)[:n_tokens]
        )
    )


def ask(url: str, body: dict[str, Any]) -> tuple[int, Any, float]:
    """The status, the reply, and the seconds that it took."""
    start = time.perf_counter()
    try:
        with urllib.request.urlopen(f"{url}/v1/verify", json.dumps(body).encode()) as reply:
            return reply.status, json.load(reply), time.perf_counter() - start
    except urllib.error.HTTPError as refusal:
        return refusal.code, None, time.perf_counter() - start


def made_up_requests(n_requests: int, n_passages: int = 1) -> list[dict[str, Any]]:
    """The dearest kind: no claim is entailed, so each is read twice."""
    tokenizer, generator = AutoTokenizer.from_pretrained(ENTAILMENT_MODEL), random.Random(0)
    return [
        {
            "context": [
                made_up_text(tokenizer, CONTEXT_TOKENS, generator) for _ in range(n_passages)
            ],
            "question": QUESTION,
            "response": made_up_text(tokenizer, ANSWER_TOKENS, generator),
        }
        for _ in range(n_requests)
    ]


def in_this_process(n_requests: int) -> None:
    verifier = reslens.Verifier(device="cpu")
    plain = pipeline("text-classification", ENTAILMENT_MODEL, device="cpu", dtype="float32")

    def by_plain_pipeline(response: str, context: list[str], question: str) -> None:
        sentences = [response[start:end] for start, end in split_sentences(response)]
        pairs = [{"text": context[0], "text_pair": sentence} for sentence in sentences]
        plain(pairs, batch_size=len(pairs), top_k=None)

    def cpu_seconds(check: Callable[..., object], n_passages: int) -> str:
        seconds = []
        for request in made_up_requests(1 + n_requests, n_passages):
            start = time.process_time()
            check(**request)
            seconds.append(time.process_time() - start)
        return spread(seconds[1:])

    print(f"CPU time for {ANSWER_TOKENS} tokens of answer, and passages of {CONTEXT_TOKENS}:")
    for n_passages in (1, 10, 100):
        print(f"  Verifier, {n_passages} of them: {cpu_seconds(verifier.verify, n_passages)}")
    print(f"  a transformers pipeline, 1 of them: {cpu_seconds(by_plain_pipeline, 1)}")


def through_http(url: str, server: psutil.Process, n_requests: int) -> None:
    bodies = made_up_requests(n_requests)
    ask(url, bodies[0])
    alone = [ask(url, body) for body in bodies]
    seconds = [taken for _, _, taken in alone]
    print(f"one client: {spread(seconds)}, {n_requests / sum(seconds):.2f} requests a second")

    start = time.perf_counter()
    with ThreadPoolExecutor(16) as clients:
        together = list(clients.map(partial(ask, url), bodies))
    rate = n_requests / (time.perf_counter() - start)
    difference = max(
        abs(one["error_probability"] - other["error_probability"])
        for (_, one, _), (_, other, _) in zip(alone, together, strict=True)
    )
    print(f"sixteen clients: {rate:.2f} requests a second, within {difference:.1g} of one's")

    too_long = bodies[0] | {"response": "word " * (FLOOD_BYTES // 5)}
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
    parser.add_argument("--no-http", action="store_true")
    args = parser.parse_args()
    in_this_process(max(1, args.requests // 4))
    if args.no_http:
        return None
    command = [*RESLENS, "serve", "--port", "0", "--device", "cpu"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                if listening := re.search(r"listening on (\S+)", line):
                    return through_http(listening[1], server, args.requests)
            raise SystemExit("`reslens serve` does not start; run it by hand to see why")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
