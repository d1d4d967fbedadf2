"""A head with Ray's real autoscaler, whose GPU nodes are processes with a pretend GPU."""

import json
import re
import secrets
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

import reslens
from tests.context_detector import fitted, marked_rows, request_of
from tests.service.client import KEY, ask, port_of
from tests.workflows.harness import (
    RESLENS,
    Command,
    alive,
    assert_same_rows,
    family_of,
    kill_all,
    query,
    rows_of,
    until,
)

RAY = str(Path(sys.executable).with_name("ray"))
HEAD_ID = "f" * 51 + "0" * 5
GPU_NODE = {"CPU": 1, "GPU": 1, "object_store_memory": 80_000_000}
CONFIG = {
    "cluster_name": "pretend",
    "max_workers": 2,
    "idle_timeout_minutes": 0.1,
    "upscaling_speed": 10,
    "provider": {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": HEAD_ID,
    },
    "head_node_type": "ray.head.default",
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    "initialization_commands": [],
    **{f"{node}setup_commands": [] for node in ("", "head_", "worker_")},
    **{f"{node}_start_ray_commands": [] for node in ("head", "worker")},
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "gpu": {"resources": GPU_NODE, "node_config": {}, "min_workers": 0, "max_workers": 2},
    },
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def cluster(shared_bench):
    # A short path, since Ray's sockets live under it. `sink` takes the head's one usage report.
    with tempfile.TemporaryDirectory() as name, socket.create_server(("127.0.0.1", 0)) as sink:
        home, port, dashboard = Path(name), free_port(), free_port()
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # no cloud metadata look-ups
        provider = CONFIG["provider"] | {"gcs_address": f"127.0.0.1:{port}"}
        (home / "cluster.yaml").write_text(yaml.safe_dump(CONFIG | {"provider": provider}))
        env = {
            "HOME": name,
            "RAY_TMPDIR": name,
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{sink.getsockname()[1]}/",
        }
        head_env = {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_health_check_period_ms": "1000",
            "CUDA_VISIBLE_DEVICES": "0",
            "PRETEND_GPUS": "1",
        }
        words = [RAY, "start", "--head", "--block", "--num-cpus=0", "--num-gpus=0"]
        words += [f"--port={port}", f"--dashboard-port={dashboard}"]
        words += ["--dashboard-agent-listen-port=0"]
        words += [f"--ray-client-server-port={free_port()}", "--object-store-memory=200000000"]
        words += [f"--autoscaling-config={home / 'cluster.yaml'}"]
        head = Command(words, shared_bench.folder / "head", shared_bench.env | env | head_env)
        try:
            until(
                lambda: "--block" in head.out or head.process.poll(),
                "a head",
            )
            assert head.process.poll() is None, head.err
            yield SimpleNamespace(
                address=f"127.0.0.1:{port}",
                dashboard=f"http://127.0.0.1:{dashboard}",
                env=env,
                home=home,
                nodes=lambda: gpu_nodes(head.process),
            )
        finally:
            kill_all(family := family_of(head.process))
            psutil.wait_procs(family, timeout=20)


def gpu_nodes(head):
    def has_gpu(process):
        try:
            return process.name() == "raylet" and ",GPU,1" in " ".join(process.cmdline())
        except psutil.NoSuchProcess:
            return False

    return list(filter(has_gpu, alive(family_of(head))))


def test_nodes_come_and_go_and_one_that_is_removed_loses_nothing(
    cluster, bench, unbroken, tmp_path
):
    db, token = tmp_path / "results.duckdb", "hf_" + secrets.token_hex(12)
    assert not cluster.nodes()
    env = cluster.env | {"HF_TOKEN": token}
    run = bench.start_and_hold(db, "--address", cluster.address, replicas=2, env=env)
    assert len(cluster.nodes()) == 2
    kill_all(family_of(cluster.nodes()[0]))
    until(lambda: "lost a replica" in run.err, "the driver notice")
    bench.release()
    run.finish()
    assert_same_rows(rows_of(db), unbroken)
    until(lambda: not cluster.nodes(), "the nodes go")

    assert {path.read_text() for path in bench.signals.glob("loaded-*")} == {token}
    written = [path for folder in (cluster.home, tmp_path) for path in folder.rglob("*")]
    assert not [path for path in written if path.is_file() and token.encode() in path.read_bytes()]
    assert token not in run.err


