"""Slips and damage: nothing of the user's is lost, and the message names the cause."""

import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import duckdb
import pytest

from reslens import ReslensError
from reslens.storage import query, writes
from reslens.storage.database import Database
from tests.stored import a_run, format_1, select, store

DB = Path("results/results.duckdb")
A = "a" * 12
RUN = a_run(states=(1,))
COMMANDS = [
    *(["sql", "FROM layers"], ["sql", "FROM layers", "--json"], ["report"], ["export"]),
    *(["calibrate", A, "--out", "d.json"], ["merge", DB, "--db", "new.duckdb"]),
]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return store(tmp_path_factory.mktemp("whole") / DB.name, RUN, range(40)).path.read_bytes()


@pytest.fixture
def database(cli, whole):
    DB.parent.mkdir()
    DB.write_bytes(whole)
    return Database(DB)


def files():
    """Below the working folder, without the locks."""
    found = (path for path in Path().rglob("*") if ".locks" not in str(path))
    return {path: path.is_file() and path.read_bytes() for path in found}


def assert_refused(cli, words, cause):
    before, done = files(), cli(*words)
    assert done.code == 2 and cause in done.err, (words, done.err)
    assert files() == before


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_export_replaces_an_export_and_nothing_else(cli, database, form):
    words, target = ["export", "--out", ".", "--format", form], Path(f"predictions.{form}")
    for own in ("'mine' AS prompt", "*, 'checked' AS note"):
        select(DB, f"COPY (SELECT {own} FROM predictions) TO '{target}'")
        assert_refused(cli, words, f"{target} exists and is not an export")
    target.unlink()
    assert cli(*words).code == cli(*words).code == 0
    assert duckdb.sql(f"SELECT count(*) FROM '{target}'").fetchall() == [(40,)]
    target.symlink_to(target.rename("elsewhere"))
    assert_refused(cli, words, "is a link")
    Path("results/export").symlink_to("..")
    assert_refused(cli, ["export"], "is a link")
    assert_refused(cli, ["export", "--out", DB], "is not a folder")


def test_a_report_is_neither_drawn_over_a_users_file_nor_through_a_link(cli, database):
    folder = Path("results", A)
    Path("elsewhere").mkdir()
    folder.symlink_to("../elsewhere")
    assert_refused(cli, ["report"], "is a link")
    folder.unlink()
    folder.mkdir()
    for name in ("roc.png", "report.html"):
        (folder / name).write_text("mine")
        assert_refused(cli, ["report"], f"{name} exists and is not part of a report")
        (folder / name).unlink()


def test_a_run_id_that_is_a_path_is_refused_by_whatever_would_write_there(cli, database):
    with database.writing() as connection:
        writes.begin_run(connection, replace(RUN.info, run_id="../escaped"))
    for words in (["report"], ["report", "..", "a"], ["delete", "..", "--yes"], COMMANDS[-1]):
        assert_refused(cli, words, "a run id that reslens did not make: '../escaped'")
    assert "../escaped" in cli("runs").out and not Path("results/escaped").exists()


@pytest.mark.parametrize("share", [0.01, 0.5, 0.9, 0.99])
def test_a_database_that_is_cut_is_named_by_every_command(cli, database, whole, share):
    DB.write_bytes(whole[: int(len(whole) * share)])
    Path("whole.duckdb").write_bytes(whole)
    more = [["runs"], ["sql", "SELECT 1"], ["delete", A, "--yes"], ["merge", "whole.duckdb"]]
    for words in COMMANDS + more:
        assert_refused(cli, words, f"{DB.absolute()} is damaged")


def test_a_database_with_a_spoilt_block_is_named_by_what_reads_that_block(cli, database, whole):
    stored = "SELECT max(block_id) FROM pragma_storage_info('stored_layers')"
    at = 3 * 4096 + 2**18 * select(DB, stored)[0][0] + 100
    DB.write_bytes(whole[:at] + b"spoilt" + whole[at + 6 :])
    Path("results/export").mkdir()
    for words in COMMANDS:
        assert_refused(cli, words, f"{DB.absolute()} is damaged")


def test_an_odd_name_works_or_is_named(cli, database):
    assert_refused(cli, ["merge", DB, "--db", "why?/r.duckdb"], "holds a ?")
    for name in ("why?.duckdb", "a*[b]#%20 é/r.csv", ":memory:", "md:r"):
        assert cli("merge", DB, "--db", name, "--json").json() == {A: 40}
        assert cli("runs", "--db", name, "--json").json()[0]["done"] == 40


def test_sql_treats_format_1_as_it_treats_todays(cli, database):
    comments = """SELECT table_name, column_name, comment FROM duckdb_columns()
                  WHERE database_name = current_database() AND table_name NOT LIKE 'stored%'"""
    old = ["--db", format_1("old.duckdb").path]
    assert cli("sql", comments, *old).out == cli("sql", comments).out != ""
    for db in (old, []):
        assert_refused(cli, ["sql", "CREATE TABLE mine AS FROM runs", *db], "only reads")
        steps = "CREATE TEMP TABLE mine AS FROM predictions LIMIT 3; SELECT count(*) n FROM mine"
        assert cli("sql", steps, "--json", *db).json() == [{"n": 3}]


def test_a_query_may_start_with_a_comment(cli, database):
    for comment in ("-- a comment", "--top n=3", "---", "-- h"):
        assert cli("sql", f"{comment}\nSELECT 1 AS n", "--json").json() == [{"n": 1}]


def test_csv_is_utf_8_in_any_locale_and_its_first_rows_come_at_once(database):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "reslens", "sql", "-", "--format", "csv"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=os.environ | ascii_only, **pipes) as endless:
        endless.stdin.write("\ufeffSELECT 'café' AS word FROM range(1e15::BIGINT)".encode())
        endless.stdin.close()
        assert [endless.stdout.readline().decode() for _ in range(2)] == ["word\n", "café\n"]
        endless.stdout.close()  # as `head` does
        assert endless.stderr.read() == b""


def test_a_slow_reader_gets_every_row_unless_a_run_is_waiting(database, monkeypatch):
    def lines(_, rows):
        return (f"{number}\n" for (number,) in rows)

    database.prepare()
    monkeypatch.setattr(query, "_CHUNKS_AHEAD", 1)
    everything = "".join(query.stream_query(Database(DB), "FROM range(50000)", lines))
    assert everything.split() == list(map(str, range(50000)))
    stalled = query.stream_query(Database(DB), "FROM range(1e15::BIGINT)", lines)
    assert next(stalled).startswith("0\n1\n")
    script = "from reslens.storage import database as d; d._NOTICE_SECONDS = 0\n"
    script += "with d.Database(None).writing(patience=30): pass"
    subprocess.run([sys.executable, "-c", script], check=True)
    with pytest.raises(ReslensError, match="cut short"):
        list(stalled)
    assert "reslens-query" not in [thread.name for thread in threading.enumerate()]


def test_an_option_that_is_given_twice_is_named_with_the_value_in_use(cli, database):
    done = cli("sql", "SELECT 1 AS n", "--format", "json", "--format=csv")
    assert done.out == "n\n1\n" and "--format is given 2 times, and only 'csv' is used" in done.err
    done = cli("run", "--model", "./a", "--model", "./b", "--shots", 10**21)
    assert done.code == 2 and "--shots" in done.err and "times" not in done.err
