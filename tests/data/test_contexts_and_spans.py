import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reslens.core.errors import InputError
from reslens.tasks.data.contexts import context_text
from reslens.tasks.data.example import examples_of
from reslens.tasks.data.formats.open_table import read_context
from reslens.tasks.data.values import CellError
from reslens.tasks.prompts.template import Template
from tests.data.loading import column, load, refused
from tests.data.test_forms import json_lines, parquet, separated, workbook

CONTEXT = {"context_column": "source", "unlabelled": True}
MARKED = {"response_column": "response", "spans_column": "spans"}
ANSWER = " 😀 Cafe\u0301 Rosa.\r\nIt is in Rome. Rome is a Romeo's."
NO_LISTS = [
    "[1] # Prices: adults pay 12 euros.",
    "['a'] # ['b']",
    "[1]",
    "[...]",
    "['a', ...]",
    "{('Mon','Tue'): '9-17'}",
    "{'a', 'b'}",
    "[" + r"{\"a\": \"b\"}, " * 20_000 + "]",  # minutes, if each quote were tried as an opening
]
SHOP = {
    "name": "Rosa",
    "stars": 4.0,
    "music": None,
    "open": {"Mon": "9-5", "Sun": False},
    "reviews": [{"text": "Good.\nVery.", "tags": ["a", "b"]}],
}


def marked(*cells, response=ANSWER):
    return [{"question": "Where?", "response": response, "spans": cell} for cell in cells]


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (" One.\r\nTwo. ", "One.\nTwo."),
        ("[1] A note.", "[1] A note."),
        (["One.", None, "Two."], "One.\n\nTwo."),
        ('["One.", "Two."]', '["One.", "Two."]'),
        ([{"title": "A", "text": "One."}, {"title": "B"}], "title: A\ntext: One.\n\ntitle: B"),
        (
            SHOP,
            "name: Rosa\nstars: 4\nopen: {Mon: 9-5, Sun: false}\n"
            "reviews:\n  - text: Good.\nVery.\n    tags: [a, b]",
        ),
    ],
)
def test_a_context_becomes_the_text_that_the_model_sees(source, text):
    assert column("context", [{"question": "Q", "source": source}], **CONTEXT) == [text]


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ("['One.' 'Two.']", "One.\n\nTwo."),  # as numpy prints it
        ("[array(['# One.'], dtype='<U6')]", "- # One."),
        ('["One.",\u00a0"Two."]', "One.\n\nTwo."),
        ("{'Mon': (9, 17)}", "Mon: [9, 17]"),
        *((text, text) for text in NO_LISTS),
    ],
    ids=lambda text: text[:20],
)
def test_only_a_whole_cell_of_csv_spells_a_list_or_an_object(save, cell, text):
    assert column("context", save("a.csv", separated([["source"], [cell]])), **CONTEXT) == [text]


@given(st.text("[]{}()'\",.:#1a \\"))
def test_a_text_that_is_given_as_a_text_is_never_parsed(text):
    assert context_text(text) == (text.strip() or None)


@pytest.mark.parametrize("holder", [iter, tuple, pd.Series, np.array, pa.array])
def test_any_iterable_of_texts_is_passages(holder):
    assert context_text(holder(["One.", "Two."])) == "One.\n\nTwo."


class Document(pydantic.BaseModel):
    page_content: str = "One."


