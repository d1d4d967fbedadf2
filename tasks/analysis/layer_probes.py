"""A probe on each stored layer alone, which shows at what depth the states tell of an error."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import pyarrow as pa

from reslens.storage.records import METRICS, StoredRun, table_of
from reslens.storage.run_summary import LayerProbe
from reslens.tasks.analysis.feature_gain import STATES, obstacle
from reslens.tasks.analysis.last_analysis import holds_its_analysis
from reslens.tasks.analysis.metrics import Assessor
from reslens.tasks.analysis.results import LAYER_PROBE
from reslens.tasks.classify.cross_validation import FOLDS
from reslens.tasks.classify.probes import InnerFolds
from reslens.tasks.classify.training import quick_fits
from reslens.tasks.classify.units import Units
from reslens.tasks.stats.arrays import Floats
from reslens.tasks.stats.folds import assign_folds


def probes_by_layer(run: StoredRun, answers: Units, assessor: Assessor) -> tuple[LayerProbe, ...]:
    """Those that the run holds are not fitted again."""
    if holds_its_analysis(run):
        return run.summary.probe_by_layer
    if not answers.states or obstacle(answers, STATES):
        return ()
    probes = []
    for layer, output in out_of_fold_probes(answers).items():
        row = assessor.row(LAYER_PROBE, output, layer)
        counts = {"n_correct": row.n_correct, "n_wrong": row.n_wrong}
        probes.append(LayerProbe(layer=layer, **counts, **row.areas()))
    return tuple(probes)


def layer_probe_metrics(probes: Sequence[LayerProbe]) -> pa.Table:
    return table_of(METRICS, ({"signal": LAYER_PROBE, **asdict(probe)} for probe in probes))


def out_of_fold_probes(units: Units) -> dict[int, Floats]:
    """By layer, each unit's output from a fit that saw none of its group. All share their folds."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(units.order[units.labelled[units.order]])
    wrong = units.wrong[rows]
    folds = InnerFolds.of(rows, wrong, assign_folds(wrong, units.groups[rows], FOLDS, rng))
    with quick_fits(units):
        return {layer: folds.probe(states)[1] for layer, states in units.states.items()}
