"""One table gives the same examples and digest in whatever form it is saved."""

import csv
import gzip
import io
import json

import datasets
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reslens.storage.records import EXAMPLES
from tests.data.loading import column, extras, load, pairs, refused

HEADER = ["prompt", "answer", "year"]
ROWS = [
    ["Salt, pepper; oil and", "vinegar", 1990],
    ['She said "thank', "you", 1991],
    ["A café in Zürich has the number", "007", 1992],
    ["R writes a missing value as", "NA", 1993],
    ["Q: When?\nA:\n", "2020-01-01", 1994],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def separated(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def workbook(rows):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(file)
    return file.getvalue()


def parquet(records):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), file)
    return file.getvalue()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


FORMS = {
    "clean.csv": separated(),
    "semicolons.CSV": separated(delimiter=";").replace("\n", "\r\n").encode("utf-8-sig"),
    "pipes.csv": separated(delimiter="|").replace("\n", "\r"),
    "tabs.tsv": separated(delimiter="\t"),
    "utf16.txt": separated(delimiter="\t").encode("utf-16"),
    "utf16-unmarked.csv": separated().encode("utf-16-be"),
    "utf32.csv": separated().encode("utf-32"),
    "windows.csv": separated().encode("cp1252"),
    "mac-accents.csv": separated().replace("é", "e\u0301"),
    "no-break-spaces.csv": separated().replace(" ", "\xa0"),
    "spaced-quotes.csv": separated(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "sep-line.csv": "sep=;\n" + separated(delimiter=";"),
    "fenced.csv": f"```csv\n{separated()}```\n",
    "title.csv": separated(
        [['"Prompts'], ["Input", "x"], [], [" Prompt", "ANSWER ", "year"], *ROWS]
    ),
    "empty-rows.csv": separated([HEADER, *ROWS[:2], ["", "", ""], ["  "], *ROWS[2:], []]),
    "joined.csv": separated([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "reversed.csv": separated([row[::-1] for row in (HEADER, *ROWS)]),
    "pandas-index.csv": separated([["", *HEADER, ""], *([1, *row, ""] for row in ROWS)]),
    "packed.csv.gz": gzip.compress(separated().encode()),
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 2, "data": RECORDS}),
    "columns.json": json.dumps({key: [r[key] for r in RECORDS] for key in HEADER}),
    "pandas.json": json.dumps({key: dict(enumerate(r[key] for r in RECORDS)) for key in HEADER}),
    "lines.jsonl": json_lines([*RECORDS[:2], {}, *RECORDS[2:]]) + "\n",
    "lines-misnamed.txt": json_lines(RECORDS),
    "table.parquet": parquet(RECORDS),
    "parquet-misnamed": parquet(RECORDS),
    "book.xlsx": workbook([["My prompts"], [], HEADER, *ROWS[:2], [], *ROWS[2:]]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_saved_form_gives_the_same_examples(save, name):
    path = save(name, FORMS[name])
    examples = load(path)
    assert pairs(path) == [(prompt, [answer]) for prompt, answer, _ in ROWS]
    assert extras(path) == [{"year": str(year)} for *_, year in ROWS]
    assert examples.table["example_id"].to_pylist() == [0, 1, 2, 3, 4]
    assert examples.table.schema.equals(EXAMPLES, check_metadata=True)
    assert examples.digest == load(datasets.Dataset.from_list(RECORDS)).digest
    assert (examples.name, examples.single_token) == (str(path), False)


IN_MEMORY = {
    "list": list,
    "columns": lambda records: pd.DataFrame(records).to_dict("list"),
    "pandas": pd.DataFrame,
    "pandas, indexed": lambda records: pd.DataFrame(records).set_index("year"),
    "polars": pl.DataFrame,
    "arrow": pa.Table.from_pylist,
}


@pytest.mark.parametrize("kind", IN_MEMORY)
def test_a_table_in_memory_gives_the_examples_of_its_file(save, kind):
    examples, saved = load(IN_MEMORY[kind](RECORDS)), load(save("a.csv", separated()))
    assert (examples.table, examples.digest) == (saved.table, saved.digest)


def test_the_digest_is_the_one_that_run_ids_were_made_from(save):
    assert load(save("a.csv", separated())).digest[:16] == "979209882c15d731"


def test_a_frame_may_mix_types_and_hold_gaps_and_arrays():
    lists = pa.table({"x": [["a", "b"]]}).to_pandas()["x"][0]
    frame = pd.DataFrame({"prompt": list("pqrst"), "answer": [0, "no", lists, float("nan"), pd.NA]})
    assert column("answers", frame) == [["0"], ["no"], ["a", "b"], [], []]
    assert column("answers", frame.to_dict("records")) == column("answers", frame)


@pytest.mark.parametrize("key", HEADER)
def test_a_change_in_any_column_changes_the_digest(save, key):
    changed = [*RECORDS[:-1], {**RECORDS[-1], key: "other"}]
    digests = {load(save("a.json", json.dumps(records))).digest for records in (RECORDS, changed)}
    assert len(digests) == 2


@pytest.mark.parametrize("name", ["empty-rows.csv", "lines.jsonl", "table.parquet", "book.xlsx"])
def test_limit_takes_the_first_non_empty_rows(save, name):
    assert pairs(save(name, FORMS[name]), limit=3) == [(p, [a]) for p, a, _ in ROWS[:3]]


TEXTS = st.text(" ,;|\t\n\"'\\=0aé東🙂\u2028", max_size=8).map(lambda inner: f"x{inner}y")


@settings(
    derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), max_examples=150
)
@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_text_survives_csv_and_json(save, rows, separator):
    as_csv = save("a.csv", separated([HEADER[:2], *rows], delimiter=separator))
    as_json = save("a.jsonl", json_lines({"prompt": p, "answer": a} for p, a in rows))
    assert pairs(as_csv) == pairs(as_json) == [(prompt, [answer]) for prompt, answer in rows]


def test_the_sample_forms_equal_their_clean_file(shared):
    forms = shared / "inputs/forms"
    with (forms / "clean.csv").open(encoding="utf-8") as file:
        expected = [(row["prompt"], [row["answer"]]) for row in csv.DictReader(file)]
    paths = [forms / "clean.csv", *forms.glob("same-*")]
    assert len(paths) > 5
    assert all(pairs(path) == expected for path in paths)
    assert len({load(path).digest for path in paths}) == 1
    assert "line 3: 3 fields where the header has 2" in refused(forms / "error-unquoted-comma.csv")
    assert "'left', 'middle', 'right'" in refused(forms / "error-unknown-columns.csv")


def test_known_1000_loads_with_no_options(shared):
    path = shared / "inputs/known_1000/known_1000.json"
    records = json.loads(path.read_text("utf-8"))
    assert pairs(path) == [(record["prompt"], [record["attribute"]]) for record in records]
    grouped = load(path, group_column="relation_id")
    assert grouped.table["group_id"].to_pylist() == [record["relation_id"] for record in records]
    assert {"prediction", "subject", "template"} < set(grouped.extra_columns)


def test_wikidata_qa_loads_with_no_options(shared):
    examples = load(shared / "inputs/wikidata_qa/qa_wikidata.jsonl")
    assert examples.columns == {"prompt": "context", "answer": "continuation"}
    assert (len(examples.table), examples.warnings) == (2000, [])


def test_nq_open_has_lists_of_answers(shared):
    examples = load(shared / "inputs/nq_open/NQ-open.dev.jsonl")
    assert examples.columns == {"prompt": "question", "answer": "answer"}
    assert len(examples.table) == 3610
    assert examples.table["answers"][0].as_py() == ["14 December 1972 UTC", "December 1972"]
