"""A detector from a stored run."""

import os
from pathlib import Path

from reslens.storage.database import Database
from reslens.tasks.detector.calibration import Calibration
from reslens.tasks.detector.detector_file import claim_detector
from reslens.tasks.detector.fit import calibrate
from reslens.workflows.reports import load_run


def calibrate_run(
    database: Database, run: str, out: str | os.PathLike[str] | None, max_error: float | None
) -> Calibration:
    if out is not None:
        claim_detector(Path(out))
    calibration = calibrate(load_run(database, run), max_error)
    if out is not None:
        calibration.detector.save(out)
    return calibration
