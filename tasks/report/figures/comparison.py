"""Several runs in one figure: accuracy and AUC, by model size or by run, and AUC by depth."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from reslens.tasks.report.compared import Compared, run_labels
from reslens.tasks.report.figures import fonts
from reslens.tasks.report.figures.canvas import label, log_axis, note, panels, place
from reslens.tasks.report.figures.palette import MUTED, SERIES
from reslens.tasks.report.figures.run_figures import layer_aucs

Style = dict[str, Any]
_MARKERS = "osD^vPXp*<>"
_DASHES = ("-", "--", ":", "-.")


def comparison(runs: Sequence[Compared]) -> Figure:
    """Runs of one size, as of one model on several data sets, get a row each."""
    styles = _styles(runs)
    one_size = len({run.info.parameters for run in runs}) == 1
    figure, depth = (_in_rows if one_size else _against_size)(runs, styles)
    label(depth, "AUC by depth", "Relative depth (layer / layers)", "AUC of the cross-entropy")
    for run, style in zip(runs, styles, strict=True):
        layers, values, _, _ = layer_aucs(run.metrics, "cross_entropy").T
        if len(layers):
            every = max(1, len(layers) // 6)
            depths = layers / max(run.info.n_layers, 1)
            depth.plot(depths, values, ms=3, lw=1.1, markevery=every, clip_on=False, **style)
    if depth.lines:
        depth.axhline(0.5, color=MUTED, lw=0.5)
        depth.set(xlim=(0, 1), ylim=(0, 1), xticks=[0, 0.25, 0.5, 0.75, 1])
    else:
        note(depth, "No run has an AUC")
    return figure


def _against_size(runs: Sequence[Compared], styles: Sequence[Style]) -> tuple[Figure, Axes]:
    labels = run_labels(runs)
    widest = max(fonts.width(text[:80], 7.5) for text in labels)
    columns = max(2, min(5, int(8.8 / (widest + 0.7))))
    below = 0.16 * math.ceil(len(runs) / columns) + 0.1
    figure, (accuracy, auc, depth) = panels(3, 3.0, 2.8, below)
    label(accuracy, "Accuracy by model size", "Parameters", "Accuracy")
    label(auc, "Final-layer AUC by model size", "Parameters", "AUC, with 95% interval")
    _by_size(accuracy, runs, styles, "accuracy")
    accuracy.set_ylim(bottom=0)
    accuracy.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    _by_size(auc, runs, styles, "auc")
    keys = [Line2D([], [], ms=4, lw=1.1, **style) for style in styles]
    texts = [fonts.fit(text, 7.5, 8.8 / columns - 0.65) for text in labels]
    figure.legend(keys, texts, loc="lower center", ncols=columns, handlelength=3)
    return figure, depth


def _in_rows(runs: Sequence[Compared], styles: Sequence[Style]) -> tuple[Figure, Axes]:
    labels = [fonts.fit(text, 8, 2.0) for text in run_labels(runs)]
    left = max(fonts.width(text, 8) for text in labels) + 0.3
    width, height = (6.2 - left) / 3, max(2.04, 0.2 * len(runs))
    figure = Figure((9.0, height + 0.76))
    measures = (
        ("accuracy", "Accuracy", "Share correct"),
        ("auc", "Final-layer AUC", "With 95% interval"),
        ("gain", "Gain from layers", "In AUC, over control"),
    )
    for index, (measure, title, across) in enumerate(measures):
        axes = place(figure, left + index * width, 0.46, width - 0.32, height)
        label(axes, title, across, "")
        for row, (run, style) in enumerate(zip(runs, styles, strict=True)):
            if (value := run.summary[measure]) is not None:
                axes.plot([value], [row], ms=5, zorder=3, clip_on=False, **style)
            if (low := run.summary.get(f"{measure}_low")) is not None:
                axes.hlines(row, low, run.summary[f"{measure}_high"], color=style["color"], lw=0.9)
        axes.set_yticks(range(len(runs)), [])
        for row, text in enumerate([] if index else labels):
            beside = axes.get_yaxis_transform()
            axes.text(-0.08, row, text, ha="right", va="center", transform=beside)
        axes.set_ylim(len(runs) - 0.5, -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 2.5, 5, 10]))
        if measure == "accuracy":
            axes.set(xlim=(0, 1), xticks=[0, 0.5, 1], xticklabels=["0%", "50%", "100%"])
        else:
            axes.axvline(0.5 if measure == "auc" else 0, color=MUTED, lw=0.5)
    return figure, place(figure, 6.58, 0.46, 2.26, height)


def _styles(runs: Sequence[Compared]) -> list[Style]:
    """A colour and a marker for each model, a line style for each data set.

    Runs that share both differ in their settings, and count as another model. So does each run of
    a single model.
    """
    datasets = list(dict.fromkeys(run.data for run in runs))
    pairs = [(run.weights, run.data) for run in runs]
    variants = [(pair[0], pairs[:index].count(pair)) for index, pair in enumerate(pairs)]
    models = list(dict.fromkeys(variants))
    one_model = len({run.weights for run in runs}) == 1
    styles = []
    for index, (run, variant) in enumerate(zip(runs, variants, strict=True)):
        model, dataset = index if one_model else models.index(variant), datasets.index(run.data)
        styles.append(
            {
                "color": SERIES[model % len(SERIES)],
                "marker": _MARKERS[model % len(_MARKERS)],
                "fillstyle": ("full", "none", "left", "bottom", "right")[dataset % 5],
                "ls": _DASHES[dataset % len(_DASHES)],
            }
        )
    return styles


def _by_size(axes: Axes, runs: Sequence[Compared], styles: Sequence[Style], measure: str) -> None:
    lines: dict[tuple[object, str], list[tuple[int, float]]] = {}
    for run, style in zip(runs, styles, strict=True):
        size, value = max(run.info.parameters, 1), run.summary.get(measure)
        if value is None:
            continue
        lines.setdefault((run.data, style["ls"]), []).append((size, value))
        axes.plot([size], [value], ms=5, zorder=3, clip_on=False, **style)
        if (low := run.summary.get(f"{measure}_low")) is not None:
            axes.vlines(size, low, run.summary[f"{measure}_high"], color=style["color"], lw=0.9)
    if not lines:
        note(axes, f"No run has an {'AUC' if measure == 'auc' else measure}")
        return
    for (_, dashes), points in lines.items():
        axes.plot(*zip(*sorted(points), strict=True), color=MUTED, ls=dashes, lw=0.6)
    sizes = [size for points in lines.values() for size, _ in points]
    log_axis(axes, min(sizes) / 1.4, max(sizes) * 1.4)
    axes.set_ylim(top=min(1.0, axes.get_ylim()[1] + 0.03))
