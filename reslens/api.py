"""What the commands do, from Python."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from reslens.core.errors import InputError
from reslens.core.option_parsing import parse_options, taking
from reslens.core.options import DEFAULT_MODEL, RUN_OPTIONS
from reslens.core.progress import showing_progress
from reslens.storage.database import Database
from reslens.storage.query import query_table
from reslens.tasks.detector.detector import DetectorLike
from reslens.tasks.signals.hidden_states import States, states_in
from reslens.workflows.job.run_result import RunResult

if TYPE_CHECKING:
    from reslens.tasks.analysis.run_diff import Diff
    from reslens.tasks.detector.detector import Detector

PathLike = str | os.PathLike[str]


class _Default(str):
    """Equal to what a caller could give, but told from it by identity."""


_DEFAULT_DATASET = _Default("epie")


@taking(RUN_OPTIONS)
def run(
    model: PathLike | Sequence[PathLike] = DEFAULT_MODEL,
    dataset: Any = _DEFAULT_DATASET,
    db: PathLike | None = None,
    *,
    config: PathLike | None = None,
    detector: DetectorLike = None,
    dry_run: bool = False,
    progress: bool = True,
    **options: Any,
) -> RunResult | list[RunResult]:
    """What `reslens run` does. `dataset` may also be a data frame, a table or a list of dicts.

    `options` are the command's, with underscores: `limit=100`, `prompt_column="question"`,
    `workers="1:8"`, and `bos=False` for `--no-bos`. A list of models or of data sets is a sweep,
    and returns a list. A model on the hub may be `"ID@REVISION"`.
    """
    from reslens.workflows.job.experiment_file import read_experiment
    from reslens.workflows.run.sweep import Sweep, run_sweep

    if config is not None:
        arguments = {"model": model, "dataset": dataset, "db": db, "detector": detector} | options
        given = {
            name: value
            for name, value in arguments.items()
            if not (value is None or value is DEFAULT_MODEL or value is _DEFAULT_DATASET)
        }
        for name, value in read_experiment(config, given).items():
            is_one = name in ("model", "dataset") and len(value) == 1
            given[name] = value[0] if is_one else value
        return run(**given, dry_run=dry_run, progress=progress)
    if dataset is _DEFAULT_DATASET:
        dataset = str(dataset)  # a worker could not load its class
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    # A list of records is one data set.
    many = isinstance(dataset, list | tuple) and not any(map(_is_record, dataset))
    datasets = list(dataset) if many else [dataset]
    sweep = Sweep("score", models, datasets, parse_options(RUN_OPTIONS, **options), detector)
    with showing_progress(progress) as shown:
        results = run_sweep(sweep, db, shown, dry_run)
    return results if many or isinstance(model, list | tuple) else results[0]


def _is_record(item: Any) -> bool:
    return isinstance(item, Mapping) and not hasattr(item, "column_names")  # as a DatasetDict has


def calibrate(
    run: str | RunResult | Sequence[str | RunResult],
    *,
    db: PathLike | None = None,
    out: PathLike | None = None,
    max_error: float | None = None,
    recall: float | None = None,
    threshold: float | None = None,
    with_samples: bool = False,
    with_p_true: bool = False,
) -> "Detector":
    """What `reslens calibrate` does. If the data cannot support a promise, it warns."""
    from reslens.workflows.stored.calibrate import calibrate_run

    runs = [_stored(one, db) for one in ([run] if isinstance(run, str | RunResult) else run)]
    calibration = calibrate_run(
        runs[0][0] if runs else Database(db),
        [run_id for _, run_id in runs],
        out,
        max_error,
        recall=recall,
        threshold=threshold,
        with_samples=with_samples,
        with_p_true=with_p_true,
    )
    if calibration.goal.is_promise and calibration.detector.threshold is None:
        warnings.warn(calibration.summary()["message"], stacklevel=2)
    return calibration.detector


def grade(
    run: str | RunResult,
    *,
    db: PathLike | None = None,
    match: str | None = None,
    extract: str | None = None,
    labels: Any = None,
    label_means: str = "correct",
    grader: Callable[..., bool | None] | str | None = None,
    judge_model: str | None = None,
    judge_server: str | None = None,
    server: str | None = None,
    server_concurrency: int | None = None,
    name: str | None = None,
) -> RunResult:
    """What `reslens grade` does. `labels` is a file or a table, with `example_id` and `label`."""
    from reslens.workflows.stored.regrade import regrade

    options = parse_options(
        match=match,
        extract=extract,
        grader=grader,
        label_means=label_means,
        judge_model=judge_model,
        judge_server=judge_server,
        server=server,
        server_concurrency=server_concurrency,
        name=name,
    )
    return regrade(*_stored(run, db), options, labels).named(options.name)


def evaluate(
    run: str | RunResult,
    scores: Any = None,
    *,
    db: PathLike | None = None,
    encoding: str | None = None,
    remove: str | Sequence[str] = (),
    against: str | None = None,
    by: str | Sequence[str] = (),
) -> dict[str, dict[str, Any]]:
    """What `reslens evaluate` does: each score's metrics, and whether it adds to the control.

    `scores` is a file or a table, with `example_id` and a column for each score of your own.
    Without it, the result has every signal of the run.
    """
    from reslens.workflows.stored.evaluate import EvaluationRequest, evaluate_run

    request = EvaluationRequest(scores, encoding, _names(remove), against, _names(by))
    return evaluate_run(*_stored(run, db), request)


def diff(
    first: str | RunResult,
    second: str | RunResult,
    on: str | None = None,
    *,
    db: PathLike | None = None,
) -> "Diff":
    """What `reslens diff` does. The result has what `--json` prints, as attributes."""
    from reslens.workflows.stored.diff import diff_runs

    homes = {run.db.resolve() for run in (first, second) if isinstance(run, RunResult)}
    if db is None and len(homes) > 1:
        raise InputError("the runs are in two databases; `reslens merge` brings them into one")
    db = db or next(iter(homes), None)
    (database, first_run), (_, second_run) = _stored(first, db), _stored(second, db)
    return diff_runs(database, first_run, second_run, on)


def sql(query: str, db: PathLike | None = None) -> pa.Table:
    """What `reslens sql` does, with all rows. The file is closed when this returns."""
    return query_table(Database(db), query)


def states(run: str | RunResult | pa.Table, *, db: PathLike | None = None) -> States:
    """The hidden states of a run with `probe=True`, or of such a table from `Lens.score`."""
    from reslens.workflows.stored.stored_states import read_states

    if isinstance(run, pa.Table):
        return states_in(run)
    return read_states(*_stored(run, db))


def _names(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def _stored(run: str | RunResult, db: PathLike | None) -> tuple[Database, str]:
    if isinstance(run, RunResult):
        return Database(db or run.db), run.run_id
    return Database(db), run
