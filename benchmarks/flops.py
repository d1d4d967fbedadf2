"""The arithmetic that a workload needs at the least."""

from reslens.tasks.forward.prefix_tree import PrefixTree


def needed_flops(
    sequences: list[tuple[int, ...]], layers: int, width: int, vocabulary: int
) -> float:
    """The matrix products of a GPT-2: each tree node once, and each distinct prompt's lens."""
    distinct = sorted(set(sequences))
    nodes = len(PrefixTree.of(distinct))
    blocks = nodes * layers * 12 * width**2 - (nodes - len(distinct)) * 8 * width**2  # the last MLP
    return 2.0 * (blocks + len(distinct) * (layers + 1) * width * vocabulary)
