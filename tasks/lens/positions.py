"""One text, read at every position and every layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reslens.core.errors import ReslensError
from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.readout import overflow_message
from reslens.tasks.prompts.encoding import Tokens
from reslens.tasks.prompts.token_text import TokenText

_CANDIDATES = 3
_FLOOR = -60.0  # exp() of less adds nothing, and is slow on a CPU


@dataclass(frozen=True, eq=False)
class Grid:
    """What each layer predicts after each token. Nats are -log of a probability."""

    model: str
    lens: str | None  # the fitted lens's name
    token_ids: Tokens
    tracked: dict[str, int]  # each word's first token
    texts: dict[int, str]  # of every token that is named here
    states: NDArray[np.float32]  # (position, layer, width)
    # (position, layer)
    entropy: NDArray[np.float32]
    kl_to_final: NDArray[np.float32]
    # (position, layer, candidate), likeliest first
    top_ids: NDArray[np.int64]
    top_nats: NDArray[np.float32]
    # (position, layer, followed): the text's next token, then the tracked ones
    nats: NDArray[np.float32]  # NaN where the text has no next token
    ranks: NDArray[np.int64]

    @property
    def n_layers(self) -> int:
        return int(self.states.shape[1] - 1)


def read_grid(
    engine: Engine,
    text_of: TokenText,
    tokens: Tokens,
    tracked: dict[str, int],
    model: str,
    lens: str | None,
) -> Grid:
    """Call it as you would the engine's methods."""
    device = engine.readout.weight.device
    states = engine.stack.read_alone(tokens)
    followed = torch.tensor([[after, *tracked.values()] for after in (*tokens[1:], 0)])
    # A position's logits are whole here, and twice over; as much again is left spare.
    step = max(1, engine.work_memory // (16 * states.shape[1] * engine.readout.vocabulary))
    parts = [
        _measure(engine, own.to(device), ids.to(device))
        for own, ids in zip(states.split(step), followed.split(step), strict=True)
    ]
    measures: list[Any] = [torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)]
    if not all(np.isfinite(measure).all() for measure in measures):
        raise ReslensError(overflow_message(engine.stack.dtype))
    grid = Grid(model, lens, tokens, tracked, {}, states.float().cpu().numpy(), *measures)
    grid.nats[-1, :, 0] = np.nan
    named = {*tokens, *tracked.values(), *np.unique(grid.top_ids).tolist()}
    grid.texts.update((token, text_of(token)) for token in named)
    return grid


def _measure(engine: Engine, states: Tensor, followed: Tensor) -> Sequence[Tensor]:
    """`Grid`'s measures, in its order."""
    shape = states.shape[:2]
    logits = engine.readout.logits(engine.features(states).flatten(0, 1)).unflatten(0, shape)
    log_p = logits.log_softmax(2)  # (position, layer, vocabulary)
    p = torch.clamp(log_p, min=_FLOOR, out=logits).exp_()
    crossed = -torch.bmm(p[:, -1:], log_p.mT)[:, 0]
    entropy = -p.mul_(log_p).sum(2)  # from here on, p is only room to work in
    best, top_ids = log_p.topk(_CANDIDATES)
    own = log_p.gather(2, followed[:, None].expand(*shape, -1))
    above = [torch.gt(log_p, one[..., None], out=p).sum(2) for one in own.unbind(2)]
    ranks = torch.stack(above, 2).long() + 1
    return entropy, (crossed - crossed[:, -1:]).clamp(min=0), top_ids, best.abs(), own.abs(), ranks
