"""The detector's JSON. A file is data from anywhere, so every field is checked as it is read."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from reslens.core.errors import InputError, first_line
from reslens.core.escaping import visible
from reslens.core.files import claim, replacing
from reslens.tasks.detector.scorer import Scorer, names_by_set
from reslens.tasks.stats.linear import Logistic, Probe

# 2 added probes and the lens; 3 the control, attention, sentences and `recall`; 4 claims, and the
# rule that an answer's probability is its worst sentence's.
FORMAT_VERSION = 4
MAX_BYTES = 32 * 2**20  # two numbers for each of 256,000 tokens, twice, take half of this

_REMAKE = "make one with `reslens calibrate RUN --out FILE`"

Number = Annotated[float, Field(ge=-1e30, le=1e30)]  # so that no sum of products overflows
Share = Annotated[float, Field(ge=0, le=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=())


class StoredFeature(_Strict):
    name: str
    weight: Number
    low: Number
    high: Number


class StoredProbe(_Strict):
    offset: Number
    weights: list[Number] = Field(min_length=1)

    @staticmethod
    def of(probe: Probe | None) -> "StoredProbe | None":
        return StoredProbe(offset=probe.offset, weights=probe.weights.tolist()) if probe else None

    def probe(self) -> Probe:
        return Probe(np.array(self.weights), self.offset)


class StoredStateProbe(StoredProbe):
    layer: int


class StoredScorer(_Strict):
    intercept: Number
    features: list[StoredFeature] = Field(min_length=1)
    token_counts: dict[int, Annotated[int, Field(gt=0, lt=2**40)]]
    token_error_rates: dict[int, Number] = {}
    probes: list[StoredStateProbe] = []
    embedding_probe: StoredProbe | None = None
    attention_probe: StoredProbe | None = None
    word_weights: dict[str, Number] = {}

    @staticmethod
    def of(scorer: Scorer) -> "StoredScorer":
        logistic = scorer.logistic
        features = zip(scorer.features, logistic.weights, logistic.low, logistic.high, strict=True)
        return StoredScorer(
            intercept=logistic.intercept,
            features=[
                StoredFeature(name=name, weight=weight, low=low, high=high)
                for name, weight, low, high in features
            ],
            token_counts=scorer.token_counts,
            token_error_rates=scorer.token_error_rates,
            probes=[
                StoredStateProbe(layer=layer, offset=probe.offset, weights=probe.weights.tolist())
                for layer, probe in scorer.state_probes.items()
            ],
            embedding_probe=StoredProbe.of(scorer.embedding_probe),
            attention_probe=StoredProbe.of(scorer.attention_probe),
            word_weights=scorer.word_weights,
        )

    def scorer(self) -> Scorer:
        logistic = Logistic(
            weights=np.array([feature.weight for feature in self.features]),
            low=np.array([feature.low for feature in self.features]),
            high=np.array([feature.high for feature in self.features]),
            intercept=self.intercept,
        )
        return Scorer(
            features=tuple(feature.name for feature in self.features),
            logistic=logistic,
            token_counts=self.token_counts,
            token_error_rates=self.token_error_rates,
            state_probes={stored.layer: stored.probe() for stored in self.probes},
            embedding_probe=self.embedding_probe.probe() if self.embedding_probe else None,
            attention_probe=self.attention_probe.probe() if self.attention_probe else None,
            word_weights=self.word_weights,
        )

    def check_features(self, given: set[str]) -> None:
        """Each must be one of those `given`, or one that it has learned."""
        known = given | {"token_commonness", "token_error_rate", "claim_word_score"}
        known |= {f"probe@{probe.layer}" for probe in self.probes}
        known |= {name for name in ("embedding_probe", "attention_probe") if getattr(self, name)}
        for feature in self.features:
            if feature.name not in known:
                raise ValueError(f"this release knows no feature {feature.name[:60]!r}")
            if feature.low > feature.high:
                raise ValueError("a `low` is above its `high`")


class _Marked(_Strict):
    format: Literal["reslens-detector"]


class _Head(_Marked):
    format_version: int = Field(ge=1, le=FORMAT_VERSION)
    about: str = ""
    model: str
    model_revision: str
    n_layers: int = Field(ge=1, le=10_000)
    settings: dict[str, Any]
    run_id: str
    fitted_to: tuple[str, ...] = ()
    dataset: str
    classifier: str | None = None
    threshold: Share | None
    max_error: Share | None
    recall: Share | None = None


class DetectorFile(StoredScorer, _Head):
    """The head comes first, and then what scores answers."""

    sentences: StoredScorer | None = None

    @model_validator(mode="after")
    def _features_are_known(self) -> Self:
        given: set[str] = set().union(*names_by_set(self.n_layers).values())
        if self.sentences:
            self.sentences.check_features(given)
            given |= {"pooled_sentences", "worst_sentence"}
        self.check_features(given)
        return self

    @staticmethod
    def read(path: Path) -> "DetectorFile":
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
            if len(content) <= MAX_BYTES:
                return DetectorFile.model_validate_json(content)
            fault = f"over {MAX_BYTES >> 20} MiB, too large for a detector"
        except ValidationError as error:
            fault = _fault(error)
        except (OSError, ValueError) as error:
            fault = f"cannot read the detector: {_cause(error)}"
        raise InputError(f"{path}: {fault}; {_REMAKE}")

    def write(self, path: Path) -> None:
        claim_detector(path)
        try:
            with replacing(path) as scratch:
                scratch.write_text(self._text(), "utf-8")
        except (OSError, ValueError) as error:
            raise InputError(f"{path}: cannot write the detector: {_cause(error)}") from error

    def _text(self) -> str:
        """A line for each field: the head is easy to read, and the weights take little room."""
        fields = self.model_dump(mode="json", exclude_defaults=True)
        lines = [
            f' "{name}": {json.dumps(value, separators=(",", ":"))}'
            for name, value in fields.items()
        ]
        return "{\n" + ",\n".join(lines) + "\n}\n"


def claim_detector(path: Path) -> None:
    """Refuse to write over anything but a detector, of whatever release."""

    def is_detector(path: Path) -> bool:
        with path.open("rb") as file:
            return _Marked.model_validate_json(file.read(MAX_BYTES)) is not None

    claim(path, is_detector, "a detector")


def _fault(error: ValidationError) -> str:
    first = error.errors()[0]
    place = visible(".".join(map(str, first["loc"]))[:80])
    if first["type"] == "json_invalid":
        return f"not JSON ({first['ctx']['error']})"
    is_no_object = first["type"] == "model_type" and not place
    if place == "format" or is_no_object:
        return "not a reslens detector"
    if place == "format_version" and first["type"] == "less_than_equal":
        return "made by a newer release of reslens; upgrade, or start again"
    message = first["msg"].removeprefix("Value error, ")
    if place:
        message = f"`{place}`: {message}"
    return f"the detector is damaged ({message})"


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or first_line(error)
