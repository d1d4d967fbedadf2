"""The user's own scores, judged like ours and stored with the run."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from reslens.core.errors import InputError
from reslens.storage.database import Database, run_lock
from reslens.storage.records import StoredRun
from reslens.storage.runs import find_runs
from reslens.tasks.analysis.last_analysis import with_user_scores, without_user_scores
from reslens.tasks.analysis.paired_signals import LabelledScores, Paired
from reslens.tasks.analysis.results import MEANINGS
from reslens.tasks.analysis.slices import Slicing
from reslens.tasks.data.keyed_tables import read_own_scores
from reslens.tasks.data.source import listing
from reslens.tasks.report.aggregation import Aggregated, aggregate
from reslens.tasks.report.signal_metrics import answer_metrics
from reslens.tasks.report.tables.table_columns import known_signal
from reslens.tasks.report.wording import describe_slicing, slicing_caveats
from reslens.tasks.stats.estimates import Estimate
from reslens.workflows.stored.reports import claim_report, load_run, store_aggregate, with_slicing


@dataclass(frozen=True)
class EvaluationRequest:
    scores: Any = None  # a file or a table; a column replaces an earlier score of its name
    encoding: str | None = None
    remove: Sequence[str] = ()
    against: str | None = None
    by: Sequence[str] = ()


def evaluate_run(
    database: Database, given: str, request: EvaluationRequest
) -> dict[str, dict[str, Any]]:
    """By column of the new scores, or without any by each signal that the run has."""
    _check(request)
    with database.reading() as connection:
        (run_id,) = find_runs(connection, [given])
    database.prepare()
    claim_report(database, run_id)
    with run_lock(database, run_id):
        run, new_names = _with_changed_scores(load_run(database, run_id), request)
        if request.by:
            run = with_slicing(run, request.by)
        aggregated = aggregate(run)
        results = _results(run, aggregated, new_names, request)  # which may still refuse
        store_aggregate(database, run_id, aggregated)
    return results


def _check(request: EvaluationRequest) -> None:
    if request.scores is not None:
        return
    if request.encoding:
        raise InputError("--encoding goes with --scores")
    if not request.remove and request.against is None and not request.by:
        raise InputError("give --scores, or else --remove, --against or --by")


def _with_changed_scores(run: StoredRun, request: EvaluationRequest) -> tuple[StoredRun, list[str]]:
    """With the names of the new ones."""
    run_id = run.info.run_id
    if run.info.status != "complete":
        raise InputError(f"run {run_id} is {run.info.status}; run its command again first")
    ours = MEANINGS.keys() - run.summary.evaluated.keys()
    user_signals = [name for name in run.scores["signal"].unique().to_pylist() if name not in ours]
    for name in request.remove:
        if name not in user_signals:
            raise InputError(
                f"--remove: {listing([name])} was not added to run {run_id}; "
                f"the scores that were are {listing(sorted(user_signals))}"
            )
    run = without_user_scores(run, request.remove)
    only_removes = request.scores is None and request.against is None and not request.by
    if not only_removes and not run.rows.predictions["correct"].drop_null():
        raise InputError(f"run {run_id} has no labels to judge scores by")
    if request.scores is None:
        return run, []
    new_scores = read_own_scores(request.scores, run, MEANINGS, request.encoding)
    return with_user_scores(run, new_scores), new_scores["signal"].unique().to_pylist()


def _results(
    run: StoredRun, aggregated: Aggregated, names: Sequence[str], request: EvaluationRequest
) -> dict[str, dict[str, Any]]:
    paired = Paired(LabelledScores.of(run.rows.predictions, aggregated.scores, aggregated.metrics))
    signals = paired.answers.scores
    against = request.against
    if against is not None:
        against = known_signal(against, signals, "--against")
    metrics = answer_metrics(aggregated.metrics, run.info.n_layers)
    results = {}
    for name in names or signals:
        evaluation = aggregated.summary.evaluated.get(name)
        result = asdict(evaluation) if evaluation else metrics[name].areas()
        if against is not None:
            result["against"] = against
            result |= _keys("difference", paired.difference(name, against))
        if request.by:
            result["by"] = _slices_of(name, aggregated.slicings[-1], against)
        results[name] = result
    return results


def _slices_of(signal: str, slicing: Slicing, against: str | None) -> dict[str, Any]:
    def numbers(paired: Paired) -> dict[str, Any]:
        figures = _keys("auc", paired.estimate(signal)) | paired.counts(signal)._asdict()
        if against is not None:
            figures |= _keys("difference", paired.difference(signal, against))
        return figures

    return {
        "column": slicing.column,
        "alone": _keys("auc", slicing.alone),
        "within": numbers(slicing.within),
        "values": {value: numbers(paired) for value, paired in slicing.by_value.items()},
        "explained": slicing.is_explained(signal),
        "verdict": " ".join([describe_slicing(slicing, [signal]), *slicing_caveats(slicing)]),
    }


def _keys(name: str, estimate: Estimate | None) -> dict[str, Any]:
    value, low, high = estimate or (None, None, None)
    return {name: value, f"{name}_low": low, f"{name}_high": high}