@pytest.mark.parametrize(
    "value",
    [Path("a.txt"), b"One.", Document(), SimpleNamespace(text="One."), pd.DataFrame({"a": ["b"]})],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_refused_by_its_type(value):
    for context in (value, [value], {"source": value}):
        with pytest.raises(CellError, match=f"type {type(value).__name__} cannot be read"):
            context_text(context)


def test_a_file_is_parsed_only_if_it_is_named_as_json(save):
    for name, content, text in [
        ("a.json", '["One.", {"stars": 4.50}]', "One.\n\nstars: 4.50"),
        ("a.jsonl", '"One."\n"Two."\n', "One.\n\nTwo."),
        ("a.txt", '["One."]', '["One."]'),
        ("empty.txt", "", None),
    ]:
        assert context_text(read_context(Path(save(name, content)))) == text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b'["One.", "Two', "not valid JSON"),
        ("a.txt", b"%PDF-1.7\n1 0 obj", "is a PDF"),
        ("a.docx", b"PK\x03\x04\x14\0word/document.xml", "is a Word document"),
        ("a.rtf", rb"{\rtf1\ansi One.}", "is an RTF document"),
        ("a.json", b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_a_context_s_file_that_is_no_text_is_named_for_what_it_is(save, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read_context(Path(save(name, content)))


def test_every_form_of_a_file_gives_the_same_contexts_and_spans(save):
    cells = [[{"start": 0, "end": 2}], [], None]
    records = [row | {"source": SHOP} for row in marked(*cells, response="In Rome.")]
    rows = [["question", "response", "spans", "source"]]
    for cell in cells:
        spans = "" if cell is None else json.dumps(cell)
        rows.append(["Where?", "In Rome.", spans, json.dumps(SHOP)])
    forms = {"a.jsonl": json_lines(records), "a.parquet": parquet(records)}
    forms |= {"a.csv": separated(rows), "a.xlsx": workbook(rows)}
    expected = load(records, context_column="source", **MARKED)
    assert expected.has_labels
    assert expected.table["spans"].to_pylist() == [[[0, 2]], [], None]
    assert expected.table["label"].to_pylist() == [False, True, None]
    for name, content in forms.items():
        loaded = load(save(name, content), context_column="source", **MARKED)
        assert (loaded.table, loaded.digest) == (expected.table, expected.digest), name


def test_the_digest_follows_the_context_and_the_spans():
    def digest(source, spans):
        rows = [marked(spans)[0] | {"source": source}]
        return load(rows, context_column="source", **MARKED).digest

    assert len({digest("A", [[0, 1]]), digest("B", [[0, 1]]), digest("A", [[0, 2]])}) == 3


def test_a_context_groups_its_answers_unless_a_column_does():
    rows = [{"question": q, "source": s, "own": q} for q, s in ("aX", "bX", "aY")]
    assert column("group_id", rows, **CONTEXT) == ["X", "X", "Y"]
    assert column("group_id", rows, group_column="own", **CONTEXT) == ["a", "b", "a"]


def test_a_context_may_stand_around_its_questions_or_be_named_by_a_path():
    squad = [{"source": "One.", "qas": [{"question": "A"}, {"question": "B"}]}]
    assert column("context", squad, **CONTEXT) == ["One.", "One."]
    rows = [{"question": "Q", "found": {"texts": ["One.", "Two."]}}]
    options = CONTEXT | {"context_column": "found.texts"}
    assert column("context", rows, **options) == ["One.\n\nTwo."]


def test_a_template_s_context_is_that_text_and_no_part_of_the_prompt():
    text = "{context}\n{ask}"
    loaded = load([{"ask": "Q", "source": ["One.", "Two."]}], template=text, **CONTEXT)
    (example,) = examples_of(loaded.table)
    template = Template.parse(text, loaded.columns, loaded.extra_columns)
    assert (example.prompt, template.fill(example)) == ("Q", "One.\n\nTwo.\nQ")


def test_a_context_needs_no_question(save):
    loaded = load(save("a.csv", "source\nOne.\nTwo.\n"), template="Sum up: {context}", **CONTEXT)
    assert [(one.prompt, one.context) for one in examples_of(loaded.table)] == [
        ("", "One."),
        ("", "Two."),
    ]
    assert loaded.warnings == []
    assert "without a question" in load([{"source": "One.", "ask": "Q"}], **CONTEXT).warnings[0]


def test_an_unused_context_gets_a_warning_that_names_the_option():
    rows = [{"question": "Q", "passages": ["One."]}]
    assert "--context-column" in load(rows, unlabelled=True).warnings[0]
    assert load(rows, unlabelled=True, context_column="passages").warnings == []


@pytest.mark.parametrize(
    ("cell", "quotes"),
    [
        ([{"start": 25, "end": 29, "type": "Conflict"}], ["Rome"]),
        ([[25.0, "29"], (1, 2)], ["😀", "Rome"]),
        (["Rome"], ["Rome", "Rome"]),
        (["Rosa. It"], ["Rosa.\r\nIt"]),
        ([{"text": "meo"}], ["meo"]),
    ],
)
def test_spans_count_the_code_points_of_the_answer_as_it_was_given(save, cell, quotes):
    for dataset in (marked(cell), save("a.jsonl", json_lines(marked(cell)))):
        (example,) = examples_of(load(dataset, **MARKED).table)
        assert example.response == ANSWER
        assert [ANSWER[start:end] for start, end in example.spans] == quotes


def test_spans_follow_an_answer_that_its_logged_thought_is_put_before():
    turn = {"role": "assistant", "content": "In Rome.", "reasoning_content": "Rome?"}
    (example,) = examples_of(load(marked([[3, 8]], response=turn), **MARKED).table)
    assert [example.response[start:end] for start, end in example.spans] == ["Rome."]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ([[3, 9]], "from 3 to 9, outside its answer of 8 characters"),
        ([[-1, 2]], "outside its answer"),
        ([[3, 3]], "holds nothing"),
        ([[0.5, 3]], "'0.5', which is no whole number"),
        ([[True, 3]], "no whole number"),
        ([3, 7], "'3', which is no span"),
        ([{"begin": 1}], "which is no span"),
        (["Paris"], "quotes 'Paris', which is not in its answer"),
        ([" "], "an empty quote"),
        ({"start": 0, "end": 1}, "holds no list"),
        ("Rome", "cannot be read as a list"),
    ],
)
def test_a_bad_span_is_refused_with_its_line(save, cell, cause):
    path = save("a.jsonl", json_lines(marked([], cell, response="In Rome.")))
    message = refused(path, **MARKED)
    assert "line 2: 'spans'" in message and cause in message


