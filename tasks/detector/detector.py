"""A saved probability of error, applied to new rows. It needs neither scipy nor torch."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from reslens.core.errors import InputError
from reslens.storage.records import DETECTIONS, Rows, RunInfo
from reslens.tasks.analysis.logistic import Logistic
from reslens.tasks.analysis.signals import features_of
from reslens.tasks.analysis.traces import Traces, commonness
from reslens.tasks.detector.detector_file import DetectorFile, Feature

# The settings that change what the layers look like, or what counts as wrong.
_WATCHED = ("template", "chat", "bos", "dtype", "match", "single_token")


@dataclass(frozen=True, eq=False)
class Detector:
    """Gives each answer of one model its probability of being wrong.

    Answers whose probability is over `threshold` are flagged. The threshold was chosen so that at
    most `max_error` of the others are wrong, on data like that of the run `run_id`. Both are None
    for a detector that makes no such promise.
    """

    model: str
    model_revision: str
    n_layers: int
    settings: dict[str, Any]
    run_id: str
    dataset: str
    threshold: float | None
    max_error: float | None
    logistic: Logistic = field(repr=False)
    token_counts: dict[int, int] = field(repr=False)
    features: tuple[str, ...] = field(repr=False, default=())  # what `logistic` weighs

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Detector":
        file = DetectorFile.read(Path(path))
        columns = np.array([(f.weight, f.low, f.high) for f in file.features]).T.copy()
        return cls(
            **file.model_dump(exclude={"format", "format_version", "intercept", "features"}),
            logistic=Logistic(columns[0], columns[1], columns[2], file.intercept),
            features=tuple(feature.name for feature in file.features),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        fit = self.logistic
        columns = zip(self.features, fit.weights, fit.low, fit.high, strict=True)
        features = [Feature(name=n, weight=w, low=low, high=high) for n, w, low, high in columns]
        header = {"format": "reslens-detector", "format_version": 1}
        numbers = {"intercept": fit.intercept, "features": features}
        DetectorFile.model_validate(vars(self) | header | numbers).write(Path(path))

    def check(
        self, model: str, model_revision: str, n_layers: int, settings: dict[str, Any]
    ) -> list[str]:
        """Refuse another model, and return a warning for each setting that differs.

        One model can have two names, so revisions decide where both are known (not empty).
        """
        if model_revision and self.model_revision:
            same = model_revision == self.model_revision
        else:
            same = model == self.model
        if not same or n_layers != self.n_layers:
            raise InputError(
                "the detector was made for "
                f"{_described(self.model, self.model_revision, self.n_layers)}, not for "
                f"{_described(model, model_revision, n_layers)}; "
                "make one from a run of this model with `reslens calibrate`"
            )
        warnings = [
            f"the detector was made with {key} {_short(self.settings[key])} and is used with "
            f"{_short(settings[key])}, so its probabilities and threshold may not hold"
            for key in _WATCHED
            if key in self.settings and key in settings and self.settings[key] != settings[key]
        ]
        if settings.get("temperature") or settings.get("text"):
            warnings.append(
                "the detector was made from greedy answers, so its probabilities may not hold "
                "for tokens that are sampled or given"
            )
        return warnings

    def score_answers(self, rows: Rows) -> pa.Table:
        """One row of `records.DETECTIONS` for each answer, with a null position."""
        traces = Traces.of(rows, self.n_layers)
        return self._detections(traces, pa.nulls(len(traces)))

    def score_tokens(self, rows: Rows) -> pa.Table:
        """One row for each token, read as a one-token answer to all that came before it.

        A token's result needs only its own rows and its prediction's `prompt_tokens`.
        """
        traces = Traces.of(rows, self.n_layers).token_by_token()
        return self._detections(traces, traces.rows.tokens["position"])

    def _detections(self, traces: Traces, position: pa.Array) -> pa.Table:
        found = {"token_commonness": commonness(traces, self.token_counts).astype(np.float32)}
        for features in features_of(traces).values():
            found |= features
        if missing := [name for name in self.features if name not in found]:
            raise InputError(f"the detector reads {missing[0]}, which this run did not store")
        probability = self.logistic.probability(np.array([found[n] for n in self.features]).T)
        flagged = pa.nulls(len(traces)) if self.threshold is None else probability > self.threshold
        return pa.table([traces.example_ids, position, probability, flagged], schema=DETECTIONS)


DetectorLike = Detector | str | os.PathLike[str] | None


def as_detector(given: DetectorLike) -> Detector | None:
    return given if given is None or isinstance(given, Detector) else Detector.load(given)


def check_detector(detector: Detector | None, run: RunInfo, warn: Callable[[str], None]) -> None:
    if detector:
        for message in detector.check(run.model, run.model_revision, run.n_layers, run.settings):
            warn(message)


def _described(model: str, revision: str, n_layers: int) -> str:
    at = f"revision {revision[:12]}, " if revision else ""
    return f"{_short(model, 200)} ({at}{n_layers} layers)"


def _short(value: Any, limit: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."
