"""A signal of one's own: `reslens run --signal examples/late_doubt.py:late_doubt`."""

from typing import Any


def late_doubt(answer: Any) -> float:
    """The mean entropy of the last three layers."""
    return float(answer.entropy[:, -3:].mean())
