"""Roles, groups, answers and plain text."""

import json

import pytest

from tests.data.loading import extras, load, pairs, refused


@pytest.mark.parametrize(
    ("header", "options", "roles"),
    [
        ("Question,Target,x", {}, {"prompt": "Question", "answer": "Target"}),
        ("question,prompt,answer", {}, {"prompt": "prompt", "answer": "answer"}),
        ("text,answer,Group ID", {}, {"prompt": "text", "answer": "answer", "group": "Group ID"}),
        ("x,Sentence,y", {}, {"text": "Sentence"}),
        ("A,B,C", {"prompt_column": "c", "answer_column": "A"}, {"prompt": "C", "answer": "A"}),
        ("prompt,answer,x", {"text_column": "x"}, {"text": "x"}),
        ("question,answer,x", {"needs_answers": False}, {"prompt": "question"}),
        ("context,continuation,x", {}, {"prompt": "context", "answer": "continuation"}),
        ("context,question,answer", {}, {"prompt": "question", "answer": "answer"}),
        ("context,text,x", {}, {"text": "text"}),
        ("question,x,y", {"answer_column": "3"}, {"prompt": "question", "answer": "y"}),
        ("2,1,0", {"prompt_column": "1", "answer_column": "2"}, {"prompt": "1", "answer": "2"}),
        ("question,answer,x", {"unlabelled": True}, {"prompt": "question"}),
        ("text,x,y", {"needs_answers": False}, {"prompt": "text"}),
    ],
)
def test_columns_get_their_roles_and_the_rest_are_kept(save, header, options, roles):
    examples = load(save("a.csv", f"{header}\n1,2,3\n"), **options)
    assert examples.columns == roles
    assert set(examples.extra_columns) == set(header.split(",")) - set(roles.values())


@pytest.mark.parametrize(
    ("header", "options", "message"),
    [
        ("left,right,x", {}, "'left', 'right', 'x'; choose with --prompt-column and --answer-col"),
        ("question,input,answer", {}, "each of 'question', 'input' could be the prompt"),
        ("text,label,x", {}, "--text-column"),
        ("prompt,answer,answer", {}, "more than one column is named 'answer'"),
        ("prompt,answer,x", {"group_column": "y"}, "no column 'y' for --group-column"),
        ("a,b,c", {"prompt_column": "a", "answer_column": "a"}, "the same column"),
        ("a,b,c", {"prompt_column": "a", "text_column": "b"}, "not both"),
        ("a,b,c", {"needs_answers": False}, "no prompt column among 'a', 'b', 'c'"),
        ("prompt,x,y", {}, "--unlabelled runs without"),
        ("prompt,messages,x", {}, "--messages-column"),
        ("query,choices,gold", {}, "--choices-column"),
        ("prompt,x,y", {"answer_column": "0"}, "numbers start at 1"),
        ("prompt,x,y", {"answer_column": "x", "unlabelled": True}, "not both"),
        ("prompt,answer,x", {"answer_separator": ""}, "--answer-separator is empty"),
        ("prompt,answer,x", {"limit": 0}, "--limit must be at least 1"),
    ],
)
def test_unclear_columns_are_refused_with_the_option_that_helps(save, header, options, message):
    assert message in refused(save("a.csv", f"{header}\n1,2,3\n"), **options)


@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
def test_without_a_header_columns_are_chosen_by_number(save, name):
    path = save(name, "Of 1, 2, 3, which is even?\t2\nWhat is 3 - 2?\t1\n1\t2\n")
    assert "line 1: a header seems to be missing" in refused(path)
    path = save(name, "Of 1, 2, 3, which is even?\t2\nWhat is 3 - 2?\t1\n")
    by_number = {"prompt_column": "1", "answer_column": "2"}
    assert pairs(path, **by_number) == [
        ("Of 1, 2, 3, which is even?", ["2"]),
        ("What is 3 - 2?", ["1"]),
    ]
    assert "line 1 is read as data" in load(path, **by_number).warnings[0]
    assert len(pairs(path, prompt_column="1", unlabelled=True)) == 2


def test_a_column_that_may_be_a_logged_response_gets_a_warning(save):
    path = save("a.csv", "question,response\na,b\n")
    assert pairs(path) == [("a", ["b"])]
    assert "--response-column" in load(path).warnings[0]
    assert load(path, answer_column="response").warnings == []


