"""The `Reader` of tasks/methods/reader.py, on a loaded model."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reslens.tasks.forward.attention import OwnShares
from reslens.tasks.forward.spans import Span
from reslens.tasks.forward.stepping import Stepper
from reslens.tasks.lens.engine import Engine
from reslens.tasks.methods.reader import (
    Completion,
    ContextEffect,
    Decoding,
    Prediction,
    Request,
    Selection,
    Trace,
    Written,
)
from reslens.tasks.models.entailment import EntailmentModel
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.prompts.encoded import Tokens
from reslens.tasks.prompts.token_text import TokenText
from reslens.tasks.replica.context_reading import ContextReader
from reslens.tasks.replica.decoder import Decoder
from reslens.tasks.replica.lens_queue import LensQueue, Listener

_OVERFLOWED = -1  # in a token's place


class Equipment:
    """What a replica keeps from shard to shard."""

    def __init__(self, engine: Engine, text: TokenText, end_tokens: set[int]) -> None:
        self.engine, self.text, self.end_tokens = engine, text, end_tokens
        self.stepper = Stepper(engine)
        self._entailment_model: EntailmentModel | None = None

    def entailment_model(self, files: ModelFiles) -> EntailmentModel:
        if self._entailment_model is None or self._entailment_model.files != files:
            self._entailment_model = EntailmentModel(files, self.engine.stack.device)
        return self._entailment_model


class _Weighed(NamedTuple):
    log_probability: float
    vectors: list[Tensor]  # for each token, the (layer, width) that it follows


class ModelReader:
    """For one shard, whose prompts share their first `preamble` tokens with the whole run."""

    def __init__(
        self,
        equipment: Equipment,
        preamble: int = 0,
        listener: Listener | None = None,
        layers: Sequence[int] | None = None,
    ) -> None:
        """The lens reads `layers`, which ascend to the last, or else all."""
        self._equipment, self._engine = equipment, equipment.engine
        self._preamble, self._listener = preamble, listener
        self._layers = layers or range(self.n_layers + 1)
        self._contexts = ContextReader(self._engine, preamble)

    @property
    def n_layers(self) -> int:
        return len(self._engine.stack.blocks)

    def spell(self, token_ids: Sequence[int]) -> str:
        return self._equipment.text(*token_ids)

    def pieces(self, token_ids: Sequence[int]) -> list[str]:
        return self._equipment.text.pieces(list(token_ids))

    def predict(self, requests: Sequence[Request]) -> list[Prediction]:
        """Identical prompts are read once."""
        tracked_ids: dict[Tokens, list[int]] = defaultdict(list)
        for request in requests:
            tracked_ids[request.prompt_ids] += request.tracked_ids
        prompts = [Span(prompt_ids) for prompt_ids in tracked_ids]
        later = _after_first_tokens(requests)
        queue = LensQueue(
            self._engine, self._layers, list(tracked_ids.values()), n_positions=len(prompts)
        )
        last_layer: dict[Span, list[Tensor]] = defaultdict(list)
        for index, vectors in self._vectors([*prompts, *later]):
            if index < len(prompts):
                queue.add(index, vectors)
                queue.end(index)
            else:
                last_layer[later[index - len(prompts)]].append(vectors[-1].clone())
        traces = dict(zip(tracked_ids, queue.traces(), strict=True))

        # Only a continuation whose first token was predicted needs the logits at its others.
        begun = [
            _begun_by(traces[request.prompt_ids].token_ids[0], request) for request in requests
        ]
        greedy = self._greedy_tokens(
            {span: last_layer[span] for span in _after_first_tokens(begun)}
        )
        predictions = []
        for request in begun:
            trace = traces[request.prompt_ids]
            token_ids = _spell_greedily(trace.token_ids, request, greedy)
            predictions.append(Prediction(trace, None if _OVERFLOWED in token_ids else token_ids))
        return predictions

    def follow(self, requests: Sequence[Request]) -> list[Trace]:
        queue = self._queue(requests)
        if any(request.context is not None for request in requests):
            self._contexts.follow(requests, queue)
            return queue.traces()
        spans = [Span.before(request.prompt_ids, request.continuations[0]) for request in requests]
        remaining = [deque(request.continuations[0]) for request in requests]
        for index, vectors in self._vectors(spans):
            queue.add(index, vectors, remaining[index].popleft())
            if not remaining[index]:
                queue.end(index)
        return queue.traces()

    def weigh(self, requests: Sequence[Request]) -> list[list[float]]:
        return [
            [continuation.log_probability for continuation in weighed]
            for weighed in self._weigh(requests)
        ]

    def select(
        self, requests: Sequence[Request], lengths: Sequence[Sequence[int]]
    ) -> list[Selection]:
        queue = self._queue(requests)
        outcomes = []
        for index, weighed in enumerate(self._weigh(requests)):
            log_probabilities = [continuation.log_probability for continuation in weighed]
            winner = int(np.argmax(np.divide(log_probabilities, lengths[index])))
            token_ids = requests[index].continuations[winner]
            for token, vectors in zip(token_ids, weighed[winner].vectors, strict=True):
                queue.add(index, vectors.clone(), token)  # a view would keep every choice's
            queue.end(index)
            outcomes.append((winner, log_probabilities))
        return [
            Selection(trace, *outcome)
            for trace, outcome in zip(queue.traces(), outcomes, strict=True)
        ]

    def write(self, requests: Sequence[Request], decoding: Decoding) -> list[Written]:
        queue = self._queue(requests)
        completions = self._decoder(decoding).write(requests, self._preamble, queue)
        return [
            Written(trace, reply, samples)
            for trace, (reply, *samples) in zip(queue.traces(), completions, strict=True)
        ]

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        return self._decoder(decoding).write(requests, self._preamble, queue=None)

    def states(self, spans: Sequence[Span], layers: Sequence[int]) -> NDArray[np.float16]:
        sums: dict[int, Tensor] = {}
        for index, vectors in self._vectors(spans):
            state = vectors[list(layers)].float()  # (layer, width)
            sums[index] = sums[index] + state if index in sums else state
        means = [sums[index] / span.n_positions for index, span in enumerate(spans)]
        return _half_precision(torch.stack(means))

    def attention(self, requests: Sequence[Request]) -> list[NDArray[np.float32]]:
        return self._contexts.attention(requests)

    def own_attention(self, requests: Sequence[Request]) -> list[NDArray[np.float32]]:
        spans = [
            Span((*request.prompt_ids, *request.continuations[0]), len(request.continuations[0]))
            for request in requests
        ]
        shares = OwnShares()
        by_request: list[list[Tensor]] = [[] for _ in requests]
        for indices, _ in self._engine.read_spans(spans, self._preamble, shares):
            for index, at_token in zip(indices, shares.take(len(indices)), strict=True):
                by_request[index].append(at_token)
        return [torch.stack(by_token).numpy() for by_token in by_request]

    def contrast(self, requests: Sequence[Request], bare: Sequence[Request]) -> list[ContextEffect]:
        return self._contexts.contrast(requests, bare)

    def embeddings(self, token_ids: Sequence[int]) -> NDArray[np.float16]:
        stack = self._engine.stack
        return _half_precision(stack.model.get_input_embeddings()(stack.tensor(token_ids)))

    def entailment_model(self, files: ModelFiles) -> EntailmentModel:
        return self._equipment.entailment_model(files)

    def _vectors(self, spans: Sequence[Span]) -> Iterator[tuple[int, Tensor]]:
        """A span's index, with the (layer, width) at each of its positions in turn."""
        for indices, residuals in self._engine.read_spans(spans, self._preamble):
            yield from zip(indices, residuals, strict=True)

    def _queue(self, requests: Sequence[Request]) -> LensQueue:
        tracked_ids = [request.tracked_ids for request in requests]
        return LensQueue(self._engine, self._layers, tracked_ids, self._listener)

    def _decoder(self, decoding: Decoding) -> Decoder:
        equipment = self._equipment
        return Decoder(
            equipment.engine, equipment.stepper, equipment.text, equipment.end_tokens, decoding
        )

    def _greedy_tokens(self, last_layer: dict[Span, list[Tensor]]) -> dict[Span, list[int]]:
        """The likeliest token after each of the last layer's vectors."""
        if not last_layer:
            return {}
        vectors = torch.stack([vector for of_span in last_layer.values() for vector in of_span])
        tokens = [
            torch.where(logits.isfinite().all(1), logits.argmax(1), _OVERFLOWED)
            for logits in self._engine.final_logits(vectors)
        ]
        by_span = torch.cat(tokens).cpu().split([span.n_positions for span in last_layer])
        return {span: ids.tolist() for span, ids in zip(last_layer, by_span, strict=True)}

    def _weigh(self, requests: Sequence[Request]) -> Iterator[list[_Weighed]]:
        """A few requests at a time, since all their vectors are held."""
        batch: list[Request] = []
        n_tokens, limit = 0, self._engine.sizes.pack_tokens
        for request in requests:
            size = sum(map(len, request.continuations))
            if batch and n_tokens + size > limit:
                yield from self._weigh_batch(batch)
                batch, n_tokens = [], 0
            batch.append(request)
            n_tokens += size
        if batch:
            yield from self._weigh_batch(batch)

    def _weigh_batch(self, requests: Sequence[Request]) -> Iterator[list[_Weighed]]:
        """A prompt's last position serves the first token of all its continuations."""
        prompts = dict.fromkeys(Span(request.prompt_ids) for request in requests)
        spans = [*prompts, *_after_first_tokens(requests)]
        vectors: list[Tensor] = []
        rows_of: dict[Span, list[int]] = defaultdict(list)
        for index, at_position in self._vectors(spans):
            rows_of[spans[index]].append(len(vectors))
            vectors.append(at_position)

        def rows_before(prompt_ids: Tokens, continuation: Tokens) -> list[int]:
            return rows_of[Span(prompt_ids)] + rows_of[_after_first_token(prompt_ids, continuation)]

        all_rows: list[int] = []
        all_tokens: list[int] = []
        for request in requests:
            for continuation in request.continuations:
                all_rows += rows_before(request.prompt_ids, continuation)
                all_tokens += continuation
        last_layer = torch.stack([at_position[-1] for at_position in vectors])
        log_probabilities = iter(self._engine.log_probabilities(last_layer, all_rows, all_tokens))
        for request in requests:
            weighed = []
            for continuation in request.continuations:
                rows = rows_before(request.prompt_ids, continuation)
                total = sum(next(log_probabilities) for _ in rows)
                weighed.append(_Weighed(total, [vectors[row] for row in rows]))
            yield weighed


