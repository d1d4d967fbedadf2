"""A user's own signal and grader, from a file, a module and Python."""

import functools
import pickle
import re
import sys

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import reslens
from reslens import InputError, Lens, ReslensError
from reslens.core.option_parsing import parse_options
from reslens.storage.database import Database
from reslens.tasks.replica.task import ScoringTask
from reslens.workflows.job.in_process import InProcess
from reslens.workflows.stored.reports import redraw
from tests.here import job_here, run_here
from tests.stored import select
from tests.tiny import save_tiny

PLUGINS = """
from pathlib import Path

Path(__file__).with_name("loaded").touch()


def late_drop(answer):
    return (answer.cross_entropy[:, -2] - answer.cross_entropy[:, -1]).mean()


def odd(question, reply, answers):
    return None if question == "q 0" else int(question[2:]) % 2 == 1


def broken(answer):
    return 1 / 0
"""
ROWS = [{"prompt": f"q {n}", "response": f"the {n}", "answer": "x"} for n in range(12)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def lens(model):
    return Lens(model)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)
    return tmp_path / "mine.py"


def test_a_run_is_graded_and_scored_by_plugins_and_nothing_stored_runs_them(model, file, tmp_path):
    db, options = tmp_path / "r.duckdb", {"response_column": "response", "grader": f"{file}:odd"}
    result = run_here(model, ROWS, db, signal=f"{file}:late_drop", **options)
    assert result.run_id == job_here(model, ROWS, **options).info.run_id
    correct = [
        value for (value,) in select(db, "SELECT correct FROM predictions ORDER BY example_id")
    ]
    assert correct == [None, *(n % 2 == 1 for n in range(1, 12))]
    by_sql = """SELECT avg(cross_entropy) FILTER (layer = 2) - avg(cross_entropy) FILTER (layer = 3)
                FROM layers GROUP BY example_id ORDER BY example_id"""
    expected = np.ravel(select(db, by_sql))
    stored = select(db, "SELECT value FROM scores WHERE signal = 'late_drop' ORDER BY example_id")
    assert np.ravel(stored) == pytest.approx(expected)
    auc = roc_auc_score(np.logical_not(correct[1:]), expected[1:])
    assert result.summary["evaluated"]["late_drop"]["auc"] == pytest.approx(auc)

    (tmp_path / "loaded").unlink()
    page = redraw(Database(db), [result.run_id]).read_text("utf-8")
    assert "late_drop" in page and "grader, odd," in page
    regraded = reslens.grade(result, grader=lambda question, reply, answers: "1" in reply)
    assert regraded.summary["n_correct"] == 3 and "late_drop" in regraded.summary["evaluated"]
    assert not (tmp_path / "loaded").exists()


def test_a_run_has_the_grades_of_a_helper_as_it_now_stands(model, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "mine.py").write_text(
        "from my_limit import LIMIT\ndef low(question, *_): return int(question[2:]) < LIMIT"
    )

    def run_with(limit):
        (tmp_path / "my_limit.py").write_text(f"LIMIT = {limit}")
        grader = f"{tmp_path}/mine.py:low"
        return run_here(
            model, ROWS, tmp_path / "r.duckdb", response_column="response", grader=grader
        )

    first = run_with(3)
    monkeypatch.setattr(InProcess, "start", lambda *_: pytest.fail("the model was needed"))
    second, third, first_again = run_with(5), run_with(7), run_with(3)
    assert [run.summary["n_correct"] for run in (first, second, third)] == [3, 5, 7]
    assert len({first.run_id, second.run_id, third.run_id}) == 3 and not second.reused
    assert first_again.reused and first_again.run_id == first.run_id


@pytest.mark.parametrize("guard", ["", "if __name__ == '__main__':\n    pass"])
def test_a_stored_command_names_only_signals_that_it_can_load(model, file, monkeypatch, guard):
    """Without a guard, loading the script would run all of it."""
    monkeypatch.chdir(file.parent)
    file.write_text(PLUGINS + guard)
    script = {"__name__": "__main__", "__file__": str(file)}
    exec(compile(file.read_text(), file, "exec"), script)
    job = job_here(model, ROWS, signal=[script["late_drop"], lambda answer: 1])
    named = re.findall(r"--signal (\S+)", job.info.command)
    assert named == (["mine.py:late_drop"] if guard else [])
    parse_options(signal=named)


