"""A name belongs to one run in a file, and no run is lost by it."""

import pytest

from reslens import InputError
from reslens.core.option_parsing import parse_options
from reslens.storage.export_merge_delete import merge_runs
from reslens.storage.runs import find_runs, name_run
from tests.stored import a_run, format_1, select, store

A, B, C = "a" * 12, "b" * 12, "c" * 12


def stored(path, **names):
    """Unfinished runs, which take no analysis."""
    for letter, name in names.items():
        database = store(path, a_run(3, letter * 12), range(3))
        name_run(database, letter * 12, name)
    return database


def found(database, *words):
    with database.reading() as connection:
        return find_runs(connection, words)


def names(database):
    return dict(select(database.path, "SELECT run_id, name FROM runs"))


def test_a_name_comes_before_the_beginning_of_an_id(tmp_path):
    database = stored(tmp_path / "r.duckdb", c="bb", b="größe 1", a=None)
    assert found(database, "bb", "größe 1", "latest") == [C, B, A]
    assert found(database, "b", B, "größe 1") == [B]
    with pytest.raises(InputError, match="not in the database"):
        found(database, "größe")


def test_a_name_that_is_given_again_moves(tmp_path, caplog):
    database = stored(tmp_path / "r.duckdb", a="best", b="best")
    assert names(database) == {A: None, B: "best"} and f"from run {A}" in caplog.text
    assert name_run(database, B, None) == "best"
    assert name_run(database, B, "second") == "second"
    assert names(database) == {A: None, B: "second"}
    assert found(database, "latest") == [B]


def test_a_merge_keeps_this_files_names_and_brings_those_that_are_free(tmp_path, caplog):
    here = stored(tmp_path / "here.duckdb", a="best")
    there = stored(tmp_path / "there.duckdb", a="theirs", b="best", c="small")
    for _ in range(2):
        merge_runs(here, there)
        assert names(here) == {A: "best", B: None, C: "small"}
    assert f"run {B} comes without its name 'best'" in caplog.text


def test_a_run_of_the_first_release_can_be_named(tmp_path):
    database = format_1(tmp_path / "old.duckdb")
    (run_id,) = found(database, "latest")
    name_run(database, run_id, "old")
    assert found(database, "old", "latest") == [run_id]


@pytest.mark.parametrize("name", ["latest", A, "", " ", "-x", "a\nb", "\x1b[2J", "x" * 101])
def test_a_name_that_could_pass_for_something_else_is_refused(name):
    with pytest.raises(InputError, match="--name"):
        parse_options(name=name)
