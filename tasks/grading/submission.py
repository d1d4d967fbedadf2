"""What a grader is, what it is given, and what it gives back."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

LOOP = "loop"  # the `finish_reason` of a reply that kept repeating itself
CUT_OFF = ("length", LOOP)  # those of a reply that did not come to its end


class Submission(NamedTuple):
    example_id: int
    question: str  # before any template
    reply: str  # without its thinking, and with its leading space
    answers: Sequence[str]  # the accepted ones, of which there may be none
    finish_reason: str | None = None


class Grade(NamedTuple):
    correct: bool | None  # None leaves the answer unlabelled
    answer_index: int = 0  # of the accepted answer that it matched, where the grader can tell


class Grader(Protocol):
    """It runs in the driver, on a shard's answers at once, so it may be slow or remote."""

    @property
    def name(self) -> str:
        """For `runs.grading`."""

    @property
    def identities(self) -> dict[str, Any]:
        """For the run's id and settings: what decides the grades, beside the rule's name."""

    def grade(self, submissions: Sequence[Submission]) -> list[Grade]: ...
