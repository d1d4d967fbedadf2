"""A saved probability of error, applied to new rows. It imports numpy and pyarrow, no more."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from reslens.core.errors import InputError
from reslens.storage.records import DETECTIONS, Rows
from reslens.tasks.analysis.commonness import commonness
from reslens.tasks.analysis.features import COMMONNESS, features_of
from reslens.tasks.analysis.logistic import Logistic
from reslens.tasks.analysis.traces import Traces
from reslens.tasks.detector.detector_file import read_fields, write_fields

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

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Detector":
        return cls(**read_fields(Path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_fields(Path(path), vars(self))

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
        return self._detections(traces, traces.tokens["position"])

    def _detections(self, traces: Traces, position: pa.Array) -> pa.Table:
        features = features_of(traces)
        features[:, COMMONNESS] = commonness(traces, self.token_counts)
        probability = self.logistic.probability(features)
        flagged = pa.nulls(len(traces)) if self.threshold is None else probability > self.threshold
        example_id = traces.integers("example_id")[traces.starts]
        return pa.table([example_id, position, probability, flagged], schema=DETECTIONS)


def _described(model: str, revision: str, n_layers: int) -> str:
    at = f"revision {revision[:12]}, " if revision else ""
    return f"{_short(model, 200)} ({at}{n_layers} layers)"


def _short(value: Any, limit: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."
