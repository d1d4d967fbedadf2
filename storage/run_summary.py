"""A run's summary, which the analysis makes and all else only shows. `runs.summary` is its JSON.

A wrong answer is the positive class. To add a result, add a field with a default, which a summary
from before it then has. This needs no Arrow, so that listing runs starts at once.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from pydantic import TypeAdapter

# Raise it when the same rows give other results, or more. Older ones are then made anew.
ANALYSIS_VERSION = 3

Outcome = Literal["gain", "no_evidence", "loss", "too_few", "no_control", "no_layers", "unlabelled"]


@dataclass(frozen=True)
class Verdict:
    """Whether some features add anything: a classifier's AUC with them less that without."""

    outcome: Outcome
    text: str
    auc_without: float | None = None
    auc_with: float | None = None
    gain: float | None = None
    gain_low: float | None = None
    gain_high: float | None = None
    fold_draws: int | None = None  # how often the cross-validation was repeated


@dataclass(frozen=True, kw_only=True)
class Auc:
    """With its 95% interval, unless a class lies in one group. It takes both classes."""

    auc: float | None = None
    auc_low: float | None = None
    auc_high: float | None = None


@dataclass(frozen=True, kw_only=True)
class Areas(Auc):
    """How well a score ranks. `metrics` in tables.py says what each means."""

    auprc: float | None = None
    aurc: float | None = None
    prr: float | None = None

    def areas(self) -> dict[str, Any]:
        """These fields alone, as the arguments of another record that has them."""
        return {part.name: getattr(self, part.name) for part in fields(Areas)}


@dataclass(frozen=True, kw_only=True)
class LayerProbe(Areas):
    """A probe on one layer's states alone."""

    layer: int
    n_correct: int
    n_wrong: int


@dataclass(frozen=True, kw_only=True)
class Evaluation(Areas):
    """One of the user's own scores. Until it is judged, it has `one_pass` alone."""

    gain: float | None = None
    gain_low: float | None = None
    gain_high: float | None = None
    outcome: Outcome | None = None
    verdict: str = ""
    one_pass: bool = False  # whether it is known to cost no more than the answer itself


@dataclass(frozen=True, kw_only=True)
class Settling:
    """The mean layer from which an answer's tokens stay on top, by class."""

    correct: float
    wrong: float
    difference: float  # wrong less correct
    low: float | None
    high: float | None
    direction: Literal["later", "earlier"] | None  # of wrong answers, if the interval shows one
    layers: tuple[int, ...]  # that were read
    text: str
    verdict: Verdict  # the control with the settling depth against the control


@dataclass(frozen=True, kw_only=True)
class EarlyExit:
    """The rule that saves most on half of the groups, as it does on the others. It takes ten."""

    rule: Literal["layer", "confidence"] | None = None
    threshold: float | None = None
    layers_saved: float | None = None
    same_token: float | None = None
    low: float | None = None  # of `same_token`
    high: float | None = None
    oracle_layers_saved: float  # on all groups, with no token changed
    text: str


@dataclass(frozen=True, kw_only=True)
class SentenceSummary(Auc):
    """The AUC is that of `classifier`, or without one the final layer's."""

    n_correct: int
    n_wrong: int
    classifier: str | None  # which gave the detections: "detector", or else `best_classifier`
    best_classifier: str | None  # by AUC; None with too few labels
    flagged: int | None
    verdicts: dict[str, Verdict]  # by classifier, against `control`; none without sentence labels


@dataclass(frozen=True, kw_only=True)
class Promise(Auc):
    """How a detector did on a run's labelled answers. Without a threshold there is only an AUC."""

    message: str
    accepted: int | None = None
    share_accepted: float | None = None
    wrong_accepted: int | None = None
    share_wrong: float | None = None  # among the accepted
    max_error: float | None = None
    promise_held: bool | None = None
    recall: float | None = None  # as promised
    share_caught: float | None = None  # of the wrong answers, those that were flagged


@dataclass(frozen=True, kw_only=True)
class DetectorSource:
    """What a report must know of the run's last detector, also once its file is gone."""

    run_id: str | None = None  # of the run that it was fitted to
    dataset: str | None = None
    method: str | None = None
    classifier: str | None = None
    features: tuple[str, ...] = ()
    about: str = ""
    threshold: float | None = None
    max_error: float | None = None
    recall: float | None = None
    caveats: tuple[str, ...] = ()  # why its numbers on this run may mislead


@dataclass(frozen=True, kw_only=True)
class AppliedDetector:
    digest: str | None
    run_id: str | None
    threshold: float | None
    flagged: int | None


@dataclass(frozen=True, kw_only=True)
class Audit:
    """What in the data could mislead."""

    duplicate_prompts: int = 0  # scored examples whose prompt an earlier one has too
    conflicting_prompts: int = 0  # prompts with no accepted answer common to all their rows
    groups: int = 0
    largest_group: int = 0  # in examples
    prompts_across_groups: int = 0  # prompts in several groups, which folds cannot keep apart


