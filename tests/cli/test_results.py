"""The commands that work on stored runs."""

import csv
import io
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reslens.storage.database import run_lock
from reslens.storage.tables import TABLES, VIEWS
from tests.report.runs import with_columns
from tests.stored import a_run, select, store
from tests.synthetic import synthetic_run

TEXTS = [
    "<script>",
    "$x$",
    "[bold]x[/]",
    "=1+1",
    "'); DROP TABLE runs",
    "{0}",
    "\x1b[2J",
    "東京 🙂",
]
DB = Path("results/results.duckdb")
A, B = "a" * 12, "b" * 12


def with_texts(run):
    predictions = run.rows.predictions
    prompts = pa.array(TEXTS + predictions["prompt"].to_pylist()[len(TEXTS) :])
    return replace(
        run, rows=replace(run.rows, predictions=predictions.set_column(1, "prompt", prompts))
    )


RUN, OTHER = with_texts(a_run(60, states=(2,), samples=2)), a_run(30, B, seed=1, samples=1)
PROMPTS = f"SELECT prompt FROM predictions ORDER BY run_id, example_id LIMIT {len(TEXTS)}"


@pytest.fixture
def database(cli):
    return store(DB, RUN)


def contents(path):
    names = TABLES.keys() - {"runs", "ledger"}
    return {name: select(path, f"FROM stored_{name} ORDER BY ALL") for name in names}


def test_users_text_stays_text_in_every_format(cli, database):
    assert [row["prompt"] for row in cli("sql", PROMPTS, "--format", "json").json()] == TEXTS
    table = cli("sql", "-", stdin=PROMPTS).out.splitlines()[2:]
    assert table == [text.replace("\x1b", r"\x1b") for text in TEXTS]
    guarded = [text.replace("=", "'=") for text in TEXTS]
    printed = csv.DictReader(io.StringIO(cli("sql", PROMPTS, "--format", "csv").out))
    assert [row["prompt"] for row in printed] == guarded
    assert cli("export", "--format", "csv", "--out", "it's").code == 0
    with Path("it's/predictions.csv").open(newline="", encoding="utf-8") as file:
        assert [row["prompt"] for row in csv.DictReader(file)][: len(TEXTS)] == guarded


def test_json_holds_any_result(cli, database):
    query = "SELECT 0.1::FLOAT a, 'nan'::DOUBLE a, 1.5 b, DATE '2020-01-02' c, [{'x': 1}] d"
    row = {"a": 0.1, "a_1": None, "b": 1.5, "c": "2020-01-02", "d": [{"x": 1}]}
    assert cli("sql", query, "--json").json() == [row]
    assert cli("sql", "SELECT 1 WHERE false", "--json").json() == []
    assert cli("sql", "SELECT 'nan'::JSON AS odd", "--json").json() == [{"odd": "nan"}]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("SELEC 1", "syntax error"),
        ("SELECT nothing FROM runs", "not found"),
        ("", "empty"),
        ("DELETE FROM stored_layers", "only reads"),
        ("COPY runs TO 'out.csv'", "only reads"),
        ("COPY runs TO 'results/results.duckdb' (USE_TMP_FILE false)", "only reads"),
        (f"FROM read_text('{__file__}')", "only reads"),
    ],
)
def test_bad_sql_gives_a_line_or_two_and_changes_nothing(cli, database, query, cause):
    before = DB.read_bytes()
    done = cli("sql", query)
    assert (done.code, done.out) == (2, "") and cause in done.err
    assert len(done.err.splitlines()) <= 2
    assert DB.read_bytes() == before and not Path("out.csv").exists()


@pytest.mark.parametrize("words", [["sql", "SELECT 1"], ["runs"], ["report"], ["export"]])
def test_a_missing_database_is_named_and_not_created(cli, words):
    done = cli(*words)
    assert done.code == 2 and "no database at" in done.err and not DB.parent.exists()


@pytest.mark.parametrize("words", [["--help"], ["run", "--help"], ["sql", "SELECT 1"], ["runs"]])
def test_quick_commands_import_nothing_heavy(database, words):
    command = [sys.executable, "-X", "importtime", "-m", "reslens", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "transformers", "datasets", "sklearn", "pandas"}


def test_runs_lists_how_far_each_has_come(cli, database):
    store(DB, OTHER, range(10))
    listed = [(r["run_id"], r["status"], r["done"]) for r in cli("runs", "--json").json()]
    assert listed == [(A, "complete", 60), (B, "running", 10)]
    assert "10/30" in cli("runs").out


