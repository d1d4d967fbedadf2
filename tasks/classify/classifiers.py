"""The classifiers, each named by the sets of features that it reads."""

from collections.abc import Collection
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Classifier:
    """It learns first how far to trust the `tested` sets, and can switch them off."""

    meaning: str = field(compare=False)
    trusted: tuple[str, ...]
    tested: tuple[str, ...] = ()

    @property
    def feature_sets(self) -> tuple[str, ...]:
        return self.trusted + self.tested

    def without(self, feature_sets: Collection[str]) -> "Classifier":
        return Classifier(
            self.meaning,
            tuple(name for name in self.trusted if name not in feature_sets),
            tuple(name for name in self.tested if name not in feature_sets),
        )


# The last three are empty in a run that did not store what they read.
CONTROL = ("baseline", "control", "words", "without_context", "entailment")
CLASSIFIERS = {
    "baseline": Classifier("a classifier on the final layer and simple controls", ("baseline",)),
    "trajectory": Classifier("the baseline with every layer", ("baseline",), ("trajectory",)),
    "control": Classifier("the baseline with which token was emitted, and no layer", CONTROL),
    "control+trajectory": Classifier("the control with every layer", CONTROL, ("trajectory",)),
    "control+probe": Classifier("the control with probes on hidden states", CONTROL, ("probe",)),
    "control+attention": Classifier(
        "the control with each head's attention to the context", CONTROL, ("attention",)
    ),
}
_SETS_IN_WORDS = {"trajectory": "layers", "p_true": "P(true)"}


def classifier_title(name: str) -> str:
    """What a reader is shown: "control with attention and layers"."""
    base, *added = ("baseline+trajectory" if name == "trajectory" else name).split("+")
    words = " and ".join(_SETS_IN_WORDS.get(feature_set, feature_set) for feature_set in added)
    return f"{base} with {words}" if added else base
