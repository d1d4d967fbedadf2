"""Whether some features add anything to a classifier, in numbers and in plain words."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from reslens.storage.run_summary import Outcome, Verdict
from reslens.tasks.classify.units import Units
from reslens.tasks.stats.arrays import Bools, Floats
from reslens.tasks.stats.bootstrap import CONFIDENCE, Bootstrap, groups_per_class
from reslens.tasks.stats.estimates import Estimate, interval_text
from reslens.tasks.stats.ranking import Ranking

# For each class.
MIN_EXAMPLES = 20
MIN_GROUPS = 5
MIN_REPEATS = 10  # of an answer in another group, to say that the answer decides the label

UNLABELLED = "There are no labels, and no expected answers to be compared with."

_OPENINGS: dict[Outcome, str] = {
    "gain": "The {subject} help to tell wrong {units} from correct ones.",
    "no_evidence": "No evidence of a gain from the {subject}.",
    "loss": "No gain from the {subject}: the classifier does worse with them.",
}


@dataclass(frozen=True)
class Contrast:
    """Two classifiers, by name. The `richer` one also reads the `subject` of the verdict."""

    subject: str
    richer: str
    plainer: str = "control"


LAYERS = Contrast("layers", "control+trajectory")
LAYERS_WITHOUT_CONTROL = Contrast("layers", "trajectory", "baseline")
STATES = Contrast("hidden states", "control+probe")
ATTENTION = Contrast("attention heads", "control+attention")
SETTLING = Contrast("settling depths", "control+settling_depth")


@dataclass(frozen=True)
class Terms:
    """What a verdict calls the units, and what it says that their control reads."""

    units: str = "answers"
    control: str = "the final layer and which token was emitted"

    @staticmethod
    def of(units: Units) -> "Terms":
        terms = Terms("answers" if units.traces.sentences is None else "sentences")
        if not units.features["without_context"]:
            return terms
        control = "word overlap, the final layer with and without the context, and the tokens"
        if units.features["entailment"]:
            control = f"entailment, {control}"
        return replace(terms, control=control)


_PLAIN_TERMS = Terms()


def obstacle(units: Units, contrast: Contrast) -> Verdict | None:
    """The verdict where the units cannot support the contrast, or None if they can."""
    subject = contrast.subject
    if lacking := lack_of_labels(units, subject):
        return lacking
    if contrast in (LAYERS, LAYERS_WITHOUT_CONTROL) and not units.traces.inner_layers:
        return Verdict(
            "no_layers", "No verdict on the layers: --lens-layers final left the inner ones out."
        )
    if contrast.plainer == "control" and units.embeddings is None:
        return Verdict(
            "no_control",
            f"No verdict on the {subject}: the control needs the embeddings of the emitted tokens, "
            "which this run did not store. Run its command again into another --db.",
        )
    return None


def lack_of_labels(units: Units, subject: str) -> Verdict | None:
    """The verdict where there are too few labels to fit and measure a classifier."""
    if len(units.labelled) and not units.labelled.any():
        return Verdict("unlabelled", f"No verdict on the {subject}. {UNLABELLED}")
    wrong, groups = units.wrong[units.labelled], units.groups[units.labelled]
    n_wrong, n_correct = int(wrong.sum()), int((~wrong).sum())
    opening = f"Too few examples to say whether the {subject} add anything"
    if bool(n_wrong) != bool(n_correct):
        cause = f"none of the {len(wrong):,} {Terms.of(units).units} is"
        return Verdict(
            "too_few", f"No verdict on the {subject}: {cause} {'correct' if n_wrong else 'wrong'}."
        )
    if min(n_wrong, n_correct) < MIN_EXAMPLES:
        counts = f"{n_correct:,} correct and {n_wrong:,} wrong"
        return Verdict("too_few", f"{opening}: {counts}, where it takes {MIN_EXAMPLES} of each.")
    n_groups = groups_per_class(wrong, groups)
    if n_groups < MIN_GROUPS:
        return Verdict(
            "too_few",
            f"{opening}: correct and wrong {Terms.of(units).units} must each occur in "
            f"{MIN_GROUPS} groups, and one kind occurs in only {n_groups}.",
        )
    return None


def judge(units: Units, plainer: Floats, richer: Floats, subject: str) -> Verdict:
    """From two classifiers' probabilities, each (draw, unit), where there is no `obstacle`."""
    labelled = units.labelled
    bootstrap = Bootstrap(units.wrong[labelled], units.groups[labelled])
    verdict = compare(
        plainer[:, labelled], richer[:, labelled], bootstrap, subject, Terms.of(units)
    )
    if verdict.outcome == "gain" and _tokens_decide_the_label(units):
        cause = (
            "But an answer that recurs has the same label every time, so the labels may depend on "
            "the emitted tokens alone."
        )
        return _withheld(verdict, subject, cause)
    return verdict


