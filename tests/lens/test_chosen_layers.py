"""`--lens-layers 1,2`: the same numbers as a run of every layer, at fewer of them."""

import numpy as np
import pyarrow.compute as pc
import pytest

from reslens import InputError
from reslens.core.option_parsing import parse_options
from reslens.storage.records import Rows
from reslens.tasks.classify.features import features_of
from reslens.tasks.detector.requirements import check_passes
from reslens.tasks.signals.signals import signals_of
from reslens.tasks.signals.traces import Traces
from reslens.workflows.job.job_data import given_data
from tests import here
from tests.methods.test_given_and_choices import LENS, rows_of
from tests.synthetic import synthetic_run

ROWS = [{"prompt": "the cat", "answers": ["mat", "dog"]}, {"prompt": "a", "answers": ["city"]}]


@pytest.mark.parametrize("options", [{}, {"match": "text", "max_new_tokens": 3}])
def test_the_rows_are_those_of_every_layer_at_the_chosen_ones(options):
    every = rows_of(ROWS, **options)
    for given, layers in (("2", [2, 3]), ("0,1", [0, 1, 3])):
        chosen = rows_of(ROWS, lens_layers=given, **options)
        expected = every.layers.filter(pc.field("layer").isin(layers)).to_pylist()
        assert chosen.layers.to_pylist() == [pytest.approx(row, abs=1e-4) for row in expected]
        for name in ("total_step_size", "total_step_angle"):
            np.testing.assert_allclose(chosen.tokens[name], every.tokens[name], atol=1e-5)


def info_for(layers):
    options = parse_options(lens_layers=layers)
    return LENS._executor.job("score", given_data(here.examples(ROWS)), options).info


@pytest.mark.parametrize(
    ("spellings", "recorded"),
    [(["1", "3, 1", [1, 1]], "1,3"), (["final", 3], "final"), (["all", range(3)], None)],
)
def test_the_same_layers_are_one_run_however_they_are_written(spellings, recorded):
    infos = [info_for(given) for given in spellings]
    assert len({info.run_id for info in infos}) == 1
    assert infos[0].settings.get("lens_layers") == recorded


@pytest.mark.parametrize(("layers", "cause"), [("1,4", "to 3"), ("last", "`final`"), ("", "4,8")])
def test_layers_that_the_model_lacks_are_refused(layers, cause):
    with pytest.raises(InputError, match=f"--lens-layers.*{cause}"):
        info_for(layers)


def test_signals_and_features_are_of_the_layers_that_were_read():
    rows, read = synthetic_run(30).rows, [4, 9, 11, 12]
    layers = rows.layers.filter(pc.field("layer").isin(read))
    traces = Traces.of(Rows(rows.predictions, rows.tokens, layers), 12)
    ranks = layers["rank"].to_numpy().reshape(30, 4)
    settled = [next(read[at] for at in range(4) if (own[at:] == 1).all()) for own in ranks]
    signals = signals_of(traces)
    assert signals["settling_depth"].tolist() == settled and len(set(settled)) > 1
    assert all(np.isfinite(values).all() for values in signals.values())
    names = [name for name in features_of(traces)["trajectory"] if name.startswith("rank@")]
    assert names == ["rank@4", "rank@9", "rank@11"]


def test_a_detector_of_the_layers_needs_the_same_ones():
    chosen = {"lens_layers": "4,12"}
    check_passes(chosen, chosen, ["trajectory"])
    check_passes(chosen, {}, ["baseline"])
    with pytest.raises(InputError, match="--lens-layers 4,12`; give that"):
        check_passes(chosen, {}, ["trajectory"])
    with pytest.raises(InputError, match="leave out --lens-layers 4,12"):
        check_passes({}, chosen, ["trajectory"])
