"""What a method can ask of a model during one shard. It gathers the lens's readings."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from reslens.storage.records import Rows
from reslens.tasks.lens.reading import Reading
from reslens.tasks.methods.answers import streamed_rows
from reslens.tasks.methods.method import Answer
from reslens.tasks.prompts.encoding import Tokens

if TYPE_CHECKING:
    from reslens.tasks.methods.replica import Replica

# When someone is watching, the lens still lets tokens gather for this long: it then reads the
# unembedding once for all of them.
_STREAM_SECONDS = 0.4


class Reader:
    """`watch` gets each few tokens' rows as they are read."""

    def __init__(
        self, replica: "Replica", preamble: int, watch: Callable[[Rows], None] | None = None
    ) -> None:
        self.replica, self.engine, self.text = replica, replica.engine, replica.text
        self.preamble, self._watch = preamble, watch
        self._readings: list[Reading] = []
        self._rows = 0
        self._flushed_at = time.monotonic()
        self._waiting: list[tuple[Answer, int, Tensor]] = []  # position, and (layer, width)

    def vectors(self, sequences: Collection[Tokens]) -> Iterator[tuple[Tokens, Tensor]]:
        """Each distinct sequence with the (layer, width) at its end. Shared prefixes run once."""
        for found, residuals in self.engine.residuals(list(sequences), self.preamble):
            yield from zip(found, residuals, strict=True)

    def predict(self, answers: list[Answer], also: set[Tokens]) -> dict[Tokens, Tensor]:
        """Give each answer its likeliest first token. Returns the last layer's vectors at `also`.

        Identical prompts are read once.
        """
        asking: dict[Tokens, list[Answer]] = defaultdict(list)
        for answer in answers:
            asking[answer.example["context"]].append(answer)
        later: dict[Tokens, Tensor] = {}
        order: list[Tokens] = []

        def prompt_ends() -> Iterator[Tensor]:
            for sequences, residuals in self.engine.residuals([*asking, *also], self.preamble):
                for row, sequence in enumerate(sequences):
                    if sequence in also:
                        later[sequence] = residuals[row, -1].clone()
                rows = [row for row, sequence in enumerate(sequences) if sequence in asking]
                order.extend(sequences[row] for row in rows)
                yield residuals[self.engine.stack.tensor(rows).to(residuals.device)]

        for span, residuals in self.engine.regroup(prompt_ends(), len(asking)):
            self._read(residuals, [(asking[context], 0) for context in order[span]], None)
        tokens = self.reading().token_id.tolist()
        for answer in answers:
            answer.tokens = [tokens[answer.row(0)]]
        return later

    def likeliest(self, vectors: Sequence[Tensor]) -> list[int]:
        """The greedy token after each last-layer vector, or -1 where it overflowed."""
        if not vectors:
            return []
        choices = [
            torch.where(logits.isfinite().all(1), logits.argmax(1), -1)
            for logits in self.engine.final_logits(torch.stack(list(vectors)))
        ]
        return torch.cat(choices).tolist()

    def follow(self, answers: list[Answer]) -> None:
        """Read every layer at each token of answers that are known already."""
        wanted: dict[Tokens, list[tuple[Answer, int]]] = defaultdict(list)
        for answer in answers:
            for position in range(len(answer.tokens)):
                before = (*answer.example["context"], *answer.tokens[:position])
                wanted[before].append((answer, position))
        for sequence, vectors in self.vectors(wanted):
            for answer, position in wanted[sequence]:
                self.add(answer, position, vectors)

    def add(self, answer: Answer, position: int, vectors: Tensor) -> None:
        """Have the lens read the (layer, width) from which that token of `answer` was chosen."""
        self._waiting.append((answer, position, vectors))
        due = self._watch and time.monotonic() > self._flushed_at + _STREAM_SECONDS
        if due or len(self._waiting) >= self.engine.sizes.lens_positions:
            self._flush()
            self._flushed_at = time.monotonic()

    def reading(self) -> Reading:
        """All that has been read, on the CPU. Each answer's `places` point into it."""
        self._flush()
        self._readings = [Reading.concat(self._readings)]
        return self._readings[0]

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        emitted = [answer.tokens[position] for answer, position, _ in waiting]
        where = [([answer], position) for answer, position, _ in waiting]
        self._read(torch.stack([vectors for _, _, vectors in waiting]), where, emitted)
        if self._watch and (new := Reading.concat(self._readings[-1:])).finite().all():
            self._watch(streamed_rows(new, [w[:2] for w in waiting], self.text))

    def _read(
        self, residuals: Tensor, where: list[tuple[list[Answer], int]], emitted: list[int] | None
    ) -> None:
        """A first position gets a row for every accepted answer, since none is graded yet."""
        expected = []
        for answers, position in where:
            tracked = [] if position else [token for a in answers for token in a.tracked]
            expected.append(tokens := list(dict.fromkeys(tracked or [0])))
            for answer in answers:
                answer.places[position] = {t: self._rows + at for at, t in enumerate(tokens)}
            self._rows += len(tokens)
        self._readings.append(self.engine.read(residuals, expected, emitted))
