"""The same command on a run that is stored already."""

import json
from dataclasses import replace

import duckdb
import pytest

from reslens.tasks.grading.rules import MATCH_RULES
from reslens.tasks.replica.replica import Replica
from reslens.tasks.report import report_files
from tests.here import job_here, run_here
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


@pytest.mark.parametrize(
    ("rule", "using", "not_using"),
    [
        ("reslens.tasks.methods.reply.Reply.version", {"match": "text"}, {}),
        ("reslens.tasks.passes.p_true.PTrue.version", {"p_true": True}, {"match": "text"}),
        ("reslens.tasks.prompts.encoding._TEMPLATE_PATHS_VERSION", {"template": "{ prompt }"}, {}),
    ],
)
def test_a_revised_rule_changes_the_ids_of_the_runs_that_use_it_and_no_others(
    model, monkeypatch, rule, using, not_using
):
    def ids():
        return [job_here(model, ROWS, **options).info.run_id for options in (using, not_using)]

    before = ids()
    monkeypatch.setattr(rule, 99)
    after = ids()
    assert after[0] != before[0] and after[1] == before[1]


def test_a_run_made_under_an_older_rule_stays_and_is_not_handed_back(model, tmp_path, monkeypatch):
    db, options = tmp_path / "r.duckdb", {"match": "text", "max_new_tokens": 2}
    with monkeypatch.context() as patch:
        faulty = replace(MATCH_RULES["text"], version=1, matches=lambda reply, answer: True)
        patch.setitem(MATCH_RULES, "text", faulty)
        old = run_here(model, ROWS, db, **options)
    new = run_here(model, ROWS, db, **options)
    assert not new.reused and (old.summary["accuracy"], new.summary["accuracy"]) == (1, 0)
    query = "SELECT run_id, count(*) FILTER (correct) FROM predictions GROUP BY ALL"
    assert dict(select(db, query)) == {old.run_id: 4, new.run_id: 0}


def test_a_runs_command_brings_an_earlier_analysis_up_to_date(model, tmp_path):
    first = run_here(model, ROWS, tmp_path / "r.duckdb")
    earlier = {key: value for key, value in first.summary.items() if key != "settling"}
    with duckdb.connect(str(first.db)) as connection:
        summary = json.dumps(earlier | {"analysis_version": 2})
        connection.execute("UPDATE stored_runs SET summary = ?", [summary])
    again = run_here(model, ROWS, first.db)
    assert again.reused and again.summary == first.summary
