"""The question, the context and the response of a RAG log are found by their usual names."""

import pytest

from tests.data.loading import load, refused
from tests.data.test_forms import json_lines, separated

QUESTION, RESPONSE, TRUTH = "When?", " It leaves at 7.", "At 7."
PASSAGES = ["It leaves at 7.\nNot on Sundays.", "Home | Tickets cost 9 euros."]
CHECKED = {"required_roles": ("context", "response"), "unlabelled": True}
RAGAS = ["user_input", "retrieved_contexts", "response", "reference"]
OLD_RAGAS = ["question", "contexts", "answer", "ground_truth"]
DEEPEVAL = ["input", "retrieval_context", "actual_output", "expected_output", "context"]


def log(names):
    return [dict(zip(names, [QUESTION, PASSAGES, RESPONSE, TRUTH], strict=False))]


def read(loaded):
    (row,) = loaded.table.select(["prompt", "context", "response", "answers"]).to_pylist()
    return list(row.values())


@pytest.mark.parametrize("names", [RAGAS, OLD_RAGAS, DEEPEVAL])
def test_a_tool_s_log_needs_no_option_in_any_form(save, names):
    cell = "|".join(PASSAGES) if names == DEEPEVAL else str(PASSAGES)
    csv = separated([names, [QUESTION, cell, RESPONSE, TRUTH, ""][: len(names)]])
    named = dict(zip(["prompt_column", "context_column", "response_column"], names, strict=False))
    for path in (save("a.jsonl", json_lines(log(names))), save("a.csv", csv)):
        for loaded in (load(path), load(path, **named)):
            assert read(loaded) == [QUESTION, "\n\n".join(PASSAGES), RESPONSE, [TRUTH]]
            assert loaded.warnings == []


def test_a_folder_of_csv_files_spells_its_passages_as_one_file_does(tmp_path):
    rows = [RAGAS, [QUESTION, str(PASSAGES), RESPONSE, TRUTH]]
    (tmp_path / "train.csv").write_text(separated(rows))
    assert read(load(tmp_path))[1] == "\n\n".join(PASSAGES)


def test_a_table_in_a_passage_keeps_its_bars(save):
    table = "|day|hour|\n|---|---|\n|Mon|7|"
    path = save("a.csv", separated([DEEPEVAL[:3], [QUESTION, table, RESPONSE]]))
    assert read(load(path, unlabelled=True))[1] == table


def test_a_run_takes_an_answer_as_the_truth_in_any_other_table_or_when_told_to():
    for loaded in (load(log(OLD_RAGAS[:3])), load(log(OLD_RAGAS), answer_column="answer")):
        assert loaded.columns == {"prompt": "question", "answer": "answer"}


@pytest.mark.parametrize(
    "names",
    [
        ["question", "context", "answer"],
        ["Query", "Source Documents", "result"],
        ["question", "passages", "generated_answer", "answer"],
        ["question", "retrieved_contexts", "response", "prompt"],
    ],
)
def test_answers_to_check_are_found_by_their_usual_names(names):
    assert load(log(names), **CHECKED).columns == dict(
        zip(["prompt", "context", "response"], names, strict=False)
    )


def test_an_empty_column_is_passed_over_and_a_conversation_may_hold_the_response():
    row = {"retrieval_context": [], "context": PASSAGES}
    turns = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": RESPONSE}]
    loaded = load([row | {"messages": turns}], **CHECKED)
    assert read(loaded) == [QUESTION, "\n\n".join(PASSAGES), RESPONSE, []]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["question", "found", "said"], "choose with --context-column and --response-column"),
        (["question", "context", "reply", "output"], "'reply', 'output' could be the response"),
    ],
)
def test_a_log_whose_columns_are_unknown_or_ambiguous_is_refused(names, cause):
    assert cause in refused(log(names), **CHECKED)