def test_a_signal_with_no_value_is_an_error(model, tmp_path):
    def hollow(answer):
        return np.nan

    with pytest.raises(InputError, match="hollow gives NaN or None for every answer"):
        run_here(model, ROWS, tmp_path / "r.duckdb", response_column="response", signal=hollow)


def test_plugins_work_on_ray_although_no_worker_can_read_their_file(on_ray, model, tmp_path):
    """Each file deletes itself as the driver loads it."""
    for name in ("signal.py", "grader.py"):
        (tmp_path / f"my_{name}").write_text(f"{PLUGINS}\nPath(__file__).unlink()")
    result = reslens.run(
        model,
        ROWS,
        tmp_path / "r.duckdb",
        response_column="response",
        signal=f"{tmp_path}/my_signal.py:late_drop",
        grader=f"{tmp_path}/my_grader.py:odd",
        device="cpu",
    )
    assert not list(tmp_path.glob("*.py"))
    assert (result.summary["n_correct"], result.summary["n_wrong"]) == (6, 5)
    assert select(result.db, "SELECT count(*) FROM scores WHERE signal = 'late_drop'") == [(12,)]
    assert "late_drop" in result.report.read_text("utf-8")


def test_no_plugin_travels_to_a_worker(model, file):
    job = job_here(model, ROWS, samples=2, grader=f"{file}:odd", signal=f"{file}:late_drop")
    sent = pickle.dumps((ScoringTask(job.method, job.passes), job.encoder))
    assert b"Plugin" not in sent and b"mine" not in sent


def test_a_run_id_follows_the_graders_code_and_what_is_bound_to_it(model, file):
    def longer(question, reply, answers, than):
        return len(reply) > than

    def run_id(grader):
        return job_here(model, ROWS, grader=grader).info.run_id

    before = run_id(f"{file}:odd")
    assert run_id(f"{file}:odd") == before
    file.write_text(PLUGINS.replace("== 1", "== 0"))
    bound = [run_id(functools.partial(longer, than=n)) for n in (3, 3, 4)]
    assert len({before, run_id(f"{file}:odd"), *bound}) == 4


def test_python_takes_functions_and_a_grader_needs_no_answers(lens, file, monkeypatch):
    def first_rank(answer):
        return answer.rank[0, -1] if answer.text == "cat" else None

    seen = []
    monkeypatch.chdir(file.parent)
    monkeypatch.setattr("sys.path", list(sys.path))
    table = lens.score(
        ["the", "a"],
        ["cat", "dog"],
        signal=[first_rank, "mine:late_drop"],
        grader=lambda *given: seen.append(given) or given[1] == "dog",
    )
    assert sorted(seen) == [("a", "dog", []), ("the", "cat", [])]
    assert table["correct"].to_pylist() == [False, True]
    rank = lens.generate("the", text="cat").layers["rank"][3].as_py()
    assert table["first_rank"].to_pylist() == [rank, None] and table["late_drop"].null_count == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"signal": "mine.py:broken"}, r"mine.py:broken fails on example 0: Zero.*line 16\)"),
        ({"signal": lambda answer: answer.entropy}, "gives array.*must give one finite number"),
        ({"grader": lambda q, r, a: "yes"}, "gives 'yes' for example 0, and must give True"),
    ],
)
def test_a_plugins_error_names_it(lens, file, monkeypatch, options, cause):
    monkeypatch.chdir(file.parent)
    with pytest.raises(ReslensError, match=cause):
        lens.score("the", ["cat"], **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"signal": "late_drop"}, "give file.py:function or module:function"),
        ({"signal": "nowhere.py:f"}, "there is no file nowhere.py"),
        ({"signal": "no_such_module:f"}, "cannot be loaded: ModuleNotFoundError"),
        ({"signal": "mine.py:other"}, "has no function other"),
        (
            {"grader": "mine.py:late_drop"},
            r"must be a function late_drop\(question, reply, answers",
        ),
        ({"grader": "mine.py:odd", "match": "text"}, "takes the place of --match"),
        ({"signal": 3}, "give a function"),
    ],
)
def test_a_plugin_that_cannot_work_is_refused_at_once(file, monkeypatch, options, cause):
    monkeypatch.chdir(file.parent)
    with pytest.raises(InputError, match=cause):
        parse_options(**options)


def test_a_signal_cannot_take_one_of_our_names(model):
    def entropy(answer):
        return 0

    with pytest.raises(InputError, match="another signal or column is called entropy"):
        job_here(model, ROWS, signal=entropy)
