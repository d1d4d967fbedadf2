import os
import subprocess
import sys
import threading
import time
from dataclasses import replace

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from reslens import InputError, ReslensError
from reslens.storage import database as database_module
from reslens.storage import schema, writes
from reslens.storage.database import Database, database_path
from reslens.storage.reads import count_skipped, read_run, read_table
from reslens.storage.records import SKIPPED, STATES, ShardRows, column_of, matrix_of, table_of
from reslens.storage.tables import TABLES, VIEWS
from reslens.storage.writes import Writer
from tests.stored import a_run, format_1, held_open, part, select, store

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
    "slices": "run_id by_column scope value signal auc auc_low auc_high explained",
    "sentences": "run_id example_id sentence start_char end_char text correct error_probability "
    "flagged evidence",
    "early_exit": "run_id rule threshold layers_saved same_token accuracy",
    "sentence_attention": "run_id example_id sentence shares",
    "sentence_states": "run_id example_id sentence layer state",
    "sentence_scores": "run_id example_id sentence signal value",
    "sentence_metrics": "run_id signal auc auc_low auc_high n_correct n_wrong",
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


def test_the_migrations_lead_to_the_declared_tables(path):
    store(path, RUN, [0])
    for name, table in TABLES.items():
        declared = ", ".join(f'NULL::{kind} AS "{key}"' for key, (kind, _) in table.columns.items())
        queries = f"SELECT NULL::VARCHAR AS run_id, {declared}", f"FROM stored_{name}"
        wanted, found = ([c[:2] for c in select(path, f"DESCRIBE {query}")] for query in queries)
        assert sorted(found) == sorted(wanted)


def test_every_half_precision_number_is_itself_in_sql_and_in_python(path):
    numbers = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(2048, 32)
    ids = np.random.default_rng(0).permutation(len(numbers))  # shards arrive in any order
    states = pa.table([ids, np.ones_like(ids), column_of(numbers[ids])], schema=STATES)
    with store(path, RUN, [0]).writing() as connection:
        writes.replace_table(connection, RUN.info.run_id, "states", states)
        column = read_table(connection, RUN.info.run_id, "states")["state"]
    assert matrix_of(column).tobytes() == numbers.tobytes()
    assert np.shares_memory(matrix_of(column), matrix_of(column))
    in_sql = [state for (state,) in select(path, "SELECT state FROM states ORDER BY example_id")]
    np.testing.assert_array_equal(in_sql, numbers.astype(np.float32))


def test_each_emitted_token_has_one_embedding_whichever_shards_bring_it(path):
    run_id = RUN.info.run_id
    bare = replace(RUN, rows=replace(RUN.rows, embeddings=RUN.rows.embeddings[:2]))
    with store(path, bare).writing() as connection:
        writes.append_shards(connection, run_id, [part(RUN, []), part(RUN, [])])
        assert read_table(connection, run_id, "embeddings") == RUN.rows.embeddings


def test_examples_whose_skips_are_forgotten_can_be_scored_again(path):
    run_id = RUN.info.run_id
    first, second, third, *rest = RUN.rows.predictions["example_id"].to_pylist()
    retried = ["the model runs out of memory", "it kept killing its replica"]

    def shard(scored, reasons, forward_path):
        rows = [{"example_id": key, "prompt": "p", "reason": why} for key, why in reasons.items()]
        skipped = table_of(SKIPPED, rows)
        return ShardRows(replace(part(RUN, scored).rows, skipped=skipped), (forward_path,))

    reasons = {first: f"{retried[0]}: 9 GB", second: retried[1], third: f"not {retried[0]}"}
    database = store(path, a_run(run_id="b" * 12))
    with database.writing() as connection:
        writes.begin_run(connection, RUN.info)
        for either_run in (run_id, "b" * 12):
            writes.append_shards(connection, either_run, [shard([], {10**6: retried[0]}, "packed")])
        writes.append_shards(connection, run_id, [shard(rest, reasons, "padded")])
        connection.execute("UPDATE stored_runs SET status = 'complete'")
    with database.reading() as connection:
        assert count_skipped(connection, run_id, retried) == 3
        assert count_skipped(connection, run_id, []) == 0
    with database.writing() as connection:
        assert writes.forget_skipped(connection, run_id, retried) == 3
        writes.append_shards(connection, run_id, [shard([second], {first: retried[1]}, "packed")])
        assert writes.forget_skipped(connection, run_id, retried) == 1
        writes.append_shards(connection, run_id, [part(RUN, [first]), part(RUN, [first])])
        assert writes.forget_skipped(connection, run_id, retried) == 0
        stored = read_run(connection, RUN.info).rows
        assert count_skipped(connection, "b" * 12, retried) == 1
    assert stored.predictions["example_id"].to_pylist() == [first, second, *rest]
    assert stored.skipped["example_id"].to_pylist() == [third]
    assert select(path, "SELECT status, forward_path FROM runs ORDER BY run_id") == [
        ("interrupted", "packed+padded"),
        ("complete", "packed"),
    ]


def test_format_1_reads_as_it_will_once_written_to_and_only_writing_changes_it(path):
    def everything():
        with database.reading() as connection:
            found = {view: connection.sql(f"FROM {view} ORDER BY ALL") for view in VIEWS}
            return {view: (rows.description, rows.fetchall()) for view, rows in found.items()}

    database = format_1(path)
    untouched, before = path.read_bytes(), everything()
    assert path.read_bytes() == untouched and list(path.parent.iterdir()) == [path]
    old_columns = {view: select(path, f"DESCRIBE {view}") for view in list(PROMISED)[:6]}
    with database.writing():
        pass
    assert everything() == before
    for view, old in old_columns.items():  # in their old places, too
        assert [c[:2] for c in select(path, f"DESCRIBE {view}")][: len(old)] == [c[:2] for c in old]
    assert set(select(path, "SELECT kind, grading FROM runs")) == {
        *(("score", "exact 1"), ("score", "text 1"), ("generate", None))
    }
    sums = "SELECT n_tokens * cross_entropy, sequence_cross_entropy, p_true FROM predictions"
    assert all(row[1:] == (pytest.approx(row[0], abs=1e-4), None) for row in select(path, sums))
    assert len(select(path, "SELECT prompt FROM predictions LIMIT 3")) == 3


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


def test_a_backlog_is_committed_in_parts_and_in_full(path, monkeypatch):
    database, sizes, append = store(path, RUN, [0]), [], writes.append_shards
    monkeypatch.setattr(writes, "_BATCH_BYTES", 1)
    monkeypatch.setattr(writes, "append_shards", lambda *a: [sizes.append(len(a[2])), append(*a)])
    with Writer(database, RUN.info.run_id) as writer, database.reading():
        for example in (1, 2, 3):
            writer.add(part(RUN, [example]))
    assert sizes == [1, 1, 1] and select(path, "SELECT count(*) FROM states") == [(8,)]


def test_a_run_that_gave_up_on_a_held_file_leaves_the_next_one_patient(path, monkeypatch):
    monkeypatch.setattr("reslens.storage.writes._LAST_WAIT_SECONDS", 0.1)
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
