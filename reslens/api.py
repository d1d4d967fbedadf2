"""What the commands do, from Python."""

import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from reslens.core.options import DEFAULT_MODEL, RUN_OPTIONS, parse_options, taking
from reslens.core.progress import showing_progress
from reslens.storage.database import Database
from reslens.tasks.detector.detector import DetectorLike
from reslens.workflows.result import RunResult

if TYPE_CHECKING:
    from reslens.tasks.detector.detector import Detector

PathLike = str | os.PathLike[str]


@taking(RUN_OPTIONS)
def run(
    model: PathLike | Sequence[PathLike] = DEFAULT_MODEL,
    dataset: Any = "epie",
    db: PathLike | None = None,
    *,
    detector: DetectorLike = None,
    dry_run: bool = False,
    progress: bool = True,
    **options: Any,
) -> RunResult | list[RunResult]:
    """What `reslens run` does. `dataset` may also be a `datasets.Dataset`.

    `options` are the command's, with underscores: `limit=100`, `prompt_column="question"`,
    `workers="1:8"`, and `bos=False` for `--no-bos`. A list of models or of data sets is a sweep,
    and returns a list.
    """
    from reslens.workflows.sweep import Sweep, run_sweep

    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    datasets = list(dataset) if isinstance(dataset, list | tuple) else [dataset]
    sweep = Sweep("score", models, datasets, parse_options(RUN_OPTIONS, **options), detector)
    with showing_progress(progress) as shown:
        results = run_sweep(sweep, db, shown, dry_run)
    is_sweep = isinstance(model, list | tuple) or isinstance(dataset, list | tuple)
    return results if is_sweep else results[0]


def calibrate(
    run: str | RunResult,
    *,
    db: PathLike | None = None,
    out: PathLike | None = None,
    max_error: float | None = None,
) -> "Detector":
    """What `reslens calibrate` does. If the data cannot support `max_error`, it warns."""
    from reslens.workflows.calibrate import calibrate_run

    if isinstance(run, RunResult):
        db, run = db or run.db, run.run_id
    calibration = calibrate_run(Database(db), run, out, max_error)
    if max_error is not None and calibration.detector.threshold is None:
        warnings.warn(calibration.summary()["message"], stacklevel=2)
    return calibration.detector
