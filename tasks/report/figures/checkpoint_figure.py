"""Checkpoints against their training step: accuracy, AUC and gain, and AUC by layer and step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from reslens.tasks.report.compared_runs import Compared, Course, Headline, courses_of, run_labels
from reslens.tasks.report.figures import fonts
from reslens.tasks.report.figures.canvas import QUARTERS, label, note, place
from reslens.tasks.report.palette import MUTED, SERIES
from reslens.tasks.report.signal_metrics import auc_by_layer
from reslens.tasks.report.wording import size_label

MAX_MAPS = 6
_COLUMNS = 3
_WIDTH, _ROW, _LEGEND_LINE = 9.0, 3.0, 0.16  # inches
_COLOUR_BAR = 0.7  # inches
_MARKERS = "osD^vPXp*<>"
_STEP_LABELS = 0.48  # inches, for upright ones
_MAX_STEP_LABELS = 18  # in a panel of a third of the width
_NO_AUC = "#9aa1a9"
# White at chance, and in hues that colour-blind readers tell apart.
_AUC_COLOURS = colormaps["RdBu"].with_extremes(bad=_NO_AUC)


@dataclass(frozen=True)
class _Line:
    """A course, or a model that names no step and is drawn level."""

    name: str
    runs: Sequence[Compared]
    steps: Sequence[int] | None
    colour: str
    marker: str


def mapped_courses(runs: Sequence[Compared]) -> list[Course]:
    """Those that have an AUC at more layers than the last."""
    return [
        course
        for course in courses_of(runs)
        if any(len(auc_by_layer(run.metrics, "cross_entropy").layers) > 1 for run in course.runs)
    ]


def by_step(runs: Sequence[Compared]) -> Figure:
    lines, mapped = _lines(runs), mapped_courses(runs)[:MAX_MAPS]
    legend_height = _LEGEND_LINE * math.ceil(len(lines) / _COLUMNS) + 0.1 if len(lines) > 1 else 0
    maps_height = _ROW * math.ceil(len(mapped) / _COLUMNS)
    figure = Figure((_WIDTH, _ROW + legend_height + maps_height))
    bottom = maps_height + legend_height + 0.66
    accuracy, auc, gain = (
        place(figure, 3 * column + 0.62, bottom, 2.2, _ROW - 0.96) for column in range(_COLUMNS)
    )

    label(accuracy, "Accuracy", "Training step", "Share correct")
    if _draw_by_step(accuracy, lines, "accuracy", if_none="No run has an accuracy"):
        accuracy.set_ylim(0, min(1, accuracy.get_ylim()[1] * 1.05))
        accuracy.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    label(auc, "Final-layer AUC", "Training step", "AUC, with 95% interval")
    if _draw_by_step(auc, lines, "auc", if_none="No run has an AUC"):
        auc.axhline(0.5, color=MUTED, lw=0.5)
    label(gain, "Gain from the layers", "Training step", "AUC over the control's")
    if _draw_by_step(gain, lines, "gain", if_none="No run has a verdict"):
        gain.axhline(0, color=MUTED, lw=0.5)

    if len(lines) > 1:
        _draw_legend(figure, lines, maps_height)
    _draw_maps(figure, mapped, maps_height)
    return figure


def _lines(runs: Sequence[Compared]) -> list[_Line]:
    entries: list[tuple[str, Sequence[Compared], Sequence[int] | None]] = [
        (course.name or "Checkpoints", course.runs, course.steps) for course in courses_of(runs)
    ]
    for name, run in zip(run_labels(runs), runs, strict=True):
        if run.checkpoint is None:
            entries.append((f"{name} (no step)", [run], None))
    return [
        _Line(*entry, SERIES[index % len(SERIES)], _MARKERS[index % len(_MARKERS)])
        for index, entry in enumerate(entries)
    ]


def _draw_by_step(axes: Axes, lines: Sequence[_Line], measure: Headline, if_none: str) -> bool:
    """Whether any run has the measure. A line breaks at one that lacks it."""
    all_steps: list[int] = []
    for line in lines:
        estimates = [run.estimate(measure) or (None, None, None) for run in line.runs]
        values, low, high = np.array(estimates, np.float64).T
        all_steps += line.steps or ()
        if np.isnan(values).all():
            continue
        if line.steps is None:
            axes.axhline(values[0], color=line.colour, ls="--", lw=1.1)
        else:
            axes.plot(line.steps, values, color=line.colour, marker=line.marker, ms=4, lw=1.1)
            axes.vlines(line.steps, low, high, color=line.colour, lw=0.9)
    if not axes.lines:
        note(axes, if_none)
        return False
    _step_axis(axes, all_steps)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return True


def _step_axis(axes: Axes, steps: Sequence[int]) -> None:
    """Evenly spaced, so that each has room for its label, whenever checkpoints were saved."""
    distinct = sorted(set(steps))
    ends = [distinct[0] - 1, *distinct, distinct[-1] + 1]
    places = [-0.4, *range(len(distinct)), len(distinct) - 0.6]
    to_place, to_step = (
        partial(np.interp, xp=ends, fp=places),
        partial(np.interp, xp=places, fp=ends),
    )
    axes.set_xscale("function", functions=(to_place, to_step))
    axes.set_xlim(ends[0], ends[-1])
    _label_steps(axes, distinct, distinct, _MAX_STEP_LABELS)


def _label_steps(axes: Axes, places: Sequence[int], steps: Sequence[int], room: int) -> None:
    """Of more steps than there is `room` for, the last and every few before it."""
    stride = math.ceil(len(steps) / room)
    labelled = slice((len(steps) - 1) % stride, None, stride)
    labels = [_step_label(step) for step in steps[labelled]]
    is_crowded = len(labels) * (max(map(len, labels)) + 1) > 1.8 * room
    axes.set_xticks(places[labelled], labels, rotation=90 if is_crowded else 0, fontsize=7)
    axes.set_xticks(places, minor=True)
    if is_crowded:
        axes.xaxis.set_label_coords(0.5, -_STEP_LABELS / (axes.bbox.height / axes.figure.dpi))


def _step_label(step: int) -> str:
    """Never rounded, since two checkpoints may lie close together."""
    return size_label(step) if float(f"{step:.3g}") == step else f"{step:,}"


def _draw_legend(figure: Figure, lines: Sequence[_Line], bottom: float) -> None:
    keys = [
        Line2D([], [], color=line.colour, lw=1.1, marker=line.marker, ms=4)
        if line.steps
        else Line2D([], [], color=line.colour, lw=1.1, ls="--")
        for line in lines
    ]
    names = [fonts.fit(line.name, 7.5, _WIDTH / _COLUMNS - 0.7) for line in lines]
    anchor = (0.5, bottom / figure.get_figheight())
    figure.legend(
        keys, names, loc="lower center", bbox_to_anchor=anchor, ncols=_COLUMNS, handlelength=3
    )


def _draw_maps(figure: Figure, courses: Sequence[Course], top: float) -> None:
    if not courses:
        return
    n_columns = min(len(courses), _COLUMNS)
    width = (_WIDTH - _COLOUR_BAR) / n_columns
    for index, course in enumerate(courses):
        row, column = divmod(index, n_columns)
        bottom = top - _ROW * (row + 1) + 0.66
        axes = place(figure, column * width + 0.62, bottom, width - 0.74, _ROW - 1)
        title = f"AUC by layer: {course.name}" if course.name else "AUC by layer and step"
        label(axes, fonts.fit(title, 9, width - 0.7), "Training step", "Layer")
        _draw_map(axes, course, _MAX_STEP_LABELS * _COLUMNS // n_columns - 1)
    bar = place(figure, _WIDTH - _COLOUR_BAR + 0.02, top - _ROW + 0.66, 0.1, _ROW - 1)
    scale = ScalarMappable(Normalize(0, 1), _AUC_COLOURS)
    figure.colorbar(scale, bar, ticks=QUARTERS, label="AUC of the cross-entropy")


def _draw_map(axes: Axes, course: Course, max_labels: int) -> None:
    """A column for each checkpoint, however far apart they are."""
    n_layers = max(run.info.n_layers for run in course.runs)
    aucs = np.full((n_layers + 1, len(course.runs)), np.nan)  # (layer, checkpoint)
    for column, run in enumerate(course.runs):
        curve = auc_by_layer(run.metrics, "cross_entropy")
        aucs[curve.layers, column] = curve.auc
    axes.imshow(
        aucs, _AUC_COLOURS, vmin=0, vmax=1, origin="lower", aspect="auto", interpolation="none"
    )
    axes.grid(False)
    _label_steps(axes, range(len(course.steps)), course.steps, max_labels)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 4, 5, 10]))
