"""One model, read by several threads, and at any positions of sequences that share their start."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from reslens import Lens
from reslens.tasks.forward.spans import Span
from reslens.tasks.lens.engine import Engine
from tests.tiny import tiny_model, tiny_tokenizer


def test_each_threads_call_gives_what_it_gives_alone_also_with_two_lenses():
    model, tokenizer = tiny_model("llama").train(), tiny_tokenizer()
    first, second = Lens(model, tokenizer), Lens(model, tokenizer)
    calls = [
        lambda: first.inspect("the cat sat on the mat").layers,
        lambda: first.trace(["the dog", "a stitch in time"]),
        lambda: second.generate("great minds", max_new_tokens=3).layers,
        lambda: second.score("the", ["cat sat"], p_true=True),
    ]
    alone = [call() for call in calls]
    with ThreadPoolExecutor(len(calls)) as threads:
        together = list(threads.map(lambda call: [call() for _ in range(8)], calls))
    assert together == [[result] * 8 for result in alone]
    assert all(module.training for module in model.modules())


@pytest.fixture(scope="module")
@torch.inference_mode()
def engine():
    return Engine(tiny_model("mistral"), work_memory=2**16)  # its window leaves long ones padded


spans = st.builds(
    lambda start, ending, share: Span(
        (5,) * start + tuple(ending), max(1, round(share * (start + len(ending))))
    ),
    st.sampled_from([0, 3, 22]),
    st.lists(st.integers(2, 4), min_size=1, max_size=5),
    st.floats(0, 1),
)


@settings(max_examples=25)
@given(st.lists(spans, min_size=1, max_size=5))
def test_spans_give_the_positions_of_each_sequence_alone(engine, spans):
    with torch.inference_mode():
        found = [[] for _ in spans]
        for indices, piece in engine.read_spans(spans):
            for index, vectors in zip(indices, piece, strict=True):
                found[index].append(vectors)
        for span, vectors in zip(spans, found, strict=True):
            expected = engine.stack.read_alone(span.token_ids)[-span.n_positions :]
            torch.testing.assert_close(torch.stack(vectors), expected, atol=1e-4, rtol=1e-4)
