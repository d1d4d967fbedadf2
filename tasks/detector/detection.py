"""Using a detector on a run, however the detector was given."""

import os
from collections.abc import Callable

import pyarrow as pa

from reslens.storage.records import Rows, RunInfo
from reslens.tasks.detector.detector import Detector

DetectorLike = Detector | str | os.PathLike[str] | None


def as_detector(given: DetectorLike) -> Detector | None:
    return given if given is None or isinstance(given, Detector) else Detector.load(given)


def check_detector(detector: Detector | None, info: RunInfo, warn: Callable[[str], None]) -> None:
    if detector:
        for message in detector.check(
            info.model, info.model_revision, info.n_layers, info.settings
        ):
            warn(message)


def detect(detector: Detector, info: RunInfo, rows: Rows) -> pa.Table:
    """A probability for each answer or, where there are no answers, for each token."""
    return detector.score_answers(rows) if info.kind == "score" else detector.score_tokens(rows)
