"""The launch files, checked offline. Nothing here starts Ray or contacts a cloud."""

import os
import re
import subprocess
import tomllib
from pathlib import Path
from typing import Any

import pytest
import ray
import yaml
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config

from reslens.workflows.cluster import hardware

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
MANIFEST = {
    document["kind"]: document
    for document in yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text())
}
RAY_CLUSTER = MANIFEST["RayCluster"]["spec"]

Config = dict[str, Any]


@pytest.fixture
def aws() -> Config:
    """cluster.yaml as `ray up` sees it, with Ray's defaults wherever the file is silent."""
    return prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))


@pytest.fixture
def kubernetes() -> Config:
    """The manifest as Ray's autoscaler sees it."""
    metadata = {"name": "reslens", "namespace": "default"}
    return _derive_autoscaling_config_from_ray_cr({"metadata": metadata, "spec": RAY_CLUSTER})


@pytest.fixture(params=["aws", "kubernetes"])
def cluster(request: pytest.FixtureRequest) -> Config:
    return request.getfixturevalue(request.param)


def head(config: Config) -> Config:
    return config["available_node_types"][config["head_node_type"]]


def workers(config: Config) -> list[Config]:
    return [node for node in config["available_node_types"].values() if node is not head(config)]


def only_match(pattern: str, text: str) -> str:
    (match,) = re.findall(pattern, text, flags=re.MULTILINE)
    return match


def pinned_ray() -> str:
    return only_match(r"^ray==(\S+)$", (ROOT / "constraints.txt").read_text())


def package_sources() -> set[str]:
    folders = PROJECT["tool"]["setuptools"]["package-dir"].values()
    return {"pyproject.toml", "constraints.txt", PROJECT["project"]["readme"], *folders}


def test_cluster_passes_rays_schema(cluster: Config) -> None:
    if "auth_mode" in cluster and Version(ray.__version__) < Version(pinned_ray()):
        pytest.skip("`ray up` needs the pinned Ray, since an older one refuses auth_mode")
    validate_config(cluster)


def test_a_run_learns_which_gpus_can_be_started(cluster: Config) -> None:
    startable = hardware.startable_nodes(cluster).items()
    found = [(node.gpus, most, node.accelerator) for node, most in startable]
    assert found == [(1, 8, "L4"), (4, 2, "L40S")]


def test_a_head_pod_reads_its_own_ray_cluster(kubernetes: Config, monkeypatch, tmp_path) -> None:
    class Api:
        def __init__(self, namespace):
            self.namespace = namespace

        def get(self, path):
            assert path == "rayclusters/reslens"
            metadata = {"name": "reslens", "namespace": self.namespace}
            return {"metadata": metadata, "spec": RAY_CLUSTER}

    (tmp_path / "namespace").write_text("default\n")
    monkeypatch.setattr(hardware, "_NAMESPACE_FILE", tmp_path / "namespace")
    monkeypatch.setattr(
        "ray.autoscaler._private.kuberay.node_provider.KubernetesHttpApiClient", Api
    )
    monkeypatch.setenv("RAY_CLUSTER_NAME", "reslens")
    assert hardware._kubernetes_config() == kubernetes


def test_head_takes_no_replicas(cluster: Config) -> None:
    assert head(cluster)["resources"]["CPU"] == 0
    assert "GPU" not in head(cluster)["resources"]


def test_every_worker_group_scales_from_zero_to_its_limit(cluster: Config) -> None:
    assert all(node["min_workers"] == 0 < node["max_workers"] for node in workers(cluster))
    assert cluster["max_workers"] == sum(node["max_workers"] for node in workers(cluster))


def test_single_and_multi_gpu_groups_name_their_gpu_before_any_node_starts(cluster: Config) -> None:
    gpus = {
        name: node["resources"]["GPU"]
        for node in workers(cluster)
        for name in node["resources"]
        if name.startswith("accelerator_type:")
    }
    assert gpus == {"accelerator_type:L4": 1, "accelerator_type:L40S": 4}