@pytest.mark.parametrize("written", ["response", "output", "completion"])
def test_a_model_s_answers_are_not_the_truth_where_the_table_shows_it(written):
    row = {"question": "q", written: "Lyon"}
    for truth in ("ground_truth", "expected_output"):
        assert pairs([row | {truth: "Paris"}]) == [("q", ["Paris"])]
    assert "choose with --answer-column" in refused([row | {"reference": "Paris"}])
    for verdict in ({"label": False}, {"Is correct": "no"}, {"hallucinated": 1}):
        assert f"--response-column {written} --label-column" in refused([row | verdict])
        assert pairs([row | verdict], answer_column=written) == [("q", ["Lyon"])]
    assert pairs([row | {"label": "geography"}]) == [("q", ["Lyon"])]


@pytest.mark.parametrize("answer", [1, "B", "(B)"])
@pytest.mark.parametrize("choices", [["Lyon", "Paris"], {"A": "Lyon", "B": "Paris"}])
def test_a_choice_s_mark_is_not_asked_of_a_model_that_sees_no_choices(answer, choices):
    row = {"question": "Capital?", "choices": choices, "answer": answer}
    assert "give --choices-column choices" in refused([row])
    assert load([row], template="{prompt} {choices}").warnings == []
    assert load([row | {"question": "Capital? A. Lyon B. Paris"}]).warnings == []
    assert pairs([row | {"answer": "Paris"}]) == [("Capital?", ["Paris"])]
    assert pairs([row | {"choices": ["3", "4"], "answer": 4}]) == [("Capital?", ["4"])]


def test_a_prompt_that_spells_a_conversation_is_refused_as_one_that_holds_it_is():
    turns = [{"role": "user", "content": "Capital?"}]
    for prompt in (turns, json.dumps(turns), str(turns)):
        assert "--messages-column" in refused([{"prompt": prompt, "answer": "Paris"}])
    rows = [{"prompt": json.dumps(turns), "answer": "Paris"}]
    assert pairs(rows, messages_column="prompt") == [("Capital?", ["Paris"])]
    assert pairs(rows, template="{prompt}") == [(json.dumps(turns), ["Paris"])]


def test_given_answers_are_not_mistaken_for_the_missing_expected_ones():
    message = refused([{"question": "q", "answer": "Lyon"}], response_column="answer")
    assert "no column of expected answers" in message and "'answer' holds the given" in message


def test_a_separator_parts_accepted_answers(save):
    path = save("a.csv", "prompt,answer\nBlood is,red; crimson;red;\nSnow is,white\n")
    assert "--answer-separator ';'" in load(path).warnings[0]
    assert pairs(path, answer_separator=";") == [
        ("Blood is", ["red", "crimson"]),
        ("Snow is", ["white"]),
    ]
    assert load(path, answer_separator=";").warnings == []


def test_nested_questions_become_rows_with_the_fields_around_them(save):
    def question(text, *answers):
        return {
            "id": text,
            "question": text,
            "answers": [{"text": a, "answer_start": 0} for a in answers],
        }

    paragraphs = [
        {"context": "One", "qas": [question("a?", "x", "x", "y"), question("b?")]},
        {"context": "Two", "qas": [question("c?", "z")]},
    ]
    squad = save(
        "a.json", json.dumps({"version": "1", "data": [{"title": "T", "paragraphs": paragraphs}]})
    )
    by_line = save("a.jsonl", "\n".join(map(json.dumps, paragraphs)))
    assert pairs(squad) == pairs(by_line) == [("a?", ["x", "y"]), ("b?", []), ("c?", ["z"])]
    assert extras(squad)[2] == {"context": "Two", "id": "c?", "title": "T"}
    assert len(pairs(squad, limit=2)) == 2


def test_a_data_row_that_holds_a_column_name_is_no_header(save):
    assert "'left', 'right'" in refused(save("a.csv", "left,right\nA life,sentence\nTo be,or\n"))


def test_rows_with_an_empty_prompt_or_answer_stay(save):
    assert pairs(save("a.csv", "prompt,answer\n,a\nb,\n,\nc,d\n")) == [
        ("", ["a"]),
        ("b", []),
        ("c", ["d"]),
    ]


