"""Each fault for real. The rows must be an unbroken run's: none lost, none twice."""

import ipaddress
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.stored import held_open
from tests.workflows.harness import (
    EXAMPLES,
    RESLENS,
    alive,
    assert_same_rows,
    family_of,
    query,
    rows_of,
    until,
)

two_cores = pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")


@pytest.fixture
def db(tmp_path):
    return tmp_path / "results.duckdb"


def private_namespaces(*kinds):
    command = ["unshare", "--map-root-user", *kinds]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], check=False).returncode:
        pytest.skip("needs Linux namespaces")
    return command


def is_loopback(address):
    found = ipaddress.ip_address(address)
    return (getattr(found, "ipv4_mapped", None) or found).is_loopback


def test_the_unbroken_run_accounts_for_every_example(unbroken):
    assert [len(unbroken[view]) for view in ("predictions", "layers")] == [398, 398 * 4]
    assert [(row[0], row[2][:19]) for row in unbroken["skipped"]] == [
        (398, "the prompt is empty"),
        (399, "past the model's co"),
    ]


def kill_the_driver(bench, db):
    run = bench.start_and_hold(db, "--workers", 2, replicas=2)
    family = family_of(run.process)
    run.process.kill()
    until(lambda: not alive(family), "Ray and the replicas end with their driver", patience=45)
    assert 0 < bench.stored(db) < EXAMPLES - 2


def press_ctrl_c(bench, db):
    run = bench.start_and_hold(db, "--workers", 1)
    family = family_of(run.process)
    sockets = [c for p in alive(family) for c in p.net_connections() if c.status == "LISTEN"]
    assert sockets and all(is_loopback(socket.laddr.ip) for socket in sockets)
    os.killpg(run.process.pid, signal.SIGINT)
    run.finish(130)
    assert not alive(family) and "Traceback" not in run.err
    assert query(db, "SELECT status FROM runs") == [("interrupted",)]


def send_sigterm(bench, db):
    (long := db.parent / ("scratch" * 8)).mkdir()  # too long for Ray's sockets, as under Slurm
    run = bench.start_and_hold(db, env={"TMPDIR": str(long)})
    family = family_of(run.process)
    run.process.terminate()
    run.finish(130)
    assert not alive(family) and "SIGTERM" not in run.err


def kill_a_replica(bench, db):
    run = bench.start_and_hold(db, "--workers", 1, "--shard-tokens", 50, "--json")
    family = family_of(run.process)
    psutil.Process(*bench.pids("paused")).kill()
    bench.release()
    assert json.loads(run.finish())["scored"] == EXAMPLES - 2
    assert "lost a replica" in run.err and len(bench.pids("loaded")) == 2
    assert not alive(family)


@two_cores
def test_one_run_outlives_every_kind_of_stop_and_then_loads_no_model(bench, unbroken, db):
    """Each start is the resumption of the one before, with other workers or shards."""
    for fault in (kill_the_driver, press_ctrl_c, send_sigterm, kill_a_replica):
        fault(bench, db)
    assert_same_rows(rows_of(db), unbroken)

    bench.reset()
    last = bench.start(db, "--json")
    assert json.loads(last.finish())["reused"]
    assert not bench.pids("loaded") and "Ray" not in last.err
    assert_same_rows(rows_of(db), unbroken)


def test_a_full_disk_stops_the_run_and_it_resumes_once_there_is_room(bench, unbroken, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    run = shlex.join(map(str, bench.words(disk / "results.duckdb")))
    count = shlex.join(
        [*RESLENS, "sql", "FROM predictions", "--json", "--db", f"{disk}/results.duckdb"]
    )
    script = f"""
        mount -t tmpfs -o size=32m none {disk} || exit
        touch {bench.signals}/pause
        {run} &
        until ls {bench.signals} | grep -q paused; do kill -0 $! || exit; sleep 0.2; done
        until {count} 2>/dev/null | grep -q prompt; do kill -0 $! || exit; sleep 0.2; done
        head -c 32m /dev/zero > {disk}/filler 2>/dev/null
        rm {bench.signals}/pause
        wait $!; echo "first exit $?"
        rm {disk}/filler
        {run} && cp {disk}/results.duckdb {tmp_path}
    """
    command = bench.launch([*private_namespaces("--mount"), "sh", "-c", script])
    assert "first exit 1" in command.finish()
    assert "No space left" in command.err and "Traceback" not in command.err
    assert_same_rows(rows_of(tmp_path / "results.duckdb"), unbroken)


def test_others_read_and_write_beside_a_run_but_its_copy_is_refused(bench, unbroken, db):
    first = bench.start_and_hold(db)
    copy, other = bench.start(db), bench.start(db, "--no-bos")
    copy.finish(1)
    assert "already being written" in copy.err
    until(lambda: len(bench.pids("paused")) == 2, "the other run")
    for words in (["runs"], ["sql", "FROM layers"], ["report"]):
        assert bench.launch([*RESLENS, *words, "--db", db]).finish()
    with held_open(db) as notebook:
        bench.release()
        until(lambda: f"PID {notebook.pid}" in first.err, "the run say why it waits")
    first.finish()
    other.finish()
    assert query(db, "SELECT status, summary->>'scored' FROM runs") == [("complete", "398")] * 2
    assert_same_rows(rows_of(db, "run_id = (SELECT run_id FROM runs WHERE settings.bos)"), unbroken)


def test_a_local_run_tries_no_outside_address_and_keeps_out_of_home(bench, db, tmp_path):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    (home := tmp_path / "home").mkdir()
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", tmp_path / "trace"]
    loopback_up = (
        "import fcntl, os, socket, struct, sys; "
        "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41)); "
        "os.execvp(sys.argv[1], sys.argv[1:])"
    )
    sealed = [*private_namespaces("--net"), sys.executable, "-c", loopback_up]
    run = bench.launch([*sealed, *trace, *bench.words(db, "--limit", 5)], {"HOME": str(home)})
    assert "5 scored" in run.finish()
    addresses = re.findall(r'inet_(?:addr|pton)\([^"]*"([^"]+)"', (tmp_path / "trace").read_text())
    assert addresses and all(map(is_loopback, addresses)), set(addresses)
    assert not list(home.glob("*ray*"))
    steps = ["checking", "starting", "loading", "computing"]
    assert [line.split()[0] for line in run.err.splitlines() if "examples" not in line] == steps
