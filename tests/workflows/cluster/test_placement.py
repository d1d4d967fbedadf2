import pytest
from hypothesis import given
from hypothesis import strategies as st

from reslens.core import job_limits
from reslens.core.options import DTYPES, Resources
from reslens.workflows.cluster.hardware import (
    GIGABYTE,
    Card,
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
    found = place(parameters * DTYPES[dtype], CLOUD, Resources(), shards=1000)
    assert (found.gpus, found.accelerator, found.most) == (gpus, accelerator, most)
    assert found.problem is None


def test_a_model_that_no_node_holds_has_its_cause():
    problem = place(SEVENTY * 4, CLOUD, Resources(), 10).problem
    assert "7 GPUs" in problem and "the largest has 4" in problem


def test_options_override_the_size():
    found = place(XL * 4, CLOUD, Resources(gpus_per_replica=2, workers="2:3"), 10)
    assert (found.gpus, found.accelerator, found.least, found.most) == (2, "", 2, 3)
    assert place(XL * 4, CLOUD, Resources(device="cpu"), 10).gpus == 0


def test_cpu_replicas_are_limited_by_memory_and_share_out_the_cores():
    found = place(XL * 4, machine(32, 16), Resources(), 100)
    assert (found.most, found.cpus) == (2, 16)
    assert "room for 2" in place(XL * 4, machine(32, 16), Resources(workers=3), 100).problem
    assert "of memory" in place(XL * 4, machine(32, 4), Resources(), 100).problem


def test_a_small_job_keeps_all_cores_in_one_replica():
    found = place(XL * 4, machine(32, 200), Resources(), shards=1)
    assert (found.most, found.cpus) == (1, 32)


@given(
    st.integers(1, 64),
    st.integers(1, 128),
    st.sampled_from([None, 1, 3, "1:100", "2:4"]),
    st.integers(1, 200),
)
def test_a_local_plan_never_exceeds_the_machine(cpus, gigabytes, workers, shards):
    found = place(XL * 4, machine(cpus, gigabytes), Resources(workers=workers), shards)
    if not found.problem:
        assert 1 <= found.least <= found.most
        assert found.most * found.cpus <= cpus and found.most * XL * 4 <= gigabytes * GIGABYTE


def test_a_host_that_joins_has_room_by_its_own_size():
    two = Hardware({Node(8, 64 * GIGABYTE): 2}, {}, local=False)
    found = place(XL * 4, two, Resources(), 100)
    assert (found.most, found.cpus, found.grows) == (4, 4, True)
    hosts = [(16, 64), (16, 15), (2, 64), (8, 4), (0, 64)]
    room = [found.replicas_on(Node(cpus, memory * GIGABYTE)) for cpus, memory in hosts]
    assert room == [4, 2, 1, 0, 0]
    assert not place(XL * 4, two, Resources(workers="1:3"), 100).grows
    on_l4 = place(XL * 4, CLOUD, Resources(), 1000)
    assert [on_l4.replicas_on(node) for node in (L4, L40S, Node(8))] == [2, 0, 0]


def with_cards(*free, cpus=32):
    cards = tuple(Card(str(at), 80 * GIGABYTE, n * GIGABYTE) for at, n in enumerate(free))
    return Hardware({Node(cpus, 0, len(cards)): 1}, {}, local=True, cards=cards)


def seats(weights, machine, **asked):
    return ["+".join(seat.cards) for seat in place(weights, machine, Resources(**asked), 99).seats]


def test_local_replicas_spread_before_they_stack_by_what_each_card_has_free():
    cards = with_cards(16, 80, 2)  # GPT-2 XL needs 7.4 GB
    assert seats(XL * 4, cards) == ["1", "0", "1", "0", "1", "1"]
    assert seats(XL * 4, cards, workers=2) == ["1", "0"]
    assert seats(XL * 4, cards, gpus_per_replica=0.5) == ["1", "0", "1", "0"]
    assert seats(XL * 4, with_cards(80, 80, cpus=3)) == ["0", "1", "0"]
    shares = [seat.share for seat in place(XL * 4, cards, Resources(), 99).seats[:2]]
    assert shares == [1 / 4, 16 / 80 / 2]


def test_a_model_that_no_card_holds_takes_several_or_says_what_is_free():
    assert seats(SEVENTY * 2, with_cards(80, 1, 78, 60, 60, 60)) == ["0+2", "3+4+5"]
    assert seats(XL * 4, with_cards(80, 80, 80), gpus_per_replica=2) == ["0+1"]
    problem = place(EIGHT * 2, with_cards(10, 3), Resources(), 9).problem
    assert "needs 16.6 GB" in problem and "10.0 GB, 3.0 GB free" in problem


@given(st.lists(st.integers(0, 80), min_size=1, max_size=8), st.integers(1, 200))
def test_a_local_plan_never_puts_more_on_a_card_than_is_free(free, gigabytes):
    found = place(gigabytes * GIGABYTE, with_cards(*free), Resources(), 99)
    assert bool(found.seats) != bool(found.problem)
    for seat in found.seats:
        sharing = sum(bool(set(seat.cards) & set(other.cards)) for other in found.seats)
        assert sharing * gigabytes < sum(free[int(name)] for name in seat.cards)


@pytest.mark.parametrize(
    ("shards", "workers", "gpus", "most"),
    [(3, None, 1, 4), (5, None, 1, 4), (9, None, 0.5, 8), (99, None, 0.25, 16), (99, 5, 0.5, 5)],
)
def test_a_cluster_uses_each_running_card_before_it_shares_one(shards, workers, gpus, most):
    found = place(XL * 4, Hardware({L40S: 1}, {}, False), Resources(workers=workers), shards)
    assert (found.gpus, found.most) == (gpus, most)


@pytest.mark.parametrize(
    ("asked", "cards"),
    [
        ({}, ["0", "1"]),
        ({"workers": "1:8"}, ["0", "1"]),
        ({"workers": 1}, ["0"]),
        ({"workers": 3}, ["0", "1", "0"]),
        ({"gpus_per_replica": 0.5}, ["0", "1", "0", "1"]),
    ],
)
def test_a_local_run_that_writes_has_one_replica_on_each_card_unless_told(asked, cards):
    found = place(EIGHT * 2, with_cards(80, 80), Resources(**asked), 99, writes=True)
    assert [seat.cards[0] for seat in found.seats] == cards and found.most == len(cards)


@pytest.mark.parametrize(("workers", "gpus", "most"), [(None, 1, 4), (4, 1, 4), (8, 0.5, 8)])
def test_a_cluster_run_that_writes_has_one_replica_on_each_card_unless_told(workers, gpus, most):
    found = place(XL * 4, Hardware({L40S: 1}, {}, False), Resources(workers=workers), 99, True)
    assert (found.gpus, found.most) == (gpus, most)


def test_local_gpus_are_those_that_are_visible(tmp_path, monkeypatch):
    listing = "#!/bin/sh\necho GPU-aa, 81559, 900\necho GPU-bb, 23034, 23000\n"
    (program := tmp_path / "nvidia-smi").write_text(listing)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    first, second = (81559 << 20, 900 << 20), (23034 << 20, 23000 << 20)
    for visible, cards in [
        ("1,0", (Card("1", *second), Card("0", *first))),
        ("GPU-b,MIG-c", (Card("GPU-b", *second), Card("MIG-c"))),
        ("", ()),
    ]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        found = local_hardware()
        assert (found.cards, found.kinds[0].gpus) == (cards, len(cards))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert local_hardware().cards == (Card("GPU-aa", *first), Card("GPU-bb", *second))


@pytest.mark.parametrize(
    ("own", "files", "variables"),
    [
        (
            "0::/slurm/job_7/step_0",
            {
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/job_7/step_0/cpu.max": "max 100000",
                "slurm/job_7/memory.max": 2 * GIGABYTE,
                "slurm/cpu.max": "150000 100000",
            },
            {},
        ),
        (
            "4:memory:/slurm/job_7\n2:cpu,cpuacct:/slurm/job_7",
            {
                "memory/slurm/job_7/memory.limit_in_bytes": 2 * GIGABYTE,
                "cpu,cpuacct/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "cpu,cpuacct/slurm/job_7/cpu.cfs_quota_us": 100000,
                "cpu,cpuacct/slurm/job_7/cpu.cfs_period_us": 100000,
            },
            {},
        ),
        ("0::/", {}, {"SLURM_CPUS_ON_NODE": "1", "SLURM_MEM_PER_CPU": "2048"}),
        ("0::/", {}, {"SLURM_CPUS_PER_TASK": "1", "SLURM_MEM_PER_NODE": "2048"}),
    ],
)
def test_a_job_keeps_to_its_cpus_and_memory(own, files, variables, tmp_path, monkeypatch):
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(job_limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(job_limits, "_CGROUP_MEMBERSHIPS", tmp_path / "own")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (node,) = local_hardware().kinds
    assert (node.cpus, node.memory) == (1, GIGABYTE // 2)  # Ray and the driver take the rest
