from dataclasses import replace

import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

import reslens
from reslens.cli.main import app
from reslens.core.errors import InputError
from reslens.storage.records import PREDICTIONS, SAMPLES
from reslens.storage.run_settings import RunSettings
from reslens.storage.tables import EXAMPLE_TABLES
from reslens.tasks.grading.rules import MATCH_RULES
from reslens.tasks.methods.all_methods import method_of
from reslens.tasks.report import report_files
from reslens.workflows.stored.reports import load_run
from tests.stored import a_run, select, store

OLD = "a" * 12
# reply, accepted answers, and the answer that matched under the earlier rules
SAID = [
    ("It is 5", ["-5"], "-5"),
    ("$18.", ["18"], None),
    ("2 and 2 make 4", ["2", "4"], "2"),
    ("Answer: 7, not 8", ["7"], "7"),
] * 10


def stored(tmp_path, **more):
    run = a_run(len(SAID), max_tokens=3, skipped=1, states=(2,), **more)
    said = {
        "emitted": [reply for reply, _, _ in SAID],
        "answers": [answers for _, answers, _ in SAID],
        "expected": [matched or answers[0] for _, answers, matched in SAID],
        "correct": [bool(matched) for *_, matched in SAID],
        "finish_reason": ["newline"] * len(SAID),
    }
    table = run.rows.predictions
    rows = replace(run.rows, predictions=pa.table(table.to_pydict() | said, table.schema))
    return store(tmp_path / "r.duckdb", replace(run, rows=rows))


def grade(database, labels=None, run=OLD, **options):
    return reslens.grade(run, db=database.path, labels=labels, **options)


