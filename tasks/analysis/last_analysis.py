"""What a stored run holds of its last analysis. A driver can import this without scikit-learn."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import StoredRun
from reslens.storage.run_summary import Evaluation
from reslens.tasks.analysis.results import MEANINGS
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Floats


def count_labels(run: StoredRun) -> tuple[int, int, int]:
    """Correct, wrong and unlabelled answers, with the replies that have no token to be read."""
    labels = Counter(run.rows.predictions["correct"].to_pylist())
    return labels[True], labels[False], labels[None]


def holds_its_analysis(run: StoredRun) -> bool:
    """Whether its summary is today's, and of the answers that it has now."""
    summary = run.summary
    counts_then = summary.n_correct, summary.n_wrong, summary.unlabelled
    return summary.is_current and counts_then == count_labels(run)


def stored_scores(run: StoredRun, traces: Traces) -> dict[str, Floats]:
    """By signal, ours and the user's own, with NaN for a unit that lacks one."""
    table = run.scores if traces.sentences is None else run.sentence_results.scores
    return {
        name: traces.aligned(table.filter(pc.field("signal") == name), "value")
        for name in sorted(table["signal"].unique().to_pylist())
    }


def answer_detections(run: StoredRun) -> pa.Table:
    """The rows that are about whole answers, and not about tokens."""
    return run.detections.filter(run.detections["position"].is_null())


def detector_scores(run: StoredRun, traces: Traces) -> dict[str, Floats]:
    """Of answers or of sentences. `detector` is the last one's."""
    stored = stored_scores(run, traces)
    if traces.sentences is None and len(detections := answer_detections(run)):
        stored["detector"] = traces.aligned(detections, "error_probability")
    names = ["detector", *run.summary.detector_signals]
    return {name: stored[name] for name in names if name in stored}


def user_scores(run: StoredRun, traces: Traces) -> dict[str, Floats]:
    """A score that was added to a run stays the user's, even where reslens has one of its name."""
    ours = {*MEANINGS, *run.summary.detector_signals} - run.summary.evaluated.keys()
    return {name: score for name, score in stored_scores(run, traces).items() if name not in ours}


def with_user_scores(run: StoredRun, scores: pa.Table, one_pass: bool = False) -> StoredRun:
    """The run with these `records.SCORES` in place of any of their names, to be judged anew.

    `one_pass` says that they come from the run's own rows, and so cost no more than its answers.
    """
    names = scores["signal"].unique()
    others = run.scores.filter(~pc.field("signal").isin(names))
    unjudged = dict.fromkeys(names.to_pylist(), Evaluation(one_pass=one_pass))
    summary = replace(run.summary, evaluated=run.summary.evaluated | unjudged)
    return replace(run, scores=pa.concat_tables([others, scores]), summary=summary)


def without_user_scores(run: StoredRun, names: Collection[str]) -> StoredRun:
    others = run.scores.filter(~pc.field("signal").isin(pa.array(names, pa.string())))
    kept = {name: one for name, one in run.summary.evaluated.items() if name not in names}
    return replace(run, scores=others, summary=replace(run.summary, evaluated=kept))
