"""The pool on real Ray, with replicas that only pretend to score."""

import itertools
import os
import time
from pathlib import Path

import pytest
import ray
from hypothesis import given
from hypothesis import strategies as st

from reslens import InputError, ReslensError
from reslens.storage.records import Rows
from reslens.workflows.cluster.hosts import Hosts
from reslens.workflows.cluster.placement import Placement
from reslens.workflows.cluster.pool import Pool
from reslens.workflows.cluster.shard_queue import ShardQueue
from tests.workflows.harness import until
from tests.workflows.stand_in import FOREVER, StandIn, scored, shards_of


def pool_of(*kinds, least=1, most=None, wait=600, hosts=None):
    """The replicas are of `kinds` in turn, and the last kind ever after."""
    order = itertools.chain(kinds, itertools.repeat(kinds[-1]))
    actor = ray.remote(StandIn).options(num_cpus=1)
    placement = Placement(0, 1, 0, least, most or len(kinds))
    return Pool(lambda *_: actor.remote(**next(order)), placement, wait, hosts)


def results(pool, task, shards, keep=False):
    return [done for batch in pool.map(task, shards, keep) for done in batch]


def score(shards, *kinds, **limits):
    with pool_of(*kinds, **limits) as pool:
        return Rows.concat([done.rows for done in results(pool, scored, shards)])


def assert_all_released():
    until(lambda: ray.available_resources().get("CPU") == 3, "every core free")


@pytest.mark.parametrize("laggard", [{"loading": FOREVER}, {"scoring": FOREVER}])
def test_a_replica_that_is_slow_holds_up_neither_start_nor_end(on_ray, laggard):
    rows = score(shards_of(60, 2), laggard, {"scoring": 0.03})
    assert sorted(rows.example_ids) == list(range(60))
    assert_all_released()


def test_a_later_replica_joins_and_one_without_room_is_not_waited_for(on_ray, tmp_path):
    finished = []
    with pool_of({"stalls_after": 1}, {"loads_after": tmp_path / "go"}, most=5) as pool:
        for batch in pool.map(scored, shards_of(20, 1)):
            finished += batch
            if finished:
                (tmp_path / "go").touch()
    rows = Rows.concat([done.rows for done in finished])
    assert sorted(rows.example_ids) == list(range(20))
    assert len(set(rows.predictions["prompt_tokens"].to_pylist())) >= 2
    assert_all_released()


def test_an_example_that_keeps_killing_its_replica_is_isolated(on_ray):
    rows = score(shards_of(20, 5), {"dies_on": [7]}, most=2)
    assert sorted(rows.example_ids) == list(range(20))
    assert rows.skipped["example_id"].to_pylist() == [7]
    assert "kept killing its replica" in rows.skipped["reason"][0].as_py()


@pytest.mark.parametrize(
    ("fails", "error", "cause"),
    [
        ("load", ReslensError, "^no such weights$"),
        ("refuse", InputError, "^it is an encoder$"),
        ("die", ReslensError, "cannot load the model"),
        ("bug", ZeroDivisionError, "in score"),
    ],
)
def test_our_own_failures_stop_the_run(on_ray, fails, error, cause):
    with pytest.raises(error, match=cause):
        score(shards_of(4, 1), {"fails": fails})
    assert_all_released()


def test_a_replica_that_cannot_load_keeps_its_place_and_the_others_finish(on_ray, caplog, tmp_path):
    finished = []
    with pool_of({"fails": "load"}, {"loads_after": tmp_path / "go"}, least=2) as pool:
        for batch in pool.map(scored, shards_of(8, 1)):
            finished += batch
            if caplog.messages:
                (tmp_path / "go").touch()
    rows = Rows.concat([done.rows for done in finished])
    assert sorted(rows.example_ids) == list(range(8))
    assert caplog.messages == ["going on without one replica: no such weights"]
    assert_all_released()


