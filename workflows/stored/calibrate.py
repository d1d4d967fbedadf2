"""A detector from stored runs."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from reslens.core.errors import InputError
from reslens.storage.database import Database
from reslens.storage.records import StoredRun
from reslens.storage.runs import find_runs, list_runs
from reslens.tasks.detector.calibration import Calibration
from reslens.tasks.detector.detector_file import claim_detector
from reslens.tasks.detector.fit import calibrate
from reslens.workflows.stored.reports import load_run


def calibrate_run(
    database: Database,
    runs: str | Sequence[str],
    out: str | os.PathLike[str] | None,
    max_error: float | None = None,
    *,
    recall: float | None = None,
    threshold: float | None = None,
    with_samples: bool = False,
    with_p_true: bool = False,
) -> Calibration:
    if not runs:
        raise InputError("give at least one run; `reslens runs` lists them")
    if out is not None:
        claim_detector(Path(out))
    with database.reading() as connection:
        run_ids = find_runs(connection, [runs] if isinstance(runs, str) else list(runs))
    stored = [
        _with_first_source(database, load_run(database, run_id))
        for run_id in dict.fromkeys(run_ids)
    ]
    is_requested = {"samples": with_samples, "p_true": with_p_true}
    requested = [name for name in is_requested if is_requested[name]]
    calibration = calibrate(
        stored, max_error, recall=recall, threshold=threshold, requested=requested
    )
    if out is not None:
        calibration.detector.save(out)
    return calibration


def _with_first_source(database: Database, run: StoredRun) -> StoredRun:
    """Of a run that was graded more than once, a detector names the one that made the answers."""
    source = run.info.settings.graded_from
    if source is None:
        return run
    with database.reading() as connection:
        settings_of = {entry["run_id"]: entry["settings"] for entry in list_runs(connection)}
    while "graded_from" in settings_of.get(source, {}):
        source = settings_of.pop(source)["graded_from"]
    info = replace(run.info, settings=run.info.settings | {"graded_from": source})
    return replace(run, info=info)