def compare(
    plainer: Floats, richer: Floats, bootstrap: Bootstrap, subject: str, terms: Terms = _PLAIN_TERMS
) -> Verdict:
    """The gain is that of the mean probabilities over the draws, which are the stored scores.

    Its interval has two parts: which groups the data happened to hold, by a paired bootstrap, and
    which folds they happened to fall into, by the spread between the draws' own gains.
    """
    wrong = bootstrap.wrong
    without = Ranking.of(wrong, plainer.mean(axis=0))
    with_subject = Ranking.of(wrong, richer.mean(axis=0))
    gain = with_subject.auc - without.auc
    resampled = bootstrap.aucs(with_subject)
    low, high = bootstrap.interval(resampled - bootstrap.aucs(without))

    gains_of_draws = [
        Ranking.of(wrong, richer_draw).auc - Ranking.of(wrong, plainer_draw).auc
        for plainer_draw, richer_draw in zip(plainer, richer, strict=True)
    ]
    margin_of_draws = float(ndtri((1 + CONFIDENCE) / 2) * np.std(gains_of_draws, ddof=1))
    # The two parts are independent, so their variances add.
    low = gain - math.hypot(gain - low, margin_of_draws)
    high = gain + math.hypot(high - gain, margin_of_draws)

    verdict = _worded(subject, without.auc, with_subject.auc, low, high, len(plainer), terms)
    lowest_auc, _ = bootstrap.interval(resampled)
    if verdict.outcome == "gain" and lowest_auc <= 0.5:  # a control below chance is easy to beat
        return _withheld(verdict, subject, "Even with them, it may be no better than chance.")
    return verdict


def outcome_of(low: float, high: float) -> Outcome:
    """Judged to three places, so that the words never claim what the digits do not show."""
    if round(low, 3) > 0:
        return "gain"
    return "loss" if round(high, 3) < 0 else "no_evidence"


def _worded(
    subject: str,
    auc_without: float,
    auc_with: float,
    low: float,
    high: float,
    fold_draws: int,
    terms: Terms = _PLAIN_TERMS,
) -> Verdict:
    outcome, gain = outcome_of(low, high), auc_with - auc_without
    opening = _OPENINGS[outcome].format(subject=subject, units=terms.units)
    text = (
        f"{opening} AUC is {auc_with:.3f} with them and "
        f"{auc_without:.3f} with the control alone ({terms.control}), "
        f"a difference of {gain:+z.3f} (95% interval {interval_text(low, high, '+')})."
    )
    return Verdict(outcome, text, auc_without, auc_with, gain, low, high, fold_draws)


def among_many(verdicts: Mapping[str, Verdict], units: Units) -> dict[str, Verdict]:
    """With intervals that hold all at once. An outcome stays only if the wider one shows it.

    A widened verdict has no text, which would give the narrower interval.
    """
    gains = {
        name: Estimate(verdict.gain, verdict.gain_low, verdict.gain_high)
        for name, verdict in verdicts.items()
        if verdict.gain is not None
    }
    if not gains:
        return dict(verdicts)
    bootstrap = Bootstrap(units.wrong[units.labelled], units.groups[units.labelled])
    widened = dict(verdicts)
    for name, gain in gains.items():
        _, low, high = wider = bootstrap.among_many(gain, len(gains))
        outcome = verdicts[name].outcome if wider.excludes_zero else "no_evidence"
        widened[name] = replace(
            verdicts[name], outcome=outcome, text="", gain_low=low, gain_high=high
        )
    return widened


def _tokens_decide_the_label(units: Units) -> bool:
    """Whether answers recur in other groups, and never with another label.

    The control must guess at a token that training never saw, and a hidden state can spell that
    token out better than its embedding does. That says nothing of the model's doubt.
    """
    token_ids = units.traces.token_ids_by_unit()

    def distinct_answers(chosen: Bools) -> tuple[set[tuple[int, ...]], int]:
        """With how often they recur in another group."""
        with_groups = {(token_ids[unit], units.groups[unit]) for unit in np.flatnonzero(chosen)}
        answers = {answer for answer, _ in with_groups}
        return answers, len(with_groups) - len(answers)

    wrong, wrong_repeats = distinct_answers(units.wrong)
    correct, correct_repeats = distinct_answers(units.labelled & ~units.wrong)
    return min(wrong_repeats, correct_repeats) >= MIN_REPEATS and wrong.isdisjoint(correct)


def _withheld(verdict: Verdict, subject: str, cause: str) -> Verdict:
    _, numbers = verdict.text.split(". ", 1)
    text = f"{_OPENINGS['no_evidence'].format(subject=subject)} {numbers} {cause}"
    return replace(verdict, outcome="no_evidence", text=text)
