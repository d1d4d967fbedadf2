"""Writing replies and samples token by token, a batch at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from reslens.tasks.forward.sampling import choose_tokens
from reslens.tasks.forward.stepping import RecomputedSteps, Stepper, Steps
from reslens.tasks.lens.engine import Engine
from reslens.tasks.methods.decoding import Decoding
from reslens.tasks.methods.reader import Completion, Request
from reslens.tasks.prompts.sharding import common_prefix
from reslens.tasks.prompts.token_text import TokenText
from reslens.tasks.replica.draft import Draft, Step
from reslens.tasks.replica.lens_queue import LensQueue


class _Row(NamedTuple):
    """One text of a batch."""

    request_index: int
    request: Request
    sample: int | None  # None for the reply
    draft: Draft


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

        by_prompt = sorted(rows, key=lambda row: row.request.prompt_ids)
        prompts = [row.request.prompt_ids for row in by_prompt]
        preamble = min(preamble, len(common_prefix({prompt[:-1] for prompt in prompts})))
        for steps, batch in self._stepper.batches(prompts, self._decoding.max_tokens, preamble):
            path = "recomputed" if isinstance(steps, RecomputedSteps) else "stepped"
            self._engine.paths.add(path)
            self._write_batch(steps, [by_prompt[place] for place in batch], queue)

        completions: list[list[Completion]] = [[] for _ in requests]
        for row in rows:
            completions[row.request_index].append(row.draft.completion())
        return completions

    def _write_batch(self, steps: Steps, rows: list[_Row], queue: LensQueue | None) -> None:
        residuals = steps.start([row.request.prompt_ids for row in rows])  # (row, layer, width)
        position = 0
        while True:
            chosen = list(self._choose(rows, position, residuals[:, -1]))
            for row, (token, cross_entropy), vectors in zip(rows, chosen, residuals, strict=True):
                # The lens reads few of a batch's rows when most are samples, and a view keeps all.
                kept = vectors.clone() if self._decoding.samples else vectors
                for step in row.draft.add(Step(token, cross_entropy, kept)):
                    if queue and row.sample is None:
                        queue.add(row.request_index, step.vectors, step.token)
            unfinished = [place for place, row in enumerate(rows) if not row.draft.finished]
            if not unfinished:
                return
            rows = [rows[place] for place in unfinished]
            residuals = steps.advance(unfinished, [chosen[place][0] for place in unfinished])
            position += 1

    def _choose(
        self, rows: Sequence[_Row], position: int, last_layer: Tensor
    ) -> Iterator[tuple[int, float]]:
        """Each row's next token and, where there are samples, its cross-entropy."""
        decoding, start = self._decoding, 0
        for logits in self._engine.final_logits(last_layer):  # (row, vocabulary)
            part = rows[start : start + len(logits)]
            start += len(logits)
            seeds = [(decoding.seed, row.request.example_id, position) for row in part]
            tokens = choose_tokens(logits, decoding.temperature, decoding.top_p, seeds)
            cross_entropies = torch.zeros_like(logits[:, 0])
            sample_seeds = {
                place: (*seeds[place], 1 + row.sample)
                for place, row in enumerate(part)
                if row.sample is not None
            }
            if sample_seeds:
                places = list(sample_seeds)
                tokens[places] = choose_tokens(
                    logits[places], decoding.sample_temperature, None, list(sample_seeds.values())
                )
                cross_entropies = logits.logsumexp(1) - logits.gather(1, tokens[:, None])[:, 0]
            yield from zip(tokens.tolist(), cross_entropies.tolist(), strict=True)
