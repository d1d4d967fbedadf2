"""Tables for a spreadsheet, with every digit: `reslens table --format csv`, and a comparison's."""

from collections.abc import Iterable, Sequence

from reslens.core.escaping import csv_lines, visible
from reslens.tasks.report.compared_runs import Compared
from reslens.tasks.report.tables.table_columns import (
    TableContents,
    judged_signals,
    run_column,
    slice_columns,
)
from reslens.tasks.stats.estimates import Estimate

_INFO_COLUMNS = ("run_id", "model", "parameters", "n_layers", "dataset", "status")
_SUMMARY_COLUMNS = (
    *("scored", "skipped", "n_correct", "n_wrong", "accuracy"),
    *("auc", "auc_low", "auc_high", "auprc", "aurc"),
    *("baseline_auc", "trajectory_auc", "gain", "gain_low", "gain_high", "outcome"),
    *("unlabelled", "prr", "control_auc", "control_trajectory_auc"),
    *("probe_auc", "probe_gain", "probe_gain_low", "probe_gain_high", "probe_outcome"),
)
_SETTLING_COLUMNS = ("correct", "wrong", "difference", "low", "high")


def comparison_csv(runs: Sequence[Compared]) -> bytes:
    """A row for each run. The columns of its summary are named as in `runs.summary`."""
    of_settling = [f"settling_{key}" for key in _SETTLING_COLUMNS]
    rows: list[Sequence[object]] = [[*_INFO_COLUMNS, *_SUMMARY_COLUMNS, "step", *of_settling]]
    for run in runs:
        summary = run.summary.as_json()
        values = [getattr(run.info, column) for column in _INFO_COLUMNS]
        values += [summary[column] for column in _SUMMARY_COLUMNS]
        values.append(run.checkpoint.step if run.checkpoint else None)
        rows.append(values + [(summary["settling"] or {}).get(key) for key in _SETTLING_COLUMNS])
    return f"{_written(rows)}\n".encode()


def runs_csv(labels: Sequence[str], runs: Sequence[Compared], contents: TableContents) -> str:
    """A row for each signal. Three columns for each run, and three more for its differences."""
    header = ["signal"]
    rows: list[list[object]] = [[signal] for signal in contents.signals]
    for label, run in zip(labels, runs, strict=True):
        column = run_column(label, run, contents)
        header += [label, f"{label} low", f"{label} high"]
        if contents.against:
            header += [f"{label} difference{end}" for end in ("", " low", " high")]
        for signal, row in zip(contents.signals, rows, strict=True):
            row += _numbers(column.estimate(signal))
            if contents.against:
                row += _numbers(column.difference(signal))
    return _written([header, *rows])


def gains_csv(labels: Sequence[str], runs: Sequence[Compared], contents: TableContents) -> str:
    """A row for each signal, and four columns for each run."""
    ends = ("", " low", " high", " outcome")
    rows: list[list[object]] = [["signal", *(label + end for label in labels for end in ends)]]
    for signal in judged_signals(runs, contents):
        row: list[object] = [signal]
        for one in (run.gains.get(signal) for run in runs):
            row += [one.gain, one.gain_low, one.gain_high, one.outcome] if one else [None] * 4
        rows.append(row)
    return _written(rows)


def slices_csv(labels: Sequence[str], runs: Sequence[Compared], contents: TableContents) -> str:
    """A row for each run, slice and signal, as in the view `slices`."""
    metric = contents.metric
    header = ["run", "by_column", "scope", "value", "signal"]
    header += [metric, f"{metric}_low", f"{metric}_high", "n_correct", "n_wrong", "explained"]
    if contents.against:
        header += ["difference", "difference_low", "difference_high"]
    rows: list[list[object]] = []
    for label, run in zip(labels, runs, strict=True):
        if (slicing := run.slicing) is None:
            continue
        if metric == "auc":
            numbers = [*_numbers(slicing.alone), *slicing.overall.counts()]
            rows.append([label, slicing.column, "column", None, None, *numbers])
        for column in slice_columns(run, slicing, contents):
            value = column.heading if column.scope == "value" else None
            for signal in contents.signals:
                row: list[object] = [label, slicing.column, column.scope, value, signal]
                row += [*_numbers(column.estimate(signal)), *column.counts(signal)]
                row.append(slicing.is_explained(signal) if column.scope == "within" else None)
                if contents.against:
                    row += _numbers(column.difference(signal))
                rows.append(row)
    return _written([header, *(row + [None] * (len(header) - len(row)) for row in rows)])


def _numbers(estimate: Estimate | None) -> list[float | None]:
    return [None, None, None] if estimate is None else list(estimate)


def _written(rows: Iterable[Sequence[object]]) -> str:
    shown = ([visible(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return "".join(csv_lines(shown)).removesuffix("\n")
