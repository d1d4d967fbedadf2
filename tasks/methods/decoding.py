"""How a reply is written: how its tokens are picked, and where it ends."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Decoding:
    max_tokens: int
    one_line: bool
    turn_end: str  # a text that ends the reply, if any
    may_think: bool  # whether a thought at the start is set apart from the answer
    seed: int = 0
    temperature: float | None = None  # of the reply; None is greedy
    top_p: float | None = None
    samples: int = 0
    sample_temperature: float = 1.0
