"""What a run's numbers allow one to say, in plain words: of the layers, and of a detector."""

from dataclasses import replace

import numpy as np

from reslens.tasks.analysis.classifier import Answers
from reslens.tasks.analysis.groups import Bootstrap, groups_per_class
from reslens.tasks.analysis.ranking import Ranking
from reslens.tasks.analysis.results import Bools, Floats, Ints, Outcome, Promise, Verdict

# For each class.
MIN_EXAMPLES = 20
MIN_GROUPS = 5
MIN_REPEATS = 10  # of an answer in another group, to say that the answer decides the label

_OPENINGS: dict[Outcome, str] = {
    "gain": "The {} help to tell wrong answers from correct ones.",
    "no_evidence": "No evidence of a gain from the {}.",
    "loss": "No gain from the {}: the classifier does worse with them.",
}


def obstacle(wrong: Bools, groups: Ints, what: str, has_control: bool) -> Verdict | None:
    """The verdict on labelled answers that cannot support a comparison, or None if they can."""
    n_wrong, n_correct = int(wrong.sum()), int((~wrong).sum())
    opening = f"Too few examples to say whether the {what} add anything"
    if min(n_wrong, n_correct) < MIN_EXAMPLES:
        counts = f"{n_correct:,} correct and {n_wrong:,} wrong"
        return Verdict("too_few", f"{opening}: {counts}, where it takes {MIN_EXAMPLES} of each.")
    if (spread := groups_per_class(wrong, groups)) < MIN_GROUPS:
        return Verdict(
            "too_few",
            f"{opening}: correct and wrong answers must each occur in {MIN_GROUPS} groups, and "
            f"one kind occurs in only {spread}.",
        )
    if not has_control:
        return Verdict(
            "no_control",
            f"No verdict on the {what}: the control needs the embeddings of the emitted tokens, "
            "which this run did not store. Run its command again to add them.",
        )
    return None


def compare(control: Floats, richer: Floats, bootstrap: Bootstrap, what: str) -> Verdict:
    """Judge two classifiers by their out-of-fold probabilities, on the same resamples."""
    before, after = (Ranking.of(bootstrap.wrong, score) for score in (control, richer))
    aucs = bootstrap.aucs(richer, after)
    low, high = bootstrap.interval(aucs - bootstrap.aucs(control, before))
    floor, _ = bootstrap.interval(aucs)
    assert low is not None and high is not None and floor is not None  # `obstacle` saw to that
    gain = after.auc - before.auc
    # Judged as printed, so that the words never claim what the digits do not show.
    outcome: Outcome = (
        "gain" if round(low, 3) > 0 else "loss" if round(high, 3) < 0 else "no_evidence"
    )
    text = (
        f"AUC is {after.auc:.3f} with them and {before.auc:.3f} with the control alone (the final "
        f"layer and which token was emitted), a difference of {gain:+z.3f} "
        f"(95% interval {low:+z.3f} to {high:+z.3f})."
    )
    text = f"{_OPENINGS[outcome].format(what)} {text}"
    verdict = Verdict(outcome, text, before.auc, after.auc, gain, low, high)
    if outcome == "gain" and floor <= 0.5:  # a control below chance is easy to beat
        return _withheld(verdict, what, "Even with them, it may be no better than chance.")
    return verdict


def beyond_the_token(verdict: Verdict, answers: Answers, what: str) -> Verdict:
    """Withhold a gain where the emitted tokens decide the label.

    The control must guess at a token that training never saw, and a hidden state can spell that
    token out better than its embedding does. That says nothing of the model's doubt.
    """
    if verdict.outcome != "gain":
        return verdict
    traces, known = answers.traces, answers.labelled
    spelled = [ids.tobytes() for ids in np.split(traces.integers("token_id"), traces.starts[1:])]
    classes = []
    for chosen in (answers.wrong, known & ~answers.wrong):
        pairs = {(spelled[at], answers.groups[at]) for at in np.flatnonzero(chosen)}
        classes.append({tokens for tokens, _ in pairs})
        if len(pairs) - len(classes[-1]) < MIN_REPEATS:
            return verdict
    if classes[0] & classes[1]:
        return verdict
    cause = (
        "But an answer that recurs has the same label every time, so the labels may depend on "
        "the emitted tokens alone."
    )
    return _withheld(verdict, what, cause)


def _withheld(gain: Verdict, what: str, cause: str) -> Verdict:
    numbers = gain.text.removeprefix(_OPENINGS["gain"].format(what))
    text = f"{_OPENINGS['no_evidence'].format(what)}{numbers} {cause}"
    return replace(gain, outcome="no_evidence", text=text)


def promise_kept(
    wrong: Bools, flagged: Floats, auc: float | None, max_error: float | None
) -> Promise:
    """How a detector did on labelled answers. `flagged` is 1, 0, or NaN without a threshold."""
    ranked = "" if auc is None else f"The detector's AUC here is {auc:.3f}. "
    if np.isnan(flagged).all():
        return Promise(auc, f"{ranked}It has no threshold, so it promises nothing.")
    accepted, errors = int((flagged == 0).sum()), int(wrong[flagged == 0].sum())
    share, risk = accepted / len(wrong), errors / accepted if accepted else None
    text = f"{ranked}It accepted {accepted:,} of {len(wrong):,} labelled answers ({share:.1%})"
    text += "." if risk is None else f", and {errors:,} of those are wrong ({risk:.1%})."
    held = None if risk is None or max_error is None else risk <= max_error
    if max_error is not None:
        result = {True: "held", False: "did not hold", None: "was not put to the test"}[held]
        text += f" Its promise of at most {100 * max_error:g}% wrong {result}."
    return Promise(auc, text, accepted, share, errors, risk, max_error, held)