def test_labels_stand_in_for_missing_spans_and_may_not_contradict_others():
    rows = [row | {"ok": False} for row in marked(["Rome"], None)]
    assert column("label", rows, label_column="ok", **MARKED) == [False, False]
    rows[1]["spans"] = []
    assert "'ok' calls this answer wrong" in refused(rows, label_column="ok", **MARKED)


def test_options_that_cannot_be_met_are_refused():
    unnamed = [{"question": "Where?", "answer": "Rome", "spans": []}]
    assert "--spans-column judges given answers" in refused(unnamed, spans_column="spans")
    assert "no row has a value in 'source'" in refused([{"question": "Q", "source": ""}], **CONTEXT)
    assert "has no contexts" in refused("idioms", context_column="source")


@given(st.lists(st.sampled_from(["\n", "\r\n", "\r\r\n", "\r"]), min_size=5, max_size=5))
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_offsets_into_a_csv_cell_mark_what_they_mark_in_the_file(save, ends):
    response = f"One.{ends[0]}Two.{ends[1]}Three.{ends[2]}Four."
    spans = [
        [response.index("Two"), response.index("Three") + 6],
        [len(response) - 5, len(response)],
    ]
    text = f'question,response,spans{ends[3]}"Q{ends[4]}?","{response}","{spans}"'
    (example,) = examples_of(load(save("a.csv", text), **MARKED).table)
    assert [example.response[start:end] for start, end in example.spans] == [
        "Two.\nThree.",
        "Four.",
    ]


@pytest.mark.parametrize("start", [5, 6])
def test_a_spans_text_tells_whether_its_offsets_count_returns(save, start):
    cell = json.dumps([{"start": start, "end": start + 4, "text": "Two."}])
    text = separated([["question", "response", "spans"], ["Q", "One.\nTwo. And", cell]])
    assert column("spans", save("a.csv", text.replace("\n", "\r\n")), **MARKED) == [[[5, 9]]]


def test_a_span_whose_text_is_not_at_its_offsets_is_refused():
    response = "😀😀😀😀 Aa. Bb. Cc dd ee."
    in_javascript, right = ([{"start": n, "end": n + 3, "text": "Bb."}] for n in (13, 9))
    cause = refused(marked(in_javascript, response=response), **MARKED)
    assert "with the text 'Bb.', but its answer has 'Cc ' there" in cause
    assert column("spans", marked(right, response=response), **MARKED) == [[[9, 12]]]
