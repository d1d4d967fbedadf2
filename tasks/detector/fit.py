"""From a scored run to a detector, with a threshold where the data can support one."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from reslens.core.errors import InputError
from reslens.storage.records import StoredRun
from reslens.tasks.analysis.classifier import Answers, Fitted
from reslens.tasks.analysis.groups import groups_per_class
from reslens.tasks.analysis.metrics import reliability
from reslens.tasks.analysis.ranking import Ranking
from reslens.tasks.analysis.results import Bools, Floats
from reslens.tasks.analysis.signals import Classifier
from reslens.tasks.analysis.traces import Traces, count_tokens
from reslens.tasks.detector import threshold as ltt
from reslens.tasks.detector.detector import Detector

MIN_EXAMPLES = 10  # of each class
MIN_MAX_ERROR = 1e-9
# Where a run stored no states, this is `trajectory`.
_FITTED = {"detector": Classifier("", ("baseline", "probe"), ("trajectory",))}


@dataclass(frozen=True)
class HeldOut:
    """The test of a promise, on groups kept apart from the fit. Shares are None if it failed."""

    answers: int
    groups: int
    needed: int  # accepted answers from different groups, if none of them is wrong
    threshold: float | None = None
    share_accepted: float | None = None
    share_wrong: float | None = None  # among the accepted


@dataclass(frozen=True)
class Calibration:
    detector: Detector
    n_fitted: int
    auc: float | None  # out of fold, over the whole run; None with too few groups
    brier: float | None
    max_error: float | None  # as asked for
    held_out: HeldOut | None

    def summary(self) -> dict[str, Any]:
        """Plain JSON, with a `message` for people."""
        return {
            "run_id": self.detector.run_id,
            "model": self.detector.model,
            "n_fitted": self.n_fitted,
            "probe_layers": list(self.detector.probes),
            "auc": self.auc,
            "brier": self.brier,
            "max_error": self.max_error,
            "confidence": ltt.CONFIDENCE if self.held_out else None,
            "threshold": self.detector.threshold,
            "share_accepted": self.held_out.share_accepted if self.held_out else None,
            "held_out": asdict(self.held_out) if self.held_out else None,
            "message": f"{self._fit_in_words()} {self._promise_in_words()}",
        }

    def _fit_in_words(self) -> str:
        fitted = f"Fitted a probability of error to {self.n_fitted:,} answers"
        if self.detector.probes:
            fitted += " and their hidden states, so it needs --probe"
        if self.auc is None:
            return f"{fitted}, in too few groups to measure its AUC."
        return f"{fitted} (AUC {self.auc:.3f} out of fold)."

    def _promise_in_words(self) -> str:
        test = self.held_out
        if test is None or self.max_error is None:
            return "It has no threshold and flags nothing; --max-error asks for one."
        promise = f"at most {100 * self.max_error:g}% of accepted answers are wrong"
        grouped = test.groups < test.answers or not test.groups
        if test.threshold is not None:
            return (
                f"At the threshold {test.threshold:.3g}, with {ltt.CONFIDENCE:.0%} confidence, "
                f"{promise}{', each group weighing the same' if grouped else ''}. "
                f"It accepts {test.share_accepted:.1%} of {test.answers:,} held-out answers, "
                f"and {test.share_wrong:.1%} of those are wrong."
            )
        unit = "groups" if grouped else "answers"
        cause = (
            f"it takes at least {test.needed:,} held-out {unit}, and there are {test.groups:,}"
            if test.groups < test.needed
            else f"no threshold passed the test on {test.groups:,} held-out {unit}"
        )
        return (
            f"The data cannot support the promise that {promise}: {cause}. The detector gives "
            f"probabilities but flags nothing. Score more {unit}, or raise --max-error."
        )


def calibrate(run: StoredRun, max_error: float | None = None) -> Calibration:
    """Fit a detector. With `max_error`, half of the groups are kept apart to pick its threshold."""
    if max_error is not None and not MIN_MAX_ERROR <= max_error < 1:
        raise InputError(f"--max-error is a share between 0 and 1, such as 0.1, not {max_error}")
    data = Answers.of(Traces.of(run.rows, run.info.n_layers))
    training = data.labelled
    wrong, groups = data.wrong[training], data.groups[training]
    if min(wrong.sum(), (~wrong).sum()) < MIN_EXAMPLES:
        raise InputError(
            f"run {run.info.run_id} has {(~wrong).sum():,} correct and {wrong.sum():,} wrong "
            f"answers, and a detector needs {MIN_EXAMPLES} of each; score more examples that have "
            "an answer or a label, which generated text has not"
        )
    auc = brier = None
    if groups_per_class(wrong, groups) > 1:
        unseen = _out_of_fold(data, training)
        auc, brier = Ranking.of(wrong, unseen).auc, reliability(wrong, unseen).brier

    fitted, held_out = None, None
    if max_error is not None:
        # The split must not look at labels, or the held-out groups would be no random sample.
        rng = np.random.default_rng(0)
        half = training & (rng.permutation(int(data.groups.max()) + 1)[data.groups] % 2 == 0)
        fitted, held_out = _learn_then_test(data, half, max_error, rng)
        training = half if fitted else training
    fitted = fitted or _fit(data, training)
    threshold = held_out.threshold if held_out else None
    detector = Detector(
        model=run.info.model,
        model_revision=run.info.model_revision,
        n_layers=run.info.n_layers,
        settings=dict(run.info.settings),
        run_id=run.info.run_id,
        dataset=run.info.dataset,
        threshold=threshold,
        max_error=None if threshold is None else max_error,
        logistic=fitted.logistic,
        features=fitted.names,
        probes=fitted.probes,
        token_counts=count_tokens(data.traces, training),
    )
    return Calibration(detector, int(training.sum()), auc, brier, max_error, held_out)


def _out_of_fold(data: Answers, among: Bools) -> Floats:
    return data.out_of_fold(among, _FITTED)["detector"][among]


def _fit(data: Answers, training: Bools) -> Fitted:
    """With the probabilities of the other labelled answers."""
    others = data.labelled & ~training
    return data.fit(training, others, _FITTED)["detector"]


def _learn_then_test(
    data: Answers, training: Bools, max_error: float, rng: np.random.Generator
) -> tuple[Fitted | None, HeldOut]:
    """The model that a threshold was found for, if one was, and the record of the test."""
    rows = np.flatnonzero(data.labelled & ~training)
    wrong, trials = data.wrong[rows], ltt.one_for_each_group(data.groups[rows], rng)
    sizes = (len(rows), len(trials), ltt.answers_needed(max_error))
    if len(trials) < ltt.answers_needed(max_error) or not training.any():
        return None, HeldOut(*sizes)
    rehearsal = _out_of_fold(data, training)
    sequence = ltt.plan_sequence(
        rehearsal, data.wrong[training], data.groups[training], len(trials), max_error
    )
    fitted = _fit(data, training)
    threshold = ltt.pick_threshold(sequence, fitted.probability, wrong, trials, max_error)
    if threshold is None:
        return None, HeldOut(*sizes)
    accepted = fitted.probability <= threshold
    shares = (float(accepted.mean()), float(wrong[accepted].mean()))
    return fitted, HeldOut(*sizes, threshold, *shares)
