"""The graders that `--match` names, and the rules that a run is graded by."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from reslens.core.errors import InputError
from reslens.tasks.grading.numbers import last_number
from reslens.tasks.grading.text import holds

if TYPE_CHECKING:
    from reslens.storage.records import RunInfo

LABELS = "labels"  # `runs.grading` where the grades came with the answers


@dataclass(frozen=True)
class Grader:
    version: int  # raised whenever a grade could change, so that stored runs tell their rules
    correct_if: str  # completes "An answer is correct if"
    matches: Callable[[str, str], bool]  # (reply, accepted answer)
    multiline: bool = False  # whether a reply may run past its first line


def _spells(reply: str, answer: str) -> bool:
    return answer in (reply, reply.strip())


def _same_last_number(reply: str, answer: str) -> bool:
    expected = last_number(answer)
    return expected is not None and last_number(reply) == expected


GRADERS = {
    "exact": Grader(2, "it spells an accepted answer exactly", _spells),
    "text": Grader(
        2,
        "it holds an accepted answer's words in a row, whatever their case, accents, punctuation "
        "and articles, with numbers compared by value",
        holds,
    ),
    "number": Grader(
        1,
        "its last number has the value of an accepted answer's last number",
        _same_last_number,
        multiline=True,
    ),
}
_EARLIER = {
    "exact 1": "it spells an accepted answer's tokens exactly",
    "text 1": "it holds an accepted answer's words in a row, whatever their case, punctuation and "
    "articles. These earlier rules ignore a number's sign; `reslens grade` applies today's",
}


@dataclass(frozen=True)
class Rules:
    """A grader, and the pattern that picks the part of a reply for it."""

    name: str  # as `runs.grading` holds it
    grader: Grader
    extract: re.Pattern[str] | None = None

    @staticmethod
    def of(match: str, extract: str | None = None) -> "Rules":
        if match not in GRADERS:
            raise InputError(f"--match {match} is not one of {', '.join(GRADERS)}")
        if extract == "":
            raise InputError("--extract is empty: give a pattern such as 'answer is (.+)'")
        try:
            pattern = None if extract is None else re.compile(extract)
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"--extract {extract} is no regular expression: {error}") from None
        return Rules(f"{match} {GRADERS[match].version}", GRADERS[match], pattern)

    @property
    def description(self) -> str:
        return _sentence(self.grader.correct_if, self.extract and self.extract.pattern)

    @property
    def multiline(self) -> bool:
        return self.grader.multiline or self.extract is not None

    def part(self, reply: str) -> str | None:
        """What is graded: the first match of `extract`, or its first group. None without one."""
        if self.extract is None:
            return reply
        found = self.extract.search(reply)
        return found and next((group for group in found.groups() if group is not None), found[0])

    def match(self, reply: str, answers: Sequence[str]) -> int | None:
        """The place of the first accepted answer that `reply` gives."""
        if (part := self.part(reply)) is None:
            return None
        return next((at for at, one in enumerate(answers) if self.grader.matches(part, one)), None)

    def same(self, a: str, b: str) -> bool:
        """Whether two replies mean the same: either would be correct if the other were expected."""
        first, second = self.part(a), self.part(b)
        if first is None or second is None:
            return a.strip() == b.strip()
        first, second, matches = first.strip(), second.strip(), self.grader.matches
        return first == second or matches(first, second) or matches(second, first)


def describe_grading(info: "RunInfo") -> str:
    """What made a stored run's answers correct, as a sentence."""
    name = info.grading
    if name is None:
        return "The answers are not graded."
    if name == LABELS:
        return "Each answer is correct or wrong as its label says."
    if name == "choices":
        return (
            "An answer is correct if the choice that the model scores highest is the expected one."
        )
    known = _EARLIER | {f"{m} {one.version}": one.correct_if for m, one in GRADERS.items()}
    if name not in known:
        return f"The answers were graded by the rules “{name}” of another version of reslens."
    return _sentence(known[name], info.settings.get("extract"))


def _sentence(correct_if: str, extract: str | None) -> str:
    picked = f" Only the part that the pattern {extract} picks is graded." if extract else ""
    return f"An answer is correct if {correct_if}.{picked}"
