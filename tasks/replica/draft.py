"""One text while it is written: where its thinking ends, and where it does."""

from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from reslens.tasks.methods.decoding import Decoding
from reslens.tasks.methods.reader import Completion
from reslens.tasks.prompts.chat import THINK, THOUGHT, plain_thought
from reslens.tasks.prompts.encoded import Tokens
from reslens.tasks.prompts.token_text import TokenText

_OPEN, _CLOSE = THINK.encode(), THOUGHT.encode()
_PROMPT_END_TOKENS = 12  # enough to hold the mark that opens a thought
_THOUGHT_END_BYTES = 200  # enough to hold the mark that closes it, and one more token


class Step(NamedTuple):
    token: int
    cross_entropy: float
    vectors: Tensor  # the (layer, width) from which the token was chosen


class _Phase(Enum):
    UNDECIDED = auto()  # what is written so far may yet open a thought
    THINKING = auto()
    AFTER_THOUGHT = auto()  # it is closed, and only white space has followed
    ANSWERING = auto()


class _Ending(NamedTuple):
    kept_bytes: int
    finish_reason: str


class Draft:
    def __init__(
        self, prompt_ids: Tokens, decoding: Decoding, text: TokenText, end_tokens: set[int]
    ) -> None:
        self._decoding, self._text, self._end_tokens = decoding, text, end_tokens
        self._turn_end = decoding.turn_end.encode()
        self._n_written = 0
        self._answer_bytes = self._thought_bytes = b""
        self._answer_ids: list[int] = []
        self._thought_ids: list[int] = []
        self._cross_entropy = 0.0
        self._held: list[Step] = []  # not yet known to be of the answer
        self._ending: _Ending | None = None
        if not decoding.may_think:
            self._phase = _Phase.ANSWERING
        elif text(*prompt_ids[-_PROMPT_END_TOKENS:]).rstrip().endswith(THINK):
            self._phase = _Phase.THINKING
        else:
            self._phase = _Phase.UNDECIDED

    @property
    def finished(self) -> bool:
        return self._ending is not None

    def add(self, step: Step) -> list[Step]:
        """Returns the steps that are now known to be of the answer."""
        piece = self._text.bytes_of(step.token)
        self._held.append(step)
        self._answer_bytes += piece
        self._n_written += 1
        self._follow_thought(piece)
        self._ending = min(self._endings(step.token, piece), default=None)
        if self._phase is not _Phase.ANSWERING and not self.finished:
            return []
        released, self._held = self._held, []
        for known in released:
            self._answer_ids.append(known.token)
            self._cross_entropy += known.cross_entropy
        return released

    def completion(self) -> Completion:
        assert self._ending is not None
        kept_bytes, finish_reason = self._ending
        return Completion(
            token_ids=tuple(self._answer_ids),
            text=_readable(self._answer_bytes[:kept_bytes]),
            finish_reason=finish_reason,
            n_closing=self._tokens_within(len(self._answer_bytes) - kept_bytes),
            thought_ids=tuple(self._thought_ids),
            thinking=plain_thought(_readable(self._thought_without_end())) or None,
            cross_entropy=self._cross_entropy,
        )

    def _follow_thought(self, piece: bytes) -> None:
        """Move on to the next phase, and move what is of the thought out of the answer."""
        if self._phase is _Phase.UNDECIDED:
            start = self._answer_bytes.lstrip()
            if not _OPEN.startswith(start):
                self._phase = _Phase.THINKING if start.startswith(_OPEN) else _Phase.ANSWERING
        elif self._phase is _Phase.AFTER_THOUGHT and piece.strip():
            self._phase = _Phase.ANSWERING
        if self._phase in (_Phase.THINKING, _Phase.AFTER_THOUGHT):
            self._thought_bytes += self._answer_bytes
            self._thought_ids += [step.token for step in self._held]
            self._answer_bytes, self._held = b"", []
            if _CLOSE in self._thought_bytes[-_THOUGHT_END_BYTES:]:
                self._phase = _Phase.AFTER_THOUGHT

    def _endings(self, token: int, piece: bytes) -> list[_Ending]:
        """Every way in which the text ends at this token. The earliest counts."""
        answer, turn_end = self._answer_bytes, self._turn_end
        first_word = len(answer) - len(answer.lstrip())  # white space before it ends nothing
        endings = []
        if self._n_written == self._decoding.max_tokens:
            endings.append(_Ending(len(answer), "length"))
        if token in self._end_tokens:
            endings.append(_Ending(max(0, len(answer) - len(piece)), "end"))
        if turn_end:
            place = answer.find(turn_end, 0 if turn_end.strip() else first_word)
            if place >= 0:
                endings.append(_Ending(place, "end"))
        if self._turn_ended_in_thought():
            endings.append(_Ending(0, "end"))
        if self._decoding.one_line and b"\n" in answer[first_word:]:
            endings.append(_Ending(answer.index(b"\n", first_word), "newline"))
        return endings

    def _turn_ended_in_thought(self) -> bool:
        if self._answer_bytes or not self._turn_end.strip():
            return False
        return self._thought_bytes.endswith(self._turn_end)

    def _thought_without_end(self) -> bytes:
        """A text that ended while thinking holds the mark that ended it."""
        if self._answer_bytes or not self._thought_ids:
            return self._thought_bytes
        last_token = self._thought_ids[-1]
        if last_token in self._end_tokens:
            return self._thought_bytes.removesuffix(self._text.bytes_of(last_token))
        return self._thought_bytes.removesuffix(self._turn_end)

    def _tokens_within(self, n_bytes: int) -> int:
        """How many of the answer's last tokens lie wholly within its last `n_bytes`."""
        count = 0
        for token in reversed(self._answer_ids):
            n_bytes -= len(self._text.bytes_of(token))
            if n_bytes < 0:
                break
            count += 1
        return count


def _readable(text: bytes) -> str:
    return text.decode(errors="backslashreplace")
