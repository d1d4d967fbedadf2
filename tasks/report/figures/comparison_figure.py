"""Several runs in one figure: accuracy and AUC, by model size or by run, and AUC by depth."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal, TypedDict

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from reslens.tasks.report.compared_runs import (
    Compared,
    Headline,
    count_models,
    have_one_size,
    run_labels,
)
from reslens.tasks.report.figures import fonts
from reslens.tasks.report.figures.canvas import QUARTERS, label, log_axis, note, panels, place
from reslens.tasks.report.figures.checkpoint_figure import by_step
from reslens.tasks.report.palette import MUTED, SERIES
from reslens.tasks.report.signal_metrics import auc_by_layer

DashPattern = Literal["-", "--", ":", "-."]
MarkerFill = Literal["full", "none", "left", "bottom", "right"]
_FILLS: tuple[MarkerFill, ...] = ("full", "none", "left", "bottom", "right")
_MARKERS = "osD^vPXp*<>"
_DASHES: tuple[DashPattern, ...] = ("-", "--", ":", "-.")
_LEGEND_WIDTH = 8.8  # inches


class RunStyle(TypedDict):
    """Keywords of a matplotlib line."""

    color: str
    marker: str
    fillstyle: MarkerFill
    linestyle: DashPattern


def comparison(runs: Sequence[Compared]) -> Figure:
    """Runs of one size, as of one model on several data sets, get a row each."""
    if any(run.checkpoint for run in runs):
        return by_step(runs)
    styles = _styles(runs)
    if have_one_size(runs):
        figure, last_panel = _in_rows(runs, styles)
    else:
        figure, last_panel = _against_size(runs, styles)
    _draw_by_depth(last_panel, runs, styles)
    return figure


def _styles(runs: Sequence[Compared]) -> list[RunStyle]:
    """A colour and a marker for each model, a line style and a fill for each data set.

    Runs that share both differ in their settings, and count as another model. So does each run of
    a single model.
    """
    one_model = count_models(runs) == 1
    dataset_numbers: dict[object, int] = {}
    model_numbers: dict[object, int] = {}
    earlier_runs: Counter[object] = Counter()  # by model and data set
    styles = []
    for index, run in enumerate(runs):
        pair = (run.model_identity, run.data_identity)
        variant = (run.model_identity, earlier_runs[pair])
        earlier_runs[pair] += 1
        model = index if one_model else model_numbers.setdefault(variant, len(model_numbers))
        dataset = dataset_numbers.setdefault(run.data_identity, len(dataset_numbers))
        style = RunStyle(
            color=SERIES[model % len(SERIES)],
            marker=_MARKERS[model % len(_MARKERS)],
            fillstyle=_FILLS[dataset % len(_FILLS)],
            linestyle=_DASHES[dataset % len(_DASHES)],
        )
        styles.append(style)
    return styles


def _draw_by_depth(axes: Axes, runs: Sequence[Compared], styles: Sequence[RunStyle]) -> None:
    label(axes, "AUC by depth", "Relative depth (layer / layers)", "AUC of the cross-entropy")
    for run, style in zip(runs, styles, strict=True):
        curve = auc_by_layer(run.metrics, "cross_entropy")
        if len(curve.layers):
            stride = max(1, len(curve.layers) // 6)
            depths = curve.layers / max(run.info.n_layers, 1)
            axes.plot(depths, curve.auc, ms=3, lw=1.1, markevery=stride, clip_on=False, **style)
    if axes.lines:
        axes.axhline(0.5, color=MUTED, lw=0.5)
        axes.set(xlim=(0, 1), ylim=(0, 1), xticks=QUARTERS)
    else:
        note(axes, "No run has an AUC")


def _against_size(runs: Sequence[Compared], styles: Sequence[RunStyle]) -> tuple[Figure, Axes]:
    """The figure, and its last panel, which is still empty."""
    names = run_labels(runs)
    widest = max(fonts.width(name[:80], 7.5) for name in names)
    columns = max(2, min(5, int(_LEGEND_WIDTH / (widest + 0.7))))
    legend_height = 0.16 * math.ceil(len(runs) / columns) + 0.1
    figure, (accuracy, auc, last_panel) = panels(3, 3.0, 2.8, legend_height)

    label(accuracy, "Accuracy by model size", "Parameters", "Accuracy")
    _draw_by_size(accuracy, runs, styles, "accuracy", if_none="No run has an accuracy")
    accuracy.set_ylim(bottom=0)
    accuracy.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    label(auc, "Final-layer AUC by model size", "Parameters", "AUC, with 95% interval")
    _draw_by_size(auc, runs, styles, "auc", if_none="No run has an AUC")

    keys = [Line2D([], [], markersize=4, linewidth=1.1, **style) for style in styles]
    names = [fonts.fit(name, 7.5, _LEGEND_WIDTH / columns - 0.65) for name in names]
    figure.legend(keys, names, loc="lower center", ncols=columns, handlelength=3)
    return figure, last_panel


def _draw_by_size(
    axes: Axes,
    runs: Sequence[Compared],
    styles: Sequence[RunStyle],
    measure: Headline,
    if_none: str,
) -> None:
    points_by_dataset: dict[object, dict[int, tuple[int, float]]] = {}  # and by the run's index
    for index, (run, style) in enumerate(zip(runs, styles, strict=True)):
        if (estimate := run.estimate(measure)) is None:
            continue
        value, low, high = estimate
        size = max(run.info.parameters, 1)
        points_by_dataset.setdefault(run.data_identity, {})[index] = (size, value)
        axes.plot([size], [value], ms=5, zorder=3, clip_on=False, **style)
        if low is not None and high is not None:
            axes.vlines(size, low, high, color=style["color"], lw=0.9)
    if not points_by_dataset:
        note(axes, if_none)
        return
    all_sizes = []
    for points in points_by_dataset.values():
        rising = sorted(points.values())
        sizes = [size for size, _ in rising]
        values = [value for _, value in rising]
        if len(set(sizes)) == len(sizes):  # or a line would pass between runs of one size
            axes.plot(sizes, values, color=MUTED, ls=styles[min(points)]["linestyle"], lw=0.6)
        all_sizes += sizes
    log_axis(axes, min(all_sizes) / 1.4, max(all_sizes) * 1.4)
    axes.set_ylim(top=min(1.0, axes.get_ylim()[1] + 0.03))


def _in_rows(runs: Sequence[Compared], styles: Sequence[RunStyle]) -> tuple[Figure, Axes]:
    """The figure, and its last panel, which is still empty."""
    names = [fonts.fit(name, 8, 2.0) for name in run_labels(runs)]
    left = max(fonts.width(name, 8) for name in names) + 0.3
    width = (6.2 - left) / 3
    height = max(2.04, 0.2 * len(runs))
    figure = Figure((9.0, height + 0.76))
    accuracy, auc, gain = (
        place(figure, left + index * width, 0.46, width - 0.32, height) for index in range(3)
    )

    label(accuracy, "Accuracy", "Share correct", "")
    _draw_by_row(accuracy, runs, styles, "accuracy")
    accuracy.set(xlim=(0, 1), xticks=[0, 0.5, 1], xticklabels=["0%", "50%", "100%"])
    beside_rows = accuracy.get_yaxis_transform()
    for row, name in enumerate(names):
        accuracy.text(-0.08, row, name, ha="right", va="center", transform=beside_rows)

    label(auc, "Final-layer AUC", "With 95% interval", "")
    _draw_by_row(auc, runs, styles, "auc")
    auc.axvline(0.5, color=MUTED, lw=0.5)

    label(gain, "Gain from layers", "In AUC, over control", "")
    _draw_by_row(gain, runs, styles, "gain")
    gain.axvline(0, color=MUTED, lw=0.5)
    return figure, place(figure, 6.58, 0.46, 2.26, height)


def _draw_by_row(
    axes: Axes, runs: Sequence[Compared], styles: Sequence[RunStyle], measure: Headline
) -> None:
    for row, (run, style) in enumerate(zip(runs, styles, strict=True)):
        value, low, high = run.estimate(measure) or (None, None, None)
        if value is not None:
            axes.plot([value], [row], ms=5, zorder=3, clip_on=False, **style)
        if low is not None and high is not None:
            axes.hlines(row, low, high, color=style["color"], lw=0.9)
    axes.set_yticks(range(len(runs)), [])
    axes.set_ylim(len(runs) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 2.5, 5, 10]))
