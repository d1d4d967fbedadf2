"""Given answers, choices and what is stored beside them, against the plainest computation."""

import math

import numpy as np
import pandas as pd
import pytest

from reslens import InputError, Lens
from reslens.core.options import Options
from reslens.storage.records import matrix_of
from reslens.workflows.job.job_data import given_data
from tests import here
from tests.methods.scripted import surprise
from tests.methods.test_generation import twins_along
from tests.methods.test_scoring import MODEL, TOKENIZER
from tests.tiny import tiny_model
from tests.twin import assert_layers_match, layer_logits

LENS = Lens(MODEL, TOKENIZER)
CHOICES = ["the", "zq xv", "the quick brown fox", "a"]


def ids(text):
    return TOKENIZER.encode(text)


def rows_of(examples, lens=LENS, **options):
    executor = lens._executor
    job = executor.job("score", given_data(here.examples(examples)), Options(**options))
    return executor.collect(job, pytest.fail)


def test_a_given_answer_has_every_layer_at_every_token_and_is_graded():
    examples = [
        {"prompt": "the cat", "response": r, "answers": ["mat"]} for r in ("sat on", "a Mat")
    ]
    rows = rows_of(examples)
    assert rows.predictions["correct"].to_pylist() == [False, True]
    context = [0, *ids("the cat")]
    twins = twins_along(context, ids(" sat on")) + twins_along(context, ids(" a Mat"))
    assert_layers_match(rows.layers, twins)
    expected = [surprise(MODEL, context, ids(text)) for text in (" sat on", " a Mat")]
    assert rows.predictions["sequence_cross_entropy"].to_pylist() == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("family", ["mistral", "bloom"])
def test_an_answer_past_the_packed_length_is_the_same_in_little_memory(family):
    model, text = tiny_model(family), "zq xv 7 " * 12
    (row,) = Lens(model, TOKENIZER, work_memory=1).score("the", [text.strip()]).to_pylist()
    expected = surprise(model, [0, *ids("the")], ids(" " + text.strip()))
    assert row["sequence_cross_entropy"] == pytest.approx(expected, 1e-4) and row["correct"] is None


@pytest.mark.parametrize("score", ["sum", "per-character", "per-token"])
def test_the_choice_with_the_highest_score_is_the_answer(score):
    example = {"prompt": "the cat", "choices": CHOICES, "answers": ["a"], "expected_choice": 3}
    rows = rows_of([example], choices_column="c", choice_score=score)
    context, spelled = [0, *ids("the cat")], [ids(f" {choice}") for choice in CHOICES]
    sums = np.array([-surprise(MODEL, context, tokens) for tokens in spelled])
    sizes = {
        "sum": 1,
        "per-character": list(map(len, CHOICES)),
        "per-token": list(map(len, spelled)),
    }
    best = int(np.argmax(sums / np.array(sizes[score])))
    assert rows.choices["log_probability"].to_pylist() == pytest.approx(sums, 1e-4)
    assert rows.choices["chosen"].to_pylist() == [at == best for at in range(4)]
    assert rows.choices["expected"].to_pylist() == [False, False, False, True]
    assert rows.choices["layer_probabilities"].null_count == 4
    (row,) = rows.predictions.to_pylist()
    assert (row["emitted"], row["expected"], row["correct"]) == (CHOICES[best], "a", best == 3)
    assert_layers_match(rows.layers, twins_along(context, spelled[best]))


def test_one_token_choices_have_a_probability_at_each_layer_and_are_drawn_by_it():
    example = {"prompt": "the cat", "choices": ["the", "a", "of"]}
    rows = rows_of([example], choices_column="c", unlabelled=True, samples=1000)
    logits, _ = layer_logits(MODEL, [0, *ids("the cat")])
    expected = logits[:, -1].softmax(1)[:, ids(" the a of")].T.numpy()
    np.testing.assert_allclose(rows.choices["layer_probabilities"].to_pylist(), expected, rtol=1e-3)
    drawn = rows.samples["text"].to_pylist()
    shares = [drawn.count(choice) / 1000 for choice in example["choices"]]
    assert shares == pytest.approx(expected[:, -1] / expected[:, -1].sum(), abs=0.05)


def test_states_are_at_the_answers_last_token_and_embeddings_are_the_models():
    rows = rows_of([{"prompt": "the cat", "response": "sat on"}], unlabelled=True, probe=True)
    _, vectors = layer_logits(MODEL, [0, *ids("the cat sat on")])
    assert rows.states["layer"].to_pylist() == [1, 2, 3]
    np.testing.assert_allclose(
        matrix_of(rows.states["state"]), vectors[1:, -1], rtol=2e-3, atol=1e-3
    )
    assert rows.embeddings["token_id"].to_pylist() == sorted(ids(" sat on"))
    own = MODEL.get_input_embeddings().weight[sorted(ids(" sat on"))].detach().half()
    np.testing.assert_array_equal(matrix_of(rows.embeddings["embedding"]), own)


def test_a_next_token_state_does_not_depend_on_the_expected_answer():
    said = rows_of([{"prompt": "the cat"}], unlabelled=True, probe=True)
    longer = said.predictions["emitted"][0].as_py() + " zq xv"
    assert rows_of([{"prompt": "the cat", "answers": [longer]}], probe=True).states["state"][
        0
    ].as_py() == pytest.approx(said.states["state"][0].as_py(), abs=1e-2)


def test_p_true_is_the_surprise_at_true_after_the_answer_and_the_question():
    (row,) = LENS.score("the cat", ["sat"], p_true=True).to_pylist()
    asked = ids("\nIs the answer above true? Answer True or False.\nAnswer:")
    expected = surprise(MODEL, [0, *ids("the cat sat"), *asked], ids(" True"))
    assert (row["p_true"], row["p_true_tokens"]) == (pytest.approx(expected, 1e-4), len(asked))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"responses": ["a", "b"]}, "1 prompts have 2 responses"),
        ({"responses": [3]}, "must be strings"),
        ({"responses": ["a"], "choices": [["a"]]}, "not both"),
        ({"choices": [["a", "b"]], "answers": ["c"]}, "none of its choices"),
        ({"choices": [["a", "b"]], "match": "text"}, "--match grades replies"),
        ({"choice_score": "per-token"}, "goes with --choices-column"),
        ({"entailment_model": "x"}, "goes with --samples"),
        ({"probe": "no"}, "--probe no"),
        ({"samples": math.inf}, "--samples inf"),
        ({"choices": ["yes"]}, "a list of strings for each prompt"),
        ({"shots": 2}, "needs --shots-from"),
    ],
)
def test_score_refuses_what_does_not_go_together(arguments, cause):
    with pytest.raises(InputError, match=cause):
        LENS.score(["the cat"], **arguments)


def test_score_tidies_a_prompt_as_a_run_does_and_takes_no_whole_table():
    untidy, tidy = LENS.score([" cafe\u0301\xa0is\r\nthe", "café is\nthe"], ["cat"] * 2).to_pylist()
    assert (untidy["prompt"], untidy["prompt_tokens"]) == (tidy["prompt"], tidy["prompt_tokens"])
    assert untidy["cross_entropy"] == pytest.approx(tidy["cross_entropy"])
    with pytest.raises(InputError, match="rows hold their own columns"):
        LENS.score(pd.DataFrame({"q": ["the", "a"], "a": ["cat", "dog"]}), ["cat", "dog"])
