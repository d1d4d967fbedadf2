"""The scores that LM-Polygraph also has: whether the two agree, and the time that each takes.

python -m benchmarks.polygraph [--questions 200] [--max-tokens 16] [--peer-python PATH]

LM-Polygraph gives every row of a batch the first row's attention, so its RAUQ needs batches of
one. It is also timed in larger batches, without RAUQ.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.replies import MODEL, generated, questions, replies_of
from reslens.core.options import Options
from reslens.tasks.data.example import Example
from reslens.tasks.models.model_files import locate_model
from reslens.tasks.signals.signals import signals_of
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.ranking import Ranking
from reslens.workflows.job.in_process import InProcess
from reslens.workflows.job.job_data import given_data

TOLERANCE = 1e-3
SPEED_UP = 3
SAMPLED_QUESTIONS = 10
Peer = Callable[..., Any]


def show_gap(name: str, ours: ArrayLike, theirs: ArrayLike) -> None:
    gaps = np.abs(np.subtract(ours, theirs))
    print(
        f"  {name:<26} largest gap {gaps.max():.1e}, "
        f"{np.sum(gaps <= TOLERANCE)} of {gaps.size} within {TOLERANCE:g}",
        flush=True,
    )


def compare_replies(
    executor: InProcess, peer: Peer, asked: Sequence[str], max_tokens: int, rows: int
) -> Traces:
    options = Options(chat=True, max_new_tokens=max_tokens, rauq=True)
    generated(executor, asked[:2], options)
    start = time.process_time()
    run = generated(executor, asked, options)
    seconds = time.process_time() - start
    traces = Traces.of(run.rows, run.info.n_layers)
    ours = signals_of(traces)
    print(f"reslens: {seconds:.1f} CPU s for {len(run.rows.tokens):,} tokens", flush=True)
    for batch, rauq in ((1, True), (rows, False)):
        theirs = peer(questions=asked, max_tokens=max_tokens, rows=batch, rauq=rauq)
        pairs = zip(replies_of(run), theirs["replies"], strict=True)
        same = np.array([own == other for own, other in pairs])
        ratio = theirs["seconds"] / seconds
        print(
            f"LM-Polygraph in batches of {batch}: {theirs['seconds']:.1f} CPU s, {ratio:.2f} times "
            f"ours: {'met' if ratio >= SPEED_UP else 'MISSED'}; {same.sum()} replies the same"
        )
        for name, scores in theirs["scores"].items():
            show_gap(name, ours[name][same], np.array(scores)[same])
    return traces


def compare_sampled(executor: InProcess, peer: Peer, asked: Sequence[str]) -> None:
    options = Options(chat=True, match="text", unlabelled=True, max_new_tokens=8, samples=5)
    data = given_data([Example(example_id=0, prompt=question) for question in asked])
    job = executor.job("score", data, options)
    traces = Traces.of(executor.collect(job, print), job.info.n_layers)
    ours, draws = signals_of(traces), traces.rows.samples.to_pylist()
    samples = [[d for d in draws if d["example_id"] == one] for one in traces.example_ids]
    print("From the same samples, meanings and similarities:")
    theirs = peer(samples=samples, cross_entropies=ours["sequence_cross_entropy"].tolist())
    for name, scores in theirs.items():
        show_gap(name, ours[name], scores)


def compare_prr(peer: Peer, traces: Traces) -> None:
    """The questions have no answers, so the labels are drawn, and follow the score in part."""
    scores = signals_of(traces)["cross_entropy"]
    noisy = scores + scores.std() * np.random.default_rng(0).normal(size=len(scores))
    wrong = noisy > np.median(noisy)
    ours = Ranking.of(wrong, scores).prr
    assert ours is not None
    print("From the same scores and labels:")
    for chance, theirs in peer(scores=scores.tolist(), correct=(~wrong).tolist()).items():
        show_gap(f"prr, with chance {chance}", ours, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=200)
    parser.add_argument("--max-tokens", type=int, default=16)
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument("--peer-python", default=".venv-polygraph/bin/python")
    arguments = parser.parse_args()

    asked = questions(arguments.questions)
    executor = InProcess.load(locate_model(MODEL), Options(device="cpu"))
    command = [arguments.peer_python, Path(__file__).parent / "peers/polygraph_peer.py", MODEL]
    server: Any
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as server:

        def peer(**request: Any) -> Any:
            print(json.dumps(request), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        traces = compare_replies(executor, peer, asked, arguments.max_tokens, arguments.rows)
        compare_sampled(executor, peer, asked[:SAMPLED_QUESTIONS])
        compare_prr(peer, traces)


if __name__ == "__main__":
    main()
