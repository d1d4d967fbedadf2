"""Several runs side by side."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from reslens.storage.records import RunInfo
from reslens.tasks.analysis.feature_gain import MIN_EXAMPLES
from reslens.tasks.grading.graders import describe_grading
from reslens.tasks.methods.all_methods import method_of
from reslens.tasks.report.compared_runs import (
    Compared,
    Course,
    count_models,
    courses_of,
    have_one_size,
    own_settings,
    run_labels,
)
from reslens.tasks.report.figures.checkpoint_figure import MAX_MAPS, mapped_courses
from reslens.tasks.report.pages.document import page
from reslens.tasks.report.pages.explanations import describe_task
from reslens.tasks.report.wording import described, interval, percent
from reslens.tasks.stats.differences import Change


class LabelledRun(NamedTuple):
    label: str
    run: Compared


def comparison_page(runs: Sequence[Compared], figures: Mapping[str, bytes]) -> bytes:
    entries = [LabelledRun(label, run) for label, run in zip(run_labels(runs), runs, strict=True)]
    courses = courses_of(runs)
    if courses:
        in_order = [run for course in courses for run in course.runs]
        places = {run.info.run_id: place for place, run in enumerate(in_order)}
        entries.sort(key=lambda entry: places.get(entry.run.info.run_id, len(places)))
    verdicts = [run.summary.layers for run in runs if run.summary.layers]
    directions = [run.summary.settling.direction for run in runs if run.summary.settling]
    with_auc = [entry for entry in entries if entry.run.summary.auc is not None]
    return page(
        "comparison.html",
        figures,
        entries=entries,
        trends=[sentence for sentence in map(_describe_trend, courses) if sentence],
        by_auc=sorted(with_auc, key=lambda entry: entry.run.summary.auc or 0),
        n_gains=sum(verdict.outcome == "gain" for verdict in verdicts),
        n_verdicts=sum(verdict.gain is not None for verdict in verdicts),
        settled=[entry for entry in entries if entry.run.summary.settling],
        n_later=directions.count("later"),
        n_earlier=directions.count("earlier"),
        n_models=count_models(runs),
        n_datasets=len({run.data_identity for run in runs}),
        own_settings={run.info.run_id: own_settings(run, runs) for run in runs},
        one_size=have_one_size(runs),
        n_checkpoints=count_models([run for run in runs if run.checkpoint]),
        any_without_step=not all(run.checkpoint for run in runs),
        n_mapped=len(mapped_courses(runs)),
        max_maps=MAX_MAPS,
        min_examples=MIN_EXAMPLES,
        any_probe=any(run.summary.probe for run in runs),
        any_user_signal=any(run.summary.evaluated for run in runs),
        slicings=[(label, described(run.slicing)) for label, run in entries if run.slicing],
        command=_command(runs),
        tasks=_labels_by_sentence(entries, describe_task),
        methods=_labels_by_sentence(entries, _describe_method),
    )


def _describe_trend(course: Course) -> str | None:
    trend = course.trend()
    if trend is None:
        return None
    opening = {
        1: "The checkpoints still improve",
        0: "The last checkpoint is not clearly better or worse than the one before",
        -1: "The last checkpoint is worse than the one before",
    }[trend.latest.direction]
    which = f" ({course.name})" if course.name else ""
    first, previous, last = course.steps[0], course.steps[-2], course.steps[-1]
    sentence = (
        f"{opening}{which}: accuracy goes from {percent(trend.latest.first)} at step {previous:,} "
        f"to {percent(trend.latest.second)} at step {last:,}, {_in_points(trend.latest)}."
    )
    if trend.overall:
        moved = {1: "has risen", 0: "has not clearly changed", -1: "has fallen"}
        sentence += (
            f" Since step {first:,}, where it was {percent(trend.overall.first)}, it "
            f"{moved[trend.overall.direction]}."
        )
    return sentence


def _in_points(change: Change) -> str:
    points = f"{100 * change.difference:+z.1f} points"
    if change.low is None or change.high is None:
        return points
    return f"{points} (95% interval {interval(100 * change.low, 100 * change.high, '+', 1)})"


def _command(runs: Sequence[Compared]) -> str:
    words = ["reslens", "report", *(run.info.run_id for run in runs)]
    if slicing := runs[0].slicing:
        words += ["--by", slicing.column]
    return shlex.join(words)


def _describe_method(info: RunInfo) -> str:
    return f"{method_of(info).describe(info)} {describe_grading(info)}"


def _labels_by_sentence(
    entries: Sequence[LabelledRun], describe: Callable[[RunInfo], str]
) -> dict[str, list[str]]:
    labels: dict[str, list[str]] = {}
    for label, run in entries:
        labels.setdefault(describe(run.info), []).append(label)
    return labels
