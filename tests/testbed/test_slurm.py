"""deploy/slurm.sh on a real Slurm, whose two nodes have one core each and no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.workflows.harness import (
    RESLENS,
    assert_part_of,
    assert_same_rows,
    query,
    rows_of,
    until,
)

SCRIPT = Path(__file__).parents[2] / "deploy/slurm.sh"
NODES = {"n1", "n2"}


def output_of(*words, **options):
    return subprocess.check_output(list(map(str, words)), text=True, **options).strip()


class Job:
    def __init__(self, bench, db, *options, env=None):
        self._bench = bench
        active = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        for cache in ("RESLENS_CACHE", "HF_MODULES_CACHE", "TORCHINDUCTOR_CACHE_DIR"):
            active[cache] = str(bench.folder / cache.lower())  # and not on each node
        arguments = bench.words(db, "--work-memory", 48)[len(RESLENS) :]
        self.id = output_of(
            *("sbatch", "--parsable", "--nodes=2", *options, SCRIPT, *arguments),
            env=bench.env | active | (env or {}),
            cwd=bench.folder,
        )

    @property
    def log(self):
        path = self._bench.folder / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def _has_ended(self):
        return not output_of("squeue", "--noheader", "--jobs", self.id)

    def until_both_nodes_pause(self):
        until(lambda: self._bench.paused_hosts() == NODES or self._has_ended(), "both nodes")
        assert self._bench.paused_hosts() == NODES, self.log
        until(lambda: "2 replicas on 2 hosts" in self.log, "the progress say so")

    def final_state(self):
        until(self._has_ended, "the job end")
        return output_of("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", self.id)


def left_on(node):
    """Files, and processes but the host's own."""
    script = 'on "$0" sh -c "find /tmp /dev/shm -mindepth 1 -maxdepth 1; exec ps -eo stat=,comm="'
    found = output_of("bash", "-c", script, node).splitlines()
    own = ("bash", "sleep", "slurmd", "slurmstepd", "ps")
    return [line for line in found if not line.startswith("Z") and not line.endswith(own)]


@pytest.fixture(autouse=True)
def no_job_left():
    yield
    output_of("scancel", "--me")
    until(lambda: not output_of("squeue", "--noheader"), "an empty queue")


def test_a_job_stops_before_its_time_limit_and_the_same_sbatch_finishes_it(bench, unbroken, db):
    bench.hold()
    first = Job(bench, db, "--mem=1000M", "--time=60")
    first.until_both_nodes_pause()
    minutes = output_of("squeue", "--noheader", "--format=%M", "--jobs", first.id).split(":")[0]
    output_of("scontrol", "update", f"JobId={first.id}", f"TimeLimit={int(minutes) + 3}")
    assert first.final_state() == "FAILED", first.log  # by its own exit, and not TIMEOUT
    assert first.log.endswith("interrupted; the same command goes on from here\n")
    assert query(db, "SELECT status FROM runs") == [("interrupted",)]
    assert bench.stored(db)
    assert_part_of(db, unbroken)

    bench.release()
    second = Job(bench, db, "--mem=1000M", "--time=60")
    assert second.final_state() == "COMPLETED", second.log
    assert_same_rows(rows_of(db), unbroken)
    assert "398 scored" in second.log and "report.html" in second.log.splitlines()[-1], second.log
    assert [left_on(node) for node in NODES] == [[], []]


def test_scancel_leaves_the_run_interrupted(bench, unbroken, db):
    bench.hold()
    job = Job(bench, db, "--mem=0")
    job.until_both_nodes_pause()
    assert bench.pids("niceness") == [os.nice(0)]
    output_of("scancel", job.id)
    assert job.final_state() == "CANCELLED"
    assert query(db, "SELECT status FROM runs") == [("interrupted",)], job.log
    assert "Traceback" not in job.log
    assert bench.stored(db)
    assert_part_of(db, unbroken)


def test_a_job_without_the_environment_says_so_in_one_line(bench, db):
    job = Job(bench, db, "--export=NONE")
    assert job.final_state() == "FAILED"
    (line,) = job.log.splitlines()
    assert "the python on n1 has no reslens" in line and "--export=NONE" in line


def test_a_node_where_ray_cannot_start_is_named(bench, db):
    output_of("bash", "-c", "on n1 mkdir /tmp/only-here")
    job = Job(bench, db, "--mem=1000M", env={"RAY_TMPDIR": "/tmp/only-here"})
    assert job.final_state() == "FAILED"
    output_of("bash", "-c", "on n1 rmdir /tmp/only-here")
    assert "cannot start Ray on n2" in job.log and "Traceback" not in job.log
    assert job.log.splitlines()[-1].startswith("error: Ray did not start on n2")
