"""One run's part in a comparison, and the names that tell the runs apart."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import pyarrow as pa

from reslens.storage.records import RunInfo
from reslens.tasks.report.wording import counted, setting, short_names

_UNTELLING = ("shots_from", "template_columns", "template_parts")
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
    """Model, data set and lens, as they differ. Where that is not enough, settings or the id."""
    labels = short_names([run.info.model for run in runs])
    datasets = short_names([run.info.dataset for run in runs])
    if len(set(datasets)) > 1 and len({run.weights for run in runs}) == 1:
        labels = datasets
    elif len(set(datasets)) > 1:
        labels = [f"{model} on {dataset}" for model, dataset in zip(labels, datasets, strict=True)]
    lenses = [run.info.settings.get("lens_name") for run in runs]
    if len(set(lenses)) > 1:
        pairs = zip(labels, lenses, strict=True)
        labels = [f"{label}, {lens}" if lens else label for label, lens in pairs]
    for distinction in (_own_settings, lambda run, _: run.info.run_id):
        alike = [[run for at, run in enumerate(runs) if labels[at] == label] for label in labels]
        labels = [
            f"{label} ({more})" if others[1:] and (more := distinction(run, others)) else label
            for label, run, others in zip(labels, runs, alike, strict=True)
        ]
    return labels


def differing_settings(runs: Sequence[Compared]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.info.settings)
    return [
        name
        for name in names
        if f"{name}_name" not in names and name not in _UNTELLING  # a name says more than a hash
        if any(run.info.settings.get(name) != runs[0].info.settings.get(name) for run in runs)
    ]


def _own_settings(run: Compared, alike: Sequence[Compared]) -> str:
    """Nothing where they are too many for a label."""
    values = {name: run.info.settings.get(name) for name in differing_settings(alike)}
    text = ", ".join(f"{name} {setting(v)}" for name, v in values.items() if v is not None)
    return text if len(text) <= 30 else ""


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
