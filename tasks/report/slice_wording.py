"""What a slicing shows, in sentences for a table, a terminal or a page."""

from collections.abc import Sequence
from typing import NamedTuple

from reslens.tasks.analysis.slices import Slicing
from reslens.tasks.report.wording import counted, enumerated, with_interval


class DescribedSlicing(NamedTuple):
    slicing: Slicing
    finding: str
    caveats: str


def described(slicing: Slicing) -> DescribedSlicing:
    return DescribedSlicing(slicing, describe_slicing(slicing), " ".join(slicing_caveats(slicing)))


def describe_slicing(slicing: Slicing, signals: Sequence[str] | None = None) -> str:
    """The finding, about these signals or else about all."""
    signals = slicing.signals if signals is None else signals
    column, alone = slicing.column, slicing.alone
    if slicing.n_values == 1:
        return f"Every labelled answer has the same {column}, so it tells nothing."
    if alone is None:
        return f"There are too few correct and wrong answers to give {column} an AUC of its own."
    sentences = [f"Knowing only {column} gives an out-of-fold AUC of {with_interval(*alone)}."]
    if alone.high is not None and alone.high < 0.5:
        sentences.append("It is under 0.5 as a value's other answers tend to the opposite label.")
    explained = [signal for signal in signals if slicing.is_explained(signal)]
    rivalled = [
        signal for signal in signals if slicing.is_rivalled(signal) and signal not in explained
    ]
    if explained:
        if slicing.within.counts().n_wrong:
            reason = "within its values, under half of the lead over chance is left"
        else:
            reason = "no value has both correct and wrong answers"
        sentences.append(f"That explains most of the AUC of {enumerated(explained)}: {reason}.")
    if rivalled:
        sentences.append(_describe_rivalry(slicing, alone.value, rivalled))
    return " ".join(sentences)


def _describe_rivalry(slicing: Slicing, alone: float, signals: Sequence[str]) -> str:
    beaten, neared = [], []
    for signal in signals:
        auc = slicing.overall.estimate(signal)
        if auc and auc.value < alone:
            beaten.append(signal)
        else:
            neared.append(signal)
    clauses = []
    if beaten:
        clauses.append(f"has a higher AUC than {enumerated(beaten)}")
    if neared:
        clauses.append(f"gets over half as far above chance as {enumerated(neared)}")
    keep = "that signal keeps most of its" if len(signals) == 1 else "they keep most of their"
    return f"The column alone {', and '.join(clauses)}. But within its values {keep} lead."


def slicing_caveats(slicing: Slicing) -> list[str]:
    caveats = []
    if slicing.inside_groups and slicing.n_values > 1:
        caveats.append(
            "No value occurs in two groups, so single answers stand in for groups in each value's "
            "interval and in the column's folds."
        )
    if len(slicing.by_value) < slicing.n_values:
        caveats.append(
            f"The {len(slicing.by_value)} commonest of {counted(slicing.n_values, 'value')} are "
            "listed. All count within values."
        )
    return caveats
