"""The same command on a run that is stored already."""

import pytest

from reslens.tasks.replica.replica import Replica
from reslens.tasks.report import contents
from reslens.workflows.job import Job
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
        contents, "run_report", lambda *_: {"report.html": "· reslens</title>".rjust(20).encode()}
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
