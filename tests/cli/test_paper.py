"""`--by`, `--against` and the table's other options, as a user gives them."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import reslens
from tests.report.runs import with_columns, with_info
from tests.stored import a_run, format_1, held_open, select, store

DB = Path("results/results.duckdb")
N = 36  # too few for classifiers, which take long to fit
TASKS = np.array(["qa", "=<b>|_x"] * (N // 2))
RUN = with_columns(a_run(N), "predictions", extra=[json.dumps({"task": task}) for task in TASKS])
WRONG = ~RUN.rows.predictions["correct"].to_numpy()
FINAL = RUN.rows.predictions["cross_entropy"].to_numpy()
MINE = np.round(np.random.default_rng(0).normal(size=N) + 9 * WRONG, 2)
SCORES = pd.DataFrame({"example_id": range(N), "mine": MINE})


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("paper") / "results.duckdb"
    store(path, with_info(a_run(N, "b" * 12, seed=1), dataset="other"))
    return store(path, RUN).path


@pytest.fixture(autouse=True)
def database(cli, stored):
    DB.parent.mkdir()
    shutil.copy(stored, DB)


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_the_table_by_a_column_has_the_figures_that_sql_then_has(cli):
    printed = cli("table", "--by", "Task", "--format", "csv", "--signals", "cross_entropy")
    assert "left out, run bbbbbbbbbbbb: no column 'Task'" in printed.err
    rows = {(row["scope"], row["value"]): float(row["auc"]) for row in rows_of(printed.out)}
    in_qa = TASKS == "qa"
    assert rows["value", "qa"] == pytest.approx(roc_auc_score(WRONG[in_qa], FINAL[in_qa]))
    assert ("value", "'=<b>|_x") in rows
    query = """SELECT auc FROM slices WHERE by_column = 'task'
               AND coalesce(signal, 'cross_entropy') = 'cross_entropy'"""
    assert sorted(auc for (auc,) in select(DB, query)) == sorted(rows.values())
    markdown = cli("table", "a", "--by", "task").out
    assert r"| all | within task | =\<b\>\|\_x | qa |" in markdown
    assert f"Knowing only task gives an out-of-fold AUC of {rows['column', '']:.3f}" in markdown
    assert len(select(DB, query)) == len(rows)


def test_a_database_that_is_held_open_still_gives_the_table(cli):
    with held_open(DB):
        printed = cli("table", "a", "--by", "task")
    assert (printed.code, "within task" in printed.out) == (0, True)
    assert "not stored for SQL" in printed.err


def test_slices_follow_the_scores_and_stay_on_the_page(cli):
    page = Path(cli("report", "a", "--by", "task", "--json").json()["report"])
    assert "=&lt;b&gt;|_x" in page.read_text()
    mine = "SELECT count(*) FROM slices WHERE signal = 'mine'"
    reslens.evaluate("a", SCORES)
    assert select(DB, mine) == [(4,)] and "<h2>By task</h2>" in page.read_text()
    steps = (
        f"\nreslens evaluate {'a' * 12} --scores FILE\nreslens report {'a' * 12} --by task</pre>"
    )
    assert steps in page.read_text()
    assert cli("evaluate", "a", "--remove", "mine").out == "Removed mine.\n"
    for view in ("slices", "scores", "metrics"):
        assert select(DB, mine.replace("slices", view)) == [(0,)]
    assert ">mine<" not in page.read_text()


def test_a_score_is_set_against_a_signal_in_evaluate_and_in_the_table(cli):
    found = reslens.evaluate("a", SCORES, against="cross_entropy", by="task")["mine"]
    assert found["difference"] == pytest.approx(1 - roc_auc_score(WRONG, FINAL))
    assert found["difference_low"] > 0 and found["by"]["within"]["auc"] == 1
    words = ("table", "a", "--signals", "mine,cross_entropy", "--against", "cross_entropy")
    row, _ = rows_of(cli(*words, "--format", "csv").out)
    assert float(row["model difference low"]) == found["difference_low"]
    _, _, mine, final, _ = cli(*words).out.splitlines()
    assert mine.startswith("| mine | **1.000** (1.000–1.000) | +0.") and "**" not in final
    printed = cli("evaluate", "a", "--against", "mine", "--by", "task").out
    assert f"Less mine's AUC: {-found['difference']:+.3f} (95%" in printed


def test_the_table_names_the_model_and_gives_another_metric_with_an_interval(cli):
    assert "| model on other | model on synthetic |" in cli("table").out
    (row,) = rows_of(cli("table", "a", "--metric", "auprc", "--format", "csv").out)[:1]
    assert float(row["model"]) == pytest.approx(average_precision_score(WRONG, FINAL))
    assert float(row["model low"]) < float(row["model"]) < float(row["model high"])


def test_scores_as_pandas_and_spreadsheets_save_them_are_the_same_scores(cli):
    named = SCORES.rename(columns={"mine": "моя"})
    named.to_csv("plain.csv")
    pd.read_csv("plain.csv").reset_index().to_csv("twice.csv")
    named.to_csv("russian.csv", sep=";", decimal=",", encoding="koi8-r")
    named.to_csv("quoted.csv", decimal=",", index=False)
    named.iloc[[1, 0, *range(2, N)]].to_parquet("shuffled.parquet")
    for words in ("twice.csv", "russian.csv --encoding koi8-r", "quoted.csv", "shuffled.parquet"):
        assert list(cli("evaluate", "a", "--json", "--scores", *words.split()).json()) == ["моя"]
        values = select(DB, "SELECT value FROM scores WHERE signal = 'моя' ORDER BY example_id")
        assert [value for (value,) in values] == MINE.tolist()


@pytest.mark.parametrize("cells", [('"1,200"', "950"), ('"0,5"', "0.7")])
def test_a_comma_that_may_part_thousands_is_refused(cli, cells):
    Path("s.csv").write_text("example_id,s\n0,{}\n1,{}\n".format(*cells))
    assert "line 2: 's' is" in cli("evaluate", "a", "--scores", "s.csv").err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("table --signals cross_entropy,nope", "no signal 'nope'; there are 'cross_entropy'"),
        ("table --against nope", "--against: there is no signal"),
        ("table --metric f1", "not one of auc, auprc, aurc, prr"),
        ("table a b --by task", "no column 'task'"),
        ("report a --by tusk", "the columns are 'task'"),
        ("evaluate a", "give --scores"),
        ("evaluate a --remove cross_entropy", "was not added"),
        ("evaluate a --scores s.csv --against nope", "no signal 'nope'"),
    ],
)
def test_what_cannot_be_shown_is_refused_and_nothing_is_stored(cli, words, cause):
    SCORES.to_csv("s.csv")
    before = DB.read_bytes()
    printed = cli(*words.split())
    assert (printed.code, printed.out) == (2, "") and cause in printed.err
    assert DB.read_bytes() == before


def test_runs_of_the_first_release_keep_their_table_and_say_what_pairing_needs(cli):
    old = format_1(Path("old/results.duckdb")).path
    assert "| cross_entropy | 0." in cli("table", "--db", old).out
    assert "its command adds them" in cli("table", "--against", "entropy", "--db", old).err
