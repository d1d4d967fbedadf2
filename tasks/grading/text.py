"""`--match text`: whether a generated reply gives an accepted answer."""

import re
import unicodedata
from collections.abc import Sequence

# Scripts written without spaces: Thai, Lao, kana and Han. Each character counts as a word.
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"

_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_ARTICLES = {"a", "an", "the"}


def _words(text: str, split: bool) -> list[str]:
    """Punctuation is dropped, or with `split` parts words. A decimal point is not punctuation."""
    text = unicodedata.normalize("NFKC", text).casefold()
    kept = []
    for at, char in enumerate(text):
        in_number = at > 0 and text[at - 1].isdigit() and text[at + 1 : at + 2].isdigit()
        if not unicodedata.category(char).startswith("P") or (char == "." and in_number):
            kept.append(char)
        elif split and not (char == "," and in_number):
            kept.append(" ")
    return _WORD.findall("".join(kept))


def _holds(reply: list[str], answer: list[str]) -> bool:
    if set(answer) - _ARTICLES:  # an answer such as "A" has nothing else to go by
        reply, answer = ([w for w in words if w not in _ARTICLES] for words in (reply, answer))
    else:
        reply = reply[: len(answer)]
    starts = range(len(reply) - len(answer) + 1)
    return bool(answer) and any(reply[at : at + len(answer)] == answer for at in starts)


def matching_answer(reply: str, answers: Sequence[str]) -> str | None:
    """The first answer whose words stand in `reply`, whole and in a row."""
    for answer in answers:
        if reply.strip() == answer.strip() or any(
            _holds(_words(reply, split), _words(answer, split)) for split in (False, True)
        ):
            return answer
    return None
