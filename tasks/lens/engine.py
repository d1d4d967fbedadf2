"""A loaded model that has passed its checks, with the fastest way to read it that is right."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from reslens.core.errors import ReslensError, first_line
from reslens.tasks.forward.attention import AttentionShares
from reslens.tasks.forward.packing_check import (
    LONGEST_PACKED,
    check_packing,
    packs_longer,
    path_bytes,
)
from reslens.tasks.forward.padded import read_padded, read_padded_spans
from reslens.tasks.forward.prefix_tree import PrefixTree
from reslens.tasks.forward.sizes import DEFAULT_WORK_MEMORY, GPU_WORK_SHARE, Sizes
from reslens.tasks.forward.spans import Span
from reslens.tasks.forward.stepping import StepsClass, choose_steps
from reslens.tasks.lens.fused import Trial, sum_fused, try_kernel
from reslens.tasks.lens.reading import Reading, read_lens
from reslens.tasks.lens.readout import Readout, find_readout, overflow_message
from reslens.tasks.lens.tiles import sum_tiles
from reslens.tasks.models.blocks import (
    Stack,
    UnsupportedModelError,
    context_length,
    integers,
    refuse_other_kinds,
)
from reslens.tasks.models.devices import free_gpu_memory, is_out_of_memory
from reslens.tasks.models.rounding import difference, widened
from reslens.tasks.prompts.encoded import Tokens

# A shorter shared prefix costs less inside each pack than in a pass of its own.
_SHORTEST_PREAMBLE = 32
_MASK_BYTES = 8  # for each query and key of a pack, with what it is made from
_MOST_FINAL_POSITIONS = 256  # more are no quicker


class LayerMaps(Protocol):
    def features(self, readout: Readout, layer: int, states: Tensor) -> Tensor:
        """(position, width) -> the head's inputs, (position, feature)."""


def default_work_memory(weights: Iterable[Tensor]) -> int:
    """Every card that holds some of the `weights` runs each pack, so the tightest decides."""
    cards = {weight.device for weight in weights if weight.is_cuda}
    if not cards:
        return DEFAULT_WORK_MEMORY
    return int(min(map(free_gpu_memory, cards)) * GPU_WORK_SHARE)


