"""Logs as the APIs write them. The shapes follow the types in their makers' Python clients."""

import json
import random
import zipfile

import pandas as pd
import pytest

from reslens.tasks.data.logs.conversations import read_conversation
from tests.data.loading import column, load, refused
from tests.data.test_forms import json_lines, parquet, separated

GIVEN = {"response_column": "response", "unlabelled": True}
THOUGHT = "<think>\nHm.\n</think>\n\nRome"
USER = {"role": "user", "content": "Weather?"}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def completion(**message):
    message = {"role": "assistant", "content": "Rome", "refusal": None} | message
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
    return {"id": "chatcmpl-1", "object": "chat.completion", "model": "m", "choices": [choice]}


def batch_line(body, status=200):
    response = {"status_code": status, "request_id": "r", "body": body}
    return {"id": "batch_req_1", "custom_id": "c", "response": response, "error": None}


def output_message(words, **more):
    content = [text(words, "output_text") | {"annotations": []}]
    return {"type": "message", "id": "msg_1", "role": "assistant", "content": content} | more


def response(*output, **more):
    usual = {"id": "resp_1", "object": "response", "status": "completed", "error": None}
    return usual | {"output": list(output), "text": {"format": {"type": "text"}}} | more


def reasoning(**more):
    return {"type": "reasoning", "id": "rs_1", "summary": []} | more


def anthropic(*content):
    return {"id": "msg_1", "type": "message", "role": "assistant", "content": list(content)}


THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
SEARCH = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
FUNCTION = {"name": "weather", "arguments": '{"city": "Rome", "days": 2}'}
CHAT_CALL = {"id": "c1", "type": "function", "function": FUNCTION}
ITEM_CALL = {"type": "function_call", "id": "fc_1", "call_id": "c1"} | FUNCTION
TOOL_USE = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Rome", "days": 2}}
ANSWERS = [
    (completion(), "Rome"),
    (completion(content=None, refusal="No."), "No."),
    (completion(reasoning_content="Hm."), THOUGHT),
    (completion(reasoning="Hm.", reasoning_details=[text("Hm.", "reasoning.text")]), THOUGHT),
    (completion(thinking="Hm."), THOUGHT),
    (completion(content=None, reasoning="Hm."), THOUGHT.removesuffix("Rome")),
    (completion(content=[{"type": "thinking", "thinking": [text("Hm.")]}, text("Rome")]), THOUGHT),
    (batch_line(completion()), "Rome"),
    (batch_line(response(output_message("Rome")))["response"], "Rome"),
    (response(reasoning(encrypted_content="x"), output_message("Rome")), "Rome"),
    (response(reasoning(summary=[text("Hm.", "summary_text")]), output_message("Rome")), THOUGHT),
    (
        response(
            reasoning(summary=[text("H", "summary_text")], content=[text("Hm.", "reasoning_text")]),
            output_message("One moment.", phase="commentary"),
            output_message("Rome", phase="final_answer"),
        ),
        THOUGHT,
    ),
    (response(output_message("Let me see."), SEARCH, output_message("Rome")), "Rome"),
    (anthropic(text("Ro"), text("me")), "Rome"),
    (anthropic(THINKING, {"type": "redacted_thinking", "data": "x"}, text("Rome")), THOUGHT),
    ({"custom_id": "c", "result": {"type": "succeeded", "message": anthropic(text("A"))}}, "A"),
]
FAILURES = [
    (completion(content=None, tool_calls=[CHAT_CALL]), "the answer is a tool call"),
    (response(reasoning(), ITEM_CALL), "the answer is a tool call"),
    (anthropic(text("Let me see."), TOOL_USE), "the answer is a tool call"),
    (batch_line({"error": {"message": "Too long", "type": "invalid"}}, 400), "the request failed"),
    ({"custom_id": "c", "response": None, "error": {"code": "expired"}}, "the request failed"),
    (response(status="failed", error={"code": "server_error"}), "the request failed"),
    ({"custom_id": "c", "result": {"type": "expired"}}, "the request failed"),
    ({"type": "error", "error": {"type": "api_error", "message": "No"}}, "the request failed"),
    (completion() | {"choices": completion()["choices"] * 2}, "not one answer"),
    ({"object": "chat.completion.chunk", "choices": [{"delta": {}}]}, "no answer found"),
    ({"candidates": [], "usageMetadata": {}}, "no answer found"),
]


