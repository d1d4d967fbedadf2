"""Conversations against the tokenizer's own `apply_chat_template`."""

import json

import pytest
from transformers import AutoTokenizer

from reslens import InputError
from reslens.tasks.data.example import Example, examples_table
from reslens.tasks.prompts.encoded import Encoded
from reslens.tasks.prompts.encoding import PromptEncoder
from reslens.tasks.prompts.shots import Shot
from reslens.tasks.prompts.template import Template
from tests.here import method
from tests.methods.scripted import ALWAYS_THINKS, CHAT, chat_tokenizer


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(texts)]


def system(text):
    return [{"role": "system", "content": text}]


@pytest.fixture(scope="module", params=["bytes", "sentencepiece", "real"])
def tokenizer(request, hub_model):
    if request.param == "real":
        return AutoTokenizer.from_pretrained(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    return chat_tokenizer(kind=request.param)


def encoder(tokenizer, shots=(), template=None, **options):
    chosen = method(chat=True, unlabelled=True, **options)
    return PromptEncoder(tokenizer, chosen, None, 10**6, template, shots)


def encode(encoder, messages, response=None):
    row = {"prompt": messages[-1]["content"], "messages": json.dumps(messages), "answers": []}
    return encoder.encode([Example(example_id=0, response=response, **row)])[0]


def own_tokens(tokenizer, messages, asking=True):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=asking)["input_ids"]


def test_a_conversation_has_the_templates_own_tokens(tokenizer):
    messages = system("Be brief.") + turns("the cat ", "sat\n", "東京?")
    assert list(encode(encoder(tokenizer), messages).prompt_ids) == own_tokens(tokenizer, messages)


@pytest.mark.parametrize("response", ["the mat", "\n\nthe mat ", " a. b\nc", "."])
def test_a_closing_turn_has_them_too_up_to_the_end_of_its_turn(tokenizer, response):
    found = encode(encoder(tokenizer, response_column="r"), turns("a", "b", "c"), response)
    ours = [*found.prompt_ids, *found.continuation_ids[0]]
    own = own_tokens(tokenizer, turns("a", "b", "c", response), asking=False)
    assert ours == own[: len(ours)] and own[len(ours)] in tokenizer.get_added_vocab().values()
    assert tokenizer.decode(found.continuation_ids[0]).strip() == response.strip()


def test_system_and_shots_are_turns_before_the_templated_question(tokenizer):
    made = encoder(
        tokenizer, [Shot(turns("Q: 1"), "one")], Template.parse("Q: {prompt}"), system="Count."
    )
    expected = system("Count.") + turns("Q: 1", "one", "a", "b", "Q: 2")
    found = encode(made, system("Replaced.") + turns("a", "b", "2"))
    assert list(found.prompt_ids) == own_tokens(tokenizer, expected)
    assert encode(made, turns("1")).reason == "it is one of the shots"
    assert isinstance(encode(made, turns("a", "b", "1")), Encoded)


def test_todays_date_is_fixed_and_recorded():
    made = encoder(chat_tokenizer("{{ strftime_now('%d %b %Y') }}" + CHAT))
    assert made.chat.asking(turns("a")).startswith("01 Jan 2025")
    assert made.identities == {"chat_date": "2025-01-01"}
    assert encoder(chat_tokenizer()).identities == {}


def test_thinking_is_off_unless_asked_for_however_the_template_opens_it():
    switched = chat_tokenizer(CHAT + "{% if enable_thinking is not false %}think!{% endif %}")
    assert "think!" not in encoder(switched).chat.asking(turns("a"))
    assert "think!" in encoder(switched, thinking=True).chat.asking(turns("a"))
    assert revised_rules(encoder(switched)) == ["answer_start"]
    forced = chat_tokenizer(ALWAYS_THINKS)
    assert encoder(forced).chat.asking(turns("a")).endswith("<think>\n\n</think>\n\n")
    assert revised_rules(encoder(forced)) == ["answer_start"]
    assert encoder(forced, thinking=True).chat.asking(turns("a")).endswith("<think>\n")


def test_a_logged_responses_thinking_is_context_and_not_answer():
    tokenizer = chat_tokenizer()
    made = encoder(tokenizer, response_column="r")
    found = encode(made, turns("a"), "<think>\nthe dog\n</think>\n\nthe cat")
    assert (found.thinking, tokenizer.decode(found.continuation_ids[0])) == ("the dog", "the cat")
    assert tokenizer.decode(found.prompt_ids).endswith("the dog\n</think>\n\n")


def test_what_the_template_rejects_is_named():
    strict = "{% if messages|length > 4 %}{{ raise_exception('too long') }}{% endif %}" + CHAT
    assert "too long" in encode(encoder(chat_tokenizer(strict)), turns(*"abcde")).reason
    deaf = CHAT.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(InputError, match="leaves a system turn out"):
        encoder(chat_tokenizer(deaf), system="Be brief.")


@pytest.mark.parametrize(
    ("response", "said"),
    [
        ("fox<|end|>\n", "fox"),
        ("use </think> here", None),
        ("use `</think>` here", None),
        ("a dog</think>\n\nfox", "fox"),
        ("a dog</think>fox", "fox"),
    ],
)
def test_a_logs_marks_are_not_part_of_the_answer(response, said):
    tokenizer = chat_tokenizer()
    found = encode(encoder(tokenizer, response_column="r"), turns("a"), response)
    assert found.given_text == tokenizer.decode(found.continuation_ids[0]) == (said or response)


def test_the_space_after_thinking_belongs_to_the_answers_first_token():
    tokenizer = chat_tokenizer()
    found = encode(encoder(tokenizer, response_column="r"), turns("a"), "a dog\n</think> fox")
    assert (found.thinking, found.given_text) == ("a dog", "fox")
    assert tokenizer.decode(found.continuation_ids[0]) == " fox"


def test_a_given_answers_samples_follow_the_open_question():
    tokenizer = chat_tokenizer(ALWAYS_THINKS)
    found = encode(encoder(tokenizer, response_column="r", samples=1), turns("a"), "fox")
    assert tokenizer.decode(found.question_ids).endswith("assistant\n<think>\n\n</think>\n\n")


def revised_rules(made):
    made.check(examples_table([Example(example_id=0, prompt="a")]))
    return [rule for rule, version in made.rule_versions.items() if version > 1]


def test_the_rule_that_moves_an_answer_is_in_the_id_only_where_it_applies():
    moved = CHAT.replace(
        "{{ m.content | trim }}", "{{ '<final>' if m.role == 'assistant' }}{{ m.content }}"
    )
    for options in ({}, {"response_column": "r"}, {"match": "text"}):
        assert revised_rules(encoder(chat_tokenizer(), **options)) == []
    assert revised_rules(encoder(chat_tokenizer(moved))) == ["answer_start"]
