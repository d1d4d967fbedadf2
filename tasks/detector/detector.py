"""A saved probability of error, applied to new rows. It needs no scikit-learn, scipy or torch."""

import os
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
from reslens.tasks.detector.detector_file import DetectorFile, StoredFeature, StoredProbe
from reslens.tasks.detector.mismatches import (
    describe_lens,
    describe_model,
    warnings_about_settings,
)
from reslens.tasks.methods.registry import method_of

_NEEDS_STATES = (
    "the detector reads hidden states, which only `reslens run --probe` stores; add --probe, or "
    "calibrate on a run without it"
)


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
        logistic = Logistic(
            weights=np.array([feature.weight for feature in file.features]),
            low=np.array([feature.low for feature in file.features]),
            high=np.array([feature.high for feature in file.features]),
            intercept=file.intercept,
        )
        return cls(
            model=file.model,
            model_revision=file.model_revision,
            n_layers=file.n_layers,
            settings=file.settings,
            run_id=file.run_id,
            dataset=file.dataset,
            threshold=file.threshold,
            max_error=file.max_error,
            logistic=logistic,
            token_counts=file.token_counts,
            features=tuple(feature.name for feature in file.features),
            probes={
                probe.layer: Probe(np.array(probe.weights), probe.offset) for probe in file.probes
            },
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        logistic = self.logistic
        features = [
            StoredFeature(name=name, weight=weight, low=low, high=high)
            for name, weight, low, high in zip(
                self.features, logistic.weights, logistic.low, logistic.high, strict=True
            )
        ]
        probes = [
            StoredProbe(layer=layer, offset=probe.offset, weights=probe.weights.tolist())
            for layer, probe in self.probes.items()
        ]
        file = DetectorFile(
            format="reslens-detector",
            # A release that knows format 1 alone would use a detector under any lens.
            format_version=2 if probes or self.settings.get("lens") else 1,
            model=self.model,
            model_revision=self.model_revision,
            n_layers=self.n_layers,
            settings=self.settings,
            run_id=self.run_id,
            dataset=self.dataset,
            threshold=self.threshold,
            max_error=self.max_error,
            intercept=logistic.intercept,
            features=features,
            token_counts=self.token_counts,
            probes=probes,
        )
        file.write(Path(path))

    def check(
        self, model: str, model_revision: str, n_layers: int, settings: dict[str, Any]
    ) -> list[str]:
        """Refuse another model or lens, and return a warning for each setting that differs.

        One model can have two names, so revisions decide where both are known (not empty).
        """
        if model_revision and self.model_revision:
            is_same_model = model_revision == self.model_revision
        else:
            is_same_model = model == self.model
        if not is_same_model or n_layers != self.n_layers:
            raise InputError(
                "the detector was made for "
                f"{describe_model(self.model, self.model_revision, self.n_layers)}, not for "
                f"{describe_model(model, model_revision, n_layers)}; "
                "make one from a run of this model with `reslens calibrate`"
            )
        made_under, used_under = self.settings.get("lens"), settings.get("lens")
        if made_under != used_under:
            raise InputError(
                f"the detector was made under {describe_lens(made_under)}, and is used under "
                f"{describe_lens(used_under)}; "
                "give the same --lens, or make another with `reslens calibrate`"
            )
        if self.probes and not settings.get("probe"):
            raise InputError(_NEEDS_STATES)
        return warnings_about_settings(self.settings, settings)

    def caveats(self, run: RunInfo) -> list[str]:
        """Why its numbers on `run` may mislead. Another model or lens is refused."""
        settings = run.settings
        graded_from = self.settings.get("graded_from")
        if graded_from:
            # A graded run's settings name its method, where another run's may only imply it.
            settings = settings | {"method": method_of(run).name}
        caveats = self.check(run.model, run.model_revision, run.n_layers, settings)
        # Grading gives the same answers a new run id.
        ids_of_answers = (run.run_id, run.settings.get("graded_from"))
        if self.run_id in ids_of_answers or (graded_from and graded_from in ids_of_answers):
            caveats.append("the detector was fitted to these very answers, which flatters it")
        return caveats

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
        features = self._probe_outputs(traces)
        features["token_commonness"] = commonness(traces, self.token_counts).astype(np.float32)
        for feature_set in features_of(traces).values():
            features |= feature_set
        for name in self.features:
            if name not in features:
                raise InputError(f"the detector reads {name}, which this run did not store")
        inputs = np.array([features[name] for name in self.features], np.float64).T
        probability = self.logistic.probability(inputs)
        flagged = pa.nulls(len(traces)) if self.threshold is None else probability > self.threshold
        return pa.table([traces.example_ids, position, probability, flagged], schema=DETECTIONS)

    def _probe_outputs(self, traces: Traces) -> Features:
        states = traces.states() if self.probes else {}
        outputs: Features = {}
        for layer, probe in self.probes.items():
            if layer not in states or states[layer].shape[1] != len(probe.weights):
                raise InputError(_NEEDS_STATES)
            outputs[f"probe@{layer}"] = project(states[layer], probe.weights) + probe.offset
        return outputs


DetectorLike = Detector | str | os.PathLike[str] | None


def as_detector(detector: DetectorLike) -> Detector | None:
    if detector is None or isinstance(detector, Detector):
        return detector
    return Detector.load(detector)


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
