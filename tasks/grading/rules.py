"""The rules that `--match` names, and the part of a reply that `--extract` gives them."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from reslens.core.errors import InputError
from reslens.tasks.grading.algebra import formula_keys, is_equivalent, require_math_verify
from reslens.tasks.grading.meaning import Meaning, meanings_by_key, text_keys
from reslens.tasks.grading.numbers import final_number, states_its_answer
from reslens.tasks.grading.submission import CUT_OFF, Grade, Submission
from reslens.tasks.grading.text import holds

_SECONDS = 3  # for one reply

# The two read a few things differently, which are respelled so that they mean what they do in `re`.
# In `regex`, `{e}` asks for a fuzzy match, `[[:alpha:]]` is a POSIX class, and `\w` takes
# combining marks but not ² or ½.
_WORD_CHARACTERS = r"\p{L}\p{N}_"
_WORD, _NOT_WORD = f"[{_WORD_CHARACTERS}]", f"[^{_WORD_CHARACTERS}]"
_BOUNDARY = f"(?<={_WORD})(?!{_WORD})|(?<!{_WORD})(?={_WORD})"
_OUTSIDE_A_SET = {
    r"\w": _WORD,
    r"\W": _NOT_WORD,
    r"\b": f"(?:{_BOUNDARY})",
    r"\B": f"(?!{_BOUNDARY})",
    "{": r"\{",
}
# Sets do not nest, so `\W` leaves a part of itself there, and the whole is put beside the set.
_INSIDE_A_SET = {r"\w": r"_\p{L}\p{N}", r"\W": r"\p{Z}", "[": r"\["}
_TOKEN = r"""\\N\{[^}]*\} | \\. | \[\^?+\]?+(?:\\.|[^\]\\])*\]  # an escape, or a set
    | \{(?:\d+|\d*,\d*)\} | \{ | \(\?\#[^)]*\)  # a repeat, another brace, or a comment
"""
_VERBOSE_COMMENT = r"| \#[^\n]*"

JUDGE = "judge"


@dataclass(frozen=True)
class Extraction:
    pattern: str  # as the user gave it
    compiled: Any

    @staticmethod
    def of(pattern: str) -> "Extraction":
        if not pattern:
            raise InputError("--extract is empty: give a pattern such as 'answer is (.+)'")
        try:
            compiled = regex.compile(_respelled(re.compile(pattern)), regex.VERSION0)
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise InputError(f"--extract {pattern} is no regular expression: {error}") from None
        return Extraction(pattern, compiled)

    def part(self, reply: str) -> str | None:
        """The first match, or its first group that took part. None without a match."""
        try:
            match = self.compiled.search(reply, timeout=_SECONDS)
        except TimeoutError:
            raise InputError(
                f"--extract {self.pattern} takes over {_SECONDS} seconds on the reply "
                f"{reply!r:.60}; the usual cause is a repeat inside a repeat, as in (a+)+"
            ) from None
        if match is None:
            return None
        groups = [group for group in match.groups() if group is not None]
        return str(groups[0] if groups else match[0])


def _respelled(pattern: re.Pattern[str]) -> str:
    token = _TOKEN + _VERBOSE_COMMENT if pattern.flags & re.VERBOSE else _TOKEN
    return re.sub(token, _respelled_token, pattern.pattern, flags=re.VERBOSE | re.DOTALL)


def _respelled_token(match: re.Match[str]) -> str:
    token = match[0]
    if not token.startswith("["):
        return _OUTSIDE_A_SET.get(token, token)
    members = re.findall(r"\\.|.", token[1:], re.DOTALL)
    respelled = "[" + "".join(_INSIDE_A_SET.get(member, member) for member in members)
    if r"\W" not in members:
        return respelled
    if token.startswith("[^"):
        return f"(?:(?={_WORD}){respelled})"
    return f"(?:{_NOT_WORD}|(?={_WORD}){respelled})"


@dataclass(frozen=True)
class MatchRule:
    version: int  # raised whenever a grade could change, which gives its runs new ids
    correct_if: str  # completes "An answer is correct if"
    matches: Callable[[str, str], bool]  # (reply, accepted answer)
    multiline: bool = False  # whether a reply may run past its first line
    reads_the_end: bool = False  # whether it takes the answer from there, unless one is marked
    # For a question's answers: keys that are equal where the answers mean the same.
    meaning_keys: Callable[[Sequence[str]], Sequence[Hashable]] = text_keys
    # Refuses where `matches` lacks a package. Only the driver grades, so only it asks.
    check_installed: Callable[[], None] | None = None


def _spells(reply: str, answer: str) -> bool:
    return answer in (reply, reply.strip())


def _exact_keys(texts: Sequence[str]) -> list[str]:
    return [text.strip() for text in texts]


def _same_final_number(reply: str, answer: str) -> bool:
    expected = final_number(answer)
    return expected is not None and final_number(reply) == expected


def _number_keys(texts: Sequence[str]) -> list[Hashable]:
    numbers = [final_number(text) for text in texts]
    return [
        text.strip() if number is None else number
        for text, number in zip(texts, numbers, strict=True)
    ]


MATCH_RULES = {
    "exact": MatchRule(
        2, "it spells an accepted answer exactly", _spells, meaning_keys=_exact_keys
    ),
    "text": MatchRule(
        3,
        "it holds an accepted answer's words in a row, whatever their case, accents, punctuation "
        "and articles, with numbers compared by value",
        holds,
    ),
    "number": MatchRule(
        3,
        "its final number has the value of an accepted answer's. That is the boxed one, or the one "
        "after ####, or else the last number",
        _same_final_number,
        multiline=True,
        reads_the_end=True,
        meaning_keys=_number_keys,
    ),
    "math": MatchRule(
        2,
        "Math-Verify finds its final answer equal to an accepted one",
        is_equivalent,
        multiline=True,
        reads_the_end=True,
        meaning_keys=formula_keys,
        check_installed=require_math_verify,
    ),
    # judge.py grades. This rule tells which accepted answer a correct reply gave, if it can.
    JUDGE: MatchRule(
        1, "a model, as its judge, says that it means an accepted answer", holds, multiline=True
    ),
}


@dataclass(frozen=True)
class RuleGrader:
    """A rule, and the pattern that picks the part of a reply for it."""

    name: str  # as `runs.grading` holds it
    rule: MatchRule
    extract: Extraction | None = None

    @staticmethod
    def of(match: str, extract: str | None = None) -> "RuleGrader":
        if match not in MATCH_RULES:
            raise InputError(f"--match {match} is not one of {', '.join(MATCH_RULES)}")
        extraction = None if extract is None else Extraction.of(extract)
        rule = MATCH_RULES[match]
        return RuleGrader(f"{match} {rule.version}", rule, extraction)

    @property
    def identities(self) -> dict[str, Any]:
        return {}

    @property
    def description(self) -> str:
        return describe_rules(self.name, self.extract.pattern if self.extract else None)

    @property
    def multiline(self) -> bool:
        return self.rule.multiline or self.extract is not None

    def part(self, reply: str) -> str | None:
        """What is graded. None where `extract` picks nothing."""
        return self.extract.part(reply) if self.extract else reply

    def match(self, reply: str, answers: Sequence[str]) -> int | None:
        """The index of the first accepted answer that `reply` gives."""
        part = self.part(reply)
        if part is None:
            return None
        for index, answer in enumerate(answers):
            if self.rule.matches(part, answer):
                return index
        return None

    def grade(self, submissions: Sequence[Submission]) -> list[Grade]:
        return [self._grade(submission) for submission in submissions]

    def meanings(self, answer: str, samples: Sequence[str]) -> list[Meaning]:
        """Which samples mean the same as each other, and as the answer."""
        parts = {text: self.part(text) for text in (answer, *samples)}
        picked = {text: part for text, part in parts.items() if part is not None}
        keys: dict[str, Hashable] = {text: ("nothing to extract", text.strip()) for text in parts}
        keys.update(zip(picked, self.rule.meaning_keys(list(picked.values())), strict=True))
        return meanings_by_key(keys[answer], [keys[sample] for sample in samples])

    def _grade(self, submission: Submission) -> Grade:
        if not submission.answers:
            return Grade(None)
        lacks_its_end = submission.finish_reason in CUT_OFF and self.rule.reads_the_end
        if lacks_its_end and not self.extract and not states_its_answer(submission.reply):
            return Grade(False)
        index = self.match(submission.reply, submission.answers)
        return Grade(False) if index is None else Grade(True, index)


def describe_rules(name: str, extract: str | None) -> str:
    """`name` is a value of `runs.grading`, which may be from another version."""
    today = {f"{match} {rule.version}": rule.correct_if for match, rule in MATCH_RULES.items()}
    correct_if = today.get(name)
    if correct_if is None:
        return f"The answers were graded by the rules “{name}” of another version of reslens."
    picked = f" Only the part that the pattern {extract} picks is graded." if extract else ""
    return f"An answer is correct if {correct_if}.{picked}"
