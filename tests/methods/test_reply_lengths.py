"""A model that ends its own replies is left to, and a reply without an end is still stopped."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reslens import Lens
from reslens.tasks.grading.rules import RuleGrader
from reslens.tasks.grading.submission import Submission
from reslens.tasks.prompts.token_text import TokenText
from reslens.tasks.replica.draft import _ends_in_loop
from tests.here import run_here
from tests.methods.scripted import ALWAYS_THINKS, CHAT, chat_model, chat_tokenizer, reciting
from tests.methods.test_replies import reply
from tests.stored import select
from tests.tiny import VOCABULARY, tiny_model
from tests.twin import greedy

PROMPTS = ["the", "the cat sat on the mat", "every cloud has a silver lining, and a stitch"]


def prompt_ids(tokenizer, prompt):
    asked = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]


def test_a_chat_model_gets_to_the_answer_that_a_base_model_is_stopped_before():
    said = " zq xv" * 15 + " dog<|end|>"
    row, _ = reply(said, template=CHAT, max_new_tokens=None)
    assert (row["emitted"], row["finish_reason"], row["correct"]) == (said[:-7], "end", True)
    row, _ = reply(said, max_new_tokens=None)
    assert (row["n_tokens"], row["finish_reason"], row["correct"]) == (32, "length", False)


def test_shots_show_a_base_model_where_to_end():
    tokenizer, shots = (
        chat_tokenizer(),
        {"shots": 1, "shots_from": [{"prompt": "a", "answer": "1"}]},
    )
    after = 1 + len(tokenizer.encode("a 1\n\nthe"))
    lens = reciting(" zq xv" * 15 + " dog\n", tokenizer, after)
    assert lens.score("the", answers=["dog"], match="text", **shots)["correct"][0].as_py()


def test_a_thought_goes_on_past_its_usual_length(monkeypatch):
    monkeypatch.setattr("reslens.tasks.methods.method._THINKING_TOKENS", 4)
    said = "zq xv " * 15 + "\n</think>\n\ndog<|end|>"
    row, _ = reply(said, template=ALWAYS_THINKS, thinking=True, max_new_tokens=None)
    assert (row["thinking"], row["emitted"], row["correct"]) == (said[:89], "dog", True)


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_replies_that_outgrow_the_plan_are_the_models_own_up_to_the_contexts_end(
    family, monkeypatch
):
    monkeypatch.setattr("reslens.tasks.methods.method._SEVERAL_LINES_TOKENS", 3)
    sizes = {"vocab_size": VOCABULARY + 1, "max_position_embeddings": 64}
    model, tokenizer = tiny_model(family, **sizes), chat_tokenizer()
    lens, options = Lens(model, tokenizer), {"chat": True, "match": "number", "samples": 2}
    found = lens.score(PROMPTS, answers=["7"] * 3, **options).to_pylist()
    assert [row["finish_reason"] for row in found] == ["length"] * 3
    for prompt, row in zip(PROMPTS, found, strict=True):
        ids = prompt_ids(tokenizer, prompt)
        assert row["emitted"] == TokenText(tokenizer)(*greedy(model, ids, 65 - len(ids)))

    (at_once,) = lens.score(
        PROMPTS[0], answers=["7"], max_new_tokens=found[0]["n_tokens"], **options
    ).to_pylist()
    for score in ("cross_entropy_area", "coe_r", "semantic_entropy"):
        assert at_once[score] == pytest.approx(found[0][score], abs=1e-3)


def test_a_reply_leaves_room_for_the_question_that_follows_it():
    model = tiny_model(vocab_size=VOCABULARY + 1, max_position_embeddings=128)
    scored = Lens(model, chat_tokenizer()).score(
        "the", answers=["7"], chat=True, match="text", p_true=True
    )
    assert scored["n_tokens"][0].as_py() > 32 and scored["p_true"].null_count == 0


def test_short_replies_are_written_as_many_at_once_as_under_a_small_limit():
    model, shapes = chat_model(), []
    model.generation_config.eos_token_id = list(range(VOCABULARY + 1))
    lens = Lens(model, chat_tokenizer(), work_memory=2)
    model.model.layers[0].register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    prompts = [f"{number} zq" for number in range(100)]
    by_limit = {}
    for limit in (500 - 40, 32, None):
        shapes.clear()
        lens.score(prompts, chat=True, match="text", max_new_tokens=limit)
        by_limit[limit] = list(shapes)
    assert by_limit[None] == by_limit[32] != by_limit[500 - 40]


def test_a_reply_in_a_loop_is_stopped_counted_as_wrong_and_reported(tmp_path):
    tokenizer, model = chat_tokenizer(), tiny_model(vocab_size=VOCABULARY + 1, num_hidden_layers=1)
    with torch.no_grad():  # whatever it reads, it says "7"
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.fill_(1)
        model.lm_head.weight[tokenizer.encode("7")[0]] = 1
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    rows, db = [{"prompt": "the", "answer": "dog"}], tmp_path / "r.duckdb"
    result = run_here(tmp_path / "model", rows, db, chat=True, match="text")
    stored = select(db, "SELECT n_tokens, finish_reason, correct FROM predictions")
    assert stored == [(256, "loop", False)] and result.summary["cut_off"] == 1
    assert "1 of 1 replies kept repeating" in result.summary["warnings"][0]

    lens = Lens(model, tokenizer)
    (row,) = lens.score("the", chat=True, match="text", max_new_tokens=290).to_pylist()
    assert (row["n_tokens"], row["finish_reason"]) == (290, "length")


@given(st.integers(0, 300), st.integers(1, 120), st.integers(0, 600))
def test_a_loop_is_one_passage_four_times_over_256_tokens(n_before, period, n_repeating):
    token_ids = [-1 - at for at in range(n_before)] + [at % period for at in range(n_repeating)]
    assert _ends_in_loop(token_ids) == (n_repeating >= max(256, 4 * period))


@pytest.mark.parametrize("match", ["number", "math"])
@pytest.mark.parametrize(
    ("said", "correct_if_cut_off"),
    [
        ("She has 16 eggs and 2 more, 18 in all, of which she sells", False),
        ("We start with the 18 eggs that", False),
        ("So it is \\boxed{18}. To check, 9 + 9 makes", True),
        ("9 + 9\n#### 18\nQ: Tom has", True),
        (" 18 and the", True),
        ("The answer is 18. The answer is 18. The", True),
    ],
)
def test_a_number_in_the_middle_of_the_working_is_no_answer(match, said, correct_if_cut_off):
    submissions = [Submission(0, "", said, ["18"], why) for why in ("end", "length", "loop")]
    grades = [grade.correct for grade in RuleGrader.of(match).grade(submissions)]
    assert grades == [True, correct_if_cut_off, correct_if_cut_off]


def test_a_run_grades_a_reply_that_was_cut_off_as_one():
    row, _ = reply(" 3 or 4 so 9</s>", answer="4", match="number", max_new_tokens=7)
    assert row["emitted"].startswith(" 3 or 4") and "9" not in row["emitted"]
    assert not row["correct"]