@dataclass(frozen=True, kw_only=True)
class Findings(Areas):
    """Of answers that can be right or wrong. The areas are of the final layer's cross-entropy."""

    n_correct: int = 0
    n_wrong: int = 0
    unlabelled: int = 0
    accuracy: float | None = None
    auc_note: str | None = None  # why the AUC is null
    interval_note: str | None = None  # why an AUC's interval is null, or not to be trusted
    spacing_note: str | None = None  # on answers that are wrong by a space alone
    classifier_aucs: dict[str, float] = field(default_factory=dict)
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # by classifier, against `control`
    # `trajectory` against `baseline`, which proves less.
    baseline_gain: float | None = None
    baseline_gain_low: float | None = None
    baseline_gain_high: float | None = None
    fold_draws: int | None = None
    settling: Settling | None = None
    early_exit: EarlyExit | None = None
    probe_by_layer: tuple[LayerProbe, ...] = ()
    sentences: SentenceSummary | None = None
    evaluated: dict[str, Evaluation] = field(default_factory=dict)  # the user's own scores
    detector: Promise | None = None
    audit: Audit = Audit()
    analysis_version: int = 1
    analysis_notes: tuple[str, ...] = ()

    @property
    def n_labelled(self) -> int:
        return self.n_correct + self.n_wrong

    @property
    def control_auc(self) -> float | None:
        return self.classifier_aucs.get("control")

    @property
    def layers(self) -> Verdict | None:
        return self.verdicts.get("control+trajectory")

    @property
    def probe(self) -> Verdict | None:
        return self.verdicts.get("control+probe")

    @property
    def attention(self) -> Verdict | None:
        return self.verdicts.get("control+attention")

    @property
    def headline(self) -> tuple[str, Auc]:
        """The signal that a list of runs shows, and its AUC."""
        return ("detector", self.detector) if self.detector else ("cross_entropy", self)


@dataclass(frozen=True, kw_only=True)
class RunSummary(Findings):
    """A generation has `tokens` and no findings. A run that is not complete has the defaults."""

    scored: int = 0
    skipped: int = 0
    tokens: int | None = None
    skip_reasons: dict[str, int] = field(default_factory=dict)
    flagged: int | None = None
    detector_source: DetectorSource | None = None
    detectors: dict[str, AppliedDetector] = field(default_factory=dict)  # by name, the latest last
    written_by: str | None = None  # the model on a server
    cut_off: int = 0  # replies that reached their limit
    empty: int = 0
    warnings: tuple[str, ...] = ()

    @property
    def is_current(self) -> bool:
        """Whether today's analysis made it. A generation needs none."""
        return self.tokens is not None or self.analysis_version == ANALYSIS_VERSION

    @property
    def detector_signals(self) -> list[str]:
        """In a run that has met several, the signal of each. A single one is `detector`."""
        return [f"detector:{name}" for name in self.detectors] if len(self.detectors) > 1 else []

    @property
    def one_pass_scores(self) -> list[str]:
        return [name for name, evaluation in self.evaluated.items() if evaluation.one_pass]

    @staticmethod
    def from_json(stored: Mapping[str, Any] | None) -> "RunSummary":
        """Of any release."""
        stored = stored or {}
        aucs = {name: stored[key] for name, key in _AUC_KEYS.items() if stored.get(key) is not None}
        verdicts = {}
        for name, prefix in _VERDICT_PREFIXES.items():
            if stored.get(f"{prefix}outcome"):
                verdicts[name] = {part: stored[prefix + key] for part, key in _VERDICT_KEYS.items()}
            if stored.get(f"{prefix}gain") is not None:
                verdicts[name] |= {"auc_without": aucs.get("control"), "auc_with": aucs.get(name)}
                verdicts[name] |= {"fold_draws": stored.get("fold_draws")}
        return _adapter().validate_python({**stored, "classifier_aucs": aucs, "verdicts": verdicts})

    def as_json(self) -> dict[str, Any]:
        """The classifiers' AUCs and verdicts are keys of their own, such as `probe_gain`."""
        plain: dict[str, Any] = _adapter().dump_python(self, mode="json")
        counts = {"scored": self.scored, "skipped": self.skipped}
        if self.tokens is not None:
            findings = asdict(Findings())
            return counts | {key: value for key, value in plain.items() if key not in findings}
        del plain["tokens"]
        aucs, verdicts = plain.pop("classifier_aucs"), plain.pop("verdicts")
        plain |= {key: aucs.get(name) for name, key in _AUC_KEYS.items()}
        for name, prefix in _VERDICT_PREFIXES.items():
            verdict = verdicts.get(name, {})
            plain |= {prefix + key: verdict.get(part) for part, key in _VERDICT_KEYS.items()}
        return counts | plain


# By classifier.
_AUC_KEYS = {
    "baseline": "baseline_auc",
    "trajectory": "trajectory_auc",
    "control": "control_auc",
    "control+trajectory": "control_trajectory_auc",
    "control+probe": "probe_auc",
    "control+attention": "attention_auc",
}
_VERDICT_PREFIXES = {
    "control+trajectory": "",
    "control+probe": "probe_",
    "control+attention": "attention_",
}
# By field of `Verdict`, what follows the prefix.
_VERDICT_KEYS = {
    "gain": "gain",
    "gain_low": "gain_low",
    "gain_high": "gain_high",
    "outcome": "outcome",
    "text": "verdict",
}


@cache
def _adapter() -> "TypeAdapter[RunSummary]":
    from pydantic import TypeAdapter  # which a replica does without

    return TypeAdapter(RunSummary)
