"""`reslens evaluate` and `reslens table`, on a real database."""

import csv
import io
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from scipy.stats import t
from sklearn.metrics import roc_auc_score

from reslens.core.errors import InputError
from reslens.storage.run_summary import Verdict
from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.analysis.feature_gain import among_many
from reslens.tasks.classify.units import Units
from reslens.tasks.report.aggregation import aggregate
from reslens.tasks.report.tables.paper_table import paper_table
from reslens.tasks.report.tables.table_columns import TableContents
from reslens.tasks.report.wording import interval
from reslens.tasks.signals.traces import Traces
from reslens.workflows.stored.evaluate import EvaluationRequest, evaluate_run
from reslens.workflows.stored.reports import load_run
from reslens.workflows.stored.table import runs_with_metrics, with_gains
from tests.stored import a_run, select, store

pytestmark = pytest.mark.usefixtures("fewest_draws")

RUN = a_run(160, skipped=1, unlabelled=10, final_signal=0.7)
WRONG = ~RUN.rows.predictions["correct"][:150].to_numpy()
GOOD = np.random.default_rng(0).normal(size=150) + 2.5 * WRONG
ODD = '=[a]_b & 50% #1 {\\x} ~^$ <|> "é" 東京🙂 --\n*'


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    database = store(tmp_path_factory.mktemp("judge") / "r.duckdb", RUN)
    store(database.path, a_run(5, "b" * 12, unlabelled=5))
    store(database.path, a_run(5, "c" * 12), ids=[0, 1])
    file = database.path.with_name("scores.csv")
    file.write_text("example_id,mine,same\n" + "".join(f"{at},1,1\n" for at in range(161)))
    evaluate_run(database, "a", EvaluationRequest(file))
    same = RUN.rows.predictions["cross_entropy"][:150]
    columns = {"example_id": np.arange(150), "same": same, ODD: 1e300 * np.exp(GOOD)}
    return database, evaluate_run(database, "a", EvaluationRequest(pa.table(columns)))


def test_own_scores_get_our_intervals_and_a_paired_test(evaluated):
    database, found = evaluated
    assert list(found) == ["same", ODD]
    assert found[ODD]["auc"] == pytest.approx(roc_auc_score(WRONG, GOOD))
    assert (found[ODD]["outcome"], found["same"]["outcome"]) == ("gain", "no_evidence")
    ours = "SELECT auc, auc_low, auc_high FROM metrics WHERE signal = 'cross_entropy' AND layer = 4"
    theirs = tuple(found["same"][key] for key in ("auc", "auc_low", "auc_high"))
    assert select(database.path, ours) == [theirs]


def test_scores_that_fall_with_doubt_are_said_to(evaluated):
    run = load_run(evaluated[0], "a")
    reversed_ = run.scores.set_column(2, "value", pc.negate(run.scores["value"]))
    found = analyse(replace(run, scores=reversed_)).summary.as_json()["evaluated"]
    assert "wrong way" in found[ODD]["verdict"]
    assert "wrong way" not in evaluated[1][ODD]["verdict"]


def test_own_scores_stay_with_the_run_until_their_name_is_given_again(evaluated):
    database, found = evaluated
    query = "SELECT count(*), max(value) FROM scores WHERE signal = 'mine'"
    assert select(database.path, query) == [(160, 1)]
    again = aggregate(load_run(database, "a")).summary.as_json()["evaluated"]
    assert again == found | {"mine": again["mine"]}


