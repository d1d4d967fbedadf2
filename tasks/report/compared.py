"""One run's part in a comparison, and the names that tell the runs apart."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from reslens.storage.records import RunInfo


@dataclass(frozen=True)
class Compared:
    info: RunInfo
    summary: dict[str, Any]  # Analysis.summary()
    metrics: pa.Table  # records.METRICS


def short_names(names: Sequence[str]) -> list[str]:
    """Hub ids and paths by their last part, wherever that is unambiguous."""
    last = {name: name.replace("\\", "/").rstrip("/").rpartition("/")[2] or name for name in names}
    uses = Counter(last.values())
    return [last[name] if uses[last[name]] == 1 else name for name in names]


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


def size_label(parameters: float) -> str:
    """124M, 1.56B."""
    rounded = float(f"{parameters:.3g}")
    units = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K"))
    scale, suffix = next((unit for unit in units if rounded >= unit[0]), (1, ""))
    return f"{rounded / scale:g}{suffix}"
