"""The detector's JSON. A file is data from anywhere, so every field is checked as it is read."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from reslens.core.errors import InputError, first_line
from reslens.core.escaping import visible
from reslens.core.files import claim, replacing
from reslens.storage.records import Rows
from reslens.tasks.analysis.features import features_of
from reslens.tasks.analysis.traces import Traces

FORMAT_VERSION = 2  # which adds probes, and the lens among the settings
MAX_BYTES = 16 * 2**20  # a count for each of 256,000 tokens takes a third of this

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
    layer: int
    offset: Number
    weights: list[Number] = Field(min_length=1)


class _Marked(_Strict):
    format: Literal["reslens-detector"]


class DetectorFile(_Marked):
    format_version: int = Field(ge=1, le=FORMAT_VERSION)
    model: str
    model_revision: str
    n_layers: int = Field(ge=1, le=10_000)
    settings: dict[str, Any]
    run_id: str
    dataset: str
    threshold: Share | None
    max_error: Share | None
    intercept: Number
    features: list[StoredFeature] = Field(min_length=1)
    token_counts: dict[int, Annotated[int, Field(gt=0, lt=2**40)]]
    probes: list[StoredProbe] = []

    @model_validator(mode="after")
    def _features_are_known(self) -> Self:
        known = {"token_commonness"} | {f"probe@{probe.layer}" for probe in self.probes}
        # Traces without rows count as having every column, and so name every feature.
        for feature_set in features_of(Traces.of(Rows(), self.n_layers)).values():
            known.update(feature_set)
        for feature in self.features:
            if feature.name not in known:
                raise ValueError(f"this release knows no feature {feature.name[:60]!r}")
            if feature.low > feature.high:
                raise ValueError("a `low` is above its `high`")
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
                scratch.write_text(
                    self.model_dump_json(indent=1, exclude_defaults=True) + "\n", "utf-8"
                )
        except (OSError, ValueError) as error:
            raise InputError(f"{path}: cannot write the detector: {_cause(error)}") from error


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
