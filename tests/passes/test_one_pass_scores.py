"""Self-certainty, Chain-of-Embedding and RAUQ, against their definitions on whole matrices."""

import cmath
import math
from functools import cache

import numpy as np
import pytest
import torch

from reslens import Lens
from reslens.storage.records import SCORES, Rows, table_of
from reslens.tasks.analysis.last_analysis import user_scores, with_user_scores
from reslens.tasks.classify.features import features_of
from reslens.tasks.grading.stage import with_columns
from reslens.tasks.signals.traces import Traces
from tests.methods.test_given_and_choices import LENS, MODEL, TOKENIZER, ids, rows_of
from tests.synthetic import synthetic_run
from tests.tiny import WINDOW, tiny_model
from tests.twin import layer_logits

PROMPTS = ["the cat", "the cat", "the quick brown fox " * 7 + "ran", "a dog"]
RESPONSES = ["sat on a dog", "sat on the zq xv", "zq xv 7 " * 3 + "it", "the"]
ROWS = {
    "given": [{"prompt": p, "response": r} for p, r in zip(PROMPTS, RESPONSES, strict=True)],
    "next token": [{"prompt": p} for p in PROMPTS * 3],
    "written": [{"prompt": p} for p in PROMPTS],
    "chosen": [{"prompt": p, "choices": RESPONSES[:2]} for p in PROMPTS],
}
OPTIONS = {"written": {"match": "text", "max_new_tokens": 5}, "chosen": {"choices_column": "c"}}


def answers_in(rows):
    """Each one's row of `predictions`, its rows of `tokens`, and the ids before and in it."""
    for prediction in rows.predictions.to_pylist():
        tokens = [t for t in rows.tokens.to_pylist() if t["example_id"] == prediction["example_id"]]
        yield prediction, tokens, [0, *ids(prediction["prompt"])], [t["token_id"] for t in tokens]


def plain_coe(states):
    def angle(first, second):
        return math.acos(torch.cosine_similarity(first, second, dim=0))

    sizes = states.diff(dim=0).norm(dim=1) / (states[-1] - states[0]).norm()
    angles = [angle(*pair) / angle(states[0], states[-1]) for pair in states.unfold(0, 2, 1).mT]
    in_plane = [cmath.rect(size, turn) for size, turn in zip(sizes, angles, strict=True)]
    return float(sizes.mean()) - np.mean(angles), abs(np.mean(in_plane))


@cache
def stored(kind, lens_layers="all"):
    return rows_of(ROWS[kind], unlabelled=True, lens_layers=lens_layers, **OPTIONS.get(kind, {}))


@pytest.mark.parametrize(
    ("kind", "lens_layers"), [*((kind, "all") for kind in ROWS), ("given", "final")]
)
def test_self_certainty_and_coe_follow_their_definitions(kind, lens_layers):
    rows = stored(kind, lens_layers)
    assert len(rows.predictions) == len(ROWS[kind])
    for prediction, tokens, prompt, answer in answers_in(rows):
        logits, states = layer_logits(MODEL, prompt + answer[:-1])
        expected = plain_coe(states[:, -len(answer) :].mean(1))
        assert (prediction["coe_r"], prediction["coe_c"]) == pytest.approx(expected, abs=1e-4)
        p = logits[-1, -len(answer) :].softmax(1)
        from_uniform = (1 / p.shape[1] / p).log().mean(1).tolist()
        assert [t["self_certainty"] for t in tokens] == pytest.approx(from_uniform, abs=1e-4)


def test_coe_r_is_the_two_step_signals_for_one_token_alone():
    scored = LENS.score(PROMPTS, RESPONSES).to_pylist()
    gaps = [row["negative_coe_r"] - row["negative_step_size"] - row["step_angle"] for row in scored]
    assert [abs(gap) < 1e-5 for gap in gaps] == [row["n_tokens"] == 1 for row in scored]
    assert scored[-1]["n_tokens"] == 1 and "negative_self_certainty" in scored[0]


def test_they_feed_no_classifier():
    rows = stored("given")
    without = {"coe_r": [None] * 4, "coe_c": [None] * 4}
    earlier = Rows(
        with_columns(rows.predictions, **without),
        with_columns(rows.tokens, self_certainty=[None] * len(rows.tokens)),
        with_columns(rows.layers, top_probability=[None] * len(rows.layers)),
    )
    np.testing.assert_equal(*(features_of(Traces.of(each, 3)) for each in (rows, earlier)))


def test_a_score_that_a_user_added_under_one_of_these_names_stays_theirs():
    scores = table_of(SCORES, ({"example_id": n, "signal": "rauq", "value": n} for n in range(4)))
    run = with_user_scores(synthetic_run(4, 3), scores)
    assert user_scores(run, Traces.of(run.rows, 3))["rauq"].tolist() == [0, 1, 2, 3]


@torch.no_grad()
def plain_rauq(model, prompt, answer, alpha=0.2):
    model.set_attn_implementation("eager")
    output = model(torch.tensor([prompt + answer]), output_attentions=True)
    places = range(len(prompt) - 1, len(prompt) + len(answer) - 1)
    p = output.logits[0].softmax(1)[places, answer].tolist()
    depth, scores = len(output.attentions), []
    for layer in range(depth):
        if depth // 3 <= layer <= math.ceil(2 * depth / 3):
            to_previous = output.attentions[layer][0][:, places[1:], places[1:]]  # (head, token)
            confidences = p[:1]
            for own, share in zip(p[1:], to_previous[to_previous.sum(1).argmax()], strict=True):
                confidences.append(alpha * own + (1 - alpha) * float(share) * confidences[-1])
            scores.append(1 - np.log(confidences).mean())
    return max(scores)


@pytest.mark.parametrize(
    ("family", "changes", "work_memory"),
    [
        ("llama", {"num_hidden_layers": 7}, None),
        ("llama", {}, 2**16),  # packs of a few tokens
        ("llama", {}, 1),  # of one
        ("llama", {"attn_implementation": "eager"}, 2**16),
        ("gpt2", {}, 2**16),
        ("mistral", {}, None),  # padded past its window
        ("bloom", {}, None),
    ],
)
def test_rauq_is_that_of_eager_weights(family, changes, work_memory):
    assert len(ids(PROMPTS[2])) > WINDOW
    model = tiny_model(family, **changes)
    lens = Lens(model, TOKENIZER)
    if work_memory:
        lens._executor.replica.engine.work_memory = work_memory
    given = ROWS["given"][:2] if work_memory == 1 else ROWS["given"]
    rows = rows_of(given, lens, unlabelled=True, rauq=True)
    expected = [plain_rauq(model, prompt, answer) for *_, prompt, answer in answers_in(rows)]
    assert rows.predictions["rauq"].to_pylist() == pytest.approx(expected, abs=1e-4)


def test_rauq_of_a_next_token_is_its_cross_entropy_and_one():
    (row,) = LENS.score("the cat", rauq=True).to_pylist()
    assert row["rauq"] == pytest.approx(1 + row["cross_entropy"])


def test_a_model_without_attention_gets_a_warning_in_place_of_rauq():
    with pytest.warns(UserWarning, match="1 answers of several tokens have no RAUQ score"):
        scored = Lens(tiny_model("mamba"), TOKENIZER).score("the", ["cat sat"], rauq=True)
    assert scored["rauq"].to_pylist() == [None]
