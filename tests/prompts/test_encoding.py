import re
from dataclasses import replace

import pytest

from reslens import InputError
from reslens.tasks.data.example import Example
from reslens.tasks.models.facts import PlainTokenizer
from reslens.tasks.prompts.encoded import Encoded
from reslens.tasks.prompts.encoding import PromptEncoder
from reslens.tasks.prompts.template import Template
from tests.here import method
from tests.tiny import VOCABULARY, tiny_tokenizer

CHAT = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '[' + m.content + ']' if m.role == 'user' else ' ' + m.content }}{% endfor %}"
)
UNKNOWN = ["choices[0]", "first name", "first-name", "meta.topic", "prompt!r", "prompt:>9", "тема"]


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tokenizer(request):
    return tiny_tokenizer(request.param, chat_template=CHAT)


def encode(tokenizer, prompt, *answers, length=64, vocabulary=VOCABULARY, **settings):
    template = settings.get("template") and Template.parse(settings["template"])
    encoder = PromptEncoder(tokenizer, method(**settings), length, vocabulary, template)
    return encoder.encode([Example(example_id=0, prompt=prompt, answers=answers)])[0]


def spelled(tokenizer, encoded):
    return tokenizer.decode([*encoded.prompt_ids[1:], *encoded.answer_ids[0]])


def test_stray_spaces_at_the_joint_change_nothing(tokenizer):
    clean = encode(tokenizer, "the cat", "sat")
    assert [*clean.prompt_ids, *clean.answer_ids[0]] == [0, *tokenizer.encode("the cat sat")]
    for stray in (
        encode(tokenizer, "the cat ", " sat"),
        encode(tokenizer, "the", "sat", template="{prompt} cat "),
    ):
        assert replace(stray, example=clean.example) == clean


@pytest.mark.parametrize(
    ("prompt", "answer", "whole"),
    [
        ("the cat\n", "sat", "the cat\nsat"),
        ("the cat.\n\n", "Question", "the cat.\n\nQuestion"),
        ("the cat", ".", "the cat."),
        ("state-of-the-", "art", "state-of-the-art"),
        ("the cat -", "sat", "the cat - sat"),
        ("about $", "1", "about $1"),
        ("about 5 €", "each", "about 5 € each"),
        ('he said "', "the", 'he said "the'),
        ('he said "no"', "and", 'he said "no" and'),
        ("the cats'", "mat", "the cats' mat"),
        ("the cat (", "a", "the cat (a"),
        ("首都は", "東京", "首都は東京"),
        ("it is", ".NET", "it is .NET"),
    ],
)
def test_the_answer_gets_a_space_only_where_writing_has_one(tokenizer, prompt, answer, whole):
    encoded = encode(tokenizer, prompt, answer)
    assert list(encoded.prompt_ids) == [0, *tokenizer.encode(prompt)]
    assert spelled(tokenizer, encoded) == whole


def test_there_is_one_start_token_or_on_request_none(tokenizer):
    for prompt, options in [("cat", {}), ("<s>cat", {}), ("cat", {"chat": True})]:
        assert encode(tokenizer, prompt, "x", **options).prompt_ids.count(0) == 1
    assert 0 not in encode(tokenizer, "cat", "x", bos=False).prompt_ids
    assert 0 not in encode(tokenizer, "cat", "x", bos=False, chat=True).prompt_ids


def test_a_chat_answer_is_spaced_as_the_template_spaces_it(tokenizer):
    assert spelled(tokenizer, encode(tokenizer, "cat", "dog", chat=True)).endswith("[cat] dog")


def test_chat_without_a_template_is_refused():
    with pytest.raises(InputError, match="--chat needs a chat template"):
        encode(tiny_tokenizer(), "cat", "dog", chat=True)


def test_a_special_tokens_text_is_that_token_on_every_path(tokenizer):
    plain = PlainTokenizer(tokenizer.backend_tokenizer.to_str(), 0)
    found = encode(tokenizer, "a</s>b", "x")
    assert 1 in found.prompt_ids
    assert encode(plain, "a</s>b", "x") == found
    assert 1 in encode(tokenizer, "a</s>b", "x", chat=True).prompt_ids


@pytest.mark.parametrize(
    ("prompt", "answers", "options", "reason"),
    [
        ("", ["x"], {}, "the prompt is empty"),
        (" ", ["x"], {"template": "Q: {prompt}"}, "the prompt is empty"),
        ("cat", [], {}, "the answer is empty"),
        ("cat", [" "], {}, "the answer is empty"),
        ("cat", ["zebra crossing"], {"single_token": True}, "not one token"),
        ("zq " * 40, ["x"], {}, "past the model's context length of 64"),
        ("cat", ["x"], {"match": "text", "max_new_tokens": 64}, "--max-new-tokens"),
        ("the cat", ["x"], {"vocabulary": 100}, "the model does not"),
    ],
)
def test_what_cannot_be_scored_has_a_reason(tokenizer, prompt, answers, options, reason):
    assert reason in encode(tokenizer, prompt, *answers, **options).reason


def test_a_prompt_that_just_fills_the_context_is_kept(tokenizer):
    size = len(encode(tokenizer, "the cat sat on", "the").prompt_ids)
    assert isinstance(encode(tokenizer, "the cat sat on", "the", length=size), Encoded)
    assert encode(tokenizer, "the cat sat on", "the", length=size - 1).reason


def test_a_template_fills_columns_once_and_leaves_other_braces():
    text = '{topic}: {question} {prompt} {{prompt}} {0} {"a": {"b": 1}} {none}'
    template = Template.parse(text, {"prompt": "question"}, ["topic", "none"])
    row = Example(example_id=0, prompt="{topic} {0}", extra='{"topic": "{prompt}", "none": null}')
    assert template.fill(row) == '{prompt}: {topic} {0} {topic} {0} {prompt} {0} {"a": {"b": 1}} '


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{promt}", "no column 'promt' for --template; the columns are 'prompt'"),
        ("Q:", "must hold"),
        *[(f"{{prompt}} {{{name}}}", re.escape(f"Write {{{{{name}}}}}")) for name in UNKNOWN],
    ],
)
def test_a_template_that_cannot_be_filled_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        Template.parse(text)


def test_a_template_reaches_into_lists_and_objects():
    text = "{ q } {options[1]} {options[-1]} {meta.a[0]} {meta['a'][0]} {csv[0]} {{options[0]}}"
    template = Template.parse(text, {"prompt": "q", "choices": "options"}, ["meta", "csv"])
    row = Example(
        example_id=0, prompt="Q", choices=["x", "y", "z"], extra='{"meta":{"a":["m"]},"csv":"[7]"}'
    )
    assert template.fill(row) == "Q y z m m 7 {options[0]}"
    with pytest.raises(InputError, match=r"\{options\[1\]\} is not in this row"):
        template.fill(replace(row, choices=["x"]))


@pytest.mark.parametrize("answer", ["] )", "東京"])
def test_an_answer_that_needs_no_space_may_have_one(tokenizer, answer):
    found = encode(tokenizer, "A:", answer)
    spellings = [tokenizer.decode([*found.prompt_ids[1:], *ids]) for ids in found.answer_ids]
    assert (spellings, found.answer_of) == ([f"A:{answer}", f"A: {answer}"], [0, 0])
