"""Numbers in a text, each as one thing with a value."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from reslens.tasks.grading.latex import (
    FORMULA_CLOSES,
    FORMULA_OPENS,
    marked_answer,
    without_commands,
)

# Scripts written without spaces: Thai, Lao, kana and Han. Each character counts as a word.
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
HANGUL = "\uac00-\ud7a3"

Value = Fraction | tuple[object, ...]  # a tuple where it is no fraction, as 3:30, 1990s or √2

_MAX_POWER = 400  # a higher one is compared as it is written, and not computed
_SUPERSCRIPT = "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"
# Patterns and their replacements. These come first, so that a command's arguments are plain.
_SYMBOLS = (
    (r"(?<=\d)(?:[\u00a0\u2009\u202f]|\{,\}|\\,|,\\!)(?=\d{3}(?!\d))", ","),  # 1{,}000
    (r"\\pi(?![a-zA-Z])", "π"),
    (r"\\(?:pm|mp)(?![a-zA-Z])|∓|\+/[-−]", "±"),
    (r"\^(?:\\circ|\{\\circ\})", "°"),
    (r"\\(?:left|right)(?![a-zA-Z])|\\!", ""),
    (r"\\[,;]", " "),
    (r"\{([^{}]{1,40})\\over(?![a-zA-Z])([^{}]{1,40})\}", r"\\frac{\1}{\2}"),
)
# These come before NFKC, which would read 1½ as 11/2 and 10² as 102.
_NOTATIONS = (
    (r"(?<=\d)(?=[¼-¾⅐-⅞])", " "),
    (rf"(?<=\d)(?=[{_SUPERSCRIPT}])(?<![{_SUPERSCRIPT}])", "^"),
    (r"(?:sqrt|√) ?[{(]([\d.]+)[})]", r"√\1"),
    (r"\bsqrt ?(?=[(\d])", "√"),
    (rf"(?<=\d) (?=√|π\b|{FORMULA_OPENS})", ""),
    (r"\^\{(-?\d+|[a-zA-Z])\}", r"^\1"),
    (r"\\(?=[$%])|[™®\u200b\ufe0f]", ""),
)
_PLAIN_SIGNS = str.maketrans("−–‐‒⁄٫٬", "----/.,")

_START = rf"(?<![^\W_{UNSPACED}{HANGUL}])"  # the 2 of H2O is part of a word
_CURRENCY = "[$€£¥₹₩]"
_DECIMAL = r"""(?: [1-9]\d{0,2} (?:,\d\d){0,9} (?:,\d{3})+ (?!\d) (?:\.\d+)?  # 1,000 and 1,00,000
                 | \d+ (?:\.\d+)? | (?<!\.) \.\d+ ) (?: e[-+]?\d{1,3} (?!\w) )?"""
_BRACKETED = r"\( (?: [^()a-z\n] | [a-z] (?![a-z]{2}) ){1,60} \)"  # with no word inside
_FORMULA = rf"""
      [\d.]{{0,20}} {FORMULA_OPENS} [^{FORMULA_OPENS}{FORMULA_CLOSES}]* {FORMULA_CLOSES}
    | [\d.]{{0,20}} √ (?: [a-z]\b | {_BRACKETED} )                   # 3√x
    | (?: \d{{0,9}} [a-z] | {_BRACKETED} ) / \d+ (?:\.\d+)?          # x/4 and (x+1)/4
    | \d{{1,9}} / (?: [abcknxyz]\b | {_BRACKETED} )                  # 4/x, but not $4/h
    | \d{{1,9}} \^ (?: [a-z]\b | {_BRACKETED} | \{{ [^{{}}]{{1,60}} \}} )  # 2^n
"""
_NUMBER = re.compile(
    rf"""(?: (?P<both_signs> ± ) \ ?
           | {_START} (?<![-)\]%°$€£]) (?P<sign> - | \+ | minus\ | negative\ ) )?
    (?: (?P<currency> {_CURRENCY} ) \ ? (?P<late_sign> - )?
      | {_START} (?<!\d\.) (?<!\^) (?<!\^-) | (?={FORMULA_OPENS}) )
    (?: (?P<formula> {_FORMULA} )
      | (?P<parts> \d+ (?: (?::\d+)+ | (?:\.\d+){{2,}} ) )  # a time, a ratio or a version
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
    value: Value
    unit: str | None  # a currency sign, % or °


def normalised(text: str) -> str:
    """One spelling for what can be typed in several ways."""
    for pattern, replacement in _SYMBOLS:
        text = re.sub(pattern, replacement, text)
    text = without_commands(text)
    for pattern, replacement in _NOTATIONS:
        text = re.sub(pattern, replacement, text)
    return unicodedata.normalize("NFKC", text).translate(_PLAIN_SIGNS)


def pieces(text: str) -> Iterator[str | Number]:
    """A normalised text as its numbers and what stands between them."""
    end = 0
    for match in _NUMBER.finditer(text):
        yield text[end : match.start()]
        yield Number(_value(match), match["unit"] or match["currency"])
        end = match.end()
    yield text[end:]


def final_number(text: str) -> Value | None:
    """The last number of its marked answer, or of all of it where none is marked."""
    answer = normalised(marked_answer(text) or text)
    values = [piece.value for piece in pieces(answer) if isinstance(piece, Number)]
    return values[-1] if values else None


def states_its_answer(text: str) -> bool:
    """Whether a text that was cut off has an answer. Its last number may be a step of its working.

    It has if one is marked, or if it holds one number alone, which opens it or ends a sentence.
    """
    if marked_answer(text):
        return True
    parts = list(pieces(normalised(text)))
    if len({part.value for part in parts if isinstance(part, Number)}) != 1:
        return False
    before, _, after, *_ = map(str, parts)
    return not re.search(r"\w", before) or bool(re.match(r"[$*]*[.!\n]", after))


def _value(match: re.Match[str]) -> Value:
    magnitude = _magnitude(match)
    if match["both_signs"]:
        return ("±", magnitude)
    is_negative = match["late_sign"] or match["sign"] not in (None, "+")
    if not is_negative or match["decade"]:
        return magnitude
    return -magnitude if isinstance(magnitude, Fraction) else ("-", magnitude)


def _magnitude(match: re.Match[str]) -> Value:
    if match["formula"]:
        return ("formula", re.sub(rf"[\s{FORMULA_OPENS}{FORMULA_CLOSES}]", "", match["formula"]))
    if match["parts"]:
        kind = "time" if ":" in match["parts"] else "version"
        return (kind, *map(_quantity, re.split("[:.]", match["parts"])))
    if match["decade"]:
        return ("decade", match["decade"])
    if match["irrational"]:
        return ("irrational", match["irrational"])
    if match["comma"]:
        return _quantity(match["comma"].replace(",", "."))
    if match["under"]:
        return _fraction(match["whole"] or "0", match["over"], match["under"])
    return _power(match["times"] or "1", match["plain"], match["power"] or "1")


def _fraction(whole: str, over: str, under: str) -> Value:
    if _quantity(under) == 0:
        return ("over zero", _quantity(over))
    return _quantity(whole) + _quantity(over) / _quantity(under)


def _power(*digits: str) -> Value:
    factor, base, exponent = map(_quantity, digits)
    can_be_computed = exponent == 1 or (base != 0 and abs(exponent) <= _MAX_POWER)
    if can_be_computed:
        return factor * Fraction(base ** int(exponent))
    return ("power", factor, base, exponent)


def _quantity(digits: str) -> Fraction:
    return Fraction(Decimal(digits.replace(",", "")))