def as_objects(save, cells):
    return save("a.jsonl", json_lines([{"prompt": "p", "response": cell} for cell in cells]))


def as_json_in_csv(save, cells):
    return save(
        "a.csv", separated([["prompt", "response"], *(["p", json.dumps(c)] for c in cells)])
    )


def as_printed_by_pandas(save, cells):
    return save("b.csv", pd.DataFrame({"prompt": "p", "response": cells}).to_csv(index=False))


def as_json_in_parquet(save, cells):
    return save("a.parquet", parquet([{"prompt": "p", "response": json.dumps(c)} for c in cells]))


def as_clients_objects(save, cells):
    class Returned:
        def __init__(self, cell):
            self.model_dump = lambda mode: cell

    return [{"prompt": "p", "response": Returned(cell)} for cell in cells]


@pytest.mark.parametrize(
    "form",
    [as_objects, as_json_in_csv, as_printed_by_pandas, as_json_in_parquet, as_clients_objects],
)
def test_an_api_s_answer_is_read_in_every_form_and_a_failed_one_is_skipped(save, form):
    cells = [cell for cell, _ in ANSWERS + FAILURES]
    examples = load(form(save, cells), **GIVEN)
    rows = examples.table.to_pylist()
    read, skipped = rows[: len(ANSWERS)], rows[len(ANSWERS) :]
    assert [(row["response"], row["skip_reason"]) for row in read] == [
        (answer, None) for _, answer in ANSWERS
    ]
    assert [row["skip_reason"].partition(":")[0] for row in skipped] == [c for _, c in FAILURES]
    assert examples.digest == load(as_objects(save, cells), **GIVEN).digest
    assert any("in 1 of 27 rows the API ran a tool" in warning for warning in examples.warnings)


def test_content_alone_is_read_and_a_model_s_own_json_stays_its_answer(save):
    said = [
        {"reasoning": "Hm.", "answer": "Rome"},
        {"response": "Rome", "status": "failed"},
        {"error": {"message": "No such city"}},
        {"output": [text("Rome")]},
        [{"type": "phone_call", "to": "Rome"}],
        [{"type": "function_call", "name": "f"}],
    ]
    logged = [[THINKING, text("Rome")], [reasoning(content=[text("Hm.")]), output_message("Rome")]]
    responses = column("response", as_json_in_csv(save, logged + said), **GIVEN)
    assert responses == [THOUGHT, THOUGHT, *map(json.dumps, said)]


@pytest.mark.parametrize("cell", [json.dumps(completion())[:-9], "Message(id='msg_1', content=[])"])
def test_an_object_that_is_cut_short_or_printed_is_not_scored_as_text(cell):
    assert "not valid JSON" in refused([{"prompt": "p", "response": cell}], **GIVEN)


WITH_TOOLS = [
    {"role": "system", "content": "Be brief."},
    USER,
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Hm.",
        "tool_calls": [
            CHAT_CALL | {"function": {"name": "weather", "arguments": {"city": "Rome", "days": 2}}}
        ],
    },
    {"role": "tool", "content": "Sun", "tool_call_id": "c1", "name": "weather"},
]
REQUESTS = {
    "chat completions": {
        "messages": [
            WITH_TOOLS[0],
            USER,
            {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [CHAT_CALL]},
            {"role": "tool", "tool_call_id": "c1", "content": "Sun"},
        ]
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "role": "user", "content": [text("Weather?", "input_text")]},
            reasoning(summary=[text("Hm.", "summary_text")]),
            ITEM_CALL,
            {"type": "function_call_output", "call_id": "c1", "output": "Sun"},
        ],
    },
    "anthropic": {
        "system": [text("Be brief.")],
        "messages": [
            USER,
            {"role": "assistant", "content": [THINKING, TOOL_USE]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c1", "content": [text("Sun")]}],
            },
        ],
    },
}


