"""The page of a diff, on which an example's layers in the two runs stand side by side."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa

from reslens.tasks.analysis.run_diff import Diff, DiffedExample, examples_of_kind
from reslens.tasks.report import diff_wording
from reslens.tasks.report.pages.document import page
from reslens.tasks.report.palette import shade
from reslens.tasks.report.wording import last_part, percent, token_label

_MAX_OF_A_KIND = 100
_MAX_LAYER_ROWS = 20_000  # which keeps the page under 10 MB
_UNCHANGED_SHOWN = 5


class LayerCell(NamedTuple):
    top_token: str
    probability: str  # of the run's own token
    style: str
    expected_probability: str | None


class LayerColumn(NamedTuple):
    """One run's layers for one example."""

    token: str
    cells: dict[int, LayerCell]
    top_token_ids: dict[int, int]


def examples_to_show(diff: Diff, answers: pa.Table, n_layers: int) -> list[DiffedExample]:
    """Some of each kind."""
    kinds = [list(of_kind) for _, of_kind in groupby(diff.examples, lambda one: one.kind)]
    limit = min(_MAX_OF_A_KIND, _MAX_LAYER_ROWS // (n_layers + 1) // max(len(kinds), 1))
    differing = [example for of_kind in kinds for example in of_kind[:limit]]
    return differing + examples_of_kind(answers, "same", _UNCHANGED_SHOWN)


def diff_page(
    diff: Diff, shown: Sequence[DiffedExample], first_layers: pa.Table, second_layers: pa.Table
) -> bytes:
    """The tables are from `RunPair.layers_of`, for the examples that are `shown`."""
    totals: dict[str, int] = defaultdict(int, same=diff.matched - len(diff.examples))
    for example in diff.examples:
        totals[example.kind] += 1
    return page(
        "diff.html",
        {},
        diff=diff,
        labels=_labels(diff),
        facts=diff_wording.facts(diff),
        measures=diff_wording.measures_table(diff),
        layers=diff_wording.layers_table(diff),
        kinds=[(kind, list(of_kind)) for kind, of_kind in groupby(shown, lambda one: one.kind)],
        totals=totals,
        forked_answers=diff_wording.forked_answers,
        columns=(_columns(first_layers), _columns(second_layers)),
    )


def _labels(diff: Diff) -> list[str]:
    """Each run's name, or else the first thing that tells the two apart."""
    runs = (diff.first, diff.second)
    candidates = (
        [last_part(run.model) for run in runs],
        [last_part(run.dataset) for run in runs],
        [str(run.settings.get("dtype")) for run in runs],
    )
    apart = next((two for two in candidates if two[0] != two[1]), [run.run_id for run in runs])
    return [run.name or label for run, label in zip(runs, apart, strict=True)]


def _columns(layers: pa.Table) -> dict[int, LayerColumn]:
    """By `first_id`."""
    columns: dict[int, LayerColumn] = {}
    for row in layers.to_pylist():
        column = columns.setdefault(row["first_id"], LayerColumn(_label(row["token"]), {}, {}))
        nats, expected_nats = row["cross_entropy"], row["expected_cross_entropy"]
        column.top_token_ids[row["layer"]] = row["top_token_id"]
        column.cells[row["layer"]] = LayerCell(
            _label(row["top_token"]),
            percent(math.exp(-nats)),
            "background:{};color:{}".format(*shade(nats)),
            None if expected_nats is None else percent(math.exp(-expected_nats)),
        )
    return columns


def _label(token: str | None) -> str:
    return token_label(token).replace(" ", "␣")