def _after_first_token(prompt_ids: Tokens, continuation: Tokens) -> Span:
    """The positions that predict all of a continuation but its first token. There may be none."""
    return Span((*prompt_ids, *continuation[:-1]), len(continuation) - 1)


def _after_first_tokens(requests: Sequence[Request]) -> list[Span]:
    """Each distinct such span that has a position."""
    spans = (
        _after_first_token(request.prompt_ids, continuation)
        for request in requests
        for continuation in request.continuations
        if len(continuation) > 1
    )
    return list(dict.fromkeys(spans))


def _begun_by(token: int, request: Request) -> Request:
    continuations = [token_ids for token_ids in request.continuations if token_ids[0] == token]
    return request._replace(continuations=continuations)


def _spell_greedily(first: Tokens, request: Request, greedy: dict[Span, list[int]]) -> Tokens:
    """What greedy decoding says until it finishes a continuation or leaves them all."""
    spelled = first
    while spelled not in request.continuations:
        still_open = [ids for ids in request.continuations if ids[: len(spelled)] == spelled]
        if not still_open:
            break
        following = greedy[_after_first_token(request.prompt_ids, still_open[0])]
        spelled = (*spelled, following[len(spelled) - 1])
    return spelled


def _half_precision(vectors: Tensor) -> NDArray[np.float16]:
    largest = torch.finfo(torch.float16).max  # which a few features of some models exceed
    halves: NDArray[np.float16] = (
        vectors.float().nan_to_num().clamp(-largest, largest).half().cpu().numpy()
    )
    return halves