@pytest.mark.draws
def test_report_redraws_one_run_or_compares_several_and_only_reads(cli, database):
    store(DB, OTHER, range(25))
    before = DB.read_bytes()
    assert cli("report", "aa").out.strip() == f"results/{A}/report.html"
    assert Path(f"results/{A}/roc.pdf").read_bytes().startswith(b"%PDF")
    table = Path(cli("report", "a", "b", "--json").json()["report"]).with_name("comparison.csv")
    assert [row["scored"] for row in csv.DictReader(io.StringIO(table.read_text()))] == ["60", "25"]
    assert DB.read_bytes() == before
    for run_id in (A, B):  # B had no page, and A's links outlast a redrawing
        assert f'href="../{run_id}/report.html"' in table.with_name("report.html").read_text()
        if run_id == A:
            cli("report", A)
        page = Path("results", run_id, "report.html").read_text()
        assert page.count(f'href="../{table.parent.name}/report.html"') == 1
    Path("results", B, "notes.txt").write_text("mine")
    assert cli("delete", A, "--yes").code == cli("delete", B, "--yes").code == 0
    assert not Path("results", A).exists()
    assert [path.name for path in Path("results", B).iterdir()] == ["notes.txt"]
    assert "not in the database" in cli("report", "c").err


def test_parquet_export_holds_the_chosen_runs_rows(cli, database):
    store(DB, OTHER)
    assert cli("export", "a").code == 0
    exported = pq.read_table("results/export/layers.parquet")
    assert exported.drop(["run_id"]).to_pydict() == RUN.rows.layers.to_pydict()
    assert {file.stem for file in Path("results/export").iterdir()} == set(VIEWS)


def test_merge_adds_what_is_missing_and_is_safe_to_repeat(cli, database):
    store(DB, OTHER)
    store("mine.duckdb", RUN, range(5, 20))
    assert cli("merge", DB, "--db", "mine.duckdb", "--json").json() == {A: 45, B: 30}
    assert cli("merge", DB, "--db", "mine.duckdb", "--json").json() == {A: 0, B: 0}
    assert contents("mine.duckdb") == contents(DB)
    assert select("mine.duckdb", "SELECT DISTINCT status FROM runs") == [("complete",)]
    assert "the database itself" in cli("merge", DB).err


def test_merging_a_part_does_not_undo_a_complete_run(cli, database):
    store("part.duckdb", RUN, range(5))
    before = contents(DB)
    assert cli("merge", "part.duckdb").code == 0
    assert contents(DB) == before and select(DB, "SELECT status FROM runs") == [("complete",)]


def test_merge_never_mixes_the_grades_of_two_rules(cli, database):
    store("old.duckdb", replace(RUN, info=replace(RUN.info, grading="exact 1")), range(5))
    done = cli("merge", DB, "--db", "old.duckdb", "--json")
    assert done.json() == {A: 0} and "exact 1 here, by exact 2 there" in done.err


def test_delete_asks_first_and_removes_that_run_alone(cli, database):
    alone = contents(DB)
    store(DB, OTHER)
    for answer in ("", "n\n"):
        assert cli("delete", "b", stdin=answer).code == 1
    with run_lock(database, B):
        assert "already being written" in cli("delete", "b", "--yes").err
    assert len(select(DB, "FROM runs")) == 2
    assert cli("delete", "b", stdin="y\n").code == 0
    assert contents(DB) == alone and select(DB, "SELECT run_id FROM runs") == [(A,)]
    store(DB, OTHER)
    assert select(DB, "SELECT count(*) FROM predictions") == [(90,)]


def test_no_csv_starts_a_row_or_a_formula_inside_a_text(cli):
    texts = ["x\r=1+2", *(f"{blank}=1+2" for blank in "\r\n\t\v\f\x1f\x85\xa0\u3000\ufeff")]
    store(DB, with_columns(synthetic_run(len(texts), 2), "predictions", prompt=texts))
    printed = cli(
        "sql", "SELECT prompt FROM predictions ORDER BY example_id", "--format", "csv"
    ).out
    cli("export", "--format", "csv", "--out", "out")
    for written in (printed, Path("out/predictions.csv").read_bytes().decode()):
        cells = [row["prompt"] for row in csv.DictReader(io.StringIO(written, newline=""))]
        assert cells == [texts[0], *(f"'{text}" for text in texts[1:])]
