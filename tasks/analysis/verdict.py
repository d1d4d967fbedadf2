"""Whether the layers add anything to the final layer and the controls, in plain words."""

from reslens.tasks.analysis.groups import Bootstrap, groups_per_class
from reslens.tasks.analysis.ranking import Ranking
from reslens.tasks.analysis.results import Bools, Floats, Ints, Outcome, Verdict

# For each class.
MIN_EXAMPLES = 20
MIN_GROUPS = 5

_OPENINGS: dict[Outcome, str] = {
    "gain": "The layers help to tell wrong answers from correct ones.",
    "no_evidence": "No evidence of a gain from the layers.",
    "loss": "No gain from the layers: the classifier does worse with them.",
}


def too_few(wrong: Bools, groups: Ints) -> Verdict | None:
    """The verdict on data that cannot support the comparison, or None if it can."""
    n_wrong, n_correct = int(wrong.sum()), int((~wrong).sum())
    if min(n_wrong, n_correct) < MIN_EXAMPLES:
        return Verdict(
            "too_few",
            f"Too few examples to say whether the layers add anything: {n_correct:,} correct and "
            f"{n_wrong:,} wrong, where it takes {MIN_EXAMPLES} of each.",
        )
    if (spread := groups_per_class(wrong, groups)) < MIN_GROUPS:
        return Verdict(
            "too_few",
            "Too few examples to say whether the layers add anything: correct and wrong answers "
            f"must each occur in {MIN_GROUPS} groups, and one kind occurs in only {spread}.",
        )
    return None


def compare(baseline: Floats, trajectory: Floats, bootstrap: Bootstrap) -> Verdict:
    """Judge two classifiers by their out-of-fold probabilities, on the same resamples."""
    before, after = (Ranking.of(bootstrap.wrong, score) for score in (baseline, trajectory))
    gains = bootstrap.aucs(trajectory, after) - bootstrap.aucs(baseline, before)
    low, high = bootstrap.interval(gains)
    assert low is not None and high is not None  # `too_few` asks for more groups than an interval
    gain = after.auc - before.auc
    # Judged as printed, so that the words never claim what the digits do not show.
    outcome: Outcome = (
        "gain" if round(low, 3) > 0 else "loss" if round(high, 3) < 0 else "no_evidence"
    )
    text = (
        f"{_OPENINGS[outcome]} AUC is {after.auc:.3f} with all layers and {before.auc:.3f} with "
        f"the final layer and controls alone, a difference of {gain:+z.3f} "
        f"(95% interval {low:+z.3f} to {high:+z.3f})."
    )
    return Verdict(outcome, text, before.auc, after.auc, gain, low, high)