SCHEMA = {"type": "object", "properties": {"days": {"type": "integer", "maximum": 7}}}
NAMED = {"name": "weather", "description": "The forecast."}
DEFINED = {"tools": [{"type": "function", "function": NAMED | {"parameters": SCHEMA}}]}
TOOLS = {
    "chat completions": DEFINED["tools"],
    "responses": [{"type": "web_search"}, {"type": "function", "parameters": SCHEMA} | NAMED],
    "anthropic": [{"type": "web_search_20250305", "name": "s"}, NAMED | {"input_schema": SCHEMA}],
}


@pytest.mark.parametrize("api", REQUESTS)
def test_a_request_gives_the_same_turns_in_each_api_and_wherever_it_stands(save, api):
    request = REQUESTS[api] | {"model": "m", "tools": TOOLS[api]}
    expected = [turn | DEFINED if turn["role"] == "user" else turn for turn in WITH_TOOLS]
    key = "input" if api == "responses" else "messages"
    line = {"custom_id": "c", "method": "POST", "body": request}
    spelled = [value if isinstance(value, str) else json.dumps(value) for value in request.values()]
    for dataset, option in [
        (save("batch.jsonl", json_lines([line])), None),
        (save("batch.jsonl", json_lines([line])), f"body.{key}"),
        (save("whole.jsonl", json_lines([{"request": request}])), "request"),
        (save("flat.jsonl", json_lines([request, request])), key),
        (save("flat.csv", separated([list(request), spelled])), key),
        (save("a.csv", separated([["n", "log"], ["1", json.dumps(line)]])), f"log.body.{key}"),
    ]:
        examples = load(dataset, messages_column=option, unlabelled=True)
        row = examples.table.to_pylist()[0]
        assert (json.loads(row["messages"]), row["prompt"]) == (expected, "Weather?")
        assert examples.warnings == []


def test_arguments_lose_the_keys_that_parquet_takes_from_other_rows(save):
    def turns(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return [USER, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "x"}]

    rows = [{"messages": turns({"a": 1})}, {"messages": turns({"b": "2"})}]
    stored = column("messages", save("a.parquet", parquet(rows)), unlabelled=True)
    assert stored == column("messages", rows, unlabelled=True)


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_only_the_closing_turn_s_thought_is_kept_and_a_developer_stays_one(key):
    developer = {"role": "developer", "content": "Be brief."}
    plain = {"role": "assistant", "content": "Rome"}
    turns = [developer, USER, plain | {key: "Early."}, USER, plain | {key: "Hm."}]
    assert read_conversation(turns, "messages") == ([developer, USER, plain, USER], THOUGHT)
    assert column("response", [{"messages": turns, "response": "Rome"}], **GIVEN) == [THOUGHT]


def test_a_request_that_leans_on_a_stored_response_is_not_scored_without_it():
    request = {"model": "m", "input": "And Oslo?", "previous_response_id": "resp_1"}
    rows = [{"request": request}, {"request": request | {"previous_response_id": None}}]
    skipped, read = load(rows, messages_column="request", unlabelled=True).table.to_pylist()
    assert skipped["skip_reason"].startswith("earlier turns are missing:")
    assert (read["prompt"], read["skip_reason"]) == ("And Oslo?", None)


