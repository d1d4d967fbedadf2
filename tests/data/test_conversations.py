"""Given answers, their labels and conversations."""

import csv
import json

import datasets
import pandas as pd
import pytest

from tests.data.loading import column, load, pairs, refused
from tests.data.test_forms import json_lines, parquet, separated

UNTIDY = " Cafe\u0301\xa0au lait \n"
ASKED = [
    {"role": "system", "content": "Be brief. "},
    {"role": "user", "content": 'Say "hi", it\'s easy'},
    {"role": "assistant", "content": "hi"},
    {"role": "user", "content": UNTIDY},
]
WHOLE = [*ASKED, {"role": "assistant", "content": " Oui "}]
GIVEN = {"response_column": "response", "label_column": "label"}


def in_parts(turn):
    halves = turn["content"][:2], turn["content"][2:]
    return turn | {"content": [{"type": "text", "text": half} for half in halves]}


def in_sharegpt(turn):
    speaker = {"user": "human", "assistant": "gpt"}.get(turn["role"], turn["role"])
    return {"from": speaker, "value": turn["content"]}


MIXED = [*WHOLE[:3], *map(in_parts, WHOLE[3:])]
LOGS = {
    "one.jsonl": json_lines([{"messages": WHOLE}]),
    "parts.json": json.dumps([{"messages": MIXED}]),
    "sharegpt.jsonl": json_lines([{"conversations": [*map(in_sharegpt, WHOLE)]}]),
    "json.csv": separated([["messages"], [json.dumps(WHOLE)]]),
    "python.csv": separated([["messages"], [repr(WHOLE)]]),
    "numpy.csv": separated([["messages"], ["[" + "\n ".join(map(repr, WHOLE)) + "]"]]),
    "nulls.parquet": parquet([{"messages": [turn | {"tool_calls": None} for turn in WHOLE]}]),
}


@pytest.mark.parametrize("name", LOGS)
def test_a_conversation_stays_as_logged_and_its_closing_turn_is_the_answer(save, name):
    examples = load(save(name, LOGS[name]), unlabelled=True)
    (row,) = examples.table.to_pylist()
    assert (json.loads(row["messages"]), row["prompt"], row["response"]) == (ASKED, UNTIDY, " Oui ")
    assert examples.holds("response")
    assert examples.digest == load([{"messages": WHOLE}], unlabelled=True).digest


def test_a_data_set_may_hold_contents_of_mixed_types():
    turns = datasets.List({"role": datasets.Value("string"), "content": datasets.Json()})
    dataset = datasets.Dataset.from_list([{"messages": MIXED}], datasets.Features(messages=turns))
    assert [json.loads(text) for text in column("messages", dataset, unlabelled=True)] == [ASKED]


def test_an_open_conversation_is_a_prompt():
    examples = load([{"messages": ASKED, "answer": "Oui"}])
    assert examples.columns == {"messages": "messages", "answer": "answer"}
    assert not examples.holds("response")
    assert "prompt" in load([{"messages": ASKED, "prompt": "p", "answer": "a"}]).columns


def test_conversations_with_one_last_turn_are_different_prompts():
    rows = [{"messages": turns, "answer": "a"} for turns in (ASKED, ASKED[1:], ASKED[3:], ASKED)]
    first, second, third, fourth = column("group_id", rows)
    assert len({first, second, third}) == 3
    assert first == fourth


def test_a_log_that_is_partly_answered_gets_a_warning():
    examples = load([{"messages": WHOLE}, {"messages": ASKED}], unlabelled=True)
    assert examples.table["response"].to_pylist() == [" Oui ", None]
    assert "the other 1 have none" in examples.warnings[0]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hello", "cannot be read as a list"),
        ('[{"role": "user"', "cannot be read as a list"),
        (["Hello"], "turn 1 of 'messages' is no object"),
        (ASKED[0], "no list of turns"),
        (ASKED[:1], "no turn of the user"),
        ([{"role": "narrator", "content": "x"}], "the role 'narrator'"),
        ([{"role": "user"}], "has no content"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "'image_url'"),
        ([*ASKED, {"role": "assistant", "content": None, "tool_calls": [{}]}], "turn 5 of"),
        ([{"role": "user", "content": "\ud83d"}], "surrogate"),
    ],
)
def test_what_cannot_be_read_is_skipped_and_refused_only_if_nothing_can(save, messages, cause):
    path = save("a.jsonl", json_lines([{"messages": ASKED}, {"messages": messages}]))
    examples = load(path, unlabelled=True)
    readable, reason = examples.table["skip_reason"].to_pylist()
    assert readable is None
    assert cause in reason and reason.endswith("(line 2)")
    assert "messages" not in reason.partition(":")[0]
    assert "1 of 2 rows cannot be read" in examples.warnings[0]
    assert cause in refused(path, unlabelled=True, as_shots=True)
    assert cause in refused([{"messages": messages}], unlabelled=True)


