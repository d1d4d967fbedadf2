"""What a stored run holds of its last analysis. A driver can import this without scikit-learn."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import RunInfo, StoredRun
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Floats


def stored_scores(run: StoredRun, traces: Traces) -> dict[str, Floats]:
    """By signal, ours and the user's own, with NaN for a unit that lacks one."""
    table = run.scores if traces.sentences is None else run.sentence_results.scores
    return {
        name: traces.aligned(table.filter(pc.field("signal") == name), "value")
        for name in sorted(table["signal"].unique().to_pylist())
    }


def with_user_scores(run: StoredRun, scores: pa.Table, one_pass: bool = False) -> StoredRun:
    """The run with these `records.SCORES` in place of any of their names, to be judged anew.

    `one_pass` says that they come from the run's own rows, and so cost no more than its answers.
    """
    names = scores["signal"].unique()
    others = run.scores.filter(~pc.field("signal").isin(names))
    evaluated = dict(run.summary.get("evaluated") or {})
    for name in names.to_pylist():
        evaluated[name] = {"one_pass": one_pass}
    summary = run.summary | {"evaluated": evaluated}
    return replace(run, scores=pa.concat_tables([others, scores]), summary=summary)


def without_user_scores(run: StoredRun, names: Collection[str]) -> StoredRun:
    others = run.scores.filter(~pc.field("signal").isin(pa.array(names, pa.string())))
    evaluated = run.summary.get("evaluated") or {}
    kept = {name: entry for name, entry in evaluated.items() if name not in names}
    return replace(run, scores=others, summary=run.summary | {"evaluated": kept})


def one_pass_scores(summary: Mapping[str, Any]) -> frozenset[str]:
    evaluated = summary.get("evaluated") or {}
    return frozenset(name for name, entry in evaluated.items() if entry.get("one_pass"))


def detector_signals(summary: Mapping[str, Any]) -> list[str]:
    """In a run that has met several detectors, the signal of each. A single one is `detector`."""
    names = summary.get("detectors") or {}
    return [f"detector:{name}" for name in names] if len(names) > 1 else []


def analysis_version(summary: Mapping[str, Any]) -> int:
    return int(summary.get("analysis_version", 1))


def outdated(info: RunInfo, summary: Mapping[str, Any]) -> list[str]:
    """A warning for each stored result that today's analysis would give otherwise."""
    if "outcome" not in summary or analysis_version(summary) > 1:
        return []
    results = []
    if summary.get("trajectory_auc") is not None:
        results.append("a verdict from one draw of the folds, which another draw might change")
    if info.settings.get("samples") and info.settings.get("thinking"):
        results.append(
            "a semantic_entropy that says little, since it weighs each sample by its probability "
            "given its own thought"
        )
    elif info.settings.get("samples"):
        results.append("a semantic_entropy that may be negative")
    return [
        f"run {info.run_id} keeps from an earlier release {result}; "
        f"`reslens delete {info.run_id}` and the run's command give today's"
        for result in results
    ]
