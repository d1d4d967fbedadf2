"""Developer and tool turns, as each template takes them."""

import json

import pytest

from reslens.tasks.data.example import Example, examples_table
from tests.prompts.templated import tokenizer_for
from tests.prompts.test_chat import encoder, system, turns
from tests.prompts.test_chat_forms import REAL, written

_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {
    "type": "function",
    "function": {"name": "weather", "description": "The forecast", "parameters": _PARAMETERS},
}
DEVELOPER = [{"role": "developer", "content": "Be brief."}]


def calling(*cities, **fields):
    calls, results = [], []
    for city in cities:
        function = {"name": "weather", "arguments": {"city": city}}
        calls.append({"id": city, "type": "function", "function": function})
        results.append({"role": "tool", "content": f"{city} is wet", "tool_call_id": city})
    call = {"role": "assistant", "content": "", "tool_calls": calls, **fields}
    return [*turns("Rain?"), call, *results]


def checked(template, *conversations):
    """The encoder, after it has seen these rows, and the prompt or the reason of each."""
    tokenizer = tokenizer_for(template)
    examples = [
        Example(example_id=index, prompt="Rain?", group_id="", messages=json.dumps(messages))
        for index, messages in enumerate(conversations)
    ]
    made = encoder(tokenizer)
    made.check(examples_table(examples))
    texts = [
        getattr(row, "reason", None) or tokenizer.decode(row.prompt_ids)
        for row in made.encode(examples)
    ]
    return made, texts


@pytest.fixture
def real(shared_data):
    return lambda name: (shared_data / f"inputs/chat_templates/{name}.jinja").read_text()


@pytest.mark.parametrize("name", REAL)
def test_a_developer_turn_is_the_system_turn(name, real, caplog):
    question = turns("Rain?")
    _, (text, as_system) = checked(real(name), DEVELOPER + question, system("Be brief.") + question)
    assert "Be brief." in text and text == as_system
    assert not caplog.records


def test_a_template_with_its_own_use_for_a_developer_turn_keeps_it():
    own_use = written().replace(
        "{{ m.role }}", "{{ 'rules' if m.role == 'developer' else m.role }}"
    )
    made, (text,) = checked(own_use, DEVELOPER + turns("Rain?"))
    assert text.startswith("<rules>Be brief.")
    made, (text,) = checked(written(), system("Be kind.") + DEVELOPER + turns("Rain?"))
    assert text.startswith("<system>Be kind.\n\nBe brief.<end><user>")
    assert "developer_turns" in made.rule_versions


def test_turns_that_a_template_drops_are_written_into_those_that_it_keeps():
    deaf = written().replace("in messages", "in messages if m.role not in ('system', 'tool')")
    made, (instructed, called) = checked(deaf, DEVELOPER + turns("a"), calling("Oslo"))
    assert instructed == "<user>Be brief.\n\na<end><assistant>"
    assert called == (
        '<user>Rain?<end><assistant>{"name": "weather", "arguments": {"city": "Oslo"}}<end>'
        "<user>Result of the tool: Oslo is wet<end><assistant>"
    )
    assert "dropped_turns" in made.rule_versions
    assert "dropped_turns" not in checked(deaf, turns("a", "b", "c"))[0].rule_versions


def test_a_row_is_skipped_if_the_template_drops_turns_that_have_no_other_place():
    forgetful = written().replace("in messages", "in messages[-3:]")
    _, (reason, text) = checked(forgetful, turns(*"abcde"), turns("a"))
    assert reason == "the chat template drops assistant turns and user turns"
    assert text == "<user>a<end><assistant>"


@pytest.mark.parametrize("name", sorted(set(REAL) - {"gemma3"}))
def test_every_tool_call_and_result_reaches_the_model(name, real):
    question, *rest = calling("Oslo", "Rome", content="Let me look.")
    conversation = [question | {"tools": [TOOL]}, *rest]
    _, texts = checked(real(name), conversation, conversation + turns("", "Yes.", "Snow?")[1:])
    for text in texts:
        assert text.count("The forecast") == text.count("Let me look.") == 1
        for city in ("Oslo", "Rome"):
            assert text.count(city) == 2 and text.index(city) < text.index(f"{city} is wet")


def test_a_template_with_a_place_for_tools_gets_them_as_a_server_gives_them(real):
    question = turns("Rain?")
    _, (text,) = checked(real("qwen2_5"), [question[0] | {"tools": [TOOL]}])
    assert text == tokenizer_for(real("qwen2_5")).apply_chat_template(
        question, tools=[TOOL], tokenize=False, add_generation_prompt=True
    )


def test_a_row_that_the_template_rejects_is_skipped_alone(real):
    _, (reason, text) = checked(real("gemma3"), calling("Oslo"), turns("Rain?"))
    assert "roles must alternate" in reason and text.endswith("<start_of_turn>model\n")


@pytest.mark.parametrize(("content", "analysis"), [("", "Ask."), ("Wait.", "Ask.\n\nWait.")])
def test_gpt_oss_gets_a_calls_thought_as_its_analysis(content, analysis, real):
    _, (text,) = checked(real("gptoss"), calling("Oslo", content=content, reasoning_content="Ask."))
    assert f"<|channel|>analysis<|message|>{analysis}<|end|>" in text
    assert text.endswith("<|start|>assistant<|channel|>final<|message|>")
