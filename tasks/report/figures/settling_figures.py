"""At which layer correct and wrong answers settle: in one run, and in several side by side."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from reslens.storage.run_summary import Settling
from reslens.tasks.analysis.results import Analysis
from reslens.tasks.report.compared_runs import Compared, run_labels
from reslens.tasks.report.figures import fonts
from reslens.tasks.report.figures.canvas import label, panels, place
from reslens.tasks.report.palette import CORRECT, INK, MUTED, WRONG
from reslens.tasks.stats.arrays import Ints

FEW_ANSWERS = 10  # an accuracy of fewer is drawn hollow
_MAX_TICKS = 8
_ROW = 0.24  # inches


def settling_depths(analysis: Analysis, settling: Settling) -> Figure:
    """An answer of several tokens is counted at the layer nearest to their mean."""
    examples = analysis.examples
    depth = examples.scores["settling_depth"][examples.labelled]
    wrong = examples.wrong[examples.labelled]
    layers = np.array([*settling.layers, analysis.n_layers + 1])  # the last stands for never
    nearest = np.searchsorted((layers[1:] + layers[:-1]) / 2, depth)
    n_correct = np.bincount(nearest[~wrong], minlength=len(layers))
    n_wrong = np.bincount(nearest[wrong], minlength=len(layers))
    shown = slice(nearest.min(), max(nearest.max() + 1, len(settling.layers)))

    figure, (by_class, accuracy) = panels(2, 3.6, 2.8)
    _draw_classes(by_class, layers[shown], n_correct[shown], n_wrong[shown], settling)
    _draw_accuracy(accuracy, layers[shown], n_correct[shown], n_wrong[shown])
    for axes in (by_class, accuracy):
        _depth_axis(axes, layers[shown], analysis.n_layers)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def _draw_classes(
    axes: Axes, layers: Ints, n_correct: Ints, n_wrong: Ints, settling: Settling
) -> None:
    label(axes, "Where answers settle", "Settling depth (layer)", "Share of the class")
    width = 0.4 * min(np.diff(layers), default=1)
    for name, counts, mean, side, colour, hatch in (
        ("Correct", n_correct, settling.correct, -0.5, CORRECT, ""),
        ("Wrong", n_wrong, settling.wrong, 0.5, WRONG, "////"),
    ):
        axes.bar(
            layers + side * width,
            counts / counts.sum(),
            width,
            color=colour,
            hatch=hatch,
            edgecolor="white",
            linewidth=0,
            label=f"{name} ({counts.sum():,}), mean {mean:.2f}",
        )
    axes.set_ylim(top=axes.get_ylim()[1] * 1.25)
    axes.legend(loc="upper left", fontsize=7)


def _draw_accuracy(axes: Axes, layers: Ints, n_correct: Ints, n_wrong: Ints) -> None:
    label(axes, "Accuracy by settling depth", "Settling depth (layer)", "Share correct")
    counts = n_correct + n_wrong
    shares, enough = n_correct / np.maximum(counts, 1), counts >= FEW_ANSWERS
    overall = n_correct.sum() / counts.sum()
    axes.axhline(overall, color=MUTED, lw=0.8, ls="--", label=f"All answers, {overall:.0%}")
    axes.plot(layers[enough], shares[enough], "o-", color=INK, ms=4, clip_on=False)
    if (few := (counts > 0) & ~enough).any():
        name = f"Under {FEW_ANSWERS} answers"
        axes.plot(
            layers[few], shares[few], "o", color=MUTED, mfc="white", ms=4, clip_on=False, label=name
        )
    axes.set_ylim(0, 1)
    axes.legend(loc="best", fontsize=7)


def _depth_axis(axes: Axes, layers: Ints, n_layers: int) -> None:
    gap = min(np.diff(layers), default=1)
    axes.set_xlim(layers[0] - 0.6 * gap, layers[-1] + 0.6 * gap)
    ticks = layers[:: -math.ceil(len(layers) / _MAX_TICKS)]
    axes.set_xticks(ticks, [str(layer) if layer <= n_layers else "never" for layer in ticks])


def settling_by_run(runs: Sequence[Compared]) -> Figure:
    """A row for each run. Depths are shares of its layers, so that any two models compare."""
    names = [fonts.fit(name, 8, 2.4) for name in run_labels(runs)]
    left = max(fonts.width(name, 8) for name in names) + 0.3
    height = max(0.8, _ROW * len(runs))
    figure = Figure((left + 6.2, height + 0.76))
    depths, delays = (place(figure, left + start, 0.46, 2.8, height) for start in (0, 3.2))
    label(depths, "Where answers settle", "Mean relative depth (layer / layers)", "")
    label(delays, "Wrong less correct", "Relative depth, with 95% interval", "")
    for row, (name, run) in enumerate(zip(names, runs, strict=True)):
        depths.text(
            -0.04, row, name, ha="right", va="center", transform=depths.get_yaxis_transform()
        )
        if settling := run.summary.settling:
            _draw_run(depths, delays, row, settling, run.info.n_layers)
    delays.axvline(0, color=MUTED, lw=0.5)
    depths.legend(
        depths.lines[:2],
        ["Correct", "Wrong"],
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=2,
        fontsize=7,
        handletextpad=0,
        columnspacing=0.4,
    )
    for axes in (depths, delays):
        axes.set_yticks(range(len(runs)), [])
        axes.set_ylim(len(runs) - 0.5, -0.5)
        axes.margins(x=0.15)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return figure


def _draw_run(depths: Axes, delays: Axes, row: int, settling: Settling, n_layers: int) -> None:
    correct, wrong = settling.correct / n_layers, settling.wrong / n_layers
    depths.hlines(row, correct, wrong, color=MUTED, lw=0.9)
    depths.plot([correct], [row], "o", color=CORRECT, ms=5)
    depths.plot([wrong], [row], "X", color=WRONG, ms=6)
    delays.plot([wrong - correct], [row], "o", color=INK, ms=4)
    if settling.low is not None and settling.high is not None:
        delays.hlines(row, settling.low / n_layers, settling.high / n_layers, color=INK, lw=0.9)
