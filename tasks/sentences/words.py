"""A text's words, in the forms by which two texts are compared."""

import re
import unicodedata
from functools import lru_cache

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# A number, one character of a script without spaces, or a word. A capital after a small letter
# starts a word, for an object's keys such as "OutdoorSeating".
_WORD = regex.compile(
    rf"\d+(?:,\d{{3}}(?!\d))*(?:\.\d+)?|[{_UNSPACED}]\p{{M}}*"
    rf"|\p{{Lu}}+[[\p{{L}}\p{{M}}]--[\p{{Lu}}{_UNSPACED}]]*"
    rf"|[[\p{{L}}\p{{M}}]--[\p{{Lu}}{_UNSPACED}]]+",
    regex.VERSION1,
)
_ENDING = re.compile(r"(?<=\w{3})(?:ies|ied|ing|ed|es|ly|(?<!s)s|e|y)$")
_STEM_LETTERS = 6
_ITEM_NUMBER = re.compile(r"^\W*\d{1,2}[.)]\s")

# English alone. In another language every word counts as content.
_FUNCTION_WORDS = """
    a about after all also am an and any are as at be because been before being between both but by
    can could d did do does during each either for from had has have he her here him his how however
    i if in into is it its ll m may me might more most must my of on onto or other our over re s
    shall she should so some such t than that the their them then there these they this those
    through to too under up us ve very was we were what when where whether which while who whom
    whose why will with would you your
"""
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())


def without_item_number(sentence: str) -> str:
    """A list's "3." claims nothing, and is no number to look for."""
    return _ITEM_NUMBER.sub("", sentence)


def written_words(text: str) -> list[str]:
    """With their letter case. In a script without spaces, each character is a word."""
    words: list[str] = _WORD.findall(unicodedata.normalize("NFKC", text))
    return words


def words_of(text: str) -> list[str]:
    return [plain_form(word) for word in written_words(text)]


def plain_form(word: str) -> str:
    """In small letters. Of a number, "1,200.50" and "1200.5" have one form."""
    if not is_number(word):
        return word.casefold()
    whole, _, fraction = word.replace(",", "").partition(".")
    return f"{whole.lstrip('0') or '0'}.{fraction}".rstrip("0").removesuffix(".")


def is_number(word: str) -> bool:
    return word[0].isdecimal()


@lru_cache(65_536)
def stem(word: str) -> str:
    """A rough one: the first letters, after an English ending is taken off."""
    return word if is_number(word) else _ENDING.sub("", word)[:_STEM_LETTERS]


def content_stems(words: list[str]) -> list[str]:
    return [stem(word) for word in words if word not in FUNCTION_WORDS]