def test_a_system_column_outside_a_request_is_the_system_turn_unless_it_is_a_name(save):
    for name in ("gpt35", "Claude 3.5 Sonnet"):
        examples = load([{"messages": [USER], "system": name}], unlabelled=True)
        assert json.loads(examples.table["messages"][0].as_py()) == [USER]
        assert "'system' are taken to name who answered" in examples.warnings[0]
    for prompt in ("Be brief.", "You are a helpful assistant", "你是助手。"):
        row = {"conversations": [USER], "system": prompt, "tools": json.dumps(DEFINED["tools"])}
        spelled = separated([list(row), [json.dumps([USER]), prompt, row["tools"]]])
        for dataset in ([row], save("a.csv", spelled)):
            examples = load(dataset, unlabelled=True)
            turns = json.loads(examples.table["messages"][0].as_py())
            assert turns == [{"role": "system", "content": prompt}, USER | DEFINED]
            assert examples.warnings == []


def test_a_batch_s_output_alone_is_refused_for_its_lack_of_prompts():
    assert "join it to the input by custom_id" in refused([batch_line(completion())], **GIVEN)


def test_a_whole_conversation_is_not_scored_as_an_answer(save):
    path = as_json_in_csv(save, [[USER, {"role": "assistant", "content": "Sun"}]])
    assert "not one answer" in refused(path, **GIVEN)


def damaged(value, rng):
    """With one value, at any depth, of another type."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice([None, "x", 1, True, [], {}, [None], [[1, 2], 3], {"type": []}])
    copy = value.copy()
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    copy[key] = damaged(value[key], rng)
    return copy


@pytest.mark.parametrize("spell", [lambda value: value, json.dumps])
def test_a_damaged_row_never_costs_the_others(spell):
    rng = random.Random(0)
    rows = [{"request": [USER], "response": "Sun"}]
    for _ in range(600):
        request, (answer, _) = rng.choice([*REQUESTS.values()]), rng.choice(ANSWERS + FAILURES)
        rows.append({"request": spell(damaged(request, rng)), "response": "Sun"})
        rows.append({"request": [USER], "response": spell(damaged(answer, rng))})
    examples = load(rows, messages_column="request", **GIVEN).table
    assert len(examples) == len(rows)
    assert 1 < examples["skip_reason"].null_count < len(rows)
    for messages in examples["messages"].drop_null().to_pylist():
        assert all(isinstance(turn["content"], str) for turn in json.loads(messages))


def test_a_log_of_inspect_ai_is_read_with_its_scores(save, tmp_path):
    samples = [
        {
            "input": "Legs?",
            "target": "eight",
            "output": {"choices": [{"message": {"role": "assistant", "content": said}}]},
            "scores": {"match": {"value": score}},
        }
        for said, score in [("eight", "C"), ("six", "I"), ("Pass.", "N")]
    ]
    log = save("log.json", json.dumps({"eval": {"task": "t"}, "samples": samples}))
    table = load(log, label_column="scores.match.value").table
    assert table["response"].to_pylist() == ["eight", "six", "Pass."]
    assert table["label"].to_pylist() == [True, False, False]

    with zipfile.ZipFile(tmp_path / "log.eval", "w") as archive:
        archive.writestr("header.json", "{}")
    assert "inspect log convert --to json" in refused(tmp_path / "log.eval")


def test_the_results_of_promptfoo_are_read(save):
    rows = [
        {"prompt": {"raw": "When?"}, "response": {"output": said}, "success": said == "At 7."}
        for said in ("At 7.", "Never.")
    ]
    results = {"version": 3, "prompts": [{"raw": "{{query}}", "label": "p"}], "results": rows}
    log = save("results.json", json.dumps({"evalId": "e", "results": results, "config": {}}))
    columns = {"prompt_column": "prompt.raw", "response_column": "response.output"}
    table = load(log, label_column="success", **columns).table
    assert table.select(["prompt", "response", "label"]).to_pylist() == [
        {"prompt": "When?", "response": "At 7.", "label": True},
        {"prompt": "When?", "response": "Never.", "label": False},
    ]
