"""Writing replies and samples token by token, many at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from reslens.tasks.forward.sampling import choose_tokens
from reslens.tasks.forward.stepping import Stepper
from reslens.tasks.forward.steps import RecomputedSteps
from reslens.tasks.lens.engine import Engine
from reslens.tasks.methods.reader import Completion, Decoding, Request
from reslens.tasks.models.blocks import integers
from reslens.tasks.prompts.encoded import Tokens
from reslens.tasks.prompts.sharding import common_prefix
from reslens.tasks.prompts.token_text import TokenText
from reslens.tasks.replica.draft import Draft, Step
from reslens.tasks.replica.lens_queue import LensQueue

_NO_VECTORS = torch.empty(0)  # the lens reads no sample
_GROWTH = 4  # of the length that memory is planned for, from one round to the next


@dataclass
class _Row:
    """One text of a batch."""

    request_index: int
    request: Request
    sample: int | None  # None for the reply
    draft: Draft

    @property
    def text_ids(self) -> Tokens:
        return (*self.request.prompt_ids, *self.draft.written_ids)


class Decoder:
    def __init__(
        self,
        engine: Engine,
        stepper: Stepper,
        text: TokenText,
        end_tokens: set[int],
        decoding: Decoding,
    ) -> None:
        self._engine, self._stepper, self._decoding = engine, stepper, decoding
        self._text, self._end_tokens = text, end_tokens

    def write(
        self, requests: Sequence[Request], preamble: int, queue: LensQueue | None
    ) -> list[list[Completion]]:
        """For each request: its reply, if there is a `queue` to read one, and then its samples."""
        numbers: list[int | None] = list(range(self._decoding.samples))
        if queue:
            numbers.insert(0, None)
        rows = []
        for index, request in enumerate(requests):
            for number in numbers:
                draft = Draft(request.prompt_ids, self._decoding, self._text, self._end_tokens)
                rows.append(_Row(index, request, number, draft))

        # Memory for the longest that a text may get would leave room for few rows. So those that
        # outgrow the plan wait, and go on in a smaller batch, which reads what they have written.
        prompts = {request.prompt_ids[:-1] for request in requests}
        preamble = min(preamble, len(common_prefix(prompts)))
        length = self._decoding.planned_tokens
        while unfinished := [row for row in rows if not row.draft.finished]:
            self._write_up_to(length, unfinished, preamble, queue)
            length = min(length * _GROWTH, self._decoding.max_tokens)

        completions: list[list[Completion]] = [[] for _ in requests]
        for row in rows:
            completions[row.request_index].append(row.draft.completion())
        return completions

    def _write_up_to(
        self, length: int, rows: list[_Row], preamble: int, queue: LensQueue | None
    ) -> None:
        """Until each has ended or written `length` tokens. So far all have written as many."""
        rows = sorted(rows, key=lambda row: row.text_ids)
        new_tokens = length - len(rows[0].draft.written_ids)
        batch = self._stepper.batch([row.text_ids for row in rows], new_tokens, preamble)
        path = "recomputed" if isinstance(batch.steps, RecomputedSteps) else "stepped"
        self._engine.paths.add(path)

        residuals = batch.advance({})  # (row, layer, width)
        while batch.rows:
            chosen = self._choose([rows[index] for index in batch.rows], residuals[:, -1])
            next_tokens = {}
            for place, (token, cross_entropy) in enumerate(chosen):
                index = batch.rows[place]
                row = rows[index]
                is_reply = row.sample is None
                # A view would keep every row's vectors for as long as this one's wait for the lens.
                vectors = residuals[place].clone() if is_reply else _NO_VECTORS
                for step in row.draft.add(Step(token, cross_entropy, vectors)):
                    if queue and is_reply:
                        queue.add(row.request_index, step.vectors, step.token)
                if not row.draft.finished and len(row.draft.written_ids) < length:
                    next_tokens[index] = token
                if row.draft.finished and queue and is_reply:
                    queue.end(row.request_index)
            residuals = batch.advance(next_tokens)

    def _choose(self, rows: Sequence[_Row], last_layer: Tensor) -> Iterator[tuple[int, float]]:
        """Each row's next token and its cross-entropy. Only here does a step wait for a GPU."""
        tokens, cross_entropies, start = [], [], 0
        for logits in self._engine.final_logits(last_layer):  # (row, vocabulary)
            drawn = self._draw(rows[start : start + len(logits)], logits)
            start += len(logits)
            tokens.append(drawn)
            if self._decoding.samples:
                cross_entropies.append(logits.logsumexp(1) - logits.gather(1, drawn[:, None])[:, 0])
            else:  # only a sample's is stored
                cross_entropies.append(logits.new_zeros(len(logits)))
        return zip(torch.cat(tokens).tolist(), torch.cat(cross_entropies).tolist(), strict=True)

    def _draw(self, rows: Sequence[_Row], logits: Tensor) -> Tensor:
        decoding = self._decoding
        reply_seeds: dict[int, Sequence[int]] = {}  # by place
        sample_seeds: dict[int, Sequence[int]] = {}
        for place, row in enumerate(rows):
            seed = (decoding.seed, row.request.example_id, len(row.draft.written_ids))
            if row.sample is None:
                reply_seeds[place] = seed
            else:
                sample_seeds[place] = (*seed, 1 + row.sample)
        tokens = logits.new_empty(len(rows), dtype=torch.long)
        for seeds, temperature, top_p in (
            (reply_seeds, decoding.temperature, decoding.top_p),
            (sample_seeds, decoding.sample_temperature, None),
        ):
            if seeds:
                places = integers(list(seeds), logits.device)
                tokens[places] = choose_tokens(
                    logits[places], temperature, top_p, list(seeds.values())
                )
        return tokens
