"""Paths in options, templates in place of a prompt, and columns that are empty or unused."""

import json

import pytest

from tests.data.loading import column, extras, load, pairs, refused
from tests.data.test_forms import json_lines, parquet, separated

SOURCES = [{"passages": "Long ago.", "question": asked} for asked in ("Who?", "When?", "Who?")]
ROWS = [{"source": source, "gold": {"texts": ["a", "b"]}} for source in SOURCES]
SPELLED = [[json.dumps(value) for value in row.values()] for row in ROWS]
NESTED = {
    "a.jsonl": json_lines(ROWS),
    "a.parquet": parquet(ROWS),
    "a.csv": separated([["A title"], ["source", "gold"], *SPELLED]),
}
TEMPLATE = "Read: {source.passages}\n{source.question} {{x}}"


@pytest.mark.parametrize("name", NESTED)
def test_a_column_option_takes_a_path(save, name):
    path = save(name, NESTED[name])
    options = {"prompt_column": "Source.question", "answer_column": "gold.texts[-1]"}
    assert pairs(path, **options) == [("Who?", ["b"]), ("When?", ["b"]), ("Who?", ["b"])]
    assert "never sees the column 'source.passages'" in load(path, **options).warnings[0]
    assert load(path, **options, template="{source.passages} {prompt}").warnings == []
    message = refused(path, prompt_column="source.query", unlabelled=True)
    assert "no row has a value at 'source.query'; 'source' holds 'passages', 'question'" in message


def test_a_file_of_one_record_takes_a_path_and_a_column_s_own_name_comes_first(save):
    path = save("a.json", json.dumps(ROWS[0]))
    options = {"prompt_column": "source.question", "answer_column": "gold.texts"}
    assert pairs(path, **options) == [("Who?", ["a", "b"])]
    assert pairs([ROWS[0] | {"source.question": "Own"}], **options)[0][0] == "Own"


@pytest.mark.parametrize("name", NESTED)
def test_a_template_s_fields_stand_in_for_a_prompt_column(save, name):
    examples = load(save(name, NESTED[name]), template=TEMPLATE, answer_column="gold.texts")
    assert examples.table["prompt"].to_pylist()[:2] == ["Long ago.\nWho?", "Long ago.\nWhen?"]
    first, second, third = examples.table["group_id"].to_pylist()
    assert first == third != second
    assert "source" in examples.extra_columns and examples.warnings == []


def test_errors_list_the_source_s_own_columns():
    options = {"answer_column": "gold.texts"}
    for template in (None, "{prompt} {source.passages}", "{sorce.question}"):
        assert " 'source', 'gold';" in refused(ROWS, template=template, **options) + ";"
    assert "no column 'sorce' for --template" in refused(ROWS, template="{sorce.x}", **options)


def test_a_template_may_read_into_a_column_that_is_named_like_a_prompt():
    rows = [{"question": {"stem": "Who?"}, "docs": [{"text": "Long ago."}], "answer": "a"}]
    assert pairs(rows, template="{docs[0].text} {question.stem}") == [("Long ago.\nWho?", ["a"])]


def test_a_template_changes_nothing_where_there_is_a_prompt_column():
    rows = [{"question": "Who?", "context": "Long ago.", "answer": "a"}]
    assert load(rows, template="{context} {question}").digest == load(rows).digest


@pytest.mark.parametrize("name", ["context", "Passages", "retrieved_contexts"])
def test_a_context_that_the_model_never_sees_gets_a_warning(name):
    row = {"question": "Who?", name: ["Long ago."], "answer": "a"}
    assert f"write {{{name}}} in --template" in load([row]).warnings[0]
    assert load([row], template=f"{{{{{name}}}}} {{prompt}}").warnings
    assert load([row], template=f"{{{name}[0]}} {{prompt}}").warnings == []
    assert load([row | {"question": "Long ago. Who?"}]).warnings == []
    assert load([row | {name: None}]).warnings == []


def labelled(name, label, means=None):
    rows = [{"prompt": "p", "response": "r", name: label}]
    return rows, {"response_column": "response", "label_column": name, "label_means": means}


@pytest.mark.parametrize(
    ("name", "label", "means", "is_correct"),
    [
        ("hallucinated", True, None, False),
        ("isHallucination", 0, None, True),
        ("Is Wrong", "yes", None, False),
        ("has_errors", "no", None, True),
        ("not_correct", 1, None, False),
        ("unfaithful", 1, None, False),
        ("hallucinated", True, "wrong", False),
        ("hallucinated", True, "correct", True),
        ("hallucinated", "wrong", None, False),
        ("hallucination_score", "correct", None, True),
        ("hallucination_score", 1, "correct", True),
        ("no_hallucination", True, None, True),
        ("error-free", True, None, True),
        ("pass/fail", 1, None, True),
        ("true_or_false", 0, None, False),
        ("is_correct", True, None, True),
        ("label", True, None, True),
        ("label", True, "wrong", False),
    ],
)
def test_a_true_label_says_what_its_column_is_called(name, label, means, is_correct):
    rows, options = labelled(name, label, means)
    data = load(rows, **options)
    assert (data.table["label"].to_pylist(), data.warnings) == ([is_correct], [])


@pytest.mark.parametrize("name", ["hallucination_score", "error_check", "halu_label"])
def test_a_label_that_could_mean_either_is_refused(name):
    rows, options = labelled(name, 1)
    assert "--label-means wrong or --label-means correct" in refused(rows, **options)


def test_an_option_that_belies_a_label_s_name_gets_a_warning():
    rows, options = labelled("correct", True, "wrong")
    assert "leave out --label-means wrong" in load(rows, **options).warnings[0]


def test_an_empty_column_is_passed_over_or_refused():
    rows = [{"question": "q", "options": ["x", "y"], "label": "B", "answer": None}] * 3
    examples = load(rows, choices_column="options")
    assert examples.table["expected_choice"].to_pylist() == [1, 1, 1]
    assert "no row has a value in 'answer'" in examples.warnings[0]
    assert "no row has a value in 'answer'" in refused(rows, answer_column="answer")
    assert "no row has a value in 'answer'" in refused([{"question": "q", "answer": " "}])
    assert "no row has an answer" in refused([{"question": "q", "answers": {"text": []}}])
    assert pairs([{"prompt": None, "question": "q", "answer": "a"}]) == [("q", ["a"])]


def test_a_column_that_is_filled_late_keeps_its_role(save):
    path = save("a.csv", "question,answer,label\n" + "q,,x\n" * 50 + "q,a,x\n")
    assert column("answers", path) == [[]] * 50 + [["a"]]
    assert column("answers", path, limit=2) == [[], []]


@pytest.mark.parametrize("title", ["", '"A title\n\n', '"Two\nlines"\n'])
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("place", range(3))
def test_a_quoted_heading_may_hold_a_line_break(save, title, separator, place):
    header, row = ["prompt", "answer"], ["p", "a"]
    header.insert(place, '"judge\nnotes"')
    row.insert(place, '"fine,\nreally"')
    path = save("a.csv", f"{title}{separator.join(header)}\n{separator.join(row)}\n")
    assert pairs(path) == [("p", ["a"])]
    assert extras(path) == [{"judge\nnotes": "fine,\nreally"}]
    assert pairs(path, answer_column="judge notes") == [("p", ["fine,\nreally"])]
