"""Reading answers that rest on a context: their attention to it, and what it changes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reslens.tasks.forward.attention import CHANNELS, RangeShares
from reslens.tasks.forward.spans import Span
from reslens.tasks.lens.engine import Engine
from reslens.tasks.methods.reader import ContextEffect, Request
from reslens.tasks.replica.lens_queue import LensQueue


class _WithContext(NamedTuple):
    """Of each token of one answer, with its context before it."""

    last_layer: Tensor  # (token, width), from which it was predicted
    shares: Tensor  # (token, head) of its own attention


class ContextReader:
    """One forward pass with the context serves the lens, the attention and the comparison."""

    def __init__(self, engine: Engine, preamble: int) -> None:
        self._engine, self._preamble = engine, preamble
        self._observed: dict[int, _WithContext] = {}  # by example

    def follow(self, requests: Sequence[Request], queue: LensQueue | None = None) -> None:
        """Read each request's one continuation, and keep what the other calls need of it."""
        last_layer: list[list[Tensor]] = [[] for _ in requests]
        shares: list[list[Tensor]] = [[] for _ in requests]
        for index, vectors, on_context in self._positions(requests):
            token_ids, position = requests[index].continuations[0], len(shares[index])
            shares[index].append(on_context)
            if position < len(token_ids):  # the last position is read for its attention alone
                last_layer[index].append(vectors[-1].clone())
                if queue:
                    queue.add(index, vectors, token_ids[position])
            elif queue:
                queue.end(index)
        for request, predicting, attending in zip(requests, last_layer, shares, strict=True):
            observed = _WithContext(torch.stack(predicting).cpu(), torch.stack(attending[1:]))
            self._observed[request.example_id] = observed

    def attention(self, requests: Sequence[Request]) -> list[NDArray[np.float32]]:
        return [observed.shares.numpy() for observed in self._observe(requests)]

    def contrast(self, requests: Sequence[Request], bare: Sequence[Request]) -> list[ContextEffect]:
        spans = [Span.before(request.prompt_ids, request.continuations[0]) for request in bare]
        without_context: list[list[Tensor]] = [[] for _ in spans]
        for indices, piece in self._engine.read_spans(spans):
            for index, vector in zip(indices, piece[:, -1].clone(), strict=True):
                without_context[index].append(vector)
        cross_entropy, kl = self._compare(
            torch.cat([observed.last_layer for observed in self._observe(requests)]),
            torch.stack([vector for vectors in without_context for vector in vectors]),
            [token for request in requests for token in request.continuations[0]],
        )
        lengths = [span.n_positions for span in spans]
        by_answer = zip(cross_entropy.split(lengths), kl.split(lengths), strict=True)
        return [ContextEffect(*(values.numpy() for values in of_answer)) for of_answer in by_answer]

    def _observe(self, requests: Sequence[Request]) -> list[_WithContext]:
        """A reply that the model wrote has not been read in one pass yet."""
        self.follow([request for request in requests if request.example_id not in self._observed])
        return [self._observed[request.example_id] for request in requests]

    def _positions(self, requests: Sequence[Request]) -> Iterator[tuple[int, Tensor, Tensor]]:
        """A request's index, the (layer, width), and the (head,) shares on its context."""
        contexts = [request.context or range(0) for request in requests]
        distinct = list(dict.fromkeys(contexts))
        for start in range(0, len(distinct), CHANNELS):
            ranges = distinct[start : start + CHANNELS]
            members = [index for index, context in enumerate(contexts) if context in ranges]
            spans = [_through_last_token(requests[index]) for index in members]
            shares = RangeShares(ranges)
            for places, piece in self._engine.read_spans(spans, self._preamble, shares):
                indices = [members[place] for place in places]
                on_context = shares.take([ranges.index(contexts[index]) for index in indices])
                yield from zip(indices, piece, on_context, strict=True)

    def _compare(
        self, with_context: Tensor, without_context: Tensor, token_ids: list[int]
    ) -> tuple[Tensor, Tensor]:
        """From the last layer's (token, width): the second's cross-entropy, and KL(first || it)."""
        readout = self._engine.readout
        n_rows = max(1, self._engine.final_positions // 2)
        parts = zip(
            with_context.split(n_rows),
            without_context.split(n_rows),
            torch.tensor(token_ids).split(n_rows),
            strict=True,
        )
        cross_entropies, divergences = [], []
        for informed, uninformed, tokens in parts:
            vectors = torch.cat([informed.to(uninformed.device), uninformed])
            logits = readout.logits(readout.features(vectors))  # (row, vocabulary)
            log_p, log_q = torch.log_softmax(logits, 1, out=logits).chunk(2)
            cross_entropies.append(-log_q.gather(1, tokens.to(log_q.device)[:, None])[:, 0])
            log_ratio = torch.sub(log_p, log_q, out=log_q)
            divergences.append(log_ratio.mul_(log_p.exp_()).sum(1).clamp(min=0))
        return torch.cat(cross_entropies).cpu(), torch.cat(divergences).cpu()


def _through_last_token(request: Request) -> Span:
    """The position that predicts the continuation's first token, and those of all its tokens."""
    token_ids = request.continuations[0]
    return Span((*request.prompt_ids, *token_ids), len(token_ids) + 1)
