"""Signals by runs, with intervals, as text for a paper. Names stay text in every format."""

import csv
import io
import re
from collections.abc import Callable, Sequence

from reslens.core.escaping import spreadsheet_text, visible
from reslens.tasks.analysis.signals import MEANINGS
from reslens.tasks.report.compared import Compared, run_labels
from reslens.tasks.report.latex import latex_text
from reslens.tasks.report.signal_metrics import SignalMetrics, answer_metrics

# By signal, its metrics in each run. None for a run that lacks the signal.
MetricsBySignal = dict[str, list[SignalMetrics | None]]

# Inside a word, an underscore is no emphasis.
_MARKDOWN_SIGN = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")


def paper_table(runs: Sequence[Compared], format: str) -> str:
    """The built-in signals come first. Of a measure at each layer, the final layer's is shown."""
    metrics_by_run = [answer_metrics(run.metrics, run.info.n_layers) for run in runs]
    present: set[str] = set()
    for metrics in metrics_by_run:
        present.update(metrics)
    signals = [name for name in MEANINGS if name in present] + sorted(present - set(MEANINGS))
    table: MetricsBySignal = {}
    for signal in signals:
        table[signal] = [metrics.get(signal) for metrics in metrics_by_run]
    return TABLE_FORMATS[format](run_labels(runs), table)


def _cells(
    labels: list[str], table: MetricsBySignal, escape: Callable[[str], str], dash: str
) -> list[list[str]]:
    """The header, a row for each signal, and the class counts."""
    rows = [[escape(visible(text)) for text in ("AUC (95% interval)", *labels)]]
    for signal, in_each_run in table.items():
        aucs = [_auc_cell(metrics, dash) for metrics in in_each_run]
        rows.append([escape(visible(signal)), *aucs])
    counts = [
        f"{metrics.n_correct:,} / {metrics.n_wrong:,}" if metrics else dash
        for metrics in table["cross_entropy"]
    ]
    rows.append(["correct / wrong", *counts])
    return rows


def _auc_cell(metrics: SignalMetrics | None, dash: str) -> str:
    if metrics is None or metrics.auc is None:
        return dash
    if metrics.auc_low is None:
        return f"{metrics.auc:.3f}"
    return f"{metrics.auc:.3f} ({metrics.auc_low:.3f}{dash}{metrics.auc_high:.3f})"


def _markdown_text(text: str) -> str:
    return _MARKDOWN_SIGN.sub(lambda sign: "\\" + sign[0], text)


def _markdown(labels: list[str], table: MetricsBySignal) -> str:
    header, *rows = _cells(labels, table, _markdown_text, "–")
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _latex(labels: list[str], table: MetricsBySignal) -> str:
    cells = _cells(labels, table, latex_text, "--")
    header, *rows, counts = [" & ".join(row) + r" \\" for row in cells]
    alignments = "l" + "c" * len(labels)
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{tabular}{" + alignments + "}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\midrule",
        counts,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines)


def _csv(labels: list[str], table: MetricsBySignal) -> str:
    """Three columns for each run, with every digit."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    header = ["signal"]
    for label in labels:
        header += [label, f"{label} low", f"{label} high"]
    writer.writerow(spreadsheet_text(visible(heading)) for heading in header)
    for signal, in_each_run in table.items():
        numbers: list[float | None] = []
        for metrics in in_each_run:
            if metrics is None:
                numbers += [None, None, None]
            else:
                numbers += [metrics.auc, metrics.auc_low, metrics.auc_high]
        writer.writerow([spreadsheet_text(visible(signal)), *numbers])
    return text.getvalue().removesuffix("\n")


TABLE_FORMATS = {"markdown": _markdown, "latex": _latex, "csv": _csv}
