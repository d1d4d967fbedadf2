import json
import random

import pytest

from reslens.core.errors import InputError
from tests.data.loading import column, load, refused
from tests.data.test_forms import separated

CITIES = ["Paris", "Rome, Italy", "Xi'an"]
LETTERS = ["A", "B", "C"]
CHOOSE = {"choices_column": "choices"}


def questions(answers, choices=CITIES):
    return [{"question": "q", "choices": choices, "answer": answer} for answer in answers]


@pytest.mark.parametrize(
    "choices",
    [
        CITIES,
        [*CITIES, None],
        {"text": CITIES, "label": LETTERS},
        [{"text": text, "label": letter} for text, letter in zip(CITIES, LETTERS, strict=True)],
        dict(zip(LETTERS, CITIES, strict=True)),
        json.dumps(CITIES),
        repr(CITIES),
        "['Paris' 'Rome, Italy'\n \"Xi'an\"]",
        f"{{'text': array({CITIES},\n dtype=object), 'label': array({LETTERS}, dtype='<U1')}}",
    ],
    ids=str,
)
def test_choices_come_in_the_published_shapes(choices):
    (row,) = load(questions(["B"], choices), **CHOOSE).table.to_pylist()
    assert (row["choices"], row["expected_choice"], row["answers"]) == (CITIES, 1, [CITIES[1]])


def test_choices_may_have_a_column_each(save):
    path = save(
        "a.csv", separated([["question", *LETTERS, "answer"], ["q", *CITIES, "C"], [""] * 5])
    )
    examples = load(path, choices_column="A,B,C")
    assert examples.table["choices"].to_pylist() == [CITIES]
    assert examples.table["expected_choice"].to_pylist() == [2]
    assert "no column 'D' for --choices-column" in refused(path, choices_column="A,D")


@pytest.mark.parametrize(
    ("answers", "choices", "expected"),
    [
        ([1, 0, None], CITIES, [1, 0, None]),
        ([1, "3.0"], CITIES, [0, 2]),
        (["a", "(B)", "C."], CITIES, [0, 1, 2]),
        (["paris", "Xi'an"], CITIES, [0, 2]),
        ([True, False], ["False", "True"], [1, 0]),
        ([2, 7], "[7, 2, 1]", [1, 0]),
        ([2, 0], "[7, 2, 1]", [2, 0]),
        ([1, 3], ["1", "2", "3"], [0, 2]),
        (["1", "2"], {"text": CITIES, "label": ["1", "2", "3"]}, [0, 1]),
        ([0, 1], {"text": CITIES, "label": LETTERS}, [0, 1]),
    ],
)
def test_the_whole_column_settles_what_an_answer_is(answers, choices, expected):
    assert column("expected_choice", questions(answers, choices), **CHOOSE) == expected


def test_rows_past_the_limit_settle_it_too():
    assert column("expected_choice", questions([1, 2, 0, "bad"]), **CHOOSE, limit=1) == [1]
    assert column("expected_choice", questions([1, 2, 3]), **CHOOSE, limit=1) == [0]


@pytest.mark.parametrize(
    ("answers", "choices", "cause"),
    [
        ([1, 2], CITIES, "could be an index from 0 or an index from 1"),
        ([0, 2], ["2", "0", "5"], "could be a choice's text or an index from 0"),
        (["A"], ["B", "A"], "could be a choice's text or a choice's letter"),
        ([0, 1, 3], CITIES, "record 3: 'answer' holds '3'"),
        (["A", "D"], CITIES, "record 2: 'answer' holds 'D'"),
        ([["A", "B"]], CITIES, "2 answers where one is needed"),
        (["A"], "Paris or Rome", "record 1: 'choices' cannot be read as a list"),
        (["A"], ["Paris", "", "Rome"], "choice 2 of 'choices' is empty"),
        (["A"], {"Paris": 1, "Rome": 0}, "no list of choices"),
        (["A"], {"text": CITIES, "label": ["A"]}, "3 choices and 1 labels"),
    ],
)
def test_unclear_answers_and_choices_are_refused(answers, choices, cause):
    assert cause in refused(questions(answers, choices), **CHOOSE)


def test_an_answer_is_never_misread_whatever_its_spelling():
    rng, read = random.Random(0), 0
    for _ in range(300):
        choices = rng.sample(["0", "1", "2", "3", "A", "B", "x"], 3)
        truth = [rng.randrange(3) for _ in range(rng.randint(1, 4))]
        spell = rng.choice([choices, LETTERS, [0, 1, 2], [1, 2, 3]])
        try:
            found = column(
                "expected_choice", questions([spell[at] for at in truth], choices), **CHOOSE
            )
        except InputError:
            continue
        read += 1
        assert found == truth
    assert read > 150


def test_choices_need_no_answers_when_unlabelled():
    (row,) = load(questions([1]), **CHOOSE, unlabelled=True).table.to_pylist()
    assert (row["choices"], row["expected_choice"], row["answers"]) == (CITIES, None, [])


def test_arc_easy_loads_with_its_index_from_0(shared):
    path = shared / "inputs/arc_easy/arc_easy.jsonl"
    records = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    table = load(path, **CHOOSE).table
    assert table["expected_choice"].to_pylist() == [record["gold"] for record in records]
    assert table["choices"].to_pylist() == [record["choices"] for record in records]


def test_a_table_without_a_header_has_its_choices_chosen_by_number(save):
    path = save("mmlu.csv", "Find the degree.,0,4,2,6,B\nFind the index.,8,2,24,120,C\n")
    options = {"prompt_column": "1", "choices_column": "2,3,4,5", "answer_column": "6"}
    assert column("choices", path, **options) == [["0", "4", "2", "6"], ["8", "2", "24", "120"]]
    assert column("answers", path, **options) == [["4"], ["24"]]


def test_numbers_that_are_the_columns_names_are_taken_as_names(save):
    path = save("named.csv", "question,answer,1,2\nWhich?,B,red,blue\n")
    assert column("choices", path, choices_column="1,2") == [["red", "blue"]]


def test_a_built_in_set_has_no_choices():
    assert "no choices" in refused("idioms", choices_column="choices")
