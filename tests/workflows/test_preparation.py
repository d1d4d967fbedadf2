"""What is settled before any weights load: the shots, and room for a reply."""

import pytest

from reslens import InputError
from reslens.tasks.data.example import examples_of
from reslens.tasks.prompts.sharding import make_shards
from tests.here import job_here
from tests.methods.scripted import chat_model, chat_tokenizer

LOGGED = {"response_column": "completion", "label_column": "bad", "label_means": "wrong"}
LOG = [{"prompt": "the dog", "completion": "ran", "bad": 0}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    chat_model().save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return folder


def turn(role, content):
    return {"role": role, "content": content}


def last_prompt(job):
    (found,) = job.encoder.encode(examples_of(job.data.table)[-1:])
    return chat_tokenizer().decode(found.prompt_ids, skip_special_tokens=True)


def skipped(job):
    return make_shards(job.data.table, job.encoder, 1000).skipped["example_id"].to_pylist()


@pytest.mark.parametrize(
    "shot",
    [
        {"prompt": "the cat", "answer": "sat"},
        {"prompt": "the cat", "completion": "sat", "bad": 0},
        {"prompt": "the cat", "completion": "flew", "bad": 1, "answer": "sat"},
        {"messages": [turn("user", "the cat"), turn("assistant", "sat")]},
    ],
)
def test_a_shot_shows_its_right_answer_whatever_form_it_has(model, shot):
    job = job_here(model, LOG, shots=1, shots_from=[shot], **LOGGED)
    assert last_prompt(job) == "the cat sat\n\nthe dog"


def test_an_answer_that_is_labelled_wrong_is_no_shot(model):
    shot = {"prompt": "the cat", "completion": "flew", "bad": 1}
    with pytest.raises(InputError, match="lacks a prompt or a correct answer"):
        job_here(model, LOG, shots=1, shots_from=[shot], **LOGGED)


def test_an_unlabelled_run_takes_the_answers_of_its_own_shots(model):
    rows = [{"prompt": "the cat", "answer": "sat"}, {"prompt": "the dog", "answer": None}]
    assert last_prompt(job_here(model, rows, shots=1, unlabelled=True)) == "the cat sat\n\nthe dog"


def test_a_shots_question_is_another_with_other_choices_or_another_system_turn(model):
    choices = (["cat", "dog"], ["fox", "mat"], ["dog", "cat"])
    rows = [{"prompt": "the", "choices": own, "answer": "A"} for own in choices]
    assert skipped(job_here(model, rows, shots=1, choices_column="choices")) == [0, 2]
    asked = [[turn("system", text), turn("user", "the")] for text in ("cat", "dog", "cat")]
    rows = [{"messages": own, "answer": "sat"} for own in asked]
    assert skipped(job_here(model, rows, shots=1)) == [0, 2]


def test_a_length_of_reply_is_refused_if_it_leaves_room_for_no_prompt(model):
    rows = [{"prompt": "the cat " * 5, "answer": "sat"}, {"prompt": "the", "answer": "dog"}]
    length = job_here(model, rows).model.facts.context_length
    assert skipped(job_here(model, rows, match="text", max_new_tokens=length - 2)) == [0]
    with pytest.raises(InputError, match="lower --max-new-tokens"):
        job_here(model, rows, match="text", max_new_tokens=length)


def test_a_length_of_reply_that_has_no_effect_is_named(model, caplog):
    job_here(model, [{"prompt": "the"}], unlabelled=True, max_new_tokens=5)
    assert "--max-new-tokens is ignored" in caplog.text


def test_a_template_reaches_choices_as_the_hub_and_pandas_write_them(model):
    options = {"template": "{prompt} {choices.text[1]}", "answer_column": "answer"}
    choices = {"text": ["cat", "dog"], "label": ["A", "B"]}
    for cell in (choices, repr(choices)):
        for column in ("choices", None):
            rows = [{"prompt": "the", "choices": cell, "answer": "A"}]
            assert last_prompt(job_here(model, rows, choices_column=column, **options)) == "the dog"


def test_an_entailment_model_that_no_pass_would_use_is_refused(model):
    rows = [{"prompt": "the", "answer": "cat", "context": "the cat"}]
    with pytest.raises(InputError, match="--entailment-model has nothing to judge"):
        job_here(model, rows, context_column="context", match="exact", entailment_model="a/b")


@pytest.mark.parametrize(
    ("answer", "options", "match"),
    [
        ("9 * 2 = 18\n#### 18", {}, "number"),
        (r"So it is $\boxed{\frac{1}{2}}$.", {}, "math"),
        ("9 * 2 = 18\n#### 18", {"match": "text"}, "text"),
        ("18", {}, "exact"),
    ],
)
def test_a_worked_solution_is_graded_by_its_result(model, answer, options, match):
    job = job_here(model, [{"question": "the cat", "answer": answer}], **options)
    assert job.info.settings.match == match


def test_a_server_is_told_of_tools_in_the_text_that_the_model_then_reads(model):
    tools = [{"name": "weather", "description": "The forecast."}]
    rows = [{"messages": [turn("user", "the cat")], "tools": tools, "answer": "sat"}]
    job = job_here(model, rows, server="http://127.0.0.1:9/v1", server_model="m")
    (asked,) = job.encoder.conversation(examples_of(job.data.table)[0])
    assert asked.keys() == {"role", "content"}
    assert "The forecast." in asked["content"] and asked["content"].endswith("\n\nthe cat")
