"""One text while it is written: where its thought ends, and where it does.

It works on bytes, since a token may hold part of a character, or of a mark.
"""

from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from reslens.tasks.grading.submission import LOOP
from reslens.tasks.methods.reader import Completion, Decoding
from reslens.tasks.prompts.encoded import Tokens
from reslens.tasks.prompts.token_text import TokenText

_PROMPT_END_TOKENS = 48  # enough to hold the mark that opens a thought
# A text is in a loop once this many tokens at its end are one passage, this many times or more.
_LOOP_TOKENS, _LOOP_REPEATS = 256, 4
_LONGEST_PASSAGE = 1024
_BETWEEN_LOOP_CHECKS = 32  # tokens
_COLONS = (b":", "：".encode())
_EXCLAMATION_MARKS = (b"!", "！".encode())


class Step(NamedTuple):
    token: int
    cross_entropy: float
    vectors: Tensor  # the (layer, width) from which the token was chosen


class _Phase(Enum):
    UNDECIDED = auto()  # what is written so far may yet be a mark
    THINKING = auto()
    AFTER_MARK = auto()  # only white space has followed a thought, or the answer's opening
    ANSWERING = auto()


class _Ending(NamedTuple):
    kept_bytes: int
    finish_reason: str
    is_restart: bool = False


class Draft:
    def __init__(
        self, prompt_ids: Tokens, decoding: Decoding, text: TokenText, end_tokens: set[int]
    ) -> None:
        self._decoding, self._text, self._end_tokens = decoding, text, end_tokens
        self._form = decoding.form
        self._turn_ends = [mark.encode() for mark in self._form.turn_ends]
        self._restart = self._form.restart.encode()
        self.written_ids: list[int] = []
        self._limit = decoding.limit_after(prompt_ids)
        self._answer_bytes = self._thought_bytes = b""
        self._answer_ids: list[int] = []
        self._thought_ids: list[int] = []
        self._cross_entropy = 0.0
        self._held: list[Step] = []  # not yet known to be of the answer
        self._ending: _Ending | None = None
        self._phase = _Phase.UNDECIDED if self._form.thoughts else _Phase.ANSWERING
        self._thought_end = b""
        prompt_end = text(*prompt_ids[-_PROMPT_END_TOKENS:])
        for marks in self._form.thoughts:
            if marks.is_open_in(prompt_end):
                self._phase, self._thought_end = _Phase.THINKING, marks.end.encode()
                break

    @property
    def finished(self) -> bool:
        return self._ending is not None

    def add(self, step: Step) -> list[Step]:
        """Returns the steps that are now known to be of the answer."""
        piece = self._text.bytes_of(step.token)
        self._held.append(step)
        self._answer_bytes += piece
        self.written_ids.append(step.token)
        if self._phase is _Phase.UNDECIDED:
            self._look_for_thought()
        if self._phase is _Phase.THINKING:
            self._follow_thought()
        if self._phase is _Phase.AFTER_MARK:
            self._look_for_answer()
        self._ending = min(self._endings(step.token, piece), default=None)
        if self._phase is not _Phase.ANSWERING and not self.finished:
            return []
        return self._release()

    def completion(self) -> Completion:
        assert self._ending is not None
        kept_bytes = self._ending.kept_bytes
        return Completion(
            token_ids=tuple(self._answer_ids),
            text=_readable(self._answer_bytes[:kept_bytes]),
            finish_reason=self._ending.finish_reason,
            n_closing=self._tokens_within(self._answer_ids, len(self._answer_bytes) - kept_bytes),
            thought_ids=tuple(self._thought_ids),
            thinking=_readable(self._thought_without_end()).strip() or None,
            cross_entropy=self._cross_entropy,
        )

    def _look_for_thought(self) -> None:
        start = self._answer_bytes.lstrip()
        for marks in self._form.thoughts:
            if start.startswith(marks.start.encode()):
                self._set_aside_all_but(len(start) - len(marks.start.encode()))
                self._phase, self._thought_end = _Phase.THINKING, marks.end.encode()
                return
        if not any(marks.start.encode().startswith(start) for marks in self._form.thoughts):
            self._look_for_answer()

    def _follow_thought(self) -> None:
        searched = max(0, len(self._thought_bytes) - len(self._thought_end))
        written = self._thought_bytes + self._answer_bytes
        end = written.find(self._thought_end, searched)
        if end < 0:
            self._thought_bytes = written
            self._set_aside_all_but(0)
        else:
            self._thought_bytes = written[:end]
            self._set_aside_all_but(len(written) - end - len(self._thought_end))
            self._phase = _Phase.AFTER_MARK

    def _look_for_answer(self) -> None:
        openings = [mark.encode() for mark in self._form.answer_openings]
        start = self._answer_bytes.lstrip()
        for opening in openings:
            if start.startswith(opening):
                self._set_aside_all_but(len(start) - len(opening))
                self._phase = _Phase.AFTER_MARK
                start = self._answer_bytes.lstrip()
                break
        if self._phase is _Phase.AFTER_MARK and not start:
            self._set_aside_all_but(0)
        elif not any(opening.startswith(start) for opening in openings):
            self._phase = _Phase.ANSWERING

    def _set_aside_all_but(self, n_bytes: int) -> None:
        """All before the last `n_bytes` is no answer. A token that holds some of those stays."""
        self._answer_bytes = self._answer_bytes[len(self._answer_bytes) - n_bytes :]
        kept: list[Step] = []
        while n_bytes > 0:
            kept.insert(0, self._held.pop())
            n_bytes -= len(self._text.bytes_of(kept[0].token))
        self._thought_ids += [step.token for step in self._held]
        self._held = kept

    def _release(self) -> list[Step]:
        """Of the template's restart only the first token is scored, so the rest is held back."""
        if self._ending is None:
            restart_bytes = self._begun_restart()
        elif self._ending.is_restart:
            restart_bytes = len(self._answer_bytes) - self._ending.kept_bytes
        else:
            restart_bytes = 0
        held_ids = [step.token for step in self._held]
        n_released = len(held_ids) - self._tokens_within(held_ids, restart_bytes - 1)
        released, self._held = self._held[:n_released], self._held[n_released:]
        for step in released:
            self._answer_ids.append(step.token)
            self._cross_entropy += step.cross_entropy
        if self.finished:
            unscored = sum(len(self._text.bytes_of(step.token)) for step in self._held)
            self._answer_bytes = self._answer_bytes[: len(self._answer_bytes) - unscored]
        return released

    def _begun_restart(self) -> int:
        """How many of the answer's last bytes may be the start of the template."""
        for n_bytes in range(len(self._restart), 0, -1):
            if self._answer_bytes.endswith(self._restart[:n_bytes]):
                return n_bytes
        return 0

    def _endings(self, token: int, piece: bytes) -> list[_Ending]:
        """Every way in which the text ends at this token. The earliest counts."""
        answer = self._answer_bytes
        first_word = len(answer) - len(answer.lstrip())  # white space before it ends nothing
        endings = []
        if cut := self._why_cut_off():
            endings.append(_Ending(len(answer), cut))
            if self._form.ends_in_restart(answer.decode(errors="ignore")):
                kept_bytes = len(answer) - self._begun_restart()
                endings.append(_Ending(kept_bytes, "end", is_restart=True))
        if token in self._end_tokens:
            endings.append(_Ending(max(0, len(answer) - len(piece)), "end"))
        for turn_end in self._turn_ends:
            place = answer.find(turn_end, 0 if turn_end.strip() else first_word)
            if place >= 0:
                endings.append(_Ending(place, "end"))
        if self._restart and self._restart in answer:
            endings.append(_Ending(answer.index(self._restart), "end", is_restart=True))
        if self._turn_end_in_thought():
            endings.append(_Ending(0, "end"))
        decoding = self._decoding
        if decoding.one_line and (line_end := _end_of_answers_line(answer, decoding.chat)):
            endings.append(_Ending(line_end, "newline"))
        return endings

    def _why_cut_off(self) -> str | None:
        """A limit that the user has set is kept to, even in a loop."""
        n_written = len(self.written_ids)
        looks_for_loop = self._decoding.usual_tokens and n_written % _BETWEEN_LOOP_CHECKS == 0
        if looks_for_loop and _ends_in_loop(self.written_ids):
            return LOOP
        return "length" if n_written == self._limit else None

    def _turn_end_in_thought(self) -> bytes:
        """The mark with which the turn has ended while thinking, if it has."""
        if self._phase is _Phase.THINKING:
            for turn_end in self._turn_ends:
                ends_the_thought = turn_end in self._thought_end  # as gpt-oss's <|end|> does
                if ends_the_thought or not turn_end.strip():
                    continue
                if self._thought_bytes.endswith(turn_end):
                    return turn_end
        return b""

    def _thought_without_end(self) -> bytes:
        """A text that ended while thinking holds the mark that ended it."""
        if self._phase is _Phase.THINKING and self._thought_ids[-1] in self._end_tokens:
            return self._thought_bytes.removesuffix(self._text.bytes_of(self._thought_ids[-1]))
        return self._thought_bytes.removesuffix(self._turn_end_in_thought())

    def _tokens_within(self, token_ids: list[int], n_bytes: int) -> int:
        """How many of the last tokens lie wholly within their text's last `n_bytes`."""
        count = 0
        for token in reversed(token_ids):
            n_bytes -= len(self._text.bytes_of(token))
            if n_bytes < 0:
                break
            count += 1
        return count


