"""What a method can ask of a model during one shard. It gathers the lens's readings."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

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
_SPELLED_OUT = 2**21  # token ids at once, when each position of an answer is a sequence of its own

T = TypeVar("T")
Asked = tuple[Tokens, Sequence[Sequence[int]]]  # a context and its continuations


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
        tokens = Reading.concat(self._readings).token_id.tolist()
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
        sizes = [len(a.tokens) * (len(a.example["context"]) + len(a.tokens)) for a in answers]
        for group in _groups(answers, sizes, _SPELLED_OUT):
            wanted: dict[Tokens, list[tuple[Answer, int]]] = defaultdict(list)
            for answer in group:
                for position, start in enumerate(_starts(answer.example["context"], answer.tokens)):
                    wanted[start].append((answer, position))
            for sequence, vectors in self.vectors(wanted):
                for answer, position in wanted[sequence]:
                    self.add(answer, position, vectors)

    def weigh(self, asked: Sequence[Asked]) -> Iterator[tuple[list[float], list[list[Tensor]]]]:
        """For each context: each continuation's log-probability, and its tokens' vectors."""
        sizes = [sum(map(len, continuations)) for _, continuations in asked]
        for group in _groups(asked, sizes, self.engine.sizes.pack_tokens):
            starts = [[_starts(context, ids) for ids in own] for context, own in group]
            vectors = dict(self.vectors({s for own in starts for one in own for s in one}))
            rows = {sequence: row for row, sequence in enumerate(vectors)}
            scores = iter(
                self._log_probabilities(
                    torch.stack([own[-1] for own in vectors.values()]),
                    [rows[s] for own in starts for one in own for s in one],
                    [token for _, own in group for ids in own for token in ids],
                )
            )
            for own in starts:
                sums = [sum(next(scores) for _ in one) for one in own]
                yield sums, [[vectors[s] for s in one] for one in own]

    def _log_probabilities(self, last: Tensor, rows: list[int], tokens: list[int]) -> list[float]:
        """Of each token, after its row of the last layer's (row, width)."""
        readout = self.engine.readout
        totals = torch.cat([logits.logsumexp(1) for logits in self.engine.final_logits(last)])
        at, ids = (self.engine.stack.tensor(own).to(totals.device) for own in (rows, tokens))
        logits = readout.logit_of(readout.features(last)[at, None], ids)[:, 0]
        return (logits - totals[at]).tolist()

    def add(self, answer: Answer, position: int, vectors: Tensor) -> None:
        """Have the lens read the (layer, width) from which that token of `answer` was chosen."""
        self._waiting.append((answer, position, vectors))
        due = self._watch and time.monotonic() > self._flushed_at + _STREAM_SECONDS
        if due or len(self._waiting) >= self.engine.sizes.lens_positions:
            self._flush()
            self._flushed_at = time.monotonic()

    def reading(self) -> Reading | None:
        """All that has been read, on the CPU. Each answer's `places` point into it."""
        self._flush()
        return Reading.concat(self._readings) if self._readings else None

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


def _starts(context: Tokens, tokens: Sequence[int]) -> list[Tokens]:
    """The sequence that each of `tokens` follows."""
    return [(*context, *tokens[:position]) for position in range(len(tokens))]


def _groups(items: Sequence[T], sizes: Sequence[int], limit: int) -> Iterator[Sequence[T]]:
    """Neighbours whose sizes sum to at most `limit`, or single ones."""
    start = total = 0
    for at, size in enumerate(sizes):
        if total and total + size > limit:
            yield items[start:at]
            start, total = at, 0
        total += size
    if items:
        yield items[start:]