@pytest.mark.parametrize(
    "response",
    [UNTIDY, ASKED[3], [in_parts(ASKED[3])], {"id": "x", "choices": [{"message": ASKED[3]}]}],
)
def test_a_response_stays_as_logged(response):
    assert column("response", [{"prompt": "p", "response": response, "label": 1}], **GIVEN) == [
        UNTIDY
    ]


def test_a_response_keeps_its_spaces_in_csv(save):
    rows = [["prompt", "response", "label"], [" p", " Paris ", " yes"]]
    assert column("response", save("a.csv", separated(rows)), **GIVEN) == [" Paris "]
    typed = 'prompt, response, label\np, "Paris, France", yes\n'
    assert column("response", save("a.csv", typed), **GIVEN) == ["Paris, France"]


def test_labels_have_many_spellings_and_either_meaning():
    spelled = [True, "FALSE", 1, 0, 1.0, "Yes", "no", "Correct", " wrong", "", None]
    rows = [{"prompt": "p", "response": "r", "label": label} for label in spelled]
    truths, rest = [True, False, True, False, True, True, False], [True, False, None, None]
    assert (
        column("label", rows, **GIVEN)
        == column("label", pd.DataFrame(rows), **GIVEN)
        == truths + rest
    )
    assert column("label", rows, **GIVEN, label_means="wrong") == [not t for t in truths] + rest


def test_an_unknown_label_is_refused_with_its_line(save):
    path = save("a.csv", "prompt,response,label\np,r,1\np,r,0.7\n")
    assert "line 3: 'label' holds '0.7', which is no label" in refused(path, **GIVEN)


def test_responses_and_labels_are_part_of_the_digest():
    row = {"prompt": "p", "response": "r", "label": 1}
    changes = ({}, {"response": "r "}, {"label": 0}, {"label": None})
    assert len({load([row | change], **GIVEN).digest for change in changes}) == 4


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"prompt": "p", "response": "r"}, {"response_column": "response"}, "--unlabelled"),
        ({"messages": WHOLE, "label": 1}, {}, "--label-column"),
        ({"prompt": "p", "label": 1}, {"label_column": "label"}, "--response-column"),
        ({"prompt": "p", "answer": "a"}, {"label_means": "wrong"}, "--label-column"),
        ({"prompt": ASKED, "answer": "a"}, {}, "--messages-column"),
        ({"messages": WHOLE, "response": "Non", "label": 1}, GIVEN, "holds another"),
        ({"prompt": "p", "response": ["a", "b"], "label": 1}, GIVEN, "one response"),
    ],
)
def test_unclear_logs_are_refused_with_the_option_that_helps(row, options, cause):
    assert cause in refused([row], **options)


def test_a_response_is_graded_against_the_answer_column():
    rows = [{"text": "Say it", "response": "r", "target": "a", "label": "other"}]
    assert pairs(rows, response_column="response") == [("Say it", ["a"])]


def test_the_cities_load_with_their_labels(shared):
    path = shared / "inputs/cities/cities.csv"
    examples = load(path, prompt_column="city", response_column="country", label_column="label")
    with path.open(encoding="utf-8") as file:
        expected = [(r["city"], r["country"], r["label"] == "1", []) for r in csv.DictReader(file)]
    rows = examples.table.select(["prompt", "response", "label", "answers"]).to_pylist()
    assert [tuple(row.values()) for row in rows] == expected


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_cell_may_spell_a_completion_and_other_json_is_the_answer(save, spell):
    turn = {"role": "assistant", "content": "Me"}
    logged = [turn, [turn], {"id": "x", "choices": [{"index": 0, "message": turn}]}]
    logged.append({"choices": [{"text": "Me", "finish_reason": "stop"}]})
    said = [{"role": "admin", "content": "Me"}, {"choices": ["a", "b"]}, {"message": "hi"}]
    cells = [spell(one) for one in logged + said]
    table = pd.DataFrame({"prompt": "Who?", "response": cells, "label": 1})
    path = save("logs.csv", table.to_csv(index=False))
    assert column("response", path, **GIVEN) == ["Me"] * len(logged) + cells[len(logged) :]


def test_conversations_beside_a_prompt_are_not_passed_over_in_silence():
    rows = [{"prompt": "Hi", "messages": WHOLE, "label": 1}]
    assert "--messages-column" in load(rows, unlabelled=True).warnings[0]
    assert "--messages-column" in refused(rows, label_column="label")
