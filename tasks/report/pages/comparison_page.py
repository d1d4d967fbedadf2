"""Several runs side by side."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from reslens.storage.records import RunInfo
from reslens.tasks.grading.graders import describe_grading
from reslens.tasks.methods.all_methods import method_of
from reslens.tasks.report.compared_runs import (
    Compared,
    count_models,
    courses_of,
    differing_settings,
    have_one_size,
    run_labels,
)
from reslens.tasks.report.figures.checkpoint_figure import MAX_MAPS, mapped_courses
from reslens.tasks.report.pages.document import page
from reslens.tasks.report.pages.explanations import describe_task
from reslens.tasks.report.wording import described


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
        by_auc=sorted(with_auc, key=lambda entry: entry.run.summary.auc or 0),
        n_gains=sum(verdict.outcome == "gain" for verdict in verdicts),
        n_verdicts=sum(verdict.gain is not None for verdict in verdicts),
        settled=[entry for entry in entries if entry.run.summary.settling],
        n_later=directions.count("later"),
        n_earlier=directions.count("earlier"),
        n_models=count_models(runs),
        n_datasets=len({run.data_identity for run in runs}),
        differing_settings=differing_settings(runs),
        one_size=have_one_size(runs),
        n_checkpoints=count_models([run for run in runs if run.checkpoint]),
        any_without_step=not all(run.checkpoint for run in runs),
        n_mapped=len(mapped_courses(runs)),
        max_maps=MAX_MAPS,
        any_probe=any(run.summary.probe for run in runs),
        any_user_signal=any(run.summary.evaluated for run in runs),
        slicings=[(label, described(run.slicing)) for label, run in entries if run.slicing],
        tasks=_labels_by_sentence(entries, describe_task),
        methods=_labels_by_sentence(entries, _describe_method),
    )


def _describe_method(info: RunInfo) -> str:
    return f"{method_of(info).describe(info)} {describe_grading(info)}"


def _labels_by_sentence(
    entries: Sequence[LabelledRun], describe: Callable[[RunInfo], str]
) -> dict[str, list[str]]:
    labels: dict[str, list[str]] = {}
    for label, run in entries:
        labels.setdefault(describe(run.info), []).append(label)
    return labels
