"""A probe on each stored layer alone, which shows at what depth the states tell of an error."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from reslens.storage.records import METRICS, table_of
from reslens.tasks.analysis.feature_gain import STATES, obstacle
from reslens.tasks.analysis.metrics import Assessor
from reslens.tasks.analysis.results import LAYER_PROBE
from reslens.tasks.classify.cross_validation import FOLDS
from reslens.tasks.classify.probes import InnerFolds
from reslens.tasks.classify.training import quick_fits
from reslens.tasks.classify.units import Units
from reslens.tasks.stats.arrays import Floats
from reslens.tasks.stats.folds import assign_folds


def layer_probe_metrics(units: Units, assessor: Assessor, summary: Mapping[str, Any]) -> pa.Table:
    """Rows of `metrics`. Those that the `summary` of the same answers has are not fitted again."""
    if "probe_by_layer" in summary:
        stored = summary["probe_by_layer"]
        return table_of(METRICS, ({"signal": LAYER_PROBE, **row} for row in stored))
    if not units.states or obstacle(units, STATES):
        return METRICS.empty_table()
    outputs = out_of_fold_probes(units)
    rows = (assessor.row(LAYER_PROBE, output, layer) for layer, output in outputs.items())
    return table_of(METRICS, map(asdict, rows))


def out_of_fold_probes(units: Units) -> dict[int, Floats]:
    """By layer, each unit's output from a fit that saw none of its group. All share their folds."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(units.order[units.labelled[units.order]])
    wrong = units.wrong[rows]
    folds = InnerFolds.of(rows, wrong, assign_folds(wrong, units.groups[rows], FOLDS, rng))
    with quick_fits(units):
        return {layer: folds.probe(states)[1] for layer, states in units.states.items()}
