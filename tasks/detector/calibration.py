"""What fitting a detector yields, and how to say it."""

from dataclasses import asdict, dataclass
from typing import Any

from reslens.tasks.analysis.results import MetricsRow
from reslens.tasks.classify.classifiers import classifier_title
from reslens.tasks.detector.classifier_choice import Choice
from reslens.tasks.detector.detector import Detector
from reslens.tasks.detector.thresholds import CONFIDENCE, Goal, HeldOut

_OPTIONS_OF_PASSES = ("probe", "entailment_model", "p_true", "samples")


@dataclass(frozen=True)
class LeftOut:
    """One of several runs, scored by a fit to the others. An AUC needs both classes."""

    run_id: str
    dataset: str
    auc: float | None
    sentence_auc: float | None


@dataclass(frozen=True)
class Calibration:
    detector: Detector
    n_fitted: int
    choice: Choice
    probe_layers: list[int]  # where probes were tried
    metrics: MetricsRow | None  # out of fold, over all the answers; None with too few groups
    sentence_metrics: MetricsRow | None  # likewise, where sentences have labels
    goal: Goal  # as asked for
    held_out: HeldOut | None
    left_out: list[LeftOut]
    unused: list[str]  # what the runs stored, and the user would have to ask for
    differing: list[str]  # the settings in which the runs differ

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
            "classifier": self.detector.classifier,
            "candidates": self.choice.aucs,
            "probe_layers": self.probe_layers,
            "uses_probes": self.detector.uses_probes,
            "auc": metrics.auc if metrics else None,
            "auc_low": metrics.auc_low if metrics else None,
            "auc_high": metrics.auc_high if metrics else None,
            "better_than_chance": self.better_than_chance,
            "brier": metrics.brier if metrics else None,
            "sentence_auc": self.sentence_metrics.auc if self.sentence_metrics else None,
            "left_out": [asdict(run) for run in self.left_out],
            "max_error": self.goal.max_error,
            "recall": self.goal.recall,
            "confidence": CONFIDENCE if held_out else None,
            "threshold": self.detector.threshold,
            "share_accepted": held_out.share_accepted if held_out else None,
            "held_out": asdict(held_out) if held_out else None,
            "message": " ".join(
                [self._fit_in_words(), *self._choice_in_words(), self._promise_in_words()]
            ),
        }

    def _fit_in_words(self) -> str:
        text = f"Fitted a probability of error to {self.n_fitted:,} answers"
        if self.detector.of_sentences:
            text += " and their sentences"
        metrics = self.metrics
        if metrics is None:
            return f"{text}, in too few groups to measure its AUC."
        text += f" (AUC {metrics.auc:.3f} out of fold"
        text += (
            f", and {self.sentence_metrics.auc:.3f} by sentence)."
            if self.sentence_metrics
            else ")."
        )
        if self.better_than_chance is False:
            text += (
                " On these answers the detector is no better than chance: its AUC's 95% interval, "
                f"{metrics.auc_low:.3f} to {metrics.auc_high:.3f}, does not lie above 0.5. "
                "Do not rely on its probabilities."
            )
        return text

    def _choice_in_words(self) -> list[str]:
        choice = self.choice
        sentences = [f"The classifier is the {classifier_title(choice.chosen.name)}."]
        if len(choice.aucs) > 1:
            aucs = ", ".join(
                f"{classifier_title(name)} {auc:.3f}" for name, auc in choice.aucs.items()
            )
            sentences.append(
                f"It is the cheapest that no other clearly beats ({aucs}"
                f"{', by sentence' if choice.by_sentence else ''})."
            )
        options = self.detector.run_options()
        if needed := [_as_flag(name) for name in _OPTIONS_OF_PASSES if name in options]:
            sentences.append(f"It needs {' and '.join(needed)}.")
        for name in self.unused:
            sentences.append(
                f"{_as_flag(f'with_{name}')} would let it read what {_as_flag(name)} stored."
            )
        if self.differing:
            settings = ", ".join(self.differing).replace("_", " ")
            sentences.append(f"The runs differ in {settings}; it records the first one's.")
        return sentences

    def _promise_in_words(self) -> str:
        goal, test, is_useless = self.goal, self.held_out, self.better_than_chance is False
        if goal.threshold is not None:
            return f"It flags the answers over {goal.threshold:g}, which carries no promise."
        if test is None:
            if is_useless:
                return "It has no threshold and flags nothing."
            return (
                "It has no threshold and flags nothing; --max-error, --recall or --threshold asks "
                "for one."
            )
        if goal.recall is not None:
            promise = f"at least {100 * goal.recall:g}% of wrong answers are flagged"
            trials, remedy = "groups with a wrong answer", "lower --recall"
        else:
            promise = f"at most {100 * (goal.max_error or 0):g}% of accepted answers are wrong"
            is_grouped = test.groups < test.answers or not test.groups
            trials, remedy = "groups" if is_grouped else "answers", "raise --max-error"
        if test.threshold is not None:
            if trials != "answers":
                promise += ", each group weighing the same"
            return (
                f"At the threshold {test.threshold:.3g}, with {CONFIDENCE:.0%} confidence, "
                f"{promise}. {self._test_in_words(test)}"
            )
        if test.groups < test.needed:
            cause = f"it takes at least {test.needed:,} held-out {trials}, "
            cause += f"and there are {test.groups:,}"
        else:
            cause = f"no threshold passed the test on {test.groups:,} held-out {trials}"
        text = (
            f"The data cannot support the promise that {promise}: {cause}. The detector gives "
            "probabilities but flags nothing."
        )
        return text if is_useless else f"{text} Score more {trials}, or {remedy}."

    def _test_in_words(self, test: HeldOut) -> str:
        accepts = f"It accepts {test.share_accepted:.1%} of {test.answers:,} held-out answers"
        if self.goal.recall is not None:
            return f"{accepts}, and flags {test.share_caught:.1%} of the wrong ones."
        return f"{accepts}, and {test.share_wrong:.1%} of those are wrong."


def _as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
