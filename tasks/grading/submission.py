"""What a grader is given, and what it gives back."""

from collections.abc import Sequence
from typing import NamedTuple


class Submission(NamedTuple):
    example_id: int
    question: str  # before any template
    reply: str  # without its thinking, and with its leading space
    answers: Sequence[str]  # the accepted ones, of which there may be none


class Grade(NamedTuple):
    correct: bool | None  # None leaves the answer unlabelled
    answer_index: int = 0  # of the accepted answer that it matched, where the grader can tell