def test_single_gpu_nodes_are_spot(aws: Config) -> None:
    (single,) = (node for node in workers(aws) if node["resources"]["GPU"] == 1)
    assert single["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"


def test_no_node_falls_back_to_rays_default_image(aws: Config) -> None:
    (image,) = {node["node_config"]["ImageId"] for node in aws["available_node_types"].values()}
    assert image.startswith("ami-")


def test_token_authentication_is_on(aws: Config) -> None:
    assert aws["auth_mode"] == "token"
    assert RAY_CLUSTER["authOptions"]["mode"] == "token"


def test_aws_dashboard_is_closed_to_the_outside(aws: Config) -> None:
    start = "\n".join(aws["head_start_ray_commands"])
    assert only_match(r"--dashboard-host=(\S+)", start) == "127.0.0.1"
    assert "security_group" not in aws["provider"]  # Ray's own group admits SSH alone


def test_kubernetes_dashboard_is_closed_to_the_outside() -> None:
    assert RAY_CLUSTER["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert not RAY_CLUSTER["headGroupSpec"].get("enableIngress")


def test_database_outlives_ray_down(aws: Config) -> None:
    machine = head(aws)["node_config"]
    (disk,) = machine["BlockDeviceMappings"]
    assert aws["provider"]["cache_stopped_nodes"] is True
    assert "InstanceMarketOptions" not in machine  # Ray terminates a spot node, never stops it
    assert disk["Ebs"]["DeleteOnTermination"] is False
    assert only_match(r"RESLENS_DB=(\S+)", "\n".join(aws["head_setup_commands"])).startswith("~/")


def test_database_outlives_the_head_pod() -> None:
    pod = RAY_CLUSTER["headGroupSpec"]["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    (mount,) = container["volumeMounts"]
    (database,) = (entry["value"] for entry in container["env"] if entry["name"] == "RESLENS_DB")
    claim = MANIFEST["PersistentVolumeClaim"]["metadata"]["name"]
    assert Path(database).is_relative_to(mount["mountPath"])
    assert volume == {"name": mount["name"], "persistentVolumeClaim": {"claimName": claim}}


def test_every_node_installs_the_checkout_under_the_constraints(aws: Config) -> None:
    for commands in (aws["head_setup_commands"], aws["worker_setup_commands"], [DOCKERFILE]):
        assert re.search(r"pip install .*-c constraints\.txt .*\.$", "\n".join(commands), re.M)


def test_every_pod_runs_the_same_image() -> None:
    groups = [RAY_CLUSTER["headGroupSpec"], *RAY_CLUSTER["workerGroupSpecs"]]
    assert len({group["template"]["spec"]["containers"][0]["image"] for group in groups}) == 1


def test_ray_up_uploads_the_package_sources_and_nothing_else(aws: Config) -> None:
    # Side by side under their own names, or the symlinks in reslens/ would dangle.
    assert aws["file_mounts"] == {f"~/reslens-source/{name}": name for name in package_sources()}


def test_image_holds_the_package_sources_and_nothing_else() -> None:
    copies = re.findall(r"^COPY (.+) \S+$", DOCKERFILE, flags=re.MULTILINE)
    assert set(" ".join(copies).split()) == package_sources()


def test_ray_is_pinned_to_the_tested_version(aws: Config) -> None:
    tested = pinned_ray()
    setup = "\n".join(aws["head_setup_commands"])
    assert only_match(r"ray==([\d.]+)", setup) == tested
    assert only_match(r"ray==([\d.]+)", DOCKERFILE) == tested
    assert RAY_CLUSTER["rayVersion"] == tested
    assert "ray-wheels" not in setup  # the nightly build in Ray's defaults


def test_python_is_pinned_to_one_supported_release(aws: Config) -> None:
    version = only_match(r"--python (\d+\.\d+\.\d+)", "\n".join(aws["setup_commands"]))
    assert only_match(r"^FROM python:([\d.]+)", DOCKERFILE) == version
    assert version in SpecifierSet(PROJECT["project"]["requires-python"])


def run_slurm_script(folder: Path, **bodies: str) -> subprocess.CompletedProcess[str]:
    """Against stand-ins, which are shell scripts with these bodies."""
    programs = {
        "scontrol": "echo gpu1; echo gpu2",
        "srun": 'echo "$*"',
        "python": 'echo "python $3"',
        "reslens": 'echo "$RAY_ADDRESS $RAY_AUTH_MODE $# $*"',
    }
    for name, body in (programs | bodies).items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    job = {"JOB_ID": "7", "JOB_NODELIST": "gpu[1-2]", "MEM_PER_NODE": "10", "CPUS_PER_TASK": "6"}
    env = {f"SLURM_{name}": value for name, value in job.items()} | {"SLURM_GPUS_ON_NODE": "2"}
    env["PATH"] = f"{folder}:{os.environ['PATH']}"
    command = [ROOT / "deploy/slurm.sh", "run", "--dataset", "my prompts.csv"]
    return subprocess.run(command, env=env, text=True, capture_output=True, timeout=120)


def test_the_slurm_script_stops_once_a_worker_fails_to_start(tmp_path) -> None:
    fails_on_the_worker = 'case "$*" in *gpu2*) exit 1;; esac'
    waits_for_the_worker = 'if [ "$3" = 2 ]; then exec sleep 500; fi'
    ended = run_slurm_script(tmp_path, srun=fails_on_the_worker, python=waits_for_the_worker)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert "Ray did not start on gpu2" in ended.stderr


def test_the_slurm_script_gives_each_node_the_jobs_limits_and_then_runs(tmp_path) -> None:
    ended = run_slurm_script(tmp_path)
    assert ended.returncode == 0, ended.stderr
    lines = ended.stdout.splitlines()
    head, worker = sorted(line for line in lines if "ray start" in line)
    assert "gpu1 ray start --block --head --port=20007" in head
    assert "gpu2 ray start --block --address=gpu1:20007" in worker
    limits = "--num-cpus=6 --num-gpus=2 --memory=7340032 --object-store-memory=2097152"
    assert limits in head and limits in worker
    ran = "gpu1:20007 token 3 run --dataset my prompts.csv"
    assert [line for line in lines if "ray start" not in line] == ["python 1", "python 2", ran]
