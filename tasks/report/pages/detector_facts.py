"""What a page can say of a detector: what it was fitted to, what it reads, and what it flags."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import StoredRun
from reslens.storage.run_summary import DetectorSource
from reslens.tasks.report.wording import shareable

# By the method of the run that it was fitted to.
_FITTED_TO = {
    "next_token": "the model's next-token answers",
    "reply": "the model's own replies",
    "choices": "the model's answers to multiple-choice questions",
    "given": "answers that were given to the model, and not written by it,",
}
# What a feature reads, by the start of its name. The first that fits counts.
_FEATURE_KINDS = {
    "how sure the final layer is": (
        "final_",
        "first_",
        "negative_margin",
        "max_cross_entropy",
        "total_cross_entropy",
    ),
    "how the prediction changes from layer to layer": (
        *("cross_entropy@", "entropy@", "kl_to_final@", "rank@", "step_size@", "step_angle"),
        *("settling_depth", "cross_entropy_area", "top_token_changes", "negative_step_size"),
    ),
    "the hidden states": ("probe@",),
    "the attention that falls on the context": ("attention_probe",),
    "how much the context changes the prediction": ("context_",),
    "an entailment model's judgement": (
        "non_entailment",
        "claim_doubt",
        "claim_non_entailment",
        "claim_contra",
    ),
    "which words the context lacks": ("novel_", "outside_", "claim_"),
    "a sentence's place": (
        *("log_sentences_before", "share_of_sentences_before"),
        *("is_first_sentence", "is_last_sentence"),
    ),
    "the worst sentence's score": ("worst_sentence",),
    "the prompt's length": ("prompt_shortness",),
    "the answer's length": ("answer_length",),
    "how common the tokens are": ("low_token_id", "token_commonness"),
    "which tokens the answer has": ("embedding_probe",),
    "how far other samples agree with the answer": ("self_consistency", "semantic_", "cocoa"),
    "whether the model calls its answer true": ("p_true",),
}


@dataclass(frozen=True)
class DetectorFacts:
    """Older runs recorded less. Format 1 kept only the flags, which bound the threshold."""

    run_id: str | None  # of the run that it was fitted to
    dataset: str | None
    fitted_to: str  # the kind of answers
    reads: list[str]  # its features by kind; empty where they were not recorded
    caveats: list[str]
    threshold: float | None
    max_error: float | None
    n_flagged: int | None  # None where it has no threshold
    highest_accepted: float | None
    lowest_flagged: float | None

    @property
    def has_threshold(self) -> bool:
        return self.n_flagged is not None


def detector_facts(run: StoredRun, detections: pa.Table) -> DetectorFacts | None:
    """Of the detector that made `detections`, if there are any."""
    if not len(detections):
        return None
    source = run.summary.detector_source or DetectorSource()
    probability, flagged = detections["error_probability"], detections["flagged"]
    return DetectorFacts(
        run_id=source.run_id,
        dataset=source.dataset and shareable(source.dataset),
        fitted_to=_FITTED_TO.get(source.method or "", "the answers"),
        reads=_feature_kinds(source.features),
        caveats=list(source.caveats),
        threshold=source.threshold,
        max_error=source.max_error,
        n_flagged=pc.sum(flagged).as_py(),
        highest_accepted=pc.max(probability.filter(pc.invert(flagged))).as_py(),
        lowest_flagged=pc.min(probability.filter(flagged)).as_py(),
    )


def _feature_kinds(features: Sequence[str]) -> list[str]:
    """A feature of no known kind is listed by its own name."""
    kinds = []
    others = list(features)
    for kind, prefixes in _FEATURE_KINDS.items():
        if any(name.startswith(prefixes) for name in others):
            kinds.append(kind)
            others = [name for name in others if not name.startswith(prefixes)]
    return kinds + [name.replace("_", " ") for name in others]
