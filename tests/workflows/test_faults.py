"""Each fault for real. The rows must be an unbroken run's: none lost, none twice.

The tests share one database, so each start resumes the one before, with other workers or shards.
"""

import ipaddress
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from tests.here import run_here
from tests.released.usage import printed
from tests.stored import held_open
from tests.workflows.harness import (
    EXAMPLES,
    HUB_ID,
    alive,
    assert_part_of,
    assert_same_rows,
    family_of,
    query,
    rows_of,
    until,
)

# Ray's own limit for its agents is 15 s. These never start.
STALLED_AGENTS = """
import sys, time
if any(word.endswith(("agent.py", "agent/main.py")) for word in sys.orig_argv[:3]):
    time.sleep(10_000)
"""
LOOPBACK_UP = (
    "import fcntl, os, socket, struct, sys; "
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41)); "
    "os.execvp(sys.argv[1], sys.argv[1:])"
)


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return tmp_path_factory.mktemp("faults") / "results.duckdb"


def private_namespaces(*kinds):
    """The words that put a command in them, or None where this machine has none."""
    command = ["unshare", "--map-root-user", *kinds]
    if shutil.which("unshare") and not subprocess.run([*command, "true"], check=False).returncode:
        return command
    return None


def is_loopback(address):
    found = ipaddress.ip_address(address)
    return (getattr(found, "ipv4_mapped", None) or found).is_loopback


def test_the_unbroken_run_accounts_for_every_example(unbroken):
    assert [len(unbroken[view]) for view in ("predictions", "layers")] == [398, 398 * 4]
    assert [(row[0], row[2][:19]) for row in unbroken["skipped"]] == [
        (398, "the prompt is empty"),
        (399, "past the model's co"),
    ]


def test_ray_and_the_replicas_end_with_a_driver_that_is_killed(bench, unbroken, db):
    workers = min(2, os.cpu_count())
    run = bench.start_and_hold(db, "--workers", workers, replicas=workers)
    family = family_of(run.process)
    run.process.kill()
    until(lambda: not alive(family), "them end", patience=45)
    assert_part_of(db, unbroken)


def test_ctrl_c_stops_a_ray_that_kept_to_loopback_and_to_ordinary_priority(bench, unbroken, db):
    run = bench.start_and_hold(db, "--workers", 1)
    family = family_of(run.process)
    sockets = [c for p in alive(family) for c in p.net_connections() if c.status == "LISTEN"]
    assert sockets and all(is_loopback(socket.laddr.ip) for socket in sockets)
    assert bench.pids("niceness") == [os.nice(0)]
    os.killpg(run.process.pid, signal.SIGINT)
    run.finish(130)
    assert not alive(family) and "Traceback" not in run.err
    assert query(db, "SELECT status FROM runs") == [("interrupted",)]
    assert_part_of(db, unbroken)


def test_sigterm_to_every_process_stops_a_ray_that_was_slow_to_start(bench, unbroken, db, tmp_path):
    (long := tmp_path / ("scratch" * 8)).mkdir()  # too long for Ray's sockets, as under Slurm
    (tmp_path / "sitecustomize.py").write_text(STALLED_AGENTS)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    run = bench.start_and_hold(db, "--workers", 1, env={"TMPDIR": str(long), "PYTHONPATH": path})
    family = family_of(run.process)
    for process in reversed(alive(family)):
        process.terminate()
    run.finish(130)
    assert not alive(family) and "SIGTERM" not in run.err
    assert query(db, "SELECT status FROM runs") == [("interrupted",)]
    assert_part_of(db, unbroken)


