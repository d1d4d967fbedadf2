"""Writing replies and samples token by token, a batch at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from reslens.tasks.forward.sampling import choose_tokens
from reslens.tasks.forward.stepping import RecomputedSteps, Steps
from reslens.tasks.methods.method import Answer, Method
from reslens.tasks.methods.reader import Reader
from reslens.tasks.prompts.chat import THINK, THOUGHT, plain_thought
from reslens.tasks.prompts.sharding import common_prefix

_OPEN, _CLOSE = THINK.encode(), THOUGHT.encode()


class _Draft:
    """An answer while it is written. It knows where its thinking ends, and where it does."""

    def __init__(self, reader: Reader, method: Method, answer: Answer, draw: int | None) -> None:
        self.answer, self.draw = answer, draw  # `draw` numbers a sample
        self._reader, self._method = reader, method
        self._left = method.new_tokens if draw is None else method.sample_tokens
        self._text = self._thought = b""
        self._held: list[tuple[int, float, Tensor]] = []  # not yet known to be of the answer
        in_turns = method.settings.chat or not method.free_text
        self._turn_end = method.cues.turn_end.encode() if in_turns else b""
        answer.whole = False
        self._phase = "answer"
        if method.settings.thinking or not method.free_text:
            opened = reader.text(*answer.example["context"][-12:]).rstrip().endswith(THINK)
            self._phase = "thinking" if opened else "start"

    def add(self, token: int, surprise: float, vectors: Tensor) -> None:
        """`vectors` are the (layer, width) from which `token` was chosen."""
        piece = self._reader.text.bytes_of(token)
        self._held.append((token, surprise, vectors))
        self._text += piece
        self._left -= 1
        self._think(piece)
        self._end(token, piece)
        if self._phase == "answer" or self.answer.whole:
            self._release()

    def _think(self, piece: bytes) -> None:
        if self._phase == "start" and not _OPEN.startswith(start := self._text.lstrip()):
            self._phase = "thinking" if start.startswith(_OPEN) else "answer"
        elif self._phase == "thought" and piece.strip():
            self._phase = "answer"
        if self._phase in ("thinking", "thought"):
            self._thought, self._text = self._thought + self._text, b""
            self.answer.thought += [token for token, _, _ in self._held]
            self._held = []
            self._phase = "thought" if _CLOSE in self._thought[-200:] else self._phase

    def _end(self, token: int, piece: bytes) -> None:
        text, turn_end = self._text, self._turn_end
        start = len(text) - len(text.lstrip())  # leading white space ends nothing
        ends = [(len(text), "length")] * (not self._left)
        if token in self._reader.replica.end_tokens:
            ends.append((max(0, len(text) - len(piece)), "end"))
            self._thought = self._thought if text else self._thought.removesuffix(piece)
        if turn_end and (at := text.find(turn_end, 0 if turn_end.strip() else start)) >= 0:
            ends.append((at, "end"))
        if turn_end.strip() and not text and self._thought.endswith(turn_end):
            self._thought = self._thought.removesuffix(turn_end)
            ends.append((0, "end"))
        if self._method.one_line and b"\n" in text[start:]:
            ends.append((text.index(b"\n", start), "newline"))
        if ends:
            cut, self.answer.finish_reason = min(ends)
            self.answer.emitted, self.answer.whole = _readable(text[:cut]), True
            self.answer.thinking = plain_thought(_readable(self._thought)) or None
            self.answer.closing = self._tokens_after(len(text) - cut)

    def _tokens_after(self, size: int) -> int:
        """How many of the last tokens lie wholly within the last `size` bytes."""
        count = 0
        for token in reversed([*self.answer.tokens, *(token for token, _, _ in self._held)]):
            if (size := size - len(self._reader.text.bytes_of(token))) < 0:
                break
            count += 1
        return count

    def _release(self) -> None:
        held, self._held = self._held, []
        for token, surprise, vectors in held:
            self.answer.tokens.append(token)
            self.answer.surprise += surprise
            if self.draw is None:
                self._reader.add(self.answer, len(self.answer.tokens) - 1, vectors)


def write(reader: Reader, method: Method, answers: list[Answer], own: bool) -> None:
    """Write each answer's samples and, with `own`, the answer. They share their prompt's cache."""
    drafts = []
    for answer in answers:
        asked = answer.example
        if asked["asking"]:  # a given answer's context has its thinking, and is no open question
            asked = asked | {"context": tuple(asked["asking"])}
        answer.samples = [Answer(asked) for _ in range(method.settings.samples)]
        drafts += [_Draft(reader, method, answer, None)] if own else []
        drafts += [_Draft(reader, method, one, at) for at, one in enumerate(answer.samples)]
    drafts.sort(key=lambda draft: draft.answer.example["context"])
    contexts = [draft.answer.example["context"] for draft in drafts]
    preamble = min(reader.preamble, len(common_prefix({context[:-1] for context in contexts})))
    longest = max(method.new_tokens, method.sample_tokens)
    for steps, batch in reader.replica.stepper.batches(contexts, longest, preamble):
        reader.engine.paths.add("recomputed" if isinstance(steps, RecomputedSteps) else "stepped")
        _decode(reader, method, steps, [drafts[at] for at in batch])


def _decode(reader: Reader, method: Method, steps: Steps, drafts: list[_Draft]) -> None:
    residuals = steps.start([draft.answer.example["context"] for draft in drafts])
    position = 0
    while True:
        chosen = list(_choose(reader, method, drafts, position, residuals[:, -1]))
        for draft, (token, surprise), vectors in zip(drafts, chosen, residuals, strict=True):
            # The lens reads few of a batch's rows when most are samples, and a view keeps all.
            draft.add(token, surprise, vectors.clone() if method.settings.samples else vectors)
        if not (going := [row for row, draft in enumerate(drafts) if not draft.answer.whole]):
            return
        drafts, position = [drafts[row] for row in going], position + 1
        residuals = steps.advance(going, [chosen[row][0] for row in going])


def _choose(
    reader: Reader, method: Method, drafts: Sequence[_Draft], position: int, vectors: Tensor
) -> Iterator[tuple[int, float]]:
    """Each draft's next token and, for a sample, its cross-entropy: no lens reads those."""
    settings = method.settings
    for logits in reader.engine.final_logits(vectors):
        rows, drafts = drafts[: len(logits)], drafts[len(logits) :]
        seeds = [(settings.seed or 0, row.answer.example["example_id"], position) for row in rows]
        tokens = choose_tokens(logits, settings.temperature, settings.top_p, seeds)
        surprises = torch.zeros_like(logits[:, 0])
        if drawn := [at for at, row in enumerate(rows) if row.draw is not None]:
            own = [(*seeds[at], 1 + (rows[at].draw or 0)) for at in drawn]
            tokens[drawn] = choose_tokens(logits[drawn], settings.sample_temperature, None, own)
            surprises = logits.logsumexp(1) - logits.gather(1, tokens[:, None])[:, 0]
        yield from zip(tokens.tolist(), surprises.tolist(), strict=True)


def _readable(text: bytes) -> str:
    return text.decode(errors="backslashreplace")
