"""Several runs side by side, as a page and as a table for a spreadsheet."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from reslens.core.escaping import spreadsheet_text, visible
from reslens.tasks.grading.graders import describe_grading
from reslens.tasks.methods.registry import method_of
from reslens.tasks.report.compared import Compared, differing_settings, run_labels
from reslens.tasks.report.pages.document import page

_INFO = ("run_id", "model", "parameters", "n_layers", "dataset", "status")
_SUMMARY = (
    *("scored", "skipped", "n_correct", "n_wrong", "accuracy"),
    *("auc", "auc_low", "auc_high", "auprc", "aurc"),
    *("baseline_auc", "trajectory_auc", "gain", "gain_low", "gain_high", "outcome"),
    *("unlabelled", "prr", "control_auc", "control_trajectory_auc"),
    *("probe_auc", "probe_gain", "probe_gain_low", "probe_gain_high", "probe_outcome"),
)


def comparison_csv(runs: Sequence[Compared]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*_INFO, *_SUMMARY])
    for run in runs:
        cells = [*(getattr(run.info, key) for key in _INFO), *map(run.summary.get, _SUMMARY)]
        writer.writerow(map(_cell, cells))
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    return spreadsheet_text(visible(value)) if isinstance(value, str) else value


def comparison_page(runs: Sequence[Compared], figures: Mapping[str, bytes]) -> bytes:
    labelled = list(zip(run_labels(runs), runs, strict=True))
    with_auc = [entry for entry in labelled if entry[1].summary["auc"] is not None]
    return page(
        "comparison.html",
        figures,
        runs=labelled,
        by_auc=sorted(with_auc, key=lambda entry: entry[1].summary["auc"]),
        gains=sum(run.summary["outcome"] == "gain" for run in runs),
        verdicts=sum(run.summary["gain"] is not None for run in runs),
        n_models=len({run.weights for run in runs}),
        n_datasets=len({run.data for run in runs}),
        differing=differing_settings(runs),
        one_size=len({run.info.parameters for run in runs}) == 1,
        any_probe=any(run.summary["probe_outcome"] for run in runs),
        how={
            run.info.run_id: f"{method_of(run.info).description} {describe_grading(run.info)}"
            for run in runs
        },
    )
