"""What worked at commit 1e1ea3d still does. Keys, columns and flags may be added, never lost."""

import gzip
import json
from pathlib import Path

import pytest

import reslens
from tests.released import usage, usage_cf38611
from tests.released import usage_1e1ea3d as uses
from tests.released.test_cf38611 import assert_signatures_hold
from tests.released.test_released import assert_flags_hold, assert_holds, keys

OLD = json.loads(gzip.decompress((uses.FILES / "recorded.json.gz").read_bytes()))
IDS = OLD["ids"]


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.chdir(uses.unpack(tmp_path))
    return tmp_path / "results.duckdb"


def assert_old_rows(db="results.duckdb", without="none"):
    for view, rows in OLD["views"].items():
        read = usage.rows(view, ", ".join(OLD["columns"][view]), f"run_id != '{without}'", db)
        assert read == [row for row in rows if row["run_id"] != without], view


def test_every_row_reads_back_from_a_read_only_file_that_stays_as_it_was(database):
    before = database.read_bytes()
    database.chmod(0o444)
    for view, columns in OLD["columns"].items():
        assert OLD["views"][view] or view == "choices", view
        assert columns.items() <= usage_cf38611.columns(view).items(), view
    assert_old_rows()
    assert_holds(uses.stored_states(IDS["next token"]), OLD["states"])
    assert database.read_bytes() == before


def test_the_commands_on_stored_runs_work_and_leave_their_source_as_it_was(database):
    before = database.read_bytes()
    for name, line in uses.STORED.items():
        result = usage.result(line, IDS)
        assert_holds(result, OLD["stored"][name], name)
        if "report" in result:
            assert "<html" in Path(result["report"]).read_text()
    assert_old_rows("merged.duckdb", without=IDS["entailed"])

    results = {name: usage.result(line, IDS) for name, line in uses.REFITTED.items()}
    assert keys(OLD["refitted"]) <= keys(results)
    assert reslens.Detector.load("new.json").run_id == IDS["marked"]
    assert results["grade"]["accuracy"] == OLD["refitted"]["grade"]["accuracy"]
    assert database.read_bytes() == before


def test_the_saved_sentence_detectors_give_the_numbers_that_they_gave():
    saved = json.loads(Path("entailment.json").read_text())
    assert saved["format_version"] == 3
    assert any("entail" in feature["name"] for feature in saved["sentences"]["features"])
    assert_holds(uses.verifications(), OLD["verifications"])


@pytest.mark.parametrize("command", OLD["flags"])
def test_every_flag_is_still_there(command):
    assert_flags_hold(command, OLD["flags"][command])


def test_every_python_name_argument_and_default_is_still_there():
    assert all(hasattr(reslens, name) for name in OLD["names"])
    assert_signatures_hold(uses.signatures(), OLD["signatures"])