def test_equal_prompts_share_a_short_group(save):
    long = "word " * 100
    path = save("a.csv", f"prompt,answer\n{long}a,1\n{long}b,2\n{long}a,3\nshort,4\n")
    first, second, third, short = load(path).table["group_id"].to_pylist()
    assert first == third != second
    assert len(first) <= 60
    assert short == "short"


def test_a_row_without_a_group_falls_back_on_its_prompt(save):
    table = load(save("a.csv", "prompt,answer,group\na,1,g\nb,2,\n")).table
    assert table["group_id"].to_pylist() == ["g", "b"]


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ('["a", " b", "a", ""]', ["a", "b"]),
        ("['a', \"it's\"]", ["a", "it's"]),
        ("['a' 'b']", ["a", "b"]),
        ("[1, 2]", ["[1, 2]"]),
        ("[bold]", ["[bold]"]),
    ],
)
def test_a_cell_may_spell_a_list_of_answers(save, cell, answers):
    assert pairs(save("a.tsv", f"prompt\tanswer\np\t{cell}\n")) == [("p", answers)]


@pytest.mark.parametrize(
    ("value", "answers"),
    [
        ("1.50", ["1.50"]),
        ("false", ["false"]),
        ("null", []),
        ('[0, "zero", null]', ["0", "zero"]),
        ("\"['a']\"", ["['a']"]),
        ('{"text": ["a", "b"], "answer_start": [1, 2]}', ["a", "b"]),
        ('{"aliases": ["b", "a"], "value": "a"}', ["a", "b"]),
    ],
)
def test_json_answers_keep_their_spelling(save, value, answers):
    lines = f'{{"prompt": "p", "answer": {value}}}\n{{"prompt": "q", "answer": "a"}}'
    assert pairs(save("a.jsonl", lines)) == [("p", answers), ("q", ["a"])]


def test_every_row_has_every_extra_key(save):
    records = [{"prompt": "a", "answer": "b"}, {"prompt": "c", "tags": [1, {"k": True}]}]
    path = save("a.json", json.dumps(records))
    assert extras(path) == [{"tags": None}, {"tags": ["1", {"k": "true"}]}]


def test_json_records_may_be_keyed_by_id_or_by_split(save):
    record = {"prompt": "a", "answer": "b"}
    assert extras(save("a.json", json.dumps({"q1": record}))) == [{"id": "q1"}]
    path = save("b.json", json.dumps({"train": [record], "test": [record, record]}))
    assert "'train', 'test'; choose one with --split" in refused(path)
    assert len(pairs(path, split="test")) == 2


@pytest.mark.parametrize(
    ("text", "prompt", "answers"),
    [
        ("Great minds think  alike", "Great minds think", ["alike"]),
        ("He said “never mind.”", "He said “never", ["mind"]),
        ("It is over (at last) !", "It is over (at", ["last"]),
        ("We call f(x)", "We call", ["f(x)"]),
        ("Answer:\nParis", "Answer:\n", ["Paris"]),
        ("alone", "", ["alone"]),
        ("?!", "?!", []),
    ],
)
def test_the_last_word_of_a_text_is_its_answer(save, text, prompt, answers):
    assert pairs(save("a.json", json.dumps([text]))) == [(prompt, answers)]


def test_a_line_of_plain_text_is_one_phrase_whatever_it_holds(save):
    path = save("a.txt", 'Input, output, and storage\n\n"Quoted" text stays\n# No comment\n')
    assert pairs(path) == [
        ("Input, output, and", ["storage"]),
        ('"Quoted" text', ["stays"]),
        ("# No", ["comment"]),
    ]
    assert load(path).columns == {}
    assert "no column 'q' for --prompt-column" in refused(path, prompt_column="q")


def test_without_answers_a_line_is_the_whole_prompt(save):
    assert pairs(save("a.txt", "Alan Turing was\n"), needs_answers=False) == [
        ("Alan Turing was", [])
    ]


def test_a_single_column_needs_no_quotes_around_commas(save):
    path = save("a.csv", 'text\nSalt, pepper and vinegar\n"Hook, line and sinker"\n')
    assert pairs(path) == [("Salt, pepper and", ["vinegar"]), ("Hook, line and", ["sinker"])]


def test_quotes_in_unquoted_tab_separated_text_stay(save):
    path = save("a.tsv", 'prompt\tanswer\n"Hello," she\tsaid\n"Thank\tyou\n')
    assert pairs(path) == [('"Hello," she', ["said"]), ('"Thank', ["you"])]
