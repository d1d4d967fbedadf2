"""The same command on a run that is stored already."""

import pytest

from reslens.storage.database import Database
from reslens.tasks.replica.replica import Replica
from reslens.tasks.report import report_files
from reslens.workflows.job.job import Job
from tests.here import run_here
from tests.stored import select
from tests.tiny import save_tiny

ROWS = [{"prompt": f"the {n}", "answer": "cat"} for n in range(4)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def undrawn(monkeypatch):
    monkeypatch.setattr(
        report_files,
        "run_report",
        lambda *_: {"report.html": "· reslens</title>".rjust(20).encode()},
    )


def test_examples_that_ran_out_of_memory_are_tried_again(model, tmp_path, monkeypatch):
    db, score = tmp_path / "r.duckdb", Replica._score

    def short_of_memory(replica, shard, *rest):
        if 0 in shard.example_ids:
            raise MemoryError
        return score(replica, shard, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Replica, "_score", short_of_memory)
        assert run_here(model, ROWS, db).summary["skipped"] == 1
    again = run_here(model, ROWS, db)
    assert (again.reused, again.summary["scored"], again.summary["skipped"]) == (False, 4, 0)
    assert select(db, "SELECT count(*) FROM layers") == [(16,)]
    assert run_here(model, ROWS, db).reused


def test_samples_that_an_earlier_release_clustered_are_not_handed_back_in_silence(
    model, tmp_path, monkeypatch, caplog
):
    options = {"match": "text", "samples": 2, "max_new_tokens": 2}
    with monkeypatch.context() as patch:
        patch.setattr(Job, "corrections", {})
        run_here(model, ROWS, tmp_path / "old.duckdb", **options)
    for _ in range(2):
        run_here(model, ROWS, tmp_path / "new.duckdb", **options)
    assert "earlier reslens" not in caplog.text
    assert run_here(model, ROWS, tmp_path / "old.duckdb", **options).reused
    assert "earlier reslens, in which the samples' clusters" in caplog.text


def as_stored_earlier(db, *updates):
    with Database(db).writing() as connection:
        for update in updates:
            connection.execute(update)


def test_given_answers_on_other_tokens_are_not_handed_back_in_silence(model, tmp_path, caplog):
    db, rows = tmp_path / "r.duckdb", [row | {"said": "the dog"} for row in ROWS]
    run_here(model, rows, db, response_column="said")
    unmarked = """UPDATE stored_runs
                  SET settings = json_merge_patch(settings, '{"corrections": null}')"""
    as_stored_earlier(db, unmarked)
    assert run_here(model, rows, db, response_column="said").reused
    assert "earlier reslens" not in caplog.text
    as_stored_earlier(
        db,
        "UPDATE stored_tokens SET token_id = token_id + 1 WHERE example_id = 1",
        "UPDATE stored_predictions SET prompt_tokens = 99 WHERE example_id = 3",
    )
    assert run_here(model, rows, db, response_column="said").reused
    assert "earlier reslens, in which 2 of its given texts were scored on other" in caplog.text


def test_replies_that_hold_a_thought_or_the_next_question_are_not_either(model, tmp_path, caplog):
    db = tmp_path / "r.duckdb"
    options = {"match": "text", "max_new_tokens": 2, "template": "Solve in 20 words.\n{prompt}"}
    run_here(model, ROWS, db, **options)
    emitted = "['[THINK]a[/THINK]b', '7\nSolve in 20 words.', '7\nSolve in 2', '7'][example_id + 1]"
    as_stored_earlier(db, f"UPDATE stored_predictions SET emitted = {emitted}")
    assert run_here(model, ROWS, db, **options).reused
    assert "1 of its written answers had their thought" in caplog.text
    assert "2 of its written answers ran on into the next question" in caplog.text
