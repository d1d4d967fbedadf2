"""The padded path, right for every causal model: batches of similar length, padded on the right."""

import ctypes
import platform
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from reslens.tasks.forward.attention import AttentionShares
from reslens.tasks.forward.spans import Span
from reslens.tasks.models.blocks import Stack
from reslens.tasks.prompts.encoded import Tokens

# Below this, a pass leaves little behind, and taking the pages back would slow it down.
_FEWEST_TOKENS = 2048


def batches_by_length(lengths: Sequence[int], batch_tokens: int) -> Iterator[list[int]]:
    """Indices, longest first, in batches that hold `batch_tokens` once padded, or one row."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        stop = start + max(1, batch_tokens // lengths[order[start]])
        yield order[start:stop]
        start = stop


def read_padded(
    stack: Stack, sequences: Sequence[Tokens], batch_tokens: int
) -> Iterator[tuple[list[int], Tensor]]:
    """Indices into `sequences`, with the (sequence, layer, width) at their ends."""
    return read_padded_spans(stack, [Span(sequence) for sequence in sequences], batch_tokens)


def read_padded_spans(
    stack: Stack, spans: Sequence[Span], batch_tokens: int, shares: AttentionShares | None = None
) -> Iterator[tuple[list[int], Tensor]]:
    """(position, layer, width) pieces, each with the index of every position's span."""
    rows = _covering_rows(spans)
    lengths = [len(spans[row[0]].token_ids) for row in rows]
    for batch in batches_by_length(lengths, batch_tokens):
        yield _read_batch(stack, spans, [rows[index] for index in batch], shares)


def _covering_rows(spans: Sequence[Span]) -> list[list[int]]:
    """Each row is a span, and then those that it starts with, which need no row of their own."""
    rows: list[list[int]] = []
    longest: Tokens = ()
    for index in sorted(range(len(spans)), key=lambda index: spans[index], reverse=True):
        token_ids = spans[index].token_ids
        if longest[: len(token_ids)] == token_ids:
            rows[-1].append(index)
        else:
            rows.append([index])
            longest = token_ids
    return rows


def _read_batch(
    stack: Stack, spans: Sequence[Span], rows: list[list[int]], shares: AttentionShares | None
) -> tuple[list[int], Tensor]:
    width = len(spans[rows[0][0]].token_ids)
    input_ids, attention_mask = [], []
    span_indices: list[int] = []
    places: list[int] = []  # in the flattened batch
    for line, row in enumerate(rows):
        token_ids = spans[row[0]].token_ids
        n_padding = width - len(token_ids)
        input_ids.append(token_ids + token_ids[-1:] * n_padding)
        attention_mask.append([1] * len(token_ids) + [0] * n_padding)
        for index in row:
            end = line * width + len(spans[index].token_ids)
            places += range(end - spans[index].n_positions, end)
            span_indices += [index] * spans[index].n_positions
    wanted = stack.tensor(places)
    with ExitStack() as modes:
        modes.enter_context(trimming_heap(stack, width))
        if shares:
            modes.enter_context(shares.watching(stack.tensor(range(width)), width, wanted))
        return span_indices, stack.read(
            lambda stream: stream.flatten(0, 1)[wanted.to(stream.device)],
            input_ids=stack.tensor(input_ids),
            attention_mask=stack.tensor(attention_mask),
        )


@contextmanager
def trimming_heap(stack: Stack, n_tokens: int) -> Iterator[None]:
    """While it is entered, freed memory goes back to the system after each block.

    glibc often does not reuse the place of a freed tensor, so a CPU process would grow with every
    block of a long forward pass.
    """
    with ExitStack() as hooks:
        is_long = n_tokens >= _FEWEST_TOKENS
        if is_long and stack.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
            for block in stack.blocks:
                hooks.enter_context(block.register_forward_hook(_trim))
        yield


def _trim(*_: Any) -> None:
    ctypes.CDLL(None).malloc_trim(0)
