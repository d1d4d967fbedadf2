"""One text, read at every position and every layer."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reslens.core.errors import ReslensError
from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.readout import overflow_message
from reslens.tasks.prompts.encoded import Tokens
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


class _GridMeasures(NamedTuple):
    """`Grid`'s arrays of these names, for some positions."""

    entropy: Tensor
    kl_to_final: Tensor
    top_ids: Tensor
    top_nats: Tensor
    nats: Tensor
    ranks: Tensor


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
    next_tokens = (*tokens[1:], 0)  # the last is a stand-in
    followed = torch.tensor([[next_token, *tracked.values()] for next_token in next_tokens])
    # A position's logits are whole here, and twice over; as much again is left spare.
    position_bytes = 16 * states.shape[1] * engine.readout.vocabulary
    group_size = max(1, engine.work_memory // position_bytes)
    groups = []
    for start in range(0, len(tokens), group_size):
        rows = slice(start, start + group_size)
        groups.append(_measure(engine, states[rows].to(device), followed[rows].to(device)))

    measures = {}
    for name in _GridMeasures._fields:
        measures[name] = torch.cat([getattr(group, name) for group in groups]).cpu().numpy()
        if not np.isfinite(measures[name]).all():
            raise ReslensError(overflow_message(engine.stack.dtype))
    measures["nats"][-1, :, 0] = np.nan
    named_tokens = {*tokens, *tracked.values(), *np.unique(measures["top_ids"]).tolist()}
    texts = {token: text_of(token) for token in named_tokens}
    return Grid(model, lens, tokens, tracked, texts, states.float().cpu().numpy(), **measures)


def _measure(engine: Engine, states: Tensor, followed: Tensor) -> _GridMeasures:
    """Two tensors of (position, layer, vocabulary) are all that this holds."""
    shape = states.shape[:2]
    logits = engine.readout.logits(engine.features(states).flatten(0, 1)).unflatten(0, shape)
    log_p = logits.log_softmax(2)
    p = torch.clamp(log_p, min=_FLOOR, out=logits).exp_()
    cross_entropy_from_final = -torch.bmm(p[:, -1:], log_p.mT)[:, 0]
    final_entropy = cross_entropy_from_final[:, -1:]
    scratch = p.mul_(log_p)
    entropy = -scratch.sum(2)
    top_log_p, top_ids = log_p.topk(_CANDIDATES)
    followed_log_p = log_p.gather(2, followed[:, None].expand(*shape, -1))
    tokens_above = [
        torch.gt(log_p, token_log_p[..., None], out=scratch).sum(2)
        for token_log_p in followed_log_p.unbind(2)
    ]
    return _GridMeasures(
        entropy=entropy,
        kl_to_final=(cross_entropy_from_final - final_entropy).clamp(min=0),
        top_ids=top_ids,
        top_nats=top_log_p.abs(),
        nats=followed_log_p.abs(),
        ranks=torch.stack(tokens_above, 2).long() + 1,
    )
