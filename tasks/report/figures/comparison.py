"""Several runs in one figure: accuracy and AUC against model size, and AUC against depth."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from reslens.tasks.report.compared import Compared, run_labels
from reslens.tasks.report.figures import fonts
from reslens.tasks.report.figures.canvas import label, note, panels
from reslens.tasks.report.figures.palette import MUTED, SERIES
from reslens.tasks.report.figures.run_figures import layer_aucs
from reslens.tasks.report.wording import size_label

_MARKERS = "osD^vPXp*<>"
_DASHES = ("-", "--", ":", "-.")


def comparison(runs: Sequence[Compared]) -> Figure:
    labels = run_labels(runs)
    widest = max((fonts.width(text[:80], 7.5) for text in labels), default=0)
    columns = max(2, min(5, int(8.8 / (widest + 0.7))))
    figure, (accuracy, auc, depth) = panels(
        3, 3.0, 2.8, 0.16 * math.ceil(len(runs) / columns) + 0.1
    )
    label(accuracy, "Accuracy by model size", "Parameters", "Accuracy")
    label(auc, "Final-layer AUC by model size", "Parameters", "AUC, with 95% interval")
    label(depth, "AUC by depth", "Relative depth (layer / layers)", "AUC of the cross-entropy")
    styles = _styles(runs)
    _by_size(accuracy, runs, styles, "accuracy")
    accuracy.set_ylim(bottom=0)
    accuracy.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.3g}%"))
    _by_size(auc, runs, styles, "auc")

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

    keys = [Line2D([], [], ms=4, lw=1.1, **style) for style in styles]
    texts = [fonts.fit(text, 7.5, 8.8 / columns - 0.65) for text in labels]
    figure.legend(keys, texts, loc="lower center", ncols=columns, handlelength=3)
    return figure


def _styles(runs: Sequence[Compared]) -> list[dict[str, Any]]:
    """A colour and a marker for each model, a line style for each data set.

    Runs that share both differ in their settings, and count as another model.
    """
    datasets = list(dict.fromkeys(run.info.dataset for run in runs))
    pairs = [(run.info.model, run.info.dataset) for run in runs]
    variants = [(pair[0], pairs[:index].count(pair)) for index, pair in enumerate(pairs)]
    models = list(dict.fromkeys(variants))
    styles = []
    for run, variant in zip(runs, variants, strict=True):
        model, dataset = models.index(variant), datasets.index(run.info.dataset)
        styles.append(
            {
                "color": SERIES[model % len(SERIES)],
                "marker": _MARKERS[model % len(_MARKERS)],
                "fillstyle": ("full", "none", "left", "bottom", "right")[dataset % 5],
                "ls": _DASHES[dataset % len(_DASHES)],
            }
        )
    return styles


def _by_size(
    axes: Axes, runs: Sequence[Compared], styles: Sequence[dict[str, Any]], measure: str
) -> None:
    lines: dict[tuple[str, str], list[tuple[int, float]]] = {}
    for run, style in zip(runs, styles, strict=True):
        size, value = max(run.info.parameters, 1), run.summary.get(measure)
        if value is None:
            continue
        lines.setdefault((run.info.dataset, style["ls"]), []).append((size, value))
        axes.plot([size], [value], ms=5, zorder=3, clip_on=False, **style)
        if (low := run.summary.get(f"{measure}_low")) is not None:
            axes.vlines(size, low, run.summary[f"{measure}_high"], color=style["color"], lw=0.9)
    if not lines:
        note(axes, f"No run has an {'AUC' if measure == 'auc' else measure}")
        return
    for (_, dashes), points in lines.items():
        axes.plot(*zip(*sorted(points), strict=True), color=MUTED, ls=dashes, lw=0.6)
    sizes = [size for points in lines.values() for size, _ in points]
    smallest, largest = min(sizes) / 1.4, max(sizes) * 1.4
    axes.set(xscale="log", xlim=(smallest, largest))
    span = largest / smallest
    marks = (1, 1.5, 2, 3, 5, 7) if span < 5 else (1, 2, 5) if span < 50 else (1,)
    axes.xaxis.set_major_locator(LogLocator(subs=marks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: size_label(size)))
    axes.set_ylim(top=min(1.0, axes.get_ylim()[1] + 0.03))
