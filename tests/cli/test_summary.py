"""What the terminal says of a run's summary."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from reslens.cli.summary import show_results
from reslens.tasks.analysis.analyse import analyse
from reslens.workflows.job.run_result import RunResult
from tests.report.runs import page_of, with_columns, with_detections, with_user_signals
from tests.stored import a_run, store
from tests.synthetic import synthetic_run

DB = Path("results/results.duckdb")


def result_of(run):
    return RunResult(run.info.run_id, "m", "d", "complete", DB, analyse(run).summary.as_json())


def test_a_list_of_runs_names_the_signal_of_each_auc_which_is_the_detectors_if_any(cli, capsys):
    plain, probability = a_run(20), np.linspace(0, 1, 20)
    rows = [(example, None, value, None) for example, value in enumerate(probability)]
    detected = with_detections(a_run(20, "b" * 12), *rows)
    wrong = ~plain.rows.predictions["correct"].to_numpy()
    show_results([result_of(plain), result_of(detected)], json=False, is_sweep=True)
    swept = capsys.readouterr().out
    store(DB, plain), store(DB, detected)
    for table in (swept, cli("runs").out):
        first, second = (line.split() for line in table.splitlines()[2:4])
        final = roc_auc_score(wrong, plain.rows.predictions["cross_entropy"])
        assert {f"{final:.4f}", "final", "layer"} <= set(first)
        assert {f"{roc_auc_score(wrong, probability):.4f}", "detector"} <= set(second)


def test_an_answer_that_is_wrong_by_a_space_shows_it(cli, capsys):
    texts = {"emitted": [" game", "game", " ball"], "expected": ["game"] * 3}
    run = with_columns(a_run(3), "predictions", correct=[True, False, False], **texts)
    show_results([result_of(run)], json=False, is_sweep=False)
    said = " ".join(capsys.readouterr().out.split())
    assert "1 is wrong by a space alone: “game” for “␣game” (#1)." in said
    store(DB, run)
    query = "SELECT expected, emitted, correct FROM predictions WHERE example_id "
    assert "“game” is not “␣game”" in cli("sql", query + "= 1").err
    assert cli("sql", query + "!= 1").err == ""


@pytest.mark.parametrize(
    ("accuracy", "opening", "subjects"),
    [
        (0.5, "Too few examples", "whether the layers, hidden states or settling depths add"),
        (0.0, "No verdict", "on the layers or hidden states: none of the 8 answers is correct."),
    ],
)
def test_a_small_run_says_once_what_it_lacks(capsys, accuracy, opening, subjects):
    run = synthetic_run(8, 3, accuracy=accuracy, states=(1, 2))
    run = with_user_signals(run, {"mine": np.arange(8.0), "yours": -np.arange(8.0)})
    show_results([result_of(run)], json=False, is_sweep=False)
    page = page_of(run).decode()
    for text in (" ".join(capsys.readouterr().out.split()), page):
        assert text.count(opening) == 1 and subjects in text
    assert page.index('class="finding"') < page.index('id="task"')


def test_gains_are_of_whole_runs_and_a_small_one_says_why_it_has_none(cli):
    store(DB, a_run(20))
    table = cli("table", "--metric", "gain", "--signals", "entropy")
    assert "| entropy | – |" in table.out and "Too few examples" in table.err
    assert "drop --by and --against" in cli("table", "--metric", "gain", "--against", "x").err
