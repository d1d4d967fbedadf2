"""One run's part in a comparison, and the names that tell the runs apart."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import pyarrow as pa

from reslens.storage.records import RunInfo
from reslens.tasks.report.wording import counted, short_names

_LINKS = re.compile(rb'(<nav aria-label="Comparisons">.*?</nav>)?</header>')


@dataclass(frozen=True)
class Compared:
    info: RunInfo
    summary: dict[str, Any]  # Analysis.summary()
    metrics: pa.Table  # records.METRICS

    @property
    def weights(self) -> tuple[str, str]:
        """Tells models apart, though their folders have one name."""
        return self.info.model, self.info.model_revision

    @property
    def data(self) -> tuple[str, str]:
        return self.info.dataset, self.info.data_hash


def run_labels(runs: Sequence[Compared]) -> list[str]:
    """Model or data set or both, as they differ, and the run's id if those are not enough."""
    labels = short_names([run.info.model for run in runs])
    datasets = short_names([run.info.dataset for run in runs])
    if len(set(datasets)) > 1 and len({run.weights for run in runs}) == 1:
        labels = datasets
    elif len(set(datasets)) > 1:
        labels = [f"{model} on {dataset}" for model, dataset in zip(labels, datasets, strict=True)]
    return [
        label if labels.count(label) == 1 else f"{label} ({run.info.run_id})"
        for label, run in zip(labels, runs, strict=True)
    ]


def with_links(page: bytes, run_id: str, tables: Mapping[str, bytes]) -> bytes:
    """A run's page, with a link to each comparison that holds the run and to no other.

    `tables` is the comparison.csv of each folder beside the run's, by the folder's name. The page
    is edited, since a comparison comes after it and drawing it again takes an analysis.
    """
    links = []
    for folder, table in sorted(tables.items()):
        rows = table.splitlines()[1:]
        if any(row.startswith(f"{run_id},".encode()) for row in rows):
            title = f"Comparison of {counted(len(rows), 'run')}"
            links.append(f'<a href="../{quote(folder)}/report.html">{title}</a>')
    nav = f'<nav aria-label="Comparisons">{" ".join(links)}</nav>' if links else ""
    return _LINKS.sub(f"{nav}</header>".encode(), page, count=1)
