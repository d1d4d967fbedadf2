"""How far a run's signals can be trusted: ROC curves, cost, risk and coverage, and reliability."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from numpy.typing import ArrayLike

from reslens.tasks.analysis.results import Analysis, MetricsRow, SentenceAnalysis
from reslens.tasks.report.figures import fonts
from reslens.tasks.report.figures.canvas import (
    QUARTERS,
    label,
    legend_below,
    legend_height,
    log_axis,
    note,
    panels,
)
from reslens.tasks.report.palette import CORRECT, INK, MUTED, WRONG
from reslens.tasks.report.signal_metrics import ranked_signals
from reslens.tasks.report.wording import capitalised, interval, number, signal_title

MAX_USER_CURVES = 4  # the best of a user's signals; more could not be told apart
_CURVES_UNDER_THE_DIAGONAL = 5  # as many as the ROC figure's corner has room to name
_NAME_WIDTH = 1.0  # inches
_WIDEST_LINEAR_COSTS = 4  # the highest cost over the lowest


@dataclass(frozen=True)
class SignalPen:
    colour: str
    dashes: str
    width: float = 1.1
    zorder: float = 2

    def draw(self, axes: Axes, x: ArrayLike, y: ArrayLike, name: str) -> Line2D:
        (line,) = axes.plot(x, y, color=self.colour, ls=self.dashes, lw=self.width, label=name)
        line.set(zorder=self.zorder, clip_on=False)
        return line


# The built-in signals that have curves, drawn alike everywhere.
_WITHOUT_LAYERS = SignalPen("#cc79a7", ":", 1.3)
_WITH_LAYERS = SignalPen("#009e73", "--")
_BUILT_IN_PENS = {
    "cross_entropy": SignalPen(INK, "-", 1.4, zorder=3),
    "baseline": _WITHOUT_LAYERS,
    "trajectory": _WITH_LAYERS,
    "control": _WITHOUT_LAYERS,
    "control+trajectory": _WITH_LAYERS,
    "control+probe": SignalPen("#e69f00", "-."),
    "control+attention": SignalPen("#1b4f8a", "-", 1.4),
    "detector": SignalPen("#56b4e9", "-"),
}
_CONTEXT_PENS = {
    "novel_words": SignalPen("#8c6d31", "--", 0.9),
    "negative_context_gain": SignalPen(WRONG, "-.", 0.9),
    "non_entailment": SignalPen("#7b4fa3", "-", 0.7),
}
_USER_PENS = (
    SignalPen(WRONG, "-"),
    SignalPen("#7b4fa3", "-."),
    SignalPen(CORRECT, "--"),
    SignalPen("#8c6d31", ":", 1.3),
)
_SPARE_COLOURS = ("#1b4f8a", "#a6761d", "#b03060", "#4d7d2b", MUTED)  # for marks without a curve


def roc_curve(analysis: Analysis) -> Figure:
    drawn = _with_curves(analysis, analysis.roc)
    has_wide_name = "control+attention" in analysis.roc
    legend_fits_inside = len(drawn) <= _CURVES_UNDER_THE_DIAGONAL and not has_wide_name
    below = 0 if legend_fits_inside else legend_height(len(drawn) + 1)
    figure, (axes,) = panels(1, 3.6, 3.2, below)
    label(
        axes,
        "Detecting wrong answers",
        "False positive rate (correct, flagged)",
        "True positive rate (wrong, flagged)",
    )
    if not analysis.roc:
        note(axes, _why_no_auc(analysis))
        return figure
    axes.plot([0, 1], [0, 1], color=MUTED, lw=0.5)
    for metrics, pen in drawn:
        name = _with_auc(_title(analysis, metrics.signal), metrics)
        curve = analysis.roc[metrics.signal]
        pen.draw(axes, curve.false_positive_rate, curve.true_positive_rate, name)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    title = f"AUC, {analysis.n_correct:,} correct and {analysis.n_wrong:,} wrong"
    if legend_fits_inside:
        axes.legend(loc="lower right", title=title, title_fontsize=7, fontsize=7, alignment="left")
    else:
        legend_below(axes, title=title)
    return figure


def sentence_roc(sentences: SentenceAnalysis, n_layers: int) -> Figure:
    pens = _BUILT_IN_PENS | _CONTEXT_PENS
    drawn = pens.keys() & sentences.roc.keys()
    if "control" in drawn:
        drawn -= {"baseline", "trajectory"}
    figure, (axes,) = panels(1, 3.6, 3.2, legend_height(len(drawn) + 1))
    label(
        axes,
        "Detecting wrong sentences",
        "False positive rate (correct, flagged)",
        "True positive rate (wrong, flagged)",
    )
    axes.plot([0, 1], [0, 1], color=MUTED, lw=0.5)
    for metrics in ranked_signals(sentences.results.metrics, n_layers):
        if metrics.signal in drawn:
            curve = sentences.roc[metrics.signal]
            name = _with_auc(capitalised(signal_title(metrics.signal)), metrics)
            pens[metrics.signal].draw(
                axes, curve.false_positive_rate, curve.true_positive_rate, name
            )
    axes.set(xlim=(0, 1), ylim=(0, 1))
    counts = sentences.summary
    legend_below(axes, title=f"AUC, {counts.n_correct:,} correct and {counts.n_wrong:,} wrong")
    return figure


def _with_auc(title: str, metrics: MetricsRow) -> str:
    if metrics.auc_low is None:
        return f"{title} {number(metrics.auc)}"
    return f"{title} {number(metrics.auc)} ({interval(metrics.auc_low, metrics.auc_high)})"


def diagnostics(analysis: Analysis) -> Figure:
    legend_lines = max(
        math.ceil((len(_named_by_cost(analysis)) + 1) / 2),  # in two columns, with "Other signals"
        len(_with_curves(analysis, analysis.risk_coverage)),
    )
    figure, (cost, risk, reliability) = panels(3, 3.0, 2.7, legend_height(legend_lines))
    label(cost, "AUC against cost", "Tokens computed for an answer", "AUC, with 95% interval")
    label(risk, "Risk and coverage", "Share kept, surest first", "Share wrong among those kept")
    label(reliability, "Reliability", "Predicted probability of error", "Observed share wrong")
    for axes, draw, is_defined in (
        (cost, _draw_cost, bool(analysis.roc)),
        (risk, _draw_risk_coverage, bool(analysis.risk_coverage)),
        (reliability, _draw_reliability, bool(analysis.reliability)),
    ):
        if is_defined:
            draw(axes, analysis)
        else:
            note(axes, _why_no_auc(analysis))
    return figure


def _with_cost(analysis: Analysis) -> list[MetricsRow]:
    """The highest AUC first."""
    return [row for row in ranked_signals(analysis.metrics, analysis.n_layers) if row.cost]


def _named_by_cost(analysis: Analysis) -> list[MetricsRow]:
    """Most signals cost one pass. Of those, the final layer's, the best and a user's are named."""
    signals = _with_cost(analysis)
    if not signals:
        return []
    one_pass = min(row.cost or 0 for row in signals)
    for row in signals:
        if row.signal == "cross_entropy":
            one_pass = row.cost or 0
    cheap = [row.signal for row in signals if (row.cost or 0) <= one_pass]
    always_named = {"cross_entropy", cheap[0], *_user_pens(analysis)}
    named = []
    for row in signals:
        is_built_in = row.signal not in analysis.summary.evaluated
        if row.signal in always_named or (is_built_in and row.signal not in cheap):
            named.append(row)
    return sorted(named, key=lambda row: (row.cost, row.signal))


def _draw_cost(axes: Axes, analysis: Analysis) -> None:
    """Every mark stands at its true cost, so those of one cost share a line."""
    signals = _with_cost(analysis)
    named = _named_by_cost(analysis)
    pens = _BUILT_IN_PENS | _user_pens(analysis)
    spare_colours = cycle(_SPARE_COLOURS)
    for row, marker in zip(named, cycle("osD^vPX<>")):
        assert row.cost is not None and row.auc is not None
        colour = pens[row.signal].colour if row.signal in pens else next(spare_colours)
        name = _title(analysis, row.signal)
        axes.plot(row.cost, row.auc, marker, color=colour, ms=5, mfc="none", zorder=3, label=name)
        if row.auc_low is not None and row.auc_high is not None:
            ends = [row.auc_low, row.auc_high]
            axes.plot([row.cost, row.cost], ends, "_-", color=colour, lw=0.6, ms=4, mew=0.8)

    others = [row for row in signals if row not in named]
    if others:
        costs = [row.cost or 0 for row in others]
        aucs = [row.auc or 0 for row in others]
        axes.plot(costs, aucs, ".", color=MUTED, ms=3, zorder=1, label="Other signals")
    axes.axhline(0.5, color=MUTED, lw=0.5)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    _fit_cost_axis(axes, [row.cost or 0 for row in signals])
    legend_below(axes, columns=2)


def _fit_cost_axis(axes: Axes, costs: list[float]) -> None:
    lowest, highest = min(costs), max(costs)
    if highest > _WIDEST_LINEAR_COSTS * lowest:
        log_axis(axes, lowest / 1.3, highest * 1.3)
        return
    margin = max(0.12 * (highest - lowest), 0.01 * lowest)
    axes.set_xlim(lowest - margin, highest + margin)
    if math.isclose(lowest, highest):
        axes.set_xticks([lowest], [f"{lowest:,.1f}, for every signal"])
        return
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))


def _draw_risk_coverage(axes: Axes, analysis: Analysis) -> None:
    for metrics, pen in _with_curves(analysis, analysis.risk_coverage):
        curve = analysis.risk_coverage[metrics.signal]
        name = f"{_title(analysis, metrics.signal)}, area {number(metrics.aurc)}"
        pen.draw(axes, curve.coverage, curve.risk, name)
    axes.set(xlim=(0, 1), ylim=(0, 1), xticks=QUARTERS, yticks=QUARTERS)
    legend_below(axes)


def _draw_reliability(axes: Axes, analysis: Analysis) -> None:
    axes.plot([0, 1], [0, 1], color=MUTED, lw=0.5)
    markers = cycle("soD^")
    for metrics, pen in _with_curves(analysis, analysis.reliability):
        bins = analysis.reliability[metrics.signal]
        name = f"{_title(analysis, metrics.signal)}, Brier score {number(bins.brier)}"
        line = pen.draw(axes, bins.predicted, bins.observed, name)
        line.set(marker=next(markers), markersize=3)
    axes.set(xlim=(0, 1), ylim=(0, 1), xticks=QUARTERS, yticks=QUARTERS)
    legend_below(axes)


def _user_pens(analysis: Analysis) -> dict[str, SignalPen]:
    ranked = ranked_signals(analysis.metrics, analysis.n_layers)
    best = [row.signal for row in ranked if row.signal in analysis.summary.evaluated][
        :MAX_USER_CURVES
    ]
    return dict(zip(best, _USER_PENS, strict=False))


def _with_curves(analysis: Analysis, curves: Collection[str]) -> list[tuple[MetricsRow, SignalPen]]:
    """The signals to draw. The pair with the control replaces the pair without."""
    replaced = ("baseline", "trajectory") if "control" in curves else ()
    metrics = {row.signal: row for row in ranked_signals(analysis.metrics, analysis.n_layers)}
    pens = _BUILT_IN_PENS | _user_pens(analysis)
    return [
        (metrics[signal], pen)
        for signal, pen in pens.items()
        if signal in curves and signal not in replaced
    ]


def _title(analysis: Analysis, signal: str) -> str:
    if signal == "cross_entropy":
        return "Final layer"
    if signal in analysis.summary.evaluated:
        # The quotes mark it as the user's. Without them, a legend would hide a name like `_mine`.
        return f"“{fonts.fit(signal, 7, _NAME_WIDTH)}”"
    return capitalised(signal_title(signal))


def _why_no_auc(analysis: Analysis) -> str:
    """A few words that fit into an empty panel."""
    if not analysis.summary.scored:
        return "No example was scored"
    if analysis.n_wrong and analysis.n_correct:
        return "Too few examples"
    if analysis.n_wrong:
        return "Undefined: every answer\nis wrong"
    if analysis.n_correct:
        return "Undefined: every answer\nis correct"
    return "No answer has a label"
