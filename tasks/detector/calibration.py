"""What fitting a detector yields, and how to say it."""

from dataclasses import asdict, dataclass
from typing import Any

from reslens.tasks.analysis.metrics import MetricsRow
from reslens.tasks.detector.detector import Detector
from reslens.tasks.detector.threshold import CONFIDENCE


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
    metrics: MetricsRow | None  # out of fold, over the whole run; None with too few groups
    max_error: float | None  # as asked for
    held_out: HeldOut | None

    @property
    def better_than_chance(self) -> bool | None:
        """Whether the AUC's interval lies above 0.5."""
        if self.metrics is None or self.metrics.auc_low is None:
            return None
        return self.metrics.auc_low > 0.5

    def summary(self) -> dict[str, Any]:
        """Plain JSON, with a `message` for people."""
        metrics, held_out = self.metrics, self.held_out
        return {
            "run_id": self.detector.run_id,
            "model": self.detector.model,
            "n_fitted": self.n_fitted,
            "probe_layers": list(self.detector.probes),
            "auc": metrics.auc if metrics else None,
            "auc_low": metrics.auc_low if metrics else None,
            "auc_high": metrics.auc_high if metrics else None,
            "better_than_chance": self.better_than_chance,
            "brier": metrics.brier if metrics else None,
            "max_error": self.max_error,
            "confidence": CONFIDENCE if held_out else None,
            "threshold": self.detector.threshold,
            "share_accepted": held_out.share_accepted if held_out else None,
            "held_out": asdict(held_out) if held_out else None,
            "message": f"{self._fit_in_words()} {self._promise_in_words()}",
        }

    def _fit_in_words(self) -> str:
        text = f"Fitted a probability of error to {self.n_fitted:,} answers"
        if self.detector.probes:
            text += " and their hidden states, so it needs --probe"
        metrics = self.metrics
        if metrics is None:
            return f"{text}, in too few groups to measure its AUC."
        text += f" (AUC {metrics.auc:.3f} out of fold)."
        if self.better_than_chance is False:
            text += (
                " On these answers the detector is no better than chance: its AUC's 95% interval, "
                f"{metrics.auc_low:.3f} to {metrics.auc_high:.3f}, does not lie above 0.5. "
                "Do not rely on its probabilities."
            )
        return text

    def _promise_in_words(self) -> str:
        test, is_useless = self.held_out, self.better_than_chance is False
        if test is None or self.max_error is None:
            if is_useless:
                return "It has no threshold and flags nothing."
            return "It has no threshold and flags nothing; --max-error asks for one."
        promise = f"at most {100 * self.max_error:g}% of accepted answers are wrong"
        is_grouped = test.groups < test.answers or not test.groups
        if test.threshold is not None:
            if is_grouped:
                promise += ", each group weighing the same"
            return (
                f"At the threshold {test.threshold:.3g}, with {CONFIDENCE:.0%} confidence, "
                f"{promise}. It accepts {test.share_accepted:.1%} of {test.answers:,} held-out "
                f"answers, and {test.share_wrong:.1%} of those are wrong."
            )
        trials = "groups" if is_grouped else "answers"
        if test.groups < test.needed:
            cause = f"it takes at least {test.needed:,} held-out {trials}, "
            cause += f"and there are {test.groups:,}"
        else:
            cause = f"no threshold passed the test on {test.groups:,} held-out {trials}"
        text = (
            f"The data cannot support the promise that {promise}: {cause}. The detector gives "
            "probabilities but flags nothing."
        )
        if is_useless:
            return text
        return f"{text} Score more {trials}, or raise --max-error."
