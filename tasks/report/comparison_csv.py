"""Several runs as a table for a spreadsheet: a row for each, unrounded."""

import csv
import io
from collections.abc import Sequence

from reslens.core.escaping import spreadsheet_text, visible
from reslens.tasks.report.compared import Compared

_INFO_COLUMNS = ("run_id", "model", "parameters", "n_layers", "dataset", "status")
_SUMMARY_COLUMNS = (
    *("scored", "skipped", "n_correct", "n_wrong", "accuracy"),
    *("auc", "auc_low", "auc_high", "auprc", "aurc"),
    *("baseline_auc", "trajectory_auc", "gain", "gain_low", "gain_high", "outcome"),
    *("unlabelled", "prr", "control_auc", "control_trajectory_auc"),
    *("probe_auc", "probe_gain", "probe_gain_low", "probe_gain_high", "probe_outcome"),
)


def comparison_csv(runs: Sequence[Compared]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*_INFO_COLUMNS, *_SUMMARY_COLUMNS, "step"])
    for run in runs:
        values = [getattr(run.info, column) for column in _INFO_COLUMNS]
        values += [run.summary.get(column) for column in _SUMMARY_COLUMNS]
        values.append(run.checkpoint.step if run.checkpoint else None)
        writer.writerow(_cell(value) for value in values)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    if isinstance(value, str):
        return spreadsheet_text(visible(value))
    return value
