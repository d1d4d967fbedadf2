"""Hosts that join, die and are cut off. The tests share one head, whose death is the last."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import reslens
from tests.workflows.harness import (
    Command,
    assert_part_of,
    assert_same_rows,
    family_of,
    kill_all,
    query,
    rows_of,
)

HEAD, WORKER, NEWCOMER = "n3", "n4", "n5"  # n1 and n2 are Slurm's
TOKEN_MODE = {"RAY_AUTH_MODE": "token"}


def on(host):
    return ["bash", "-c", 'on "$@"', "on", host]


def shell(line):
    subprocess.run(["bash", "-ec", line], check=True)


class Cluster:
    """A head without cores, and a worker with two."""

    def __init__(self, bench):
        self._bench, self._nodes, self.address = bench, {}, None
        self.address = self.start_ray(HEAD, cpus=0)
        self.start_ray(WORKER)

    def start_ray(self, host, cpus=2, env=None):
        self.end_ray(host)
        words = [sys.executable, Path(__file__).with_name("ray_node.py"), cpus, self.address]
        words = [*on(host), *(word for word in words if word is not None)]
        env = self._bench.env | TOKEN_MODE | (env or {})
        node = self._nodes[host] = Command(words, self._bench.folder / f"ray-{host}", env)
        return node.until(lambda: node.out.strip(), f"Ray on {host}")

    def end_ray(self, *hosts):
        for host in self._nodes.keys() & hosts:
            kill_all(family_of(self._nodes.pop(host).process))

    def start_and_hold(self, db, driver):
        words = ["--address", self.address]
        return self._bench.start_and_hold(db, *words, env=TOKEN_MODE, under=on(driver))


@pytest.fixture(scope="module")
def cluster(shared_bench):
    cluster = Cluster(shared_bench)
    yield cluster
    cluster.end_ray(HEAD, WORKER, NEWCOMER)


@pytest.fixture
def other_code(tmp_path):
    """The variables that give a process this version of reslens, with one more line."""
    caches = shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(Path(reslens.__file__).parent, tmp_path / "code/reslens", ignore=caches)
    with (copy / "tasks/lens/reading.py").open("a") as file:
        file.write("EDITED = True\n")
    return {"PYTHONPATH": str(copy.parent)}


def test_a_machine_outside_the_cluster_is_told_how_to_get_in(cluster, bench, db):
    cluster_of_others = ["unshare", "--pid", "--fork", "--mount-proc"]  # `login` sees every process
    run = bench.launch([*cluster_of_others, *bench.words(db, "--address", cluster.address)])
    run.finish(2)
    assert "no Ray runs on login" in run.err
    assert f"ray start --address={cluster.address} --num-cpus=0" in run.err


def test_a_command_with_other_code_than_its_own_hosts_ray_is_refused(
    cluster, bench, db, other_code
):
    words = bench.words(db, "--address", cluster.address)
    run = bench.launch([*on(HEAD), *words], TOKEN_MODE | other_code)
    run.finish(1)
    assert f"error: {HEAD} has reslens {reslens.__version__} (code " in run.err


def test_a_host_that_joins_is_used_and_one_that_dies_is_named(
    cluster, bench, unbroken, db, other_code
):
    run = cluster.start_and_hold(db, driver=HEAD)
    run.until_said("1 replica on 1 host\n")
    assert bench.pids("niceness") == [os.nice(0)]

    cluster.start_ray(NEWCOMER, cpus=1, env=other_code)  # smaller than the replica that runs
    run.until_said(f"without one replica: {NEWCOMER} has reslens {reslens.__version__} (code ")
    cluster.start_ray(NEWCOMER)
    run.until(lambda: bench.paused_hosts() == {WORKER, NEWCOMER}, "work on the new host")
    run.until_said("2 replicas on 2 hosts\n")

    said = len(run.err)
    shell(f"kill_host {NEWCOMER}")
    for words in (f"host {NEWCOMER} does not answer", "1 replica on 1 host\n"):
        run.until(lambda words=words: words in run.err[said:], repr(words))
    bench.release()
    run.finish()
    assert_same_rows(rows_of(db), unbroken)


def test_a_cut_link_is_named_and_the_run_goes_on_once_ray_is_back(cluster, bench, unbroken, db):
    run = cluster.start_and_hold(db, driver=HEAD)
    shell(f"ip link set {WORKER} down")
    try:
        run.until_said(f"host {WORKER} does not answer")
        run.until_said("no replica\n")
        run.until_said(f"lost host {WORKER}; start Ray there again")
    finally:
        shell(f"ip link set {WORKER} up")
        cluster.start_ray(WORKER)
    bench.release()
    run.finish()
    assert_same_rows(rows_of(db), unbroken)


def test_a_dead_head_stops_the_run_with_what_it_has(cluster, bench, unbroken, db):
    run = cluster.start_and_hold(db, driver=WORKER)
    shell(f"kill_host {HEAD}")
    run.finish(1)
    last = run.err.splitlines()[-1]
    assert last.startswith(f"error: the cluster's head, {HEAD}, is gone") and "same command" in last
    assert "Traceback" not in run.err
    assert query(db, "SELECT status FROM runs") == [("failed",)]
    assert_part_of(db, unbroken)

    cluster.end_ray(WORKER)
    bench.release()
    bench.start(db, "--workers", 1).finish()
    assert_same_rows(rows_of(db), unbroken)
