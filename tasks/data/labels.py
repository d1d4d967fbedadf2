"""What a label says of its answer: by its word, or for true and false by its column's name."""

import re
from functools import lru_cache
from typing import Any

from reslens.tasks.data.columns import fold
from reslens.tasks.data.source import listing
from reslens.tasks.data.values import CellError, single_text

_TRUE = ("true", "t", "yes", "y", "1", "1.0")
_FALSE = ("false", "f", "no", "n", "0", "0.0")
_VERDICTS = {"correct": True, "right": True, "wrong": False, "incorrect": False}
_VERDICTS |= {"c": True, "i": False, "pass": True, "fail": False}  # as inspect_ai and others score

# These are matched against a column's folded name.
_MERIT = r"(correct|right|accurate|valid|consistent|supported|faithful|grounded|factual|true|pass)"
_FAULT = (
    r"((hallucinat|confabulat|fabricat|contradict)(ed|ions?)|wrong|errors?|mistake[ns]?|failed"
    rf"|(in|un|non_?|not_?){_MERIT}|bad|fake|false|flagged)"
)
_IS_OR_HAS = r"((is|has|contains|any)_?)?"
_NAMES_A_MERIT = re.compile(_IS_OR_HAS + _MERIT)
_NAMES_A_FAULT = re.compile(_IS_OR_HAS + _FAULT)
_MENTIONS_A_FAULT = re.compile(
    r"hallucinat|confabulat|fabricat|contradict|wrong|error|mistake|fail|false|halu"
    r"|(in|un|non_?|not_?)(correct|accura|valid|consisten|supported|faithful|grounded|factual|true)"
    r"|(^|_)(bad|fake|flagged)($|_)"
)
_DENIES_A_FAULT = re.compile(
    rf"{_IS_OR_HAS}((no|not|non|without)_?{_FAULT}|{_FAULT}_?free)"
    rf"|{_MERIT}[_/]?(or_?)?(fail|{_FAULT})"  # as in pass_fail, which names true first
)


def label_of(value: Any, column: str, means: str | None) -> bool | None:
    """Whether a tidied cell calls its answer correct. `means` is what a true label says."""
    word = single_text(value, column).strip().casefold()
    if is_truth_value(word):
        is_true = word in _TRUE
        return not is_true if means == "wrong" else is_true
    if word and word not in _VERDICTS:
        raise CellError(
            f"{column!r} holds {listing([value])}, which is no label; write true or false, "
            "1 or 0, yes or no, correct or wrong, or leave it empty"
        )
    return _VERDICTS.get(word)


def is_truth_value(label: str) -> bool:
    """Whether a label is true or false, where a verdict would say what it means."""
    return label.strip().casefold() in _TRUE + _FALSE


@lru_cache(256)
def true_label_means(column: str) -> str:
    """Where --label-means does not say: "wrong" under a name such as `hallucinated`.

    A name that only mentions a fault could mean either, as some `hallucination_score`s are 1 for
    a faithful answer.
    """
    name = fold(column.rpartition(".")[2])
    if _NAMES_A_FAULT.fullmatch(name):
        return "wrong"
    if _MENTIONS_A_FAULT.search(name) and not _DENIES_A_FAULT.fullmatch(name):
        raise CellError(
            f"true in {column!r} could mark a wrong answer or a correct one; say which with "
            "--label-means wrong or --label-means correct"
        )
    return "correct"


def names_a_merit(column: str) -> bool:
    return _NAMES_A_MERIT.fullmatch(fold(column.rpartition(".")[2])) is not None


def holds_verdicts(column: str, first_cell: Any) -> bool:
    """Whether a column is named and filled like one that judges given answers."""
    name, word = fold(column), str(first_cell).strip().casefold()
    is_named_so = name == "label" or names_a_merit(name) or _NAMES_A_FAULT.fullmatch(name)
    return bool(is_named_so) and (is_truth_value(word) or word in _VERDICTS)