def _end_of_answers_line(answer: bytes, chat: bool) -> int | None:
    """A chat turn is not read whole, since a reply that rambles holds the answer by chance."""
    start = 0
    while (end := answer.find(b"\n", start)) >= 0:
        if not _leads_up_to_answer(answer[start:end], chat):
            return end
        start = end + 1
    return None


def _leads_up_to_answer(line: bytes, chat: bool) -> bool:
    """As an empty line and "**Answer:**" do, and in a chat also "Sure!" and "## Answer"."""
    line = line.strip()
    unmarked = line.rstrip(b"*")
    if not line or unmarked.endswith(_COLONS):
        return True
    is_heading = line.startswith(b"#") and line.lstrip(b"#").startswith(b" ")
    return chat and (is_heading or unmarked.endswith(_EXCLAMATION_MARKS))


def _ends_in_loop(token_ids: list[int]) -> bool:
    for period in range(1, min(len(token_ids) // _LOOP_REPEATS, _LONGEST_PASSAGE) + 1):
        length = max(_LOOP_TOKENS, _LOOP_REPEATS * period)
        may_repeat = length <= len(token_ids) and token_ids[-1] == token_ids[-1 - period]
        if may_repeat and token_ids[-length:-period] == token_ids[period - length :]:
            return True
    return False


def _readable(text: bytes) -> str:
    return text.decode(errors="backslashreplace")
