"""Generating, or following a given text, with every layer read at every token."""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from reslens.core.options import Settings
from reslens.storage.records import PREDICTIONS, Rows, table_of
from reslens.tasks.forward.padded import batches_by_length
from reslens.tasks.forward.sampling import choose_tokens
from reslens.tasks.forward.stepping import CachedSteps
from reslens.tasks.grading.graders import Rules
from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.reading import Reading
from reslens.tasks.methods.answers import reading_tables
from reslens.tasks.prompts.token_text import TextStream, TokenText

# When someone is watching, the lens still lets tokens gather for this long: it then reads the
# unembedding once for all of them.
_STREAM_SECONDS = 0.4


@dataclass
class _Text:
    """One example's continuation so far."""

    example: dict[str, Any]
    stream: TextStream
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    places: list[int] = field(default_factory=list)  # of its tokens among all readings

    def append(self, token: int, last: bool) -> None:
        self.tokens.append(token)
        self.pieces.append(self.stream.push(token, last))


class Generation:
    """The continuations of some examples. `watch` gets each few tokens' rows as they are read."""

    def __init__(
        self,
        engine: Engine,
        text: TokenText,
        settings: Settings,
        end_tokens: Collection[int],
        watch: Callable[[Rows], None] | None = None,
    ) -> None:
        self._engine, self._text, self._settings = engine, text, settings
        self._end_tokens, self._watch = end_tokens, watch
        self._readings: list[Reading] = []
        self._read = 0
        self._flushed_at = time.monotonic()
        self._waiting: list[tuple[_Text, int, Tensor]] = []  # text, position, (layer, width)

    def run(self, examples: list[dict[str, Any]]) -> Rows:
        """Rows for the examples whose numbers are finite."""
        texts = [_Text(example, TextStream(self._text)) for example in examples]
        if self._settings.decodes:
            lengths = [len(e["context"]) + self._settings.max_new_tokens for e in examples]
            for batch in batches_by_length(lengths, self._engine.sizes.cached_tokens):
                self._decode([texts[at] for at in batch])
        else:
            for text in texts:
                self._follow(text)
        self._flush()
        reading = Reading.concat(self._readings)
        finite = reading.finite()
        texts = [text for text in texts if finite[text.places].all()]
        if not texts:
            return Rows()
        predictions = [self._prediction(t, reading.cross_entropy[t.places, -1]) for t in texts]
        if self._settings.kind == "score":
            for text, row in zip(texts, predictions, strict=True):
                text.places[0] += row["answers"].index(row["expected"])
        where = [(text, position) for text in texts for position in range(len(text.tokens))]
        reading = reading.take([place for text in texts for place in text.places])
        return Rows(table_of(PREDICTIONS, predictions), *self._tables(reading, where))

    def _decode(self, texts: list[_Text]) -> None:
        steps = self._engine.steps(self._engine.stack)
        self._engine.paths.add("stepped" if isinstance(steps, CachedSteps) else "recomputed")
        residuals = steps.start([text.example["context"] for text in texts])
        for position in range(self._settings.max_new_tokens):
            going = []
            for row, token in enumerate(self._choose(texts, position, residuals[:, -1])):
                last = position + 1 == self._settings.max_new_tokens or self._ends(token)
                texts[row].append(token, last)
                self._wait(texts[row], position, residuals[row])
                if not last:
                    going.append(row)
            if not going:
                return
            texts = [texts[row] for row in going]
            residuals = steps.advance(going, [text.tokens[-1] for text in texts])

    def _choose(self, texts: list[_Text], position: int, vectors: Tensor) -> Iterator[int]:
        draws = [(text.example["example_id"], position) for text in texts]
        for logits in self._engine.final_logits(vectors):
            yield from choose_tokens(logits, self._settings, draws[: len(logits)]).tolist()
            del draws[: len(logits)]

    def _ends(self, token: int) -> bool:
        at_newline = self._settings.kind == "score" and b"\n" in self._text.bytes_of(token)
        return at_newline or token in self._end_tokens

    def _follow(self, text: _Text) -> None:
        context, given = text.example["context"], text.example["answer_ids"][0]
        for position, token in enumerate(given):
            text.append(token, position + 1 == len(given))
        starts = [(*context, *given[:position]) for position in range(len(given))]
        ends = {
            len(sequence) - len(context): vectors
            for sequences, residuals in self._engine.residuals(starts)
            for sequence, vectors in zip(sequences, residuals, strict=True)
        }
        for position in range(len(given)):
            self._wait(text, position, ends.pop(position))

    def _wait(self, text: _Text, position: int, residuals: Tensor) -> None:
        self._waiting.append((text, position, residuals))
        due = self._watch and time.monotonic() > self._flushed_at + _STREAM_SECONDS
        if due or len(self._waiting) >= self._engine.sizes.lens_positions:
            self._flush()
            self._flushed_at = time.monotonic()

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        emitted = [text.tokens[position] for text, position, _ in waiting]
        expected = [self._expected(text, position) for text, position, _ in waiting]
        reading = self._engine.read(torch.stack([w[2] for w in waiting]), expected, emitted)
        self._readings.append(reading)
        for (text, _, _), tokens in zip(waiting, expected, strict=True):
            text.places.append(self._read)
            self._read += len(tokens)
        if self._watch and (reading := Reading.concat([reading])).finite().all():
            examples = {text.example["example_id"]: text.example for text, _, _ in waiting}
            sized = (e | {"prompt_tokens": len(e["context"])} for e in examples.values())
            tables = self._tables(reading, [w[:2] for w in waiting])
            self._watch(Rows(table_of(PREDICTIONS, sized), *tables))

    def _expected(self, text: _Text, position: int) -> list[int]:
        """Every accepted answer's first token, since it is not yet known which will match."""
        if position or self._settings.kind != "score":
            return [0]
        return [answer[0] for answer in text.example["answer_ids"]]

    def _tables(self, reading: Reading, where: list[tuple[_Text, int]]) -> tuple[Any, Any]:
        return reading_tables(
            reading,
            [text.example["example_id"] for text, _ in where],
            [position for _, position in where],
            [text.pieces[position] for text, position in where],
            self._text,
            has_answers=self._settings.kind == "score",
        )

    def _prediction(self, text: _Text, scores: Tensor) -> dict[str, Any]:
        ended = self._settings.decodes and text.tokens[-1] in self._end_tokens
        said = self._text(*text.tokens[: -1 if ended else None])
        row = text.example | {
            "emitted": said,
            "cross_entropy": float(scores.mean()),
            "max_cross_entropy": float(scores.max()),
            "prompt_tokens": len(text.example["context"]),
        }
        if self._settings.kind == "score":
            said, answers = said.partition("\n")[0], text.example["answers"]
            at = Rules.of("text").match(said, answers)
            row |= {"emitted": said, "expected": answers[at or 0], "correct": at is not None}
        return row
