"""How well two gradings of the same answers agree."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Agreement:
    compared: int  # answers that both graded
    agreed: int
    share: float
    kappa: float | None  # Cohen's. None where both give one and the same grade throughout
    newly_correct: int
    newly_wrong: int


def agreement_between(old: Sequence[bool | None], new: Sequence[bool | None]) -> Agreement | None:
    """None if no answer has both grades."""
    from sklearn.metrics import cohen_kappa_score

    pairs = [pair for pair in zip(old, new, strict=True) if None not in pair]
    if not pairs:
        return None
    old_grades, new_grades = zip(*pairs, strict=True)
    newly_correct, newly_wrong = pairs.count((False, True)), pairs.count((True, False))
    agreed = len(pairs) - newly_correct - newly_wrong
    kappa = None
    if len({*old_grades, *new_grades}) == 2:
        kappa = float(cohen_kappa_score(old_grades, new_grades))
    return Agreement(len(pairs), agreed, agreed / len(pairs), kappa, newly_correct, newly_wrong)
