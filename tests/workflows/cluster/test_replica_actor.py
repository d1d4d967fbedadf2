import os
import pickle
import shutil
from unittest.mock import Mock

import pytest
import torch

import reslens
from reslens import InputError, ReslensError, tasks
from reslens.storage.records import ShardRows
from reslens.tasks.models import loading
from reslens.tasks.models.model_files import locate_model
from reslens.tasks.prompts.sharding import Shard
from reslens.workflows.cluster import same_code
from reslens.workflows.cluster.placement import Seat
from reslens.workflows.cluster.replica_actor import BrokenDevice, ReplicaActor, ReplicaSpec
from tests.synthetic import synthetic_run
from tests.tiny import save_tiny


def failure(folder, cause, seat=None, gpus=0, before=lambda: None):
    """Loading fails in a way that lets the pool try elsewhere."""
    spec = ReplicaSpec(locate_model(save_tiny(folder)), "float32", torch.get_num_threads(), gpus, 0)
    before()
    with pytest.raises(ReslensError, match=cause) as raised:
        ReplicaActor(spec, seat, None).load()
    assert os.uname().nodename in str(raised.value) and not isinstance(raised.value, InputError)


def test_a_model_folder_that_a_node_lacks_is_named(tmp_path):
    failure(tmp_path, "does not exist on", before=lambda: shutil.rmtree(tmp_path))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_replica_that_cannot_use_its_gpu_fails_with_the_cause(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    failure(tmp_path, "cannot use its GPU: .*(CUDA|driver)", gpus=0.5)
    failure(tmp_path, "cannot use its GPU", Seat(("3", "1"), 1))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "3,1"


def test_weights_that_do_not_fit_are_said_not_to(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "load_model", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    failure(tmp_path, "does not fit in the memory that is free")


def test_a_replica_with_other_code_than_the_drivers_is_refused_by_name(tmp_path, monkeypatch):
    def install_other_code():
        monkeypatch.setattr(same_code, "code_here", lambda: "0.0.0 (code 12345678)")

    failure(tmp_path, r"has reslens 0.0.0 \(code 12345678\), and this", before=install_other_code)


def test_only_a_change_to_a_module_makes_other_code(tmp_path, monkeypatch):
    checkout = same_code.code_here.__wrapped__()
    copy = shutil.copytree(tasks.__path__[0], tmp_path / "tasks")
    monkeypatch.setattr(tasks, "__path__", [str(copy)])
    top = shutil.copytree(reslens.__path__[0], tmp_path / "reslens", symlinks=True)
    monkeypatch.setattr(reslens, "__path__", [str(top)])
    (copy / "lens/.#reading.py").symlink_to("an editor's lock")
    assert same_code.code_here.__wrapped__() == checkout
    with (copy / "lens/reading.py").open("a") as file:
        file.write("EDITED = True\n")
    assert same_code.code_here.__wrapped__() != checkout


@pytest.mark.parametrize(
    "error",
    [
        torch.AcceleratorError(
            "CUDA error: an illegal memory access was encountered\nCompile with"
        ),
        RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`"),
        RuntimeError("Triton Error [CUDA]: unspecified launch failure"),
    ],
)
def test_a_replica_whose_gpu_has_failed_says_so_for_every_later_shard(error):
    actor = ReplicaActor(ReplicaSpec(None, "float32", 1, 1, 0), None, None)
    actor._replica, actor._task = None, Mock(side_effect=[ZeroDivisionError, error, "wrong rows"])
    with pytest.raises(ZeroDivisionError):
        actor.score(None)
    assert [actor.score(None), actor.score(None)] == [BrokenDevice(str(error).split("\n")[0])] * 2


def test_shards_and_rows_arrive_as_they_were_sent():
    rows = synthetic_run(20, 4, states=(1, 2), samples=2).rows
    for sent in (ShardRows(rows, ("packed",)), Shard(rows.predictions.slice(3, 5), (1, 2), 1)):
        assert pickle.loads(pickle.dumps(sent)) == sent
