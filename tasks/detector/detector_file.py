"""The detector's JSON. A file is data from anywhere, so every field is checked as it is read."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from reslens.core.errors import InputError, first_line
from reslens.core.files import replacing
from reslens.tasks.analysis.features import feature_names
from reslens.tasks.analysis.logistic import Logistic
from reslens.tasks.analysis.results import Floats

FORMAT = "reslens-detector"
FORMAT_VERSION = 1
MAX_BYTES = 16 * 2**20  # a count for each of 256,000 tokens takes a third of this
MAX_LAYERS = 10_000
MAX_MAGNITUDE = 1e30  # so that no sum of products overflows

_REMAKE = "make one with `reslens calibrate RUN --out FILE`"


def write_fields(path: Path, fields: dict[str, Any]) -> None:
    """Save the fields of a `Detector`."""
    plain = dict(fields)
    logistic, counts = plain.pop("logistic"), plain.pop("token_counts")
    columns = (logistic.weights.tolist(), logistic.low.tolist(), logistic.high.tolist())
    document = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        **plain,
        "intercept": logistic.intercept,
        "features": [
            {"name": name, "weight": weight, "low": low, "high": high}
            for name, weight, low, high in zip(
                feature_names(fields["n_layers"]), *columns, strict=True
            )
        ],
        "token_counts": counts,
    }
    try:
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", "utf-8")
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot write the detector: {_cause(error)}") from error


def read_fields(path: Path) -> dict[str, Any]:
    """The fields of a `Detector`."""
    document = _document(path)
    try:
        return _fields(document)
    except ValueError as error:
        raise InputError(f"{path}: the detector is damaged ({error}); {_REMAKE}") from error


def _document(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot read the detector: {_cause(error)}; {_REMAKE}") from error
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: over {MAX_BYTES >> 20} MiB, too large for a detector; {_REMAKE}")
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not JSON ({first_line(error)}); {_REMAKE}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path}: not a reslens detector; {_REMAKE}")
    version = document.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(f"{path}: made by a newer release of reslens; upgrade, or {_REMAKE}")
    return document


def _fields(document: dict[str, Any]) -> dict[str, Any]:
    def get(key: str, kind: type) -> Any:
        _require(type(document.get(key)) is kind, f"`{key}` is missing or of the wrong type")
        return document[key]

    def share(key: str) -> float | None:
        if document.get(key, "missing") is None:
            return None
        value = _number(document.get(key), key)
        _require(0 <= value <= 1, f"`{key}` is not between 0 and 1")
        return value

    _require(get("format_version", int) == FORMAT_VERSION, "unknown `format_version`")
    n_layers, features = get("n_layers", int), get("features", list)
    _require(1 <= n_layers <= MAX_LAYERS, "`n_layers` is out of range")
    names = [feature.get("name") if isinstance(feature, dict) else None for feature in features]
    _require(names == feature_names(n_layers), f"`features` are not those of {n_layers} layers")

    def column(key: str) -> Floats:
        return np.array([_number(feature.get(key), key) for feature in features])

    intercept = _number(document.get("intercept"), "intercept")
    logistic = Logistic(column("weight"), column("low"), column("high"), intercept)
    _require(bool((logistic.low <= logistic.high).all()), "a `low` is above its `high`")
    counts = get("token_counts", dict)
    _require(
        all(k.isdecimal() and type(n) is int and 0 < n < 2**40 for k, n in counts.items()),
        "`token_counts` does not map token ids to counts",
    )
    return {
        **{key: get(key, str) for key in ("model", "model_revision", "run_id", "dataset")},
        "n_layers": n_layers,
        "settings": get("settings", dict),
        "threshold": share("threshold"),
        "max_error": share("max_error"),
        "logistic": logistic,
        "token_counts": {int(token): count for token, count in counts.items()},
    }


def _number(value: Any, key: str) -> float:
    finite = type(value) in (int, float) and abs(value) <= MAX_MAGNITUDE  # false for NaN
    _require(finite, f"`{key}` is not a finite number")
    return float(value)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or first_line(error)