class Engine:
    """Call its methods under `torch.inference_mode()`, with the model in evaluation mode."""

    def __init__(self, model: Any, work_memory: int | None = None) -> None:
        refuse_other_kinds(model.config)
        self.context_length = context_length(model.config)
        self.paths: set[str] = set()  # those taken so far
        # A fitted lens, which reads the layers before the last in the readout's place.
        self.fitted: LayerMaps | None = None
        try:
            self.stack = Stack(model)
            if self.stack.device.type not in ("cpu", "cuda", "meta"):  # the last is refused below
                kind = self.stack.device.type
                raise UnsupportedModelError(f"it is on {kind}; reslens runs on cpu and cuda only")
            self.readout = find_readout(self.stack)
            self.work_memory = work_memory or default_work_memory(model.parameters())
            with self.stack.comparing():
                alone = self._check()
                packing = check_packing(self.stack, self.context_length, alone)
        except Exception as error:  # the probes run the model's code, which may raise anything
            if isinstance(error, ReslensError) or is_out_of_memory(error):
                raise
            raise UnsupportedModelError(f"a trial run fails: {first_line(error)}") from error
        self._packed, self.longest_packed = packing
        self.preambles = self._packed.preambles if self._packed else {}  # writing shares them
        self._packs_beyond: dict[int, bool] = {}  # by length
        self.trial = Trial("it needs a GPU")
        if self.readout.weight.is_cuda:
            self.trial = try_kernel(self.readout, self.sizes, len(self.stack.blocks))

    @property
    def sizes(self) -> Sizes:
        return self.sizes_for(len(self.stack.blocks) + 1)

    def sizes_for(self, n_read: int) -> Sizes:
        """If the lens reads this many layers."""
        layers, vocabulary = len(self.stack.blocks) + 1, self.readout.vocabulary
        threads = torch.get_num_threads() if self.readout.weight.is_cpu else None
        shape = layers, self._width, vocabulary
        return Sizes.within(self.work_memory, *shape, threads, self.stack.is_offloaded, n_read)

    @property
    def final_positions(self) -> int:
        """How many positions the lens takes at once, if it reads their last layer alone."""
        in_memory = self.work_memory // 4 // (6 * self.readout.vocabulary)
        return max(self.sizes.lens_positions, min(in_memory, _MOST_FINAL_POSITIONS))

    @cached_property
    def steps(self) -> StepsClass:
        with self.stack.comparing():
            return choose_steps(self.stack)

    def read_spans(
        self, spans: Sequence[Span], preamble: int = 0, shares: AttentionShares | None = None
    ) -> Iterator[tuple[Sequence[int], Tensor]]:
        """(position, layer, width) pieces, each with the index of every position's span.

        A span's positions come in order. Prefixes that spans share are run once, and the first
        `preamble` tokens, which all share and none wants, are kept for the next call.
        `shares` holds the attention of each piece until the next is asked for.
        """
        short = {i: span for i, span in enumerate(spans) if self._packs(len(span.token_ids))}
        long = [index for index in range(len(spans)) if index not in short]
        if short:
            self.paths.add("packed")
            yield from self._read_packed(short, preamble, shares)
        long_spans = [spans[index] for index in long]
        batch_tokens = self.sizes.pack_tokens
        for places, piece in read_padded_spans(self.stack, long_spans, batch_tokens, shares):
            self.paths.add("padded")
            yield [long[place] for place in places], piece

    def residuals(self, sequences: Sequence[Tokens]) -> Iterator[tuple[Sequence[Tokens], Tensor]]:
        """The vectors at the end of each distinct sequence, as (sequence, layer, width) pieces."""
        distinct = sorted(set(sequences))
        for indices, piece in self.read_spans([Span(sequence) for sequence in distinct]):
            yield [distinct[index] for index in indices], piece

    def read(
        self,
        residuals: Tensor,
        expected: Sequence[Sequence[int]],
        emitted: Sequence[int] | None = None,
        layers: Sequence[int] | None = None,
    ) -> Reading:
        """Of the (position, layer, width) `residuals`, it reads `layers`, or else all."""
        features = self.features(residuals, layers)
        summer = sum_fused if self.trial.use else sum_tiles
        if self.trial.use:
            self.paths.add("fused")
        return read_lens(
            self.readout, residuals, features, self.sizes, expected, emitted, summer, layers
        )

    def features(self, residuals: Tensor, layers: Sequence[int] | None = None) -> Tensor:
        """(position, layer, width) -> the head's inputs at `layers`, (position, layer, feature)."""
        readout = self.readout
        if layers is None:
            layers = range(residuals.shape[1])
        elif len(layers) < residuals.shape[1]:
            residuals = residuals[:, integers(layers, residuals.device)]
        if not self.fitted:
            return readout.features(residuals.flatten(0, 1)).reshape(*residuals.shape[:2], -1)
        last = readout.features(residuals[:, -1])  # which is never fitted
        earlier = [
            self.fitted.features(readout, layer, residuals[:, place].to(last.device)).to(last)
            for place, layer in enumerate(layers[:-1])
        ]
        return torch.stack([*earlier, last], 1)

    def regroup(self, pieces: Iterable[Tensor], total: int) -> Iterator[tuple[slice, Tensor]]:
        """`total` positions, from pieces of any size, in even groups of the size the lens takes."""
        size = math.ceil(total / math.ceil(total / self.sizes.lens_positions))
        held: list[Tensor] = []
        done = 0
        for piece in pieces:
            held.append(piece)
            while done < total and sum(map(len, held)) >= min(size, total - done):
                joined = torch.cat(held) if len(held) > 1 else held[0]
                yield slice(done, done + size), joined[:size]
                held = [joined[size:]] if len(joined) > size else []
                done += size

    def final_logits(self, vectors: Tensor) -> Iterator[Tensor]:
        """(row, width) of the last layer -> (row, vocabulary), a few rows at a time."""
        for rows in vectors.split(self.sizes.lens_positions):
            yield self.readout.logits(self.readout.features(rows))

    def log_probabilities(self, vectors: Tensor, rows: list[int], tokens: list[int]) -> list[float]:
        """Of each token, after its row of the last layer's (row, width)."""
        totals = torch.cat([logits.logsumexp(1) for logits in self.final_logits(vectors)])
        row_index, token_ids = integers(rows, totals.device), integers(tokens, totals.device)
        features = self.readout.features(vectors)[row_index, None]  # (token, 1, feature)
        return (self.readout.logit_of(features, token_ids)[:, 0] - totals[row_index]).tolist()

    def _packs(self, length: int) -> bool:
        """Past the length that was tried at first, keys and values must also fit the budget."""
        if length <= self.longest_packed:
            return True
        if self.longest_packed < LONGEST_PACKED or length * self._path_bytes > self.work_memory / 2:
            return False
        tried = min(2 ** math.ceil(math.log2(length)), self.context_length or math.inf)
        if tried not in self._packs_beyond:
            self._packs_beyond[int(tried)] = packs_longer(self.stack, int(tried))
        return self._packs_beyond[int(tried)]

    @cached_property
    def _path_bytes(self) -> int:
        return path_bytes(self.stack)

    def _read_packed(
        self, spans: dict[int, Span], preamble: int, shares: AttentionShares | None
    ) -> Iterator[tuple[Sequence[int], Tensor]]:
        assert self._packed is not None
        sequences = sorted({span.token_ids for span in spans.values()})
        tree = PrefixTree.of(sequences)
        place_of = {sequence: place for place, sequence in enumerate(sequences)}
        wanted = []
        for index, span in spans.items():
            nodes = tree.last_nodes(place_of[span.token_ids], span.n_positions)
            wanted += [(node, index) for node in nodes]
        all_nodes, span_indices = zip(*sorted(wanted), strict=True)

        sizes, start = self.sizes, 0
        if preamble < _SHORTEST_PREAMBLE:
            preamble = 0
        pack_tokens, longest = sizes.pack_tokens, max(map(len, sequences))
        if longest > LONGEST_PACKED:
            pack_tokens = min(pack_tokens, self.work_memory // 4 // (_MASK_BYTES * longest) + 1)
        for piece in self._packed.read_nodes(
            tree, np.array(all_nodes), pack_tokens, sizes.attention_block, preamble, shares
        ):
            yield span_indices[start : start + len(piece)], piece
            start += len(piece)

    def _check(self) -> dict[Tokens, Tensor]:
        """Compare the lens with the model's own logits, and padded batches with single prompts."""
        stack = self.stack
        tokens = stack.probe_tokens(12)
        text, branch = tokens[:10], (*tokens[:2], *tokens[10:])
        alone: dict[Tokens, Tensor] = {}  # each prefix's (layer, width)
        for sequence in (text, branch):
            for length, vectors in enumerate(stack.read_alone(sequence), start=1):
                alone[sequence[:length]] = vectors
        self._width: int = alone[text].shape[-1]

        model_logits = stack.own_logits(text)
        lens_logits = next(self.final_logits(alone[text][None, -1]))[0]
        if not model_logits.isfinite().all():
            raise UnsupportedModelError(overflow_message(stack.dtype))
        if not stack.agree(lens_logits, model_logits):
            raise self._mismatch("the lens at its last layer differs from its own logits")

        # A fast path has a slower one to fall back on, and gets no such allowance.
        embeddings = stack.model.get_input_embeddings()
        self.tolerance = widened(stack.tolerance, embeddings, lambda: stack.read_alone(text))
        # Each comparison is written so that NaN fails it.
        if not difference(alone[tokens[:2]], stack.read_alone(tokens[:2])[-1]) <= self.tolerance:
            raise self._mismatch("it is not causal: a token sees the ones after it")
        prefixes = sorted(alone)
        for indices, batched in read_padded(stack, prefixes, 64):
            expected = torch.stack([alone[prefixes[index]] for index in indices])
            if not difference(batched, expected) <= self.tolerance:
                raise self._mismatch("a prompt's numbers change when it is in a batch")
        return alone

    def _mismatch(self, finding: str) -> UnsupportedModelError:
        if self.stack.dtype.itemsize < 4:
            finding += "; half precision can be the cause, so try --dtype float32"
        return UnsupportedModelError(finding)