def column(database, result, name):
    query = f"SELECT {name} FROM predictions WHERE run_id = '{result.run_id}' ORDER BY example_id"
    return [value for (value,) in select(database.path, query)]


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes most of the time, and one test does it."""
    monkeypatch.setattr(report_files, "run_report", lambda *_: {"report.html": b""})


def test_new_rules_make_a_new_run_and_leave_the_old_one(tmp_path, caplog):
    database = stored(tmp_path)
    before = load_run(database, OLD)
    result = grade(database, match="number")
    assert load_run(database, OLD) == before
    assert column(database, result, "correct") == [False, True, True, False] * 10
    assert column(database, result, "expected") == ["-5", "18", "4", "7"] * 10
    wrong, score = (
        column(database, result, "NOT correct"),
        column(database, result, "cross_entropy"),
    )
    assert result.summary["auc"] == pytest.approx(roc_auc_score(wrong, score))
    assert "final number" in result.report.read_text("utf-8")
    assert "first newline" in caplog.text

    new = load_run(database, result.run_id)
    assert (new.info.grading, new.info.settings["graded_from"]) == ("number 3", OLD)
    assert new.info.command == f"reslens grade {OLD} --match number"
    for name in {*EXAMPLE_TABLES, "embeddings"} - {"predictions", "layers"}:
        assert getattr(new.rows, name) == getattr(before.rows, name)
    for row, was in zip(new.rows.layers.to_pylist(), before.rows.layers.to_pylist(), strict=True):
        has_another_answer = row["example_id"] % 4 == 2
        stale = {"expected_cross_entropy": None, "expected_rank": None}
        assert row == was | (stale if has_another_answer else {})

    again = grade(database, match="number")
    assert (again.run_id, again.reused, again.summary["auc"]) == (
        result.run_id,
        True,
        result.summary["auc"],
    )


def test_a_graded_run_keeps_the_rules_that_made_its_rows(tmp_path):
    run = a_run(len(SAID))
    settings = RunSettings.of({**run.info.settings, "rules": ["sentences 2", "text 3"]})
    info = replace(run.info, settings=settings, grading="text 3")
    database = store(tmp_path / "r.duckdb", replace(run, info=info))
    graded = load_run(database, grade(database, match="number").run_id).info
    assert list(graded.settings["rules"]) == ["sentences 2"] and graded.grading == "number 3"


def test_extract_alone_keeps_the_runs_grader(tmp_path, undrawn):
    database = stored(tmp_path)
    result = grade(database, extract=r"not (\d+)|\$\S+")
    assert column(database, result, "correct") == [False, True, False, False] * 10
    assert load_run(database, result.run_id).info.grading == "text 3"


def test_the_two_gradings_are_compared(tmp_path, undrawn, capsys):
    database = stored(tmp_path)
    result = grade(database, match="text")  # 1 0 1 1 becomes 0 1 1 1, where chance agrees on 5/8
    agreement = result.summary["agreement"]
    assert (agreement["compared"], agreement["agreed"], agreement["share"]) == (40, 20, 0.5)
    assert agreement["kappa"] == pytest.approx((1 / 2 - 5 / 8) / (1 - 5 / 8))
    listed = select(database.path, agreement["disagreements_sql"])
    assert [row[0] for row in listed] == [n for n in range(40) if n % 4 < 2]

    app(["grade", OLD, "--db", str(database.path), "--match", "text"], standalone_mode=False)
    printed = capsys.readouterr().out
    assert "20 of 40 answers (50.0%)" in printed and "-0.333" in printed
    assert agreement["disagreements_sql"] in printed


def test_an_id_changes_with_the_rules_version_and_with_the_grades(
    tmp_path, undrawn, monkeypatch, caplog
):
    database = stored(tmp_path)

    def grade_by(**changes):
        monkeypatch.setitem(MATCH_RULES, "number", replace(MATCH_RULES["number"], **changes))
        return grade(database, match="number")

    first = grade_by(version=1)
    same = grade_by(version=1)
    assert (same.run_id, same.reused) == (first.run_id, True)
    revised = grade_by(version=8)
    assert revised.run_id != first.run_id and not revised.reused
    other = grade_by(matches=lambda reply, answer: True)
    assert other.run_id not in (first.run_id, revised.run_id) and "today's differ" in caplog.text
    assert column(database, other, "correct") == [True] * 40
    assert column(database, first, "correct") == [False, True, True, False] * 10
    assert grade_by().run_id == other.run_id


def test_samples_are_clustered_by_the_new_rules(tmp_path, undrawn):
    run = a_run(4, max_tokens=3, samples=3)
    drawn = run.rows.samples.to_pydict() | {"text": ["It is 5", "-5", "So 5.0"] * 4}
    said = run.rows.predictions.to_pydict() | {"emitted": ["-5.0"] * 4}
    rows = replace(
        run.rows, samples=pa.table(drawn, SAMPLES), predictions=pa.table(said, PREDICTIONS)
    )
    database = store(tmp_path / "r.duckdb", replace(run, rows=rows))
    samples = load_run(database, grade(database, match="number").run_id).rows.samples
    assert samples["cluster"].to_pylist() == [0, 1, 0] * 4
    assert samples["agrees"].to_pylist() == [False, True, False] * 4


def test_labels_grade_a_run_whatever_form_they_come_in(tmp_path, undrawn, caplog):
    database = store(tmp_path / "r.duckdb", a_run(6, unlabelled=6, skipped=1))
    with pytest.raises(InputError, match="only --labels"):
        grade(database, match="text")
    path = tmp_path / "labels.csv"
    path.write_text("Example_ID;note;label\n3;;no\n0;x;YES\n1;;correct\n2;;\n6;;1\n4.0;;0\n")
    result = grade(database, path)
    assert column(database, result, "correct") == [True, True, None, False, False, None]
    assert "2 of 6 answers have no label" in caplog.text
    assert load_run(database, result.run_id).info.grading == "labels"
    flipped = {"example_id": [0, 1, 3, 4], "label": [0, 0, 1, 1]}
    assert grade(database, flipped, label_means="wrong").run_id == result.run_id
    assert grade(database, flipped).run_id != result.run_id


def test_a_next_token_run_says_that_its_answers_are_cut(tmp_path, undrawn, caplog):
    database = store(tmp_path / "r.duckdb", a_run(6))
    result = grade(database, match="text")
    assert "first wrong token" in caplog.text
    assert method_of(load_run(database, result.run_id).info).name == "next_token"


def test_what_cannot_be_graded_is_refused_and_stores_nothing(tmp_path):
    database = store(tmp_path / "r.duckdb", a_run(6))
    store(database.path, a_run(6, "b" * 12), ids=[0, 1])
    store(database.path, a_run(2, "c" * 12, kind="generate"), ids=[0])

    def labels(*rows):
        return {"labels": [{"example_id": at, "label": label} for at, label in rows]}

    for given, cause in [
        ({}, "give either"),
        ({"match": "text", **labels((0, 1))}, "give either"),
        ({"match": "fuzzy"}, "--match fuzzy"),
        ({"match": "text", "label_means": "wrong"}, "--labels"),
        ({"match": "text", "run": "b"}, "run its command again"),
        ({"match": "text", "run": "c"}, "is a generation"),
        (labels((0, 1), (6, 1)), f"labels, record 2: example_id '6' is not in run {OLD}"),
        (labels((0, 1), (0, 0)), "record 2: example_id '0' comes twice"),
        (labels((0, "maybe")), "record 1: 'label' holds 'maybe'"),
        ({"labels": [{"run_id": "f" * 12, "example_id": 0, "label": 1}]}, f"not {OLD}"),
        (labels((0, None)), "no label for any answer"),
        ({"labels": [{"example_id": 0, "correct": 1}]}, "needs one column 'label'"),
        ({"labels": "judge/labels"}, "no such file"),
    ]:
        with pytest.raises(InputError, match=cause):
            grade(database, **given)
    assert select(database.path, "SELECT count(*) FROM runs") == [(3,)]
