"""The padded path, right for every causal model: batches of similar length, padded on the right."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from reslens.tasks.models.blocks import Stack
from reslens.tasks.prompts.encoding import Tokens


def batches_by_length(lengths: Sequence[int], batch_tokens: int) -> Iterator[list[int]]:
    """Indices, longest first, in batches that hold `batch_tokens` once padded, or one row."""
    order = sorted(range(len(lengths)), key=lambda at: -lengths[at])
    start = 0
    while start < len(order):
        stop = start + max(1, batch_tokens // lengths[order[start]])
        yield order[start:stop]
        start = stop


def read_padded(
    stack: Stack, sequences: Sequence[Tokens], batch_tokens: int
) -> Iterator[tuple[list[int], Tensor]]:
    """Indices into the sorted `sequences`, with the (sequence, layer, width) at their ends."""
    rows: list[list[int]] = []  # a sequence, then those that it starts with and so covers
    for at in reversed(range(len(sequences))):
        if rows and sequences[rows[-1][0]][: len(sequences[at])] == sequences[at]:
            rows[-1].append(at)
        else:
            rows.append([at])
    for batch in batches_by_length([len(sequences[row[0]]) for row in rows], batch_tokens):
        members = [rows[at] for at in batch]
        yield [at for row in members for at in row], _read_batch(stack, sequences, members)


def _read_batch(stack: Stack, sequences: Sequence[Tokens], rows: list[list[int]]) -> Tensor:
    texts = [sequences[row[0]] for row in rows]
    width = len(texts[0])
    ends = stack.tensor(
        [line * width + len(sequences[at]) - 1 for line, row in enumerate(rows) for at in row]
    )
    return stack.read(
        lambda stream: stream.flatten(0, 1)[ends.to(stream.device)],
        input_ids=stack.tensor([text + text[-1:] * (width - len(text)) for text in texts]),
        attention_mask=stack.tensor([[1] * len(t) + [0] * (width - len(t)) for t in texts]),
    )
