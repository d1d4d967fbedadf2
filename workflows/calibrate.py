"""A detector from a stored run."""

import os
from dataclasses import replace
from pathlib import Path

from reslens.storage.database import Database
from reslens.storage.records import StoredRun
from reslens.storage.runs import list_runs
from reslens.tasks.detector.calibration import Calibration
from reslens.tasks.detector.detector_file import claim_detector
from reslens.tasks.detector.fit import calibrate
from reslens.workflows.reports import load_run


def calibrate_run(
    database: Database, run: str, out: str | os.PathLike[str] | None, max_error: float | None
) -> Calibration:
    if out is not None:
        claim_detector(Path(out))
    calibration = calibrate(_with_first_source(database, load_run(database, run)), max_error)
    if out is not None:
        calibration.detector.save(out)
    return calibration


def _with_first_source(database: Database, run: StoredRun) -> StoredRun:
    """Of a run that was graded more than once, a detector names the one that made the answers."""
    source = run.info.settings.get("graded_from")
    if source is None:
        return run
    with database.reading() as connection:
        settings_of = {entry["run_id"]: entry["settings"] for entry in list_runs(connection)}
    while "graded_from" in settings_of.get(source, {}):
        source = settings_of.pop(source)["graded_from"]
    info = replace(run.info, settings=run.info.settings | {"graded_from": source})
    return replace(run, info=info)
