import os
import subprocess
import sys
import threading
import time

import duckdb
import pytest

from reslens import InputError, ReslensError
from reslens.storage import database as database_module
from reslens.storage import schema, writes
from reslens.storage.database import Database, database_path
from reslens.storage.reads import read_run
from reslens.storage.tables import VIEWS
from reslens.storage.writer import Writer
from tests.stored import a_run, held_open, part, select, store

RUN = a_run(states=(1, 3), samples=2)
PROMISED = {
    "runs": "run_id model dataset status settings model_revision data_hash versions started_at",
    "predictions": "run_id example_id prompt expected emitted correct cross_entropy group_id",
    "layers": "run_id example_id position layer cross_entropy expected_cross_entropy entropy "
    "kl_to_final rank top_token",
    "tokens": "run_id example_id position token_id token cross_entropy",
    "skipped": "run_id example_id reason",
    "metrics": "run_id signal layer auc auc_low auc_high n_correct n_wrong prr ece",
    "choices": "run_id example_id choice text log_probability chosen expected",
    "scores": "run_id example_id signal value",
    "samples": "run_id example_id sample text sequence_cross_entropy cluster",
    "states": "run_id example_id layer state",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "it's here" / "results.duckdb"


def test_a_run_comes_back_as_it_went_in(path):
    with store(path, RUN).reading() as connection:
        assert read_run(connection, RUN.info).rows == RUN.rows


def test_the_views_have_the_promised_columns_and_all_carry_comments(path):
    store(path, RUN)
    columns = select(path, "SELECT table_name, column_name, comment FROM duckdb_columns()")
    for view, promised in PROMISED.items():
        comments = {column: comment for table, column, comment in columns if table == view}
        assert set(promised.split()) <= set(comments) and all(comments.values())
    views = select(path, "SELECT view_name, comment FROM duckdb_views() WHERE NOT internal")
    assert {name for name, comment in views if comment} == set(PROMISED)


def test_a_shard_that_comes_twice_counts_once(path):
    database = store(path, RUN, range(10))
    with database.writing() as connection:
        again = [part(RUN, range(10)), part(RUN, range(10, 20)), part(RUN, range(10, 20))]
        writes.append_shards(connection, RUN.info.run_id, again)
    assert select(path, "SELECT count(*), count(DISTINCT example_id) FROM layers") == [(100, 20)]


def test_a_transaction_that_breaks_leaves_neither_rows_nor_ledger(path):
    database = store(path, RUN, range(10))
    with pytest.raises(KeyboardInterrupt), database.writing() as connection:
        writes.append_shards(connection, RUN.info.run_id, [part(RUN, range(10, 20))])
        raise KeyboardInterrupt
    assert select(path, "SELECT count(*) FROM predictions") == [(10,)]
    store(path, RUN, range(10, 20))
    assert select(path, "SELECT count(*) FROM predictions") == [(20,)]


def test_a_file_from_a_newer_release_is_refused_untouched(path):
    store(path, RUN)
    with duckdb.connect(str(path)) as connection:
        connection.execute("INSERT INTO stored_format VALUES (99)")
    before = path.read_bytes()
    with pytest.raises(InputError, match="format 99, from a newer reslens"):
        Database(path).prepare()
    assert path.read_bytes() == before


def test_an_appended_migration_keeps_every_row_and_a_broken_one_changes_nothing(path, monkeypatch):
    database, released = store(path, RUN), schema.MIGRATIONS
    step = "ALTER TABLE stored_layers ADD COLUMN later FLOAT;"
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, step + "SELECT error('broken')"])
    with pytest.raises(duckdb.Error, match="broken"), database.writing():
        pass
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, step])
    with database.writing() as connection:
        assert read_run(connection, RUN.info).rows == RUN.rows
        assert schema.format_version(connection, "results") == len(released) + 1


def test_duckdb_1_opens_every_view(path):
    if not (old := os.environ.get("RESLENS_DUCKDB1_PATH")):
        pytest.skip("RESLENS_DUCKDB1_PATH does not name a folder with DuckDB 1.x installed")
    store(path, RUN)
    script = (
        "import duckdb, sys; c = duckdb.connect(sys.argv[1], read_only=True); "
        "print(duckdb.__version__[0], *(len(c.table(v).fetchall()) for v in sys.argv[2:]))"
    )
    command = [sys.executable, "-c", script, path, *VIEWS]
    found = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": old}, text=True)
    counts = [select(path, f"SELECT count(*) FROM {view}")[0][0] for view in VIEWS]
    assert list(map(int, found.split())) == [1, *counts]


@pytest.mark.parametrize("name", ["prompts.csv", "notes.duckdb"])
def test_a_file_that_is_no_database_is_refused_untouched(tmp_path, name):
    (path := tmp_path / name).write_text("prompt,answer\n")
    with pytest.raises(InputError, match="cannot open"):
        Database(path).prepare()
    assert path.read_text() == "prompt,answer\n"


def test_somebody_elses_database_is_refused(tmp_path):
    with duckdb.connect(str(tmp_path / "own.duckdb")) as connection:
        connection.execute("CREATE TABLE runs (x INTEGER)")
    with pytest.raises(InputError, match="not one that reslens made"):
        Database(tmp_path / "own.duckdb").prepare()


def test_a_connection_in_this_process_is_named_and_not_waited_for(path):
    database = store(path, RUN)
    with (
        duckdb.connect(str(path), read_only=True),
        pytest.raises(ReslensError, match="this process"),
        database.writing(),
    ):
        pass


def test_a_reader_stalls_the_writer_which_says_why_and_stays_bounded(path, caplog, monkeypatch):
    monkeypatch.setattr(database_module, "_NOTICE_SECONDS", 0.2)
    database, added = store(path, RUN, [0]), []

    def write():
        with Writer(database, RUN.info.run_id, limit=1) as writer:
            for example in range(1, 8):
                writer.add(part(RUN, [example]))
                added.append(example)

    thread = threading.Thread(target=write)
    with held_open(path) as reader:
        thread.start()
        while not caplog.records and thread.is_alive():
            time.sleep(0.05)
        assert f"PID {reader.pid}" in caplog.text
        assert len(added) <= 2
    thread.join()
    assert select(path, "SELECT count(*) FROM predictions") == [(8,)]


def test_a_run_that_gave_up_on_a_held_file_leaves_the_next_one_patient(path, monkeypatch):
    monkeypatch.setattr("reslens.storage.writer._LAST_WAIT_SECONDS", 0.1)
    database = store(path, RUN, [0])
    with held_open(path), pytest.raises(ZeroDivisionError), Writer(database, "a" * 12) as writer:
        writer.add(part(RUN, [1]))
        raise ZeroDivisionError
    assert not database.stop_waiting.is_set()


def test_a_jobs_database_never_lands_in_rays_temporary_folder(tmp_path, monkeypatch):
    working = tmp_path / "ray/session_2026-01-01_10-00-00_123_7/runtime_resources/working_dir_files"
    working.mkdir(parents=True)
    monkeypatch.chdir(working)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert database_path(None) == tmp_path / "reslens/results/results.duckdb"
    with pytest.raises(InputError, match="would be lost with the job"):
        database_path("mine.duckdb")
