"""`--probe-layers` and `--probe-at`, against hooks on the model."""

import numpy as np
import pyarrow.compute as pc
import pytest

from reslens import InputError
from reslens.core.option_parsing import parse_options
from reslens.storage.records import matrix_of
from reslens.tasks.signals.hidden_states import states_in, with_states_column
from tests.methods.test_given_and_choices import LENS, MODEL, ids, rows_of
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


def test_score_gives_the_states_as_one_array_with_their_labels_and_groups():
    prompts, responses = [row["prompt"] for row in ROWS], [row["response"] for row in ROWS]
    scored = LENS.score(prompts, responses, answers=["mat", "city"], probe_layers=[3, 0])
    found = states_in(scored.take([1, 0]))
    _, vectors = layer_logits(MODEL, [0, *ids("the city")])
    np.testing.assert_allclose(found.array[0], vectors[[0, 3], -1], rtol=2e-3, atol=1e-3)
    assert (found.layers, found.example_id.tolist()) == ([0, 3], [1, 0])
    assert found.correct.dtype == bool and found.correct.tolist() == [True, False]
    assert found.group_id.tolist() == scored["group_id"].to_pylist()[::-1]
    assert np.array_equal(np.array(scored["states"].to_pylist()), found.array[::-1])
    assert len(scored.to_pandas()["states"][0]) == 2
    with pytest.raises(InputError, match="probe=True"):
        states_in(LENS.score(prompts, responses))


def test_an_answer_without_states_keeps_its_row_and_is_left_out_of_the_array():
    rows = rows_of(ROWS, unlabelled=True, probe=True)
    scored = with_states_column(rows.predictions, rows.states.filter(pc.field("example_id") == 1))
    assert len(scored) == 2 and scored["states"].null_count == 1
    assert (states_in(scored).example_id.tolist(), list(states_in(scored).correct)) == ([1], [None])


def test_every_answer_to_a_prompt_gets_the_same_state_at_the_prompt():
    """The first answer joins the prompt's last token, and the second follows a thought."""
    assert ids("the cat")[: len(ids("the ca"))] != ids("the ca")
    responses = ["t sat", "<think>a</think> dog", " dog"]
    examples = [{"prompt": "the ca", "response": response} for response in responses]
    rows = rows_of(examples, unlabelled=True, verbatim=True, probe_layers="2", probe_at="prompt")
    _, vectors = layer_logits(MODEL, [0, *ids("the ca")])
    expected = np.tile(vectors[2, -1], (3, 1))
    np.testing.assert_allclose(matrix_of(rows.states["state"]), expected, rtol=2e-3, atol=1e-3)