@pytest.mark.parametrize(
    ("run", "text", "cause"),
    [
        ("a", "id,x\n0,1\n", "example_id"),
        ("a", "example_id,control\n0,1\n", "'control' needs a name"),
        ("a", "example_id,x\n0,1\n0,2\n", "line 3"),
        ("a", "example_id,x\n0,1\n999,2\n", "line 3.*999"),
        ("a", "example_id,x\n0,1\n1,high\n", "line 3: 'x' is 'high'"),
        ("a", "example_id,x\n0,1\n1,nan\n", "not a number"),
        ("a", "example_id,x\n0,1\n", "no row for 149 labelled answers, such as example_id 1"),
        ("b", "example_id,x\n0,1\n", "no labels"),
        ("c", "example_id,x\n0,1\n", "is running"),
    ],
)
def test_scores_that_cannot_be_judged_are_refused(evaluated, tmp_path, run, text, cause):
    (tmp_path / "s.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        evaluate_run(evaluated[0], run, EvaluationRequest(tmp_path / "s.csv"))


@pytest.mark.parametrize("cell", ["[0.5]", '{"p": 0.5}'])
def test_a_score_that_is_a_list_or_an_object_is_refused(evaluated, tmp_path, cell):
    (tmp_path / "s.jsonl").write_text(f'{{"example_id": 0, "s": {cell}}}\n')
    with pytest.raises(InputError, match="record 1: 's' is a list or an object"):
        evaluate_run(evaluated[0], "a", EvaluationRequest(tmp_path / "s.jsonl"))


@pytest.fixture(scope="module")
def runs(evaluated):
    (run,) = runs_with_metrics(evaluated[0], [])
    other = replace(run.info, model=ODD + "W" * 5_000, run_id="d" * 12)
    return [run, replace(run, info=other, metrics=run.metrics.filter(pc.field("layer") >= 0))]


def test_a_table_of_a_run_without_metrics_is_refused(evaluated):
    with pytest.raises(InputError, match="unfinished, or has no labels"):
        runs_with_metrics(evaluated[0], ["a", "b"])


def test_the_table_holds_the_stored_numbers_and_names_stay_text(runs):
    summary = runs[0].summary.as_json()
    numbers = [summary[key] for key in ("auc", "auc_low", "auc_high")]
    _, *rows = csv.reader(io.StringIO(paper_table(runs, "csv")))
    assert rows[0] == ["cross_entropy", *map(str, 2 * numbers)]
    assert [row[4:] for row in rows if row[0].startswith("'=[a]")] == [["", "", ""]]
    lines = paper_table(runs, "markdown").splitlines()
    assert lines[2].startswith("| cross_entropy | {:.3f} ({:.3f}–{:.3f}) |".format(*numbers))
    assert {line.replace("\\\\", "").replace("\\|", "").count("|") for line in lines} == {4}
    assert len(lines) == len(rows) + 3
    latex = paper_table(runs, "latex")
    assert latex.isascii()
    assert r"={[}a]\_b \& 50\% \#1 \{{\textbackslash}x\}" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
def test_the_latex_compiles_whatever_the_names_hold(runs, tmp_path):
    signs = "".join(map(chr, [*range(0x400), *range(0x2010, 0x2030), *map(ord, "€←→≈≠≤≥Ж東")]))
    names = [f"[{signs[at : at + 40]}".replace("/", "") for at in range(0, len(signs), 40)]
    more = [replace(runs[0], info=replace(runs[0].info, model=name)) for name in names]
    table = paper_table([*runs, *more], "latex")
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "t.tex").write_text(f"{document}\n{table}\n\\end{{document}}")
    command = ["pdflatex", "-interaction=batchmode", "-halt-on-error", "t.tex"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "t.pdf").stat().st_size


def test_every_signal_gets_the_verdict_of_a_users_score_with_a_wider_interval(evaluated, runs):
    database, found = evaluated
    run = with_gains(database, runs[0], [ODD, "entropy", "control", "control+trajectory", "same"])
    assert list(run.gains) == [ODD, "entropy", "same", "control+trajectory"]
    gain, low, high = (found[ODD][key] for key in ("gain", "gain_low", "gain_high"))
    n = min(WRONG.sum(), (~WRONG).sum())
    factor = t.ppf(0.025 / 4, n - 1) / t.ppf(0.025, n - 1)
    expected = [gain, gain - factor * (gain - low), gain + factor * (high - gain)]
    gains = TableContents([ODD, "control", "same"], "gain")
    _, mine, same = csv.reader(io.StringIO(paper_table([run], "csv", gains)))
    assert list(map(float, mine[1:4])) == pytest.approx(expected)
    assert (mine[4], same[4]) == ("gain", "no_evidence")
    markdown = paper_table([run], "markdown", gains)
    assert "**{:+.3f} ({:+.3f} to {:+.3f})**".format(*expected) in markdown
    assert markdown.count("**") == 2 and "| signals tested | 4 |" in markdown


def test_a_gain_that_one_test_in_twenty_would_show_by_chance_is_no_gain_among_twenty():
    slight = Verdict("gain", "", gain=0.01, gain_low=0.002, gain_high=0.018)
    units = Units.of(Traces.of_run(RUN.info, RUN.rows))
    assert among_many({"one": slight}, units)["one"].outcome == "gain"
    many = among_many(dict.fromkeys(map(str, range(20)), slight), units)
    assert {verdict.outcome for verdict in many.values()} == {"no_evidence"}


@pytest.mark.parametrize(
    ("low", "shown"),
    [
        (-0.0004, "-0.0004"),
        (-0.002, "-0.002"),
        (-1e-8, "-0.000"),
        (-1e-17, "+0.000"),
        (0, "+0.000"),
    ],
)
def test_an_intervals_end_just_under_zero_shows_it(low, shown):
    assert interval(low, 0.015, "+") == f"{shown} to +0.015"
