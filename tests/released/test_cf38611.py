"""What worked at commit cf38611 still does. Keys, columns and flags may be added, never lost."""

import csv
import gzip
import json
from pathlib import Path

import pytest

import reslens
from tests.released import usage
from tests.released import usage_cf38611 as uses
from tests.released.test_released import assert_flags_hold, assert_holds, has_revised_rules, keys

OLD = json.loads(gzip.decompress((uses.FILES / "recorded.json.gz").read_bytes()))
IDS = OLD["ids"]


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.chdir(uses.unpack(tmp_path))
    return tmp_path / "results.duckdb"


def old_columns(view):
    return ", ".join(OLD["columns"][view])


def assert_old_rows(db="results.duckdb", without="none"):
    for view, rows in OLD["views"].items():
        read = usage.rows(view, old_columns(view), f"run_id != '{without}'", db)
        assert read == [row for row in rows if row["run_id"] != without], view


def test_every_row_reads_back_from_a_read_only_file_that_stays_as_it_was(database):
    before = database.read_bytes()
    database.chmod(0o444)
    for view, columns in OLD["columns"].items():
        assert OLD["views"][view]
        assert columns.items() <= uses.columns(view).items(), view
    assert_old_rows()
    assert database.read_bytes() == before


def test_the_commands_on_stored_runs_work_and_leave_their_source_as_it_was(database):
    before = database.read_bytes()
    for name, line in uses.STORED.items():
        result = usage.result(line, IDS)
        assert_holds(result, OLD["stored"][name], name)
        if "report" in result:
            assert "<html" in Path(result["report"]).read_text()
    assert_old_rows("merged.duckdb", without=IDS["samples"])
    assert not usage.rows("samples", where=f"run_id = '{IDS['samples']}'", db="merged.duckdb")

    table = list(csv.DictReader(usage.printed(uses.TABLE.format_map(IDS)).splitlines()))
    for old_row in csv.DictReader(OLD["table"].splitlines()):
        assert any(old_row.items() <= row.items() for row in table), old_row

    results = {name: usage.result(line, IDS) for name, line in uses.REFITTED.items()}
    old = OLD["refitted"]
    assert keys(old) <= keys(results)
    assert reslens.Detector.load("new.json").run_id == IDS["probe"]
    assert_holds(results["evaluate"]["mine"]["auc"], old["evaluate"]["mine"]["auc"])
    assert_holds(results["grade"]["accuracy"], old["grade"]["accuracy"])
    assert results["grade"]["run_id"] != old["grade"]["run_id"]  # the rule `text` was revised
    assert database.read_bytes() == before


def test_the_unfinished_run_resumes_under_the_old_lens_and_detector(on_ray):
    resumed = f"run_id = '{IDS['unfinished']}'"
    assert 0 < len(usage.rows("predictions", where=resumed)) < len(OLD["resumed"]["predictions"])
    result, old = usage.result(uses.RUNS["unfinished"]), OLD["results"]["unfinished"]
    assert keys(old) <= keys(result)
    same = ("run_id", "status", "reused", "report", "scored", "accuracy", "auc")
    assert_holds(result, {key: old[key] for key in same})
    for view, old_rows in OLD["resumed"].items():
        rows = usage.rows(view, old_columns(view), resumed)
        if view == "states":  # in half precision, where another processor may round the other way
            for row, old_row in zip(rows, old_rows, strict=True):
                assert row == old_row | {"state": pytest.approx(old_row["state"], 2e-3, 1e-3)}
        else:
            assert_holds(rows, old_rows, view)
    assert_old_rows(without=IDS["unfinished"])


def test_the_same_commands_give_the_same_run_ids_unless_a_rule_was_revised():
    for name, line in uses.RUNS.items():
        result = (
            usage.result(f"{line} --dry-run") if "--dataset" in line else usage.result(line, IDS)
        )
        assert (result["run_id"] != IDS[name]) == has_revised_rules(line), name
    for line, old in OLD["plans"].items():
        plan = usage.result(f"{line} --dry-run")
        assert keys(old) <= keys(plan), line
        assert (plan["run_id"] != old["run_id"]) == has_revised_rules(line), line
        same = ("dtype", "parameters", "prompts", "skipped")
        assert_holds(plan, {key: old[key] for key in same}, line)


@pytest.mark.parametrize("command", OLD["flags"])
def test_every_flag_is_still_there(command):
    assert_flags_hold(command, OLD["flags"][command])


def test_every_python_name_argument_and_default_is_still_there():
    assert all(hasattr(reslens, name) for name in OLD["names"])
    assert_signatures_hold(uses.signatures(), OLD["signatures"])


# Each has its upgrade step in the changelog.
NEW_DEFAULTS = {("run", "label_means"): None, ("Lens.score", "label_means"): None}


def assert_signatures_hold(signatures, old):
    for call, parameters in signatures.items():
        for place, (name, (kind, *default)) in enumerate(old[call].items()):
            assert name in parameters, f"{call}({name})"
            if kind == "POSITIONAL_OR_KEYWORD" and name != "self":  # which no caller names
                assert (list(parameters)[place], parameters[name][0]) == (name, kind), call
            if (call, name) in NEW_DEFAULTS:
                default = [NEW_DEFAULTS[call, name]]
            if default:
                assert parameters[name][1:] == default, f"{call}({name})"


def test_python_and_inspect_give_the_same_results_with_the_old_lens_and_detectors():
    formats = [json.loads(Path(f"format{n}.json").read_text())["format_version"] for n in (1, 2)]
    assert formats == [1, 2]
    assert_holds(uses.from_python(), OLD["python"])
    assert_holds(usage.result(uses.INSPECT), OLD["inspect"])
