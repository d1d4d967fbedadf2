"""A saved probability of error, applied to new rows. It needs neither scipy nor torch."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reslens.core.errors import InputError
from reslens.storage.records import DETECTIONS, Rows, RunInfo
from reslens.tasks.analysis.commonness import commonness
from reslens.tasks.analysis.features import Features, features_of
from reslens.tasks.analysis.linear import Logistic, Probe, project
from reslens.tasks.analysis.signals import signals_of
from reslens.tasks.analysis.traces import Traces
from reslens.tasks.detector.detector_file import DetectorFile, Feature, StoredProbe

# The settings that change what the layers look like, or what counts as wrong.
_WATCHED = ("template", "chat", "bos", "dtype", "match", "single_token")
# These too. A run records them only where they differ from their defaults.
_OPTIONAL = ("method", "system", "shots", "thinking", "extract", "choice_score")
_NEEDS_STATES = (
    "the detector reads hidden states, which only `reslens run --probe` stores; add --probe, or "
    "calibrate on a run without it"
)
_NUMBERS = ("intercept", "features", "probes")  # the keys of the file that become arrays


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
    probes: dict[int, Probe] = field(repr=False, default_factory=dict)  # by layer

    @property
    def uses_probes(self) -> bool:
        return bool(self.probes)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Detector":
        file = DetectorFile.read(Path(path))
        columns = np.array([(f.weight, f.low, f.high) for f in file.features]).T.copy()
        return cls(
            **file.model_dump(exclude={"format", "format_version", *_NUMBERS}),
            probes={p.layer: Probe(np.array(p.weights), p.offset) for p in file.probes},
            logistic=Logistic(columns[0], columns[1], columns[2], file.intercept),
            features=tuple(feature.name for feature in file.features),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        fit = self.logistic
        columns = zip(self.features, fit.weights, fit.low, fit.high, strict=True)
        features = [Feature(name=n, weight=w, low=low, high=high) for n, w, low, high in columns]
        probes = [
            StoredProbe(layer=layer, offset=probe.offset, weights=probe.weights.tolist())
            for layer, probe in self.probes.items()
        ]
        # A release that knows format 1 alone would use a detector under any lens.
        version = 2 if probes or self.settings.get("lens") else 1
        header = {"format": "reslens-detector", "format_version": version}
        numbers = dict(zip(_NUMBERS, (fit.intercept, features, probes), strict=True))
        DetectorFile.model_validate(vars(self) | header | numbers).write(Path(path))

    def check(
        self, model: str, model_revision: str, n_layers: int, settings: dict[str, Any]
    ) -> list[str]:
        """Refuse another model or lens, and return a warning for each setting that differs.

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
        if (made := self.settings.get("lens")) != (used := settings.get("lens")):
            raise InputError(
                f"the detector was made under {_lens(made)}, and is used under {_lens(used)}; "
                "give the same --lens, or make another with `reslens calibrate`"
            )
        if self.probes and not settings.get("probe"):
            raise InputError(_NEEDS_STATES)
        shared = [key for key in _WATCHED if key in self.settings and key in settings]
        warnings = [
            f"the detector was made with {_setting(key, ours)} and is used with "
            f"{_setting(key, theirs)}, so its probabilities and threshold may not hold"
            for key in (*shared, *_OPTIONAL)
            if (ours := self.settings.get(key)) != (theirs := settings.get(key))
        ]
        if settings.get("temperature") or settings.get("text"):
            warnings.append("the detector's probabilities may not hold for sampled or given text")
        return warnings

    def caveats(self, run: RunInfo) -> list[str]:
        """Why its numbers on `run` may mislead. Another model or lens is refused."""
        found = self.check(run.model, run.model_revision, run.n_layers, run.settings)
        if self.run_id in (run.run_id, run.settings.get("graded_from")):
            found.append("the detector was fitted to these very answers, which flatters it")
        return found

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
        if not len(traces):
            return DETECTIONS.empty_table()
        found = self._probed(traces)
        found["token_commonness"] = commonness(traces, self.token_counts).astype(np.float32)
        for features in features_of(traces).values():
            found |= features
        if missing := [name for name in self.features if name not in found]:
            raise InputError(f"the detector reads {missing[0]}, which this run did not store")
        inputs = np.array([found[name] for name in self.features], np.float64).T
        probability = self.logistic.probability(inputs)
        flagged = pa.nulls(len(traces)) if self.threshold is None else probability > self.threshold
        return pa.table([traces.example_ids, position, probability, flagged], schema=DETECTIONS)

    def _probed(self, traces: Traces) -> Features:
        states = traces.states() if self.probes else {}
        found: Features = {}
        for layer, probe in self.probes.items():
            if layer not in states or states[layer].shape[1] != len(probe.weights):
                raise InputError(_NEEDS_STATES)
            found[f"probe@{layer}"] = project(states[layer], probe.weights) + probe.offset
        return found


DetectorLike = Detector | str | os.PathLike[str] | None


def as_detector(given: DetectorLike) -> Detector | None:
    return given if given is None or isinstance(given, Detector) else Detector.load(given)


def check_detector(detector: Detector | None, run: RunInfo, warn: Callable[[str], None]) -> None:
    if detector:
        for message in detector.caveats(run):
            warn(message)


def score_table(info: RunInfo, rows: Rows, detector: Detector | None) -> pa.Table:
    """A row for each row of `predictions`, with the signals that it lacks and the detector's.

    No number depends on a label or on the other answers.
    """
    traces = Traces.of_run(info, rows)
    columns: dict[str, Any] = {}
    for name, score in signals_of(traces).items():
        if name not in rows.predictions.column_names:
            columns[name] = pa.array(score, from_pandas=True)  # NaN is null
    detections = detector.score_answers(rows) if detector else None
    for name in ("error_probability", "flagged"):
        unknown = pa.nulls(len(traces), DETECTIONS.field(name).type)
        columns[name] = unknown if detections is None else detections[name]
    # A reply that was cut off while thinking has no tokens, and so a row of nulls.
    ids = rows.predictions["example_id"]
    scored = pa.table(columns).take(pc.index_in(ids, pa.array(traces.example_ids)))
    return scored.add_column(0, "example_id", ids)


def _setting(key: str, value: Any) -> str:
    if value is None:
        return "the model's own answers" if key == "method" else f"no {key}"
    return f"{key} {_short(value)}"


def _lens(digest: Any) -> str:
    return f"the fitted lens {_short(digest, 14)}" if digest else "the plain logit lens"


def _described(model: str, revision: str, n_layers: int) -> str:
    at = f"revision {revision[:12]}, " if revision else ""
    return f"{_short(model, 200)} ({at}{n_layers} layers)"


def _short(value: Any, limit: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."