def test_on_a_cluster_replicas_that_never_arrive_are_not_the_models_fault(on_ray, caplog):
    with Hosts() as hosts:
        rows = score(shards_of(2, 1), *[{"fails": "arrive"}] * 3, {}, most=1, hosts=hosts)
    assert sorted(rows.example_ids) == [0, 1] and not caplog.messages


def test_the_shards_of_a_broken_card_go_to_another_and_no_example_is_blamed(on_ray, caplog):
    """Two replicas share that card."""
    broken = {"fails": "device", "card": "0"}
    with pool_of(broken, broken, {"card": "1"}) as pool:
        while pool.ready < 3:
            time.sleep(0.1)
            results(pool, len, [()] * 3, keep=True)
        rows = Rows.concat([done.rows for done in results(pool, scored, shards_of(8, 1))])
    assert sorted(rows.example_ids) == list(range(8)) and not len(rows.skipped)
    said = "going on without one replica: its GPU failed: CUDA error: uncorrectable ECC error"
    assert [message[: len(said)] for message in caplog.messages] == [said] * 2
    assert_all_released()


def test_the_only_card_is_tried_again_in_a_new_process(on_ray, caplog):
    rows = score(shards_of(4, 1), {"fails": "device"}, {}, most=1)
    assert sorted(rows.example_ids) == list(range(4)) and not len(rows.skipped)
    assert "lost a replica, as its GPU failed" in caplog.text


def test_kept_replicas_take_the_next_task_and_never_wait_for_a_busy_driver(on_ray, tmp_path):
    def note(shard):
        (tmp_path / str(shard.example_ids[0])).touch()
        return os.getpid()

    with pool_of({}) as pool:
        first = results(pool, lambda shard: os.getpid(), shards_of(2, 1), keep=True)
        second = pool.map(note, shards_of(6, 1))
        assert next(second) == []
        until((tmp_path / "1").exists, "a second shard done while the driver does nothing")
        assert [pid for finished in second for pid in finished] == [first[0]] * 6
    assert_all_released()


def test_workers_keep_compiled_kernels_in_the_users_home(on_ray):
    def triton_cache():
        from triton import knobs

        return knobs.cache.dir

    pytest.importorskip("triton")
    assert ray.get(ray.remote(triton_cache).remote()) == triton_cache()
    assert Path(ray.get(ray.remote(lambda: os.environ["HOME"]).remote())) != Path.home()


def test_work_that_is_not_examples_is_never_skipped():
    queue = ShardQueue([range(3)])
    with pytest.raises(ReslensError, match="keeps killing its replica: it died"):
        while work := queue.take():
            queue.lose(work, "it died")


def test_too_few_replicas_fail_at_the_deadline_with_the_cause(on_ray):
    with pytest.raises(ReslensError, match=r"after 2 s Ray has found room for \d of 4 replicas"):
        score(shards_of(1000, 1), {"scoring": 1}, least=4, most=4, wait=2)


@given(st.randoms(use_true_random=False), st.sets(st.integers(0, 19), max_size=2))
def test_whatever_dies_or_races_each_example_comes_out_once(random, deadly):
    queue, held, stored = ShardQueue(shards_of(20, 4)), [], []
    accidents = 15
    while queue.open:
        if len(held) < 3 and (work := queue.take()):
            held.append(work)
            continue
        work = held.pop(random.randrange(len(held)))
        if deadly & set(work.shard.example_ids):
            queue.lose(work, "it died")
        elif (accidents := accidents - 1) > 0 and random.random() < 0.5:
            queue.lose(work, None)
        else:
            stored += queue.finish(work, scored(work.shard))
    rows = Rows.concat([shard.rows for shard in stored + queue.leftovers()])
    assert sorted(rows.example_ids) == list(range(20))
    assert set(rows.skipped["example_id"].to_pylist()) == deadly


def test_replicas_that_die_on_everything_stop_the_run_and_skip_nothing():
    queue = ShardQueue(shards_of(20, 10))
    with pytest.raises(ReslensError, match="whatever they are given"):
        while work := queue.take():
            queue.lose(work, "it died")
