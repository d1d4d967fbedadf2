"""Where each kind of chat template starts an answer. The expected texts are written out here."""

from typing import NamedTuple

import pytest

from reslens import InputError
from tests.methods.scripted import chat_tokenizer, reciting, surprise
from tests.prompts.templated import lens_for, tokenizer_for, two_word_model
from tests.prompts.test_chat import encode, encoder, turns

QUESTION = "Is ice cold?"
LOGGED = "<think>\nHm.\n</think>\n\n"  # as the loader hands a logged thought over


class Form(NamedTuple):
    """What follows the question."""

    answer: str  # up to an answer
    thought: str | None = None  # up to an answer that follows the thought "Hm."


_CHATML = "<|im_end|>\n<|im_start|>assistant\n"
_QWEN3 = Form(f"{_CHATML}<think>\n\n</think>\n\n", f"{_CHATML}<think>\nHm.\n</think>\n\n")
_FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
REAL = {
    "deepseekv3": Form(
        "<｜Assistant｜><think>\n\n</think>\n\n",
        "<｜Assistant｜><think>\nHm.\n</think>\n\n",
    ),
    "gemma3": Form("<end_of_turn>\n<start_of_turn>model\n"),
    "glm4moe": Form(
        "/nothink<|assistant|>\n<think></think>\n", "<|assistant|>\n<think>Hm.</think>\n"
    ),
    "gptoss": Form(_FINAL, f"<|end|><|start|>assistant<|channel|>analysis<|message|>Hm.{_FINAL}"),
    "llama3_1": Form("<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"),
    "nemotron_3_nano": Form(f"{_CHATML}<think></think>", f"{_CHATML}<think>\nHm.\n</think>\n"),
    "phi3": Form("<|end|>\n<|assistant|>\n"),
    "qwen2_5": Form(_CHATML),
    "qwen3": _QWEN3,
    "qwen3_5_think": _QWEN3,
}


def written(reply="{{ m.content }}", prompt=""):
    """A template with this body of an assistant's turn, and this end of its generation prompt."""
    return (
        "{% for m in messages %}<{{ m.role }}>"
        "{% if m.role == 'assistant' %}" + reply + "{% else %}{{ m.content }}{% endif %}<end>"
        "{% endfor %}{% if add_generation_prompt %}<assistant>" + prompt + "{% endif %}"
    )


CHANNELS = written(
    "{% if m.thinking %}<aside>{{ m.thinking }}<end><assistant>{% endif %}<final>{{ m.content }}"
)
_EMPTY = "<|channel>thought\n<channel|>"
_GEMMA4 = Form(_EMPTY, "<|channel>thought\nHm.<channel|>")
KINDS = {
    "channels": (CHANNELS, Form("<final>", "<aside>Hm.<end><assistant><final>")),
    "an empty thought in the prompt alone": (
        written(prompt="{% if not enable_thinking %}" + _EMPTY + "{% endif %}"),
        _GEMMA4,
    ),
    "and no switch for it": (written(prompt=_EMPTY), _GEMMA4),
    "unknown tags behind a switch": (
        written(prompt="<muse>{% if not thinking %}</muse>{% endif %}"),
        Form("<muse></muse>", "<muse>Hm.</muse>"),
    ),
    "unknown tags that are always opened": (
        written("{{ m.content.split('</muse>')[-1] }}", "<muse>\n"),
        Form("<muse>\n\n</muse>", "<muse>\nHm.\n</muse>"),
    ),
    "marks of several tags": (
        written(
            "{% if m.reasoning %}<open>think<sep>{{ m.reasoning }}<close>{% endif %}"
            "<open>say<sep>{{ m.content }}",
            "<open>{{ 'think' if enable_thinking else 'say' }}<sep>",
        ),
        Form("<open>say<sep>", "<open>think<sep>Hm.<close><open>say<sep>"),
    ),
    "content printed as JSON": (
        written("{{ m.content if m.content is string else m.content | map('tojson') | join }}"),
        Form(""),
    ),
}


def assert_one_score(template, form, response_template=None):
    """As a reply, as a choice and as a given answer; and a given thought is context."""
    lens, tokenizer = lens_for(template, response_template), tokenizer_for(template)
    (reply,) = lens.score(QUESTION, chat=True, match="text", max_new_tokens=3).to_pylist()
    text = reply["emitted"]
    (choice,) = lens.score(QUESTION, chat=True, choices=[[text, text + "?"]]).to_pylist()
    given, thoughtful = lens.score([QUESTION] * 2, [text, LOGGED + text], chat=True).to_pylist()

    def by_hand(after_question, thinking):
        options = {"enable_thinking": thinking, "thinking": thinking, "tokenize": False}
        whole = tokenizer.apply_chat_template(
            turns(QUESTION), add_generation_prompt=True, **options
        )
        before = whole.partition(QUESTION)[0].replace(today, "2025-01-01")
        prompt = tokenizer.encode(before + QUESTION + after_question)
        return pytest.approx(surprise(two_word_model(), prompt, tokenizer.encode(text)), abs=1e-4)

    today = tokenizer.apply_chat_template(
        turns(QUESTION), chat_template="{{ strftime_now('%Y-%m-%d') }}", tokenize=False
    )
    expected = by_hand(form.answer, thinking=False)
    for row in (reply, choice, given):
        assert (row["emitted"], row["n_tokens"]) == (text, 3)
        assert row["sequence_cross_entropy"] == expected
    assert (thoughtful["thinking"], thoughtful["emitted"]) == ("Hm.", text)
    after_thought = form.thought or form.answer + LOGGED
    assert thoughtful["sequence_cross_entropy"] == by_hand(after_thought, thinking=True)


