"""`--match math`. Math-Verify does the algebra, and this file shows it where the answer is."""

import importlib.util
import logging
import re
import threading
from collections.abc import Hashable, Sequence
from typing import Any

from reslens.core.errors import InputError
from reslens.tasks.grading.latex import marked_answer
from reslens.tasks.grading.numbers import Number, final_number, normalised, pieces

_SECONDS = 5  # for reading one text, and for one comparison
_DELIMITED = re.compile(
    r"\$([^$]+)(?<![\\ ])\$(?!\d)|\\\((.{1,999}?)\\\)|\\\[(.{1,999}?)\\\]", re.S
)
# A word of a sentence. `xy` may be a product, and what is inside braces belongs to a formula.
_PROSE = re.compile(
    r"(?<!\S)(?:[a-z'’]{3,}|i|is|it|be|so|to|of|as|we)[.,:;!?]*(?!\S)(?![^{}]{0,80}\})", re.I
)
# Math-Verify drops a unit only after a plain number, and reads `\boldsymbol{17}` as a name.
_STYLED_NUMBER = re.compile(r"\\(?:text(?:bf)?|mathbf|boldsymbol)\{\s*(-?[\d.]+)\s*\}")
_log = logging.getLogger(__name__)


def require_math_verify() -> None:
    if importlib.util.find_spec("math_verify") is None:
        raise InputError("--match math needs the extra `math`: pip install 'reslens[math]'")


def is_equivalent(reply: str, answer: str) -> bool:
    from math_verify import verify

    return bool(verify(_parsed(answer), _parsed(reply), timeout_seconds=_time_limit()))


def formula_keys(texts: Sequence[str]) -> list[Hashable]:
    """Each text's answer: a number by its value, and a formula by its spelling.

    Algebra would compare every pair of samples, and need Math-Verify on the workers.
    """
    return [_formula_key(text) for text in texts]


def _time_limit() -> int | None:
    """Math-Verify keeps time by an alarm signal, which only the main thread can set."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None


def _parsed(text: str) -> list[Any]:
    from math_verify import parse
    from math_verify.errors import TimeoutException

    formula = marked_answer(text) or _bare_formula(text)
    if formula is not None:  # outside dollar signs, Math-Verify reads `3\sqrt5` as 3
        text = "$" + re.sub(r"(?<!\\)\$|\n", " ", formula).strip() + "$"
    text = _STYLED_NUMBER.sub(r" \1", text)
    try:
        return list(parse(text, parsing_timeout=_time_limit(), raise_on_error=True))
    except TimeoutException:  # its own warning would print the whole reply
        _log.warning("Math-Verify gave up on %s, which matches nothing", f"{text!r:.60}")
    except Exception as error:  # SymPy raises many kinds on what is no mathematics
        _log.debug("Math-Verify cannot read %r: %r", text, error)
    return []


def _bare_formula(text: str) -> str | None:
    """The formula that a text is or ends with, where no delimiters show it."""
    if _DELIMITED.search(text):
        return None
    stretches = [stretch.strip().rstrip(".").strip("*") for stretch in _PROSE.split(text)]
    if len(stretches) == 1:
        return stretches[0]
    mathematical = [stretch for stretch in stretches if re.search(r"[\d\\]", stretch)]
    if not mathematical:
        return text.strip().rstrip(".")
    has_notation = re.search(r"\\[a-z]|\^|\d[a-z]\b", mathematical[-1])
    return mathematical[-1] if has_notation else None


def _formula_key(text: str) -> Hashable:
    formula = marked_answer(text) or _bare_formula(text)
    if formula is None:
        delimited = _DELIMITED.findall(text)
        if not delimited:
            number = final_number(text)
            return text.strip() if number is None else (number,)
        formula = "".join(delimited[-1])  # one of its groups holds it
    right_side = re.split(r"(?<![<>!])=", formula)[-1]
    key: list[Hashable] = []
    for piece in pieces(normalised(right_side)):
        if isinstance(piece, Number):
            key.append(piece.value)
        else:
            key.extend("".join(piece.split()))
    return tuple(key)
