"""The three scores that have curves of their own, named and drawn alike everywhere."""

from typing import Any, NamedTuple

from reslens.tasks.analysis.results import Analysis
from reslens.tasks.report.figures.palette import INK


class Signal(NamedTuple):
    name: str
    title: str
    line: dict[str, Any]


SIGNALS = (
    Signal("cross_entropy", "Final layer", {"color": INK, "ls": "-", "zorder": 3}),
    Signal("baseline", "Baseline", {"color": "#cc79a7", "ls": ":", "lw": 1.3}),
    Signal("trajectory", "Trajectory", {"color": "#009e73", "ls": "--", "lw": 1.1}),
)


def signal_metric(analysis: Analysis, name: str) -> dict[str, Any]:
    return analysis.metric(name, analysis.n_layers if name == "cross_entropy" else None)


def why_no_auc(analysis: Analysis) -> str:
    """A few words that fit into an empty panel."""
    if not analysis.scored:
        return "No example was scored"
    if analysis.n_wrong and analysis.n_correct:
        return "Too few examples"
    return f"Undefined: every answer\nis {'wrong' if analysis.n_wrong else 'correct'}"
