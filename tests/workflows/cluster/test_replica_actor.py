import os
import pickle
import shutil

import pytest
import torch

from reslens import InputError, ReslensError
from reslens.storage.records import ShardRows
from reslens.tasks.models import loading
from reslens.tasks.models.model_files import locate_model
from reslens.tasks.prompts.sharding import Shard
from reslens.workflows.cluster.placement import Seat
from reslens.workflows.cluster.replica_actor import ReplicaActor, ReplicaSpec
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


def test_shards_and_rows_arrive_as_they_were_sent():
    rows = synthetic_run(20, 4, states=(1, 2), samples=2).rows
    for sent in (ShardRows(rows, ("packed",)), Shard(rows.predictions.slice(3, 5), (1, 2), 1)):
        assert pickle.loads(pickle.dumps(sent)) == sent