def test_a_full_disk_stops_the_run_and_leaves_what_is_stored_whole(bench, unbroken, db, tmp_path):
    if not (own_mounts := private_namespaces("--mount")):
        pytest.skip("needs Linux namespaces")
    (disk := tmp_path / "disk").mkdir()
    script = f"""
        mount -t tmpfs -o size=32m none {disk} || exit
        cp {db}* {disk} 2>/dev/null
        {shlex.join(map(str, bench.words(disk / db.name, "--workers", 1)))} &
        until ls {bench.signals} | grep -q paused; do kill -0 $! || exit; sleep 0.2; done
        (while kill -0 $! 2>/dev/null; do cat /dev/zero >> {disk}/filler; sleep 0.01; done) 2>&- &
        until [ "$(df --output=avail {disk} | tail -1)" -eq 0 ]; do sleep 0.1; done
        rm {bench.signals}/pause
        wait %1; echo "exit $?"
        rm -f {db}*; cp {disk}/{db.name}* {db.parent}
    """
    bench.hold()
    command = bench.launch([*own_mounts, "bash", "-c", script])
    assert "exit 1" in command.finish()
    assert "No space left" in command.err and "Traceback" not in command.err
    assert_part_of(db, unbroken)


@pytest.fixture(scope="module")
def last_start(shared_bench, unbroken, db, tmp_path_factory):
    """It loses a replica, has others beside it, and finishes. Its connections are traced."""
    bench, folder = shared_bench, tmp_path_factory.mktemp("last")
    seen = SimpleNamespace(home=folder / "home", trace=None)
    seen.home.mkdir()
    traced = []
    if shutil.which("strace") and (own_network := private_namespaces("--net")):
        seen.trace = folder / "trace"
        traced = [*own_network, sys.executable, "-c", LOOPBACK_UP, "strace", "-f", "--seccomp-bpf"]
        traced += ["-e", "trace=connect", "-o", seen.trace]
    words = ["--workers", 1, "--shard-tokens", 50, "--json"]
    try:
        run = bench.start_and_hold(db, *words, env={"HOME": str(seen.home)}, under=traced)
        family = family_of(run.process)
        seen.copy = bench.start(db)
        seen.copy.finish(1)
        seen.other = run_here(bench.folder / "plain", bench.data, db, limit=5)
        seen.read = [printed(f"{line} --db {db}") for line in ("runs", "sql 'FROM layers'")]
        seen.read.append(printed(f"report {seen.other.run_id} --db {db}"))
        psutil.Process(*bench.pids("paused")).kill()
        with held_open(db) as notebook:
            bench.release()
            run.until_said(f"PID {notebook.pid}")
        seen.result, seen.err = json.loads(run.finish()), run.err
        seen.loads, seen.left = len(bench.pids("loaded")), alive(family)
    finally:
        bench.stop_all()
    return seen


def test_a_run_that_loses_a_replica_ends_with_the_unbroken_rows(last_start, unbroken, db):
    assert last_start.result["scored"] == EXAMPLES - 2
    assert "lost a replica" in last_start.err and last_start.loads == 2 and not last_start.left
    assert_same_rows(rows_of(db, f"run_id = '{last_start.result['run_id']}'"), unbroken)


def test_others_read_and_write_beside_a_run_but_its_copy_is_refused(last_start, db):
    assert "already being written" in last_start.copy.err
    assert all(last_start.read) and HUB_ID in last_start.read[0]
    found = query(db, "SELECT status, summary->>'scored' FROM runs ORDER BY 2")
    assert found == [("complete", "398"), ("complete", "5")]


def test_a_local_run_names_its_steps_and_keeps_out_of_home(last_start):
    assert not list(last_start.home.glob("*ray*"))
    lines = [line for line in last_start.err.splitlines() if "examples" not in line]
    steps = [line.split()[0] for line in lines if not line.startswith("warning: ")]
    assert steps == ["checking", "starting", "loading", "computing"], last_start.err


def test_a_local_run_tries_no_outside_address(last_start):
    if not last_start.trace:
        pytest.skip("needs strace and Linux namespaces")
    addresses = re.findall(r'inet_(?:addr|pton)\([^"]*"([^"]+)"', last_start.trace.read_text())
    assert addresses and all(map(is_loopback, addresses)), set(addresses)


def test_the_finished_run_starts_no_ray_and_loads_no_model(last_start, bench, unbroken, db):
    again = bench.start(db, "--json")
    assert json.loads(again.finish())["reused"]
    assert not bench.pids("loaded") and "Ray" not in again.err
    assert_same_rows(rows_of(db, f"run_id = '{last_start.result['run_id']}'"), unbroken)
