"""Early exit, in the view and in the analysis, against a walk through the `layers` view."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from reslens.storage.exit_rules import CONFIDENCES
from reslens.tasks.analysis import early_exit
from reslens.tasks.analysis.early_exit import early_exit_of
from reslens.tasks.classify.units import Units
from reslens.tasks.grading.stage import with_columns
from reslens.tasks.signals.traces import Traces
from tests.stored import a_run, select, store


def with_layers(run, layers):
    return replace(run, rows=replace(run.rows, layers=layers))


def unruly(run):
    """Confidence falls as well as rises, and a changed token may be the expected one."""
    layers, rng = run.rows.layers, np.random.default_rng(0)
    expected_rank = layers["expected_rank"].to_numpy()
    is_other = (layers["rank"].to_numpy() > 1) & (rng.random(len(layers)) < 0.3)
    ranks = pa.array(np.where(is_other, 1, expected_rank), pa.int32(), np.isnan(expected_rank))
    confidence = rng.choice([0.25, 0.5, 1, *rng.random(20)], len(layers))
    return with_layers(run, with_columns(layers, top_probability=confidence, expected_rank=ranks))


def run_of(kind, index):
    options = {"replies": {"max_tokens": 3}, "some unlabelled": {"unlabelled": 9}}.get(kind, {})
    run = unruly(a_run(40, str(index) * 12, **options))
    layers, nulls = run.rows.layers, [None] * len(run.rows.layers)
    if kind == "earlier format":
        layers = with_columns(layers, top_probability=nulls, expected_rank=nulls)
    if kind == "resumed from an earlier format":
        is_old = pc.less(layers["example_id"], 9)
        names = ("top_probability", "expected_rank")
        layers = with_columns(layers, **{n: pc.if_else(is_old, None, layers[n]) for n in names})
    kept = {"some layers": [1, 3, 4], "final": [4]}.get(kind, range(5))
    return with_layers(run, layers.filter(pc.field("layer").isin(kept)))


KINDS = ("plain", "some unlabelled", "some layers", "replies", "earlier format", "final")
KINDS += ("resumed from an earlier format",)
RUNS = {kind: run_of(kind, index) for index, kind in enumerate(KINDS)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("exits") / "results.duckdb"
    for run in RUNS.values():
        store(path, run, run.rows.example_ids)
    return path


def curves_of(run):
    return early_exit_of(Units.of_answers(Traces.of(run.rows, run.info.n_layers)))


def walked(path, kind):
    tokens = defaultdict(list)
    for example, position, *row in select(
        path,
        f"""SELECT example_id, position, layer, top_token_id, top_probability, expected_rank,
            correct FROM layers JOIN predictions USING (run_id, example_id)
            WHERE run_id = '{RUNS[kind].info.run_id}' ORDER BY layer""",
    ):
        tokens[example, position].append(row)
    rules = {("layer", row[0]): lambda at, own=row[0]: at[0] == own for row in tokens[0, 0]}
    if "earlier" not in kind:
        for level in CONFIDENCES:
            rules["confidence", level] = lambda at, level=level: at[0] > 0 and at[2] >= level
    found = {}
    for rule, stops in rules.items():
        exits = [(next(filter(stops, rows), rows[-1]), rows[-1]) for rows in tokens.values()]
        accuracy = None
        if kind != "replies" and "earlier" not in kind:
            accuracy = np.mean([at[3] == 1 for at, _ in exits if at[4] is not None])
        saved = np.mean([1 - at[0] / 4 for at, _ in exits])
        found[rule] = pytest.approx((saved, np.mean([a[1] == b[1] for a, b in exits]), accuracy))
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_the_view_and_the_analysis_give_what_a_walk_through_the_layers_does(path, kind):
    rows = select(path, f"FROM early_exit WHERE run_id = '{RUNS[kind].info.run_id}'")
    curves = curves_of(RUNS[kind])
    if kind == "final":
        assert (rows, curves) == ([], None)
        return
    expected = walked(path, kind)
    assert {row[1:3]: row[3:] for row in rows} == expected
    assert {rule: (*each[:2], each.accuracy) for rule, each in curves.by_rule.items()} == expected
    cautions = curves.summary.text
    assert "layers counted, not seconds" in cautions
    assert ("saw the full model's earlier ones" in cautions) == (kind == "replies")
    assert ("Only layers 1, 3, 4 were read" in cautions) == (kind == "some layers")
    assert ("only fixed layers" in cautions) == ("earlier" in kind)


def settling_at(depths, **options):
    """Each answer's token is on top from its depth on, and no layer is sure before the last."""
    run = a_run(len(depths), **options)
    layers = run.rows.layers
    top = (layers["layer"].to_numpy() >= np.repeat(depths, 5)).astype(np.int32)
    unsure = np.full(len(layers), 0.01)
    return with_layers(run, with_columns(layers, top_token_id=top, top_probability=unsure))


def test_the_rule_is_chosen_on_some_groups_and_measured_on_the_others():
    units = Units.of_answers(Traces.of(settling_at([0] * 60, groups=20).rows, 4))
    chooses = early_exit._half_of(units.groups)
    assert chooses.sum() == 30 and not set(units.groups[chooses]) & set(units.groups[~chooses])
    depths = np.where(chooses, 2, 3)
    depths[np.flatnonzero(chooses)[0]] = 4  # one in thirty may change
    depths[np.flatnonzero(~chooses)[:12]] = 1
    summary = curves_of(settling_at(depths, groups=20)).summary
    assert (summary.rule, summary.threshold, summary.layers_saved) == ("layer", 2, 0.5)
    assert summary.low < summary.same_token == 0.4 < summary.high
    assert summary.oracle_layers_saved == pytest.approx(1 - depths.mean() / 4)
    assert "after layer 2 of 4, skips 50.0% of the layers" in summary.text
    assert "the same token in 40.0% of cases (95% interval" in summary.text


def test_it_says_when_nothing_can_be_saved_or_chosen():
    summary = curves_of(settling_at([4] * 20)).summary
    assert (summary.layers_saved, summary.text[:13]) == (0, "No early exit")
    summary = curves_of(settling_at([1] * 20, groups=9)).summary
    assert (summary.rule, summary.oracle_layers_saved) == (None, 0.75)
