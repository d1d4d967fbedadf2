"""What worked at commit 6b45648 still does. Keys, columns and flags may be added, never lost."""

import gzip
import json
from pathlib import Path

import duckdb
import pytest

import reslens
from tests.released import usage

OLD = json.loads(gzip.decompress((usage.FILES / "recorded.json.gz").read_bytes()))
IDS = OLD["ids"]


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.chdir(usage.unpack(tmp_path))
    return tmp_path / "results.duckdb"


def assert_holds(new, old, where="result"):
    """`new` has all of `old`, with numbers as close as another processor gives them."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), where
        for key, value in old.items():
            assert_holds(new[key], value, f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for at, value in enumerate(old):
            assert_holds(new[at], value, f"{where}[{at}]")
    else:
        assert new == (pytest.approx(old, abs=1e-3) if isinstance(old, float) else old), where


def keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path)}
    inner = value.items() if isinstance(value, dict) else ()
    return {path}.union(*(keys(item, f"{path}.{key}") for key, item in inner))


def assert_old_rows(db="results.duckdb", without="none"):
    for view, rows in OLD["views"].items():
        found = usage.rows(view, ", ".join(rows[0]), f"run_id != '{without}'", db)
        assert found == [row for row in rows if row["run_id"] != without], view


def test_every_row_reads_back_from_a_read_only_file_that_stays_as_it_was(database):
    before = database.read_bytes()
    database.chmod(0o444)
    assert_old_rows()
    assert database.read_bytes() == before


def test_the_commands_on_stored_runs_work_and_leave_their_source_as_it_was(database):
    before = database.read_bytes()
    for name, line in usage.STORED.items():
        found, old = usage.result(line, IDS), OLD["stored"][name]
        assert keys(old) <= keys(found), name
        if name == "calibrate":  # today's fit may be a better one
            assert found["auc"] > 0.5 and reslens.Detector.load("new.json").run_id == IDS["exact"]
        else:
            assert_holds(found, old, name)
        if "report" in old:
            assert "<html" in Path(found["report"]).read_text()
    assert database.read_bytes() == before
    assert_old_rows("merged.duckdb", without=IDS["text"])
    assert not usage.rows("layers", where=f"run_id = '{IDS['text']}'", db="merged.duckdb")
    exported = duckdb.sql("SELECT cross_entropy FROM 'exported/layers.parquet' ORDER BY ALL")
    stored = sorted(row["cross_entropy"] for row in OLD["views"]["layers"])
    assert [value for (value,) in exported.fetchall()] == pytest.approx(stored)


def test_the_unfinished_run_resumes_and_the_old_detector_gives_the_same_probabilities(on_ray):
    own = f"run_id = '{IDS['unfinished']}'"
    assert 0 < len(usage.rows("predictions", where=own)) < len(OLD["resumed"]["predictions"])
    found, old = usage.result(usage.RUNS["unfinished"]), OLD["results"]["unfinished"]
    assert keys(old) <= keys(found)
    same = ("run_id", "status", "reused", "report", "scored", "accuracy", "auc", "flagged")
    assert_holds(found, {key: old[key] for key in same})
    for view, rows in OLD["resumed"].items():
        assert_holds(usage.rows(view, ", ".join(rows[0]), own), rows, view)
    assert_old_rows(without=IDS["unfinished"])


def has_revised_rules(line):
    """Those of written and given answers. Next-token and multiple-choice runs keep their ids."""
    revised = ("generate", "--match text", "--match number", "--response-column")
    return any(words in line for words in revised)


def test_the_same_commands_give_the_same_run_ids_unless_a_rule_was_revised():
    for name, line in usage.RUNS.items():
        if "--dataset" in line:
            run_id = usage.result(f"{line} --dry-run")["run_id"]
            assert (run_id != IDS[name]) == has_revised_rules(line), name
    for line, old in OLD["plans"].items():
        found = usage.result(f"{line} --dry-run")
        assert keys(old) <= keys(found), line
        plans = [plan if isinstance(plan, list) else [plan] for plan in (found, old)]
        for plan, old_plan in zip(*plans, strict=True):
            assert (plan["run_id"] != old_plan["run_id"]) == has_revised_rules(line), line
            same = ("dtype", "parameters", "prompts", "skipped", "tokens")
            assert_holds(plan, {key: old_plan[key] for key in same}, line)


def without_flags(tokens):
    return [token | {"error_probability": None, "flagged": None} for token in tokens]


@pytest.mark.parametrize("name", ["one prompt", "sampled", "given text"])
def test_generate_gives_the_same_tokens_and_probabilities_as_a_new_run(name):
    found = usage.result(usage.RUNS[name].removesuffix(" --detector detector.json"))
    old = OLD["results"][name]
    assert keys(old) <= keys(found)
    assert_holds(found, {"text": old["text"], "tokens": without_flags(old["tokens"])})
    assert found["run_id"] != old["run_id"]
    assert_old_rows(without=found["run_id"])


def test_generate_refuses_a_detector_in_one_line():
    with pytest.raises(AssertionError, match=r"exit 2\nerror: `generate` takes no detector.*\n$"):
        usage.result(usage.RUNS["one prompt"])
    with pytest.raises(reslens.InputError, match=r"Lens\.score"):
        reslens.Lens("model", device="cpu").generate("one", detector="detector.json")


def assert_flags_hold(command, old):
    removed = {"--detector"} if command == "generate" else set()
    kept = {flag: takes_value for flag, takes_value in old.items() if flag not in removed}
    assert kept.items() <= usage.flags(command).items()


@pytest.mark.parametrize("command", OLD["flags"])
def test_every_flag_is_still_there(command):
    assert_flags_hold(command, OLD["flags"][command])


def test_every_python_name_and_argument_is_still_there():
    assert all(hasattr(reslens, name) for name in OLD["names"])
    assert issubclass(reslens.InputError, reslens.ReslensError)
    for call, new in usage.signatures().items():
        for at, (name, (kind, *default)) in enumerate(OLD["signatures"][call].items()):
            assert name in new, f"{call}({name})"
            if kind == "POSITIONAL_OR_KEYWORD":
                assert (list(new)[at], new[name][0]) == (name, kind), call
            # None leaves the choice to the callee, and the results show what it chooses.
            assert not default or new[name][1:] in (default, [None]), f"{call}({name})"


def test_python_gives_the_same_results():
    text, seed, tokens, layers = OLD["python"]["generation"]
    old = OLD["python"] | {"generation": [text, seed, without_flags(tokens), layers]}
    found = usage.from_python(IDS["exact"])
    assert found["result"][2] != old["result"][2]  # the id of a run that writes replies
    old["result"] = [*old["result"][:2], found["result"][2], *old["result"][3:]]
    assert_holds(found, old)
