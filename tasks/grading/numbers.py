"""Numbers in a text, each as one thing with a value."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

# Scripts written without spaces: Thai, Lao, kana and Han. Each character counts as a word.
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
HANGUL = "\uac00-\ud7a3"

_SUPERSCRIPT = "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"
# Before NFKC, which would read 1½ as 11/2 and 10² as 102. LaTeX is how many models write numbers.
_RESPELLED = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d)(?=[¼-¾⅐-⅞])", " "),
        (rf"(?<=\d)(?=[{_SUPERSCRIPT}])(?<![{_SUPERSCRIPT}])", "^"),
        (r"(?<=\d)(?:[\u00a0\u2009\u202f]|\{,\}|\\,|,\\!)(?=\d{3}(?!\d))", ","),
        (r"(?:\\?sqrt|√) ?[{(]([\d.]+)[})]", r"√\1"),
        (r"\\pi\b", "π"),
        (r"(?<=\d) (?=√|π\b)", ""),
        (r"(?<=\d)(?=\\[dt]?frac)", " "),
        (r"\\[dt]?frac\{(-?[\d.√π]+)\}\{([\d.√π]+)\}", r"\1/\2"),
        (r"\^\{(-?\d+)\}", r"^\1"),
        (r"\\(?=[$%])|[™®\u200b\ufe0f]", ""),
    )
]
_PLAIN = str.maketrans("−–‐‒⁄٫٬", "----/.,")

_START = rf"(?<![^\W_{UNSPACED}{HANGUL}])"  # the 2 of H2O is part of a word
_CURRENCY = "[$€£¥₹₩]"
_DECIMAL = r"""(?: [1-9]\d{0,2} (?:,\d\d){0,9} (?:,\d{3})+ (?!\d) (?:\.\d+)?  # 1,000 and 1,00,000
                 | \d+ (?:\.\d+)? | (?<!\.) \.\d+ ) (?: e[-+]?\d{1,3} (?!\w) )?"""
_NUMBER = re.compile(
    rf"""(?: {_START} (?<![-)\]%°$€£]) (?P<sign> - | \+ | minus\ | negative\ ) )?
    (?: (?P<currency> {_CURRENCY} ) \ ? (?P<late_sign> - )? | {_START} (?<!\d\.) (?<!\^) (?<!\^-) )
    (?: (?P<parts> \d+ (?: (?::\d+)+ | (?:\.\d+){{2,}} ) )  # a time, a ratio or a version
      | (?P<decade> \d\d\d0 ) ['’]?s\b
      | (?P<irrational> [\d./]{{0,20}} [√π] (?: [./]? [\d√π] )* ) (?![^\W\d])  # 2√3, π/2
      | (?<![(\[]) (?<!\d,) (?P<comma> \d+,\d\d? | 0,\d+ ) (?!,?\d)  # 3,5 but not 1,2,3 or (3,5)
      | (?<!\d/) (?: (?P<whole> \d{{1,3}} ) \ (?=\d+/\d) )?
        (?P<over> {_DECIMAL} ) \ ?/\ ? (?P<under> {_DECIMAL} ) (?!/?\d)  # but not a date
      | (?: (?P<times> {_DECIMAL} ) \ ? (?: [x×*·⋅] | \\times | \\cdot ) \ ? (?=10\^-?\d) )?
        (?P<plain> {_DECIMAL} ) (?: \^ (?P<power> -?\d+ ) )?
    )
    (?: (?:st|nd|rd|th)\b | \ ? (?P<unit> [%°] | {_CURRENCY}(?!\d) ) )?""",
    re.VERBOSE | re.IGNORECASE,
)


class Number(NamedTuple):
    value: Fraction | tuple[object, ...]  # a tuple where it is no fraction, as 3:30, 1990s or √2
    unit: str | None  # a currency sign, % or °


def normalised(text: str) -> str:
    """One spelling for what can be typed in several ways."""
    for pattern, replacement in _RESPELLED:
        text = pattern.sub(replacement, text)
    return unicodedata.normalize("NFKC", text).translate(_PLAIN)


def pieces(text: str) -> Iterator[str | Number]:
    """A normalised text as its numbers and what stands between them."""
    end = 0
    for found in _NUMBER.finditer(text):
        yield text[end : found.start()]
        yield Number(_value(found), found["unit"] or found["currency"])
        end = found.end()
    yield text[end:]


def last_number(text: str) -> Fraction | tuple[object, ...] | None:
    values = [piece.value for piece in pieces(normalised(text)) if isinstance(piece, Number)]
    return values[-1] if values else None


def _quantity(digits: str) -> Fraction:
    return Fraction(Decimal(digits.replace(",", "")))


def _value(found: re.Match[str]) -> Fraction | tuple[object, ...]:
    sign = -1 if found["late_sign"] or found["sign"] not in (None, "+") else 1
    if parts := found["parts"]:
        return (sign, ":" in parts, *map(_quantity, re.split("[:.]", parts)))
    if found["decade"]:
        return ("decade", found["decade"])
    if found["irrational"]:
        return (sign, found["irrational"])
    if found["comma"]:
        return sign * _quantity(found["comma"].replace(",", "."))
    if found["under"]:
        over, under = _quantity(found["over"]), _quantity(found["under"])
        return sign * (_quantity(found["whole"] or "0") + over / under) if under else (sign, over)
    base, power = _quantity(found["plain"]), _quantity(found["power"] or "1")
    times = sign * _quantity(found["times"] or "1")
    if power == 1 or (base and abs(power) <= 400):
        return times * Fraction(base ** int(power))
    return (times, base, power)
