"""`--extract`: a pattern of Python's `re`, run by the `regex` package, which can be timed out."""

import re
from dataclasses import dataclass
from typing import Any

import regex

from reslens.core.errors import InputError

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
