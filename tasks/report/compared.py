"""One run's part in a comparison, and the names that tell the runs apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from reslens.storage.records import RunInfo
from reslens.tasks.report.wording import short_names


@dataclass(frozen=True)
class Compared:
    info: RunInfo
    summary: dict[str, Any]  # Analysis.summary()
    metrics: pa.Table  # records.METRICS


def run_labels(runs: Sequence[Compared]) -> list[str]:
    """Model, data set if there are several, and the run's id if those two are not enough."""
    labels = short_names([run.info.model for run in runs])
    datasets = short_names([run.info.dataset for run in runs])
    if len(set(datasets)) > 1:
        labels = [f"{model} on {dataset}" for model, dataset in zip(labels, datasets, strict=True)]
    return [
        label if labels.count(label) == 1 else f"{label} ({run.info.run_id})"
        for label, run in zip(labels, runs, strict=True)
    ]
