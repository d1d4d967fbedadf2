"""`--probe-layers` and `--probe-at`, against hooks on the model."""

import numpy as np
import pytest

from reslens import InputError
from reslens.core.options import parse_options
from reslens.storage.records import matrix_of
from tests.methods.test_given_and_choices import MODEL, ids, rows_of
from tests.twin import layer_logits

ROWS = [{"prompt": "the cat", "response": "sat on a dog"}, {"prompt": "the", "response": "city"}]


@pytest.mark.parametrize("place", ["last", "prompt", "mean"])
def test_states_come_from_the_place_that_is_asked_for(place):
    rows = rows_of(ROWS, unlabelled=True, probe_layers="all", probe_at=place)
    states = rows.states.sort_by([("example_id", "ascending"), ("layer", "ascending")])
    assert states["layer"].to_pylist() == [0, 1, 2, 3] * 2
    for row, found in zip(ROWS, matrix_of(states["state"]).reshape(2, 4, -1), strict=True):
        prompt = [0, *ids(row["prompt"])]
        _, vectors = layer_logits(MODEL, prompt + ids(" " + row["response"]))
        expected = {
            "last": vectors[:, -1],
            "prompt": vectors[:, len(prompt) - 1],
            "mean": vectors[:, len(prompt) :].mean(dim=1),
        }
        np.testing.assert_allclose(found, expected[place], rtol=2e-3, atol=1e-3)


def test_the_same_layers_are_one_setting_however_they_are_written():
    spellings = ["3, 1,1", [3, 1], np.array([1, 3]), range(1, 4, 2)]
    assert {parse_options(probe_layers=given).probe_layers for given in spellings} == {"1,3"}


@pytest.mark.parametrize(
    ("layers", "cause"),
    [("4", r"0 \(the embedding\) to 3"), ("-1", "such as 4,8,11"), ("", "such as"), ([], "such")],
)
def test_layers_that_the_model_lacks_are_refused(layers, cause):
    with pytest.raises(InputError, match=cause):
        rows_of(ROWS, unlabelled=True, probe_layers=parse_options(probe_layers=layers).probe_layers)
