"""How the positions of a sequence are asked for."""

from typing import NamedTuple

from reslens.tasks.prompts.encoded import Tokens


class Span(NamedTuple):
    """A sequence, whose last `n_positions` positions are wanted."""

    token_ids: Tokens
    n_positions: int = 1

    @staticmethod
    def before(prompt_ids: Tokens, continuation: Tokens) -> "Span":
        """The positions that predict each token of `continuation`."""
        return Span((*prompt_ids, *continuation[:-1]), len(continuation))
