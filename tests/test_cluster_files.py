"""The launch files, checked offline. Nothing here starts Ray or contacts a cloud."""

import ipaddress
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import ray
import yaml
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config

from reslens.core.options import Resources
from reslens.workflows.cluster import hardware
from reslens.workflows.cluster.placement import place
from reslens.workflows.cluster.same_code import code_here

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
MANIFEST = {
    document["kind"]: document
    for document in yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text())
}
RAY_CLUSTER = MANIFEST["RayCluster"]["spec"]


@pytest.fixture
def aws():
    """cluster.yaml as `ray up` sees it, with Ray's defaults wherever the file is silent."""
    return prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))


@pytest.fixture
def kubernetes():
    """The manifest as Ray's autoscaler sees it."""
    metadata = {"name": "reslens", "namespace": "default"}
    return _derive_autoscaling_config_from_ray_cr({"metadata": metadata, "spec": RAY_CLUSTER})


@pytest.fixture(params=["aws", "kubernetes"])
def cluster(request):
    return request.getfixturevalue(request.param)


def head(config):
    return config["available_node_types"][config["head_node_type"]]


def only_match(pattern, text):
    (match,) = re.findall(pattern, text, flags=re.MULTILINE)
    return match


def pinned_ray():
    return only_match(r"^ray==(\S+)$", (ROOT / "constraints.txt").read_text())


def test_cluster_passes_rays_schema(cluster):
    if "auth_mode" in cluster and Version(ray.__version__) < Version(pinned_ray()):
        pytest.skip("`ray up` needs the pinned Ray, since an older one refuses auth_mode")
    validate_config(cluster)


@pytest.mark.parametrize(
    ("gigabytes", "replica", "most"), [(15, "1 L4 GPU", 8), (132, "4 L40S GPUs", 2)]
)
def test_an_8b_and_a_70b_model_find_their_gpus_before_any_has_started(
    cluster, gigabytes, replica, most
):
    only_head = hardware.node_of(head(cluster)["resources"])
    empty = hardware.Hardware({only_head: 1}, hardware.startable_nodes(cluster), local=False)
    found = place(gigabytes * 2**30, empty, Resources(), shards=1000)
    assert found.describe().startswith(replica) and (found.most, found.problem) == (most, None)
    assert found.replicas_on(only_head) == 0


def test_a_head_pod_reads_its_own_ray_cluster(kubernetes, monkeypatch, tmp_path):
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


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from Ray's imports
@pytest.mark.parametrize("node", ["head", "worker"])
def test_every_command_on_aws_is_one_that_the_shell_and_ray_take(aws, node):
    from ray.scripts import scripts

    commands = [*aws[f"{node}_setup_commands"], *aws[f"{node}_start_ray_commands"]]
    subprocess.run(["bash", "-n", "-c", "\n".join(commands)], check=True)
    words = shlex.split(only_match(r"ray start (.*)", "\n".join(commands)))
    options = scripts.start.make_context("start", words).params
    assert options["head"] == (node == "head")
    assert ipaddress.ip_address(options["dashboard_host"]).is_loopback


def test_nobody_reaches_ray_without_a_token(aws):
    """A file that loses one of these still launches, so nothing else would show it."""
    assert aws["auth_mode"] == RAY_CLUSTER["authOptions"]["mode"] == "token"
    assert RAY_CLUSTER["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert "security_group" not in aws["provider"]  # Ray's own group admits SSH alone


def test_database_outlives_the_head_pod():
    pod = RAY_CLUSTER["headGroupSpec"]["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    (mount,) = container["volumeMounts"]
    (database,) = (entry["value"] for entry in container["env"] if entry["name"] == "RESLENS_DB")
    claim = MANIFEST["PersistentVolumeClaim"]["metadata"]["name"]
    assert Path(database).is_relative_to(mount["mountPath"])
    assert volume == {"name": mount["name"], "persistentVolumeClaim": {"claimName": claim}}


def test_what_is_uploaded_and_what_is_in_the_image_build_this_code(aws, tmp_path):
    """Or every worker would be refused by a driver that runs from the checkout."""
    copied = re.findall(r"^COPY (.+) \S+$", DOCKERFILE, flags=re.MULTILINE)
    uploaded = {Path(there).name: here for there, here in aws["file_mounts"].items()}
    assert uploaded == {name: name for name in " ".join(copied).split()}
    (source := tmp_path / "source").mkdir()
    subprocess.run(["cp", "-a", *uploaded, source], cwd=ROOT, check=True)
    build = "from setuptools import setup; setup()"
    words = [sys.executable, "-c", build, "--quiet", "build_py", "--build-lib", tmp_path]
    subprocess.run(words, cwd=source, check=True, capture_output=True)
    ask = "from reslens.workflows.cluster import same_code as s; print(s.__file__, s.code_here())"
    answer = subprocess.check_output([sys.executable, "-c", ask], cwd=tmp_path, text=True)
    assert answer.startswith(str(tmp_path)) and answer.endswith(f" {code_here()}\n")


def test_ray_is_pinned_to_the_tested_version(aws):
    tested = pinned_ray()
    setup = "\n".join(aws["head_setup_commands"])
    assert only_match(r"ray==([\d.]+)", setup) == tested
    assert only_match(r"ray==([\d.]+)", DOCKERFILE) == tested
    assert RAY_CLUSTER["rayVersion"] == tested
    assert "ray-wheels" not in setup  # the nightly build in Ray's defaults


def test_python_is_pinned_to_one_supported_release(aws):
    version = only_match(r"--python (\d+\.\d+\.\d+)", "\n".join(aws["setup_commands"]))
    assert only_match(r"^FROM python:([\d.]+)", DOCKERFILE) == version
    assert version in SpecifierSet(PROJECT["project"]["requires-python"])