def test_a_submitted_job_keeps_its_database_outside_rays_folder(cluster, bench, tmp_path):
    (tmp_path / "prompts.txt").write_text("the cat sat\nthe dog ran\n")
    job = [*RESLENS, "run", "--model", "bench/pausing", "--trust-remote-code", "--json"]
    submit = [RAY, "job", "submit", "--address", cluster.dashboard, "--working-dir", tmp_path]
    bench.launch([*submit, "--", *job, "--dataset", "prompts.txt"], cluster.env).finish()
    db = cluster.home / "reslens" / "results" / "results.duckdb"
    ((status, summary),) = query(db, "SELECT status, summary FROM runs")
    assert (status, json.loads(summary)["scored"]) == ("complete", 2)


def test_a_request_that_no_node_meets_fails_at_the_deadline(cluster, bench, tmp_path):
    words = ["--workers", 3, "--wait", 0.1]
    (bench.signals / "pause").touch()
    run = bench.start(
        tmp_path / "results.duckdb", *words, env=cluster.env | {"RAY_ADDRESS": cluster.address}
    )
    run.finish(1)
    assert "of 3 replicas, each with 1 GPU" in run.err
    assert query(tmp_path / "results.duckdb", "SELECT status FROM runs") == [("failed",)]


def test_served_replicas_follow_the_load_and_are_replaced_when_killed_broken_or_abandoned(
    cluster, bench, tmp_path
):
    detector = reslens.Detector.load(fitted().detector)
    on_the_bench = replace(detector, model="bench/pausing", model_revision="")  # the same weights
    on_the_bench.save(tmp_path / "detector.json")
    words = ["serve", "--detector", tmp_path / "detector.json", "--trust-remote-code", "--port", 0]
    words += ["--address", cluster.address, "--workers", "1:2"]
    server = bench.launch([*RESLENS, *words], cluster.env | {"RESLENS_API_KEY": KEY})
    port, rows = port_of(server), marked_rows(6, seed=3)
    bodies = [request_of(row) | {"columns": {"topic": row["topic"]}} for row in rows]
    expected = reslens.Verifier(detector).verify_many(body | body["columns"] for body in bodies)
    for body in bodies:  # the model pauses only after its first passes
        assert ask(port, body).status == 200

    (bench.signals / "pause").touch()
    with ThreadPoolExecutor(len(bodies)) as clients:
        try:
            replies = clients.map(partial(ask, port), bodies)
            (paused,) = until(lambda: list(bench.signals.glob("paused-*")), "a busy replica")
            until(lambda: len(list(bench.signals.glob("loaded-*"))) == 2, "a second replica")
            psutil.Process(int(paused.name.removeprefix("paused-"))).kill()
        finally:
            bench.release()
        probabilities = [reply.body["error_probability"] for reply in replies]
    assert probabilities == pytest.approx([one.error_probability for one in expected], abs=1e-4)

    # Later applications find Serve with its proxy, which has no route to the replicas.
    moved = re.search(r"own proxy gets (\d+)", server.err)
    with closing(HTTPConnection("127.0.0.1", int(moved[1]) if moved else 8000)) as proxy:
        proxy.request("POST", "/v1/verify", json.dumps(bodies[0]))
        assert proxy.getresponse().status == 404

    abandoned = [psutil.Process(pid) for pid in bench.pids("loaded") if psutil.pid_exists(pid)]
    server.process.kill()
    server = bench.launch([*RESLENS, *words], cluster.env | {"RESLENS_API_KEY": KEY})
    port = port_of(server)
    assert abandoned
    until(lambda: not alive(abandoned), "the killed server's replicas end")

    known = set(bench.pids("loaded"))
    (bench.signals / "broken").touch()
    assert ask(port, bodies[0]).status == 503
    until(lambda: ask(port, None, path="/health").status == 503, "/health fail")
    (bench.signals / "broken").unlink()
    until(lambda: ask(port, None, path="/health").status == 200, "/health recover")
    assert ask(port, bodies[0]).status == 200 and set(bench.pids("loaded")) > known
    server.process.terminate()
    server.finish()
    logs = [path for path in cluster.home.rglob("*") if path.is_file()]
    assert not [path for path in logs if rows[0]["response"].encode() in path.read_bytes()]
