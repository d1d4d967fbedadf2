"""Layers saved by leaving the model early, against what that changes."""

from collections.abc import Callable

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from reslens.tasks.analysis.early_exit import SAME_TOKENS, ExitCurves, Outcome
from reslens.tasks.report.figures.canvas import QUARTERS, label, legend_below, legend_height, panels
from reslens.tasks.report.figures.layer_figures import noting_layers_read
from reslens.tasks.report.palette import INK, MUTED, SERIES

_LINES = {
    "layer": ("At a fixed layer", "o-", SERIES[2]),
    "confidence": ("Once sure enough", "s--", SERIES[3]),
}


def early_exit(curves: ExitCurves) -> Figure:
    """Beside the tokens stands the accuracy where it is known, or else whole answers."""
    has_accuracy = curves.oracle.accuracy is not None
    figure, row = panels(count_exit_panels(curves), 3.6, 2.8, below=legend_height(2))
    layers = [int(rule.threshold) for rule in curves.by_rule if rule.name == "layer"]
    saved = noting_layers_read("Layers saved", layers)
    label(row[0], "Early exit: what changes", saved, "Tokens changed")
    _draw(row[0], curves, lambda outcome: 1 - outcome.same_token)
    row[0].set(ylim=(0, 1.02), yticks=QUARTERS)
    limit = 1 - SAME_TOKENS
    row[0].axhline(limit, color=MUTED, lw=0.6, ls=":", label=f"{limit:.0%} changed")
    legend_below(row[0], columns=2)
    if has_accuracy:
        label(row[1], "What stays correct", saved, "Accuracy")
        _draw(row[1], curves, lambda outcome: outcome.accuracy or 0)
        row[1].yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        row[1].set_ylim(0, min(max(row[1].get_ylim()[1], 0.1), 1.02))
    elif len(row) > 1:
        label(row[1], "Answers with any token changed", saved, "Answers changed")
        _draw(row[1], curves, lambda outcome: 1 - outcome.same_answer)
        row[1].set(ylim=(0, 1.02), yticks=QUARTERS)
    return figure


def count_exit_panels(curves: ExitCurves) -> int:
    answers_differ = any(each.same_answer != each.same_token for each in curves.by_rule.values())
    return 2 if curves.oracle.accuracy is not None or answers_differ else 1


def _draw(axes: Axes, curves: ExitCurves, height: Callable[[Outcome], float]) -> None:
    for kind, (name, pattern, colour) in _LINES.items():
        outcomes = [outcome for rule, outcome in curves.by_rule.items() if rule.name == kind]
        if outcomes:
            saved, heights = [each.layers_saved for each in outcomes], list(map(height, outcomes))
            axes.plot(saved, heights, pattern, color=colour, ms=2.5, label=name, clip_on=False)
    oracle = curves.oracle.layers_saved, height(curves.oracle)
    axes.plot(
        *oracle, "*", color=INK, ms=8, label="Oracle, which changes none", clip_on=False, zorder=3
    )
    axes.set(xlim=(0, 1), xticks=QUARTERS)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