def test_every_real_template_is_listed(shared_data):
    assert {path.stem for path in shared_data.glob("inputs/chat_templates/*.jinja")} == set(REAL)


@pytest.mark.parametrize("name", REAL)
def test_a_text_has_one_score_under_a_real_template(name, shared_data):
    template = (shared_data / f"inputs/chat_templates/{name}.jinja").read_text()
    assert_one_score(template, REAL[name])


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_has_one_score_under_each_kind_of_template(kind):
    template, form = KINDS[kind]
    header = "<end><assistant>"
    assert_one_score(template, Form(header + form.answer, form.thought and header + form.thought))


DECLARED = {
    "start_anchor": "<assistant>",
    "fields": {
        "thinking": {"open": "(muse)", "close_pattern": r"\(done\)\s*", "content": "text"},
        "content": {"open": "(say)", "close": "<end>", "content": "text"},
    },
}


def test_a_response_template_gives_marks_that_no_probe_shows():
    form = Form("<end><assistant>(say)", "<end><assistant>(muse)Hm.(done)(say)")
    assert_one_score(written(), form, DECLARED)


def test_a_template_that_reasons_by_effort_is_switched_on_for_a_thought():
    template = "effort {{ reasoning_effort | default('none') }}" + written("[THINK]{{ m.content }}")
    tokenizer = tokenizer_for(template.replace("[THINK]", "{# [THINK] #}"))
    made = encoder(tokenizer, response_column="r")
    plain, thoughtful = (encode(made, turns("a"), text) for text in ("b", LOGGED + "b"))
    assert tokenizer.decode(plain.prompt_ids) == "effort none<user>a<end><assistant>"
    assert tokenizer.decode(thoughtful.prompt_ids) == (
        "effort high<user>a<end><assistant>[THINK]Hm.[/THINK]"
    )


@pytest.mark.parametrize(
    ("template", "response_template", "cause"),
    [
        (written(prompt="Let me see:\n"), None, "cannot tell where an answer starts.*Let me see"),
        (written("nothing"), None, "leaves the assistant's answer out"),
        ("<assistant>", None, "leaves the user's turn out"),
        ("{{ raise_exception('needs tools') }}", None, "needs tools"),
        (written(), {"fields": {"content": {"opens": "x"}}}, "response_template is malformed"),
    ],
)
def test_a_template_that_cannot_be_read_is_refused_with_the_cause(
    template, response_template, cause
):
    with pytest.raises(InputError, match=cause):
        encoder(tokenizer_for(template, response_template))


def test_a_template_without_an_assistants_turn_is_followed_with_a_warning(caplog):
    tokenizer = tokenizer_for("{% for m in messages %}user: {{ m.content }}\n{% endfor %}bot:")
    assert tokenizer.decode(encode(encoder(tokenizer), turns("a")).prompt_ids) == "user: a\nbot:"
    assert not caplog.records
    given = encode(encoder(tokenizer, response_column="r"), turns("a"), "b")
    assert tokenizer.decode([*given.prompt_ids, *given.continuation_ids[0]]) == "user: a\nuser: b"
    assert "a given answer is scored after '\\nuser: '" in caplog.text


THOUGHTS = [
    "[THINK]Paris. No.[/THINK]Rome",
    "<|channel>thought\nParis. No.<channel|>Rome",
    f"<|channel|>analysis<|message|>Paris. No.{_FINAL}Rome",
]


@pytest.mark.parametrize("text", THOUGHTS)
def test_a_thought_in_known_marks_is_not_graded_whether_written_or_given(text):
    tokenizer = chat_tokenizer()
    lens = reciting(text + "</s>", tokenizer, after=2)
    (reply,) = lens.score("the", answers=["Paris"], match="text", max_new_tokens=120).to_pylist()
    (given,) = lens.score("the", [text], answers=["Paris"]).to_pylist()
    for row in (reply, given):
        assert (row["thinking"], row["emitted"], row["correct"]) == ("Paris. No.", "Rome", False)


@pytest.mark.parametrize(
    ("said", "thinking"),
    [("<aside>Paris.<end><assistant><final>Rome<end>", "Paris."), ("<final>Rome<end>", None)],
)
def test_a_reply_is_read_by_the_marks_that_its_template_showed(said, thinking):
    tokenizer = chat_tokenizer(CHANNELS)
    after = len(tokenizer.encode("<user>the<end><assistant>"))
    scored = reciting(said, tokenizer, after).score(
        "the", answers=["Paris"], chat=True, thinking=True
    )
    (row,) = scored.to_pylist()
    assert (row["thinking"], row["emitted"], row["correct"]) == (thinking, "Rome", False)
    assert row["finish_reason"] == "end"
