import pytest
from hypothesis import given
from hypothesis import strategies as st

from reslens.core.options import Resources
from reslens.workflows.cluster.hardware import (
    GIGABYTE,
    Hardware,
    Node,
    local_hardware,
    usable_gpu_memory,
)
from reslens.workflows.cluster.placement import place

XL, EIGHT, SEVENTY = 1_557_611_200, 8_030_261_248, 70_553_706_496
L4 = Node(8, 0, 1, usable_gpu_memory(24), "L4")
L40S = Node(48, 0, 4, usable_gpu_memory(48), "L40S")
CLOUD = Hardware({Node(0): 1}, {Node(0): 1, L4: 8, L40S: 2}, local=False)


def machine(cpus, gigabytes):
    return Hardware({Node(cpus, gigabytes * GIGABYTE): 1}, {}, local=True)


@pytest.mark.parametrize(
    ("parameters", "dtype", "gpus", "accelerator", "most"),
    [
        (124_000_000, "float32", 0.25, "L4", 32),
        (XL, "float32", 0.5, "L4", 16),
        (EIGHT, "bfloat16", 1, "L4", 8),
        (EIGHT, "float32", 1, "L40S", 8),
        (SEVENTY, "bfloat16", 4, "L40S", 2),
    ],
)
def test_a_replica_gets_the_smallest_gpus_that_hold_it(parameters, dtype, gpus, accelerator, most):
    found = place(parameters, dtype, CLOUD, Resources(), shards=1000)
    assert (found.gpus, found.accelerator, found.most) == (gpus, accelerator, most)
    assert found.problem is None


def test_a_model_that_no_node_holds_has_its_cause():
    problem = place(SEVENTY, "float32", CLOUD, Resources(), 10).problem
    assert "7 GPUs" in problem and "the largest has 4" in problem


def test_options_override_the_size():
    found = place(XL, "float32", CLOUD, Resources(gpus_per_replica=2, workers="2:3"), 10)
    assert (found.gpus, found.accelerator, found.least, found.most) == (2, "", 2, 3)
    assert place(XL, "float32", CLOUD, Resources(device="cpu"), 10).gpus == 0


def test_cpu_replicas_are_limited_by_memory_and_share_out_the_cores():
    found = place(XL, "float32", machine(32, 16), Resources(), 100)
    assert (found.most, found.cpus) == (2, 16)
    assert "room for 2" in place(XL, "float32", machine(32, 16), Resources(workers=3), 100).problem
    assert "of memory" in place(XL, "float32", machine(32, 4), Resources(), 100).problem


def test_a_small_job_keeps_all_cores_in_one_replica():
    found = place(XL, "float32", machine(32, 200), Resources(), shards=1)
    assert (found.most, found.cpus) == (1, 32)


@given(
    st.integers(1, 64),
    st.integers(1, 128),
    st.sampled_from([None, 1, 3, "1:100", "2:4"]),
    st.integers(1, 200),
)
def test_a_local_plan_never_exceeds_the_machine(cpus, gigabytes, workers, shards):
    found = place(XL, "float32", machine(cpus, gigabytes), Resources(workers=workers), shards)
    if not found.problem:
        assert 1 <= found.least <= found.most
        assert found.most * found.cpus <= cpus and found.most * XL * 4 <= gigabytes * GIGABYTE


def test_local_gpus_are_those_that_are_visible(tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 81559\necho 23034\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for visible, gpus, megabytes in [("0", 1, 81559), ("0,1", 2, 23034), ("", 0, 0)]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        (node,) = local_hardware().kinds
        assert (node.gpus, node.gpu_memory) == (gpus, megabytes * 2**20)
