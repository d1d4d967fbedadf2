"""The packed path against single prompts."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from reslens.tasks.forward import tree_attention
from reslens.tasks.forward.packed import PackedReader
from reslens.tasks.models.blocks import Stack
from tests.tiny import tiny_model

STACK = Stack(tiny_model("llama"))


@settings(max_examples=40)
@given(
    st.sets(
        st.lists(st.integers(2, 4), min_size=1, max_size=6).map(tuple), min_size=1, max_size=12
    ),
    st.integers(1, 20),
    st.integers(1, 6),
    st.integers(0, 5),
)
@torch.inference_mode()
def test_packs_of_any_size_give_what_each_prompt_gives_alone(endings, pack, block, preamble):
    sequences = sorted((*range(10, 10 + preamble), *ending) for ending in endings)
    reader = PackedReader(STACK, STACK.blocks[-1].mlp)
    found = torch.cat([*reader.read(sequences, pack, block, preamble)])
    expected = torch.stack([STACK.read_alone(sequence)[-1] for sequence in sequences])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@torch.inference_mode()
def test_long_branches_attend_run_by_run_to_what_they_see_alone(monkeypatch):
    calls, attend = [], tree_attention._RunByRun.__call__
    monkeypatch.setattr(
        tree_attention._RunByRun, "__call__", lambda *args: calls.append(1) or attend(*args)
    )
    sequences = [(*range(10, 40), *range(first, first + 25)) for first in (50, 100, 150)]
    found = torch.cat([*PackedReader(STACK).read(sequences, pack_size=60, block=4)])
    expected = torch.stack([STACK.read_alone(sequence)[-1] for sequence in sequences])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert calls
