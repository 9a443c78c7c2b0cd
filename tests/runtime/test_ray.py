import os

import numpy as np
import psutil
import pytest

from memeray.config.settings import Cluster
from memeray.data.examples import Examples, in_batches, write_examples
from memeray.errors import UserError
from memeray.runtime.batch import map_shards
from memeray.runtime.cluster import Resources, find_resources, plan_resources
from memeray.runtime.feed import RayFeed
from memeray.store.location import Location
from tests.helpers import ask_children


@pytest.mark.parametrize(
    ("settings", "nodes", "expected"),
    [
        ({}, [{"CPU": 8}], (1, 8, 0)),
        ({"workers": 3}, [{"CPU": 8}], (3, 2, 0)),
        ({"workers": 2}, [{}, {"CPU": 8}, {"CPU": 2}], (2, 4, 0)),
        ({}, [{"CPU": 32, "GPU": 4}], (4, 2, 1)),
        ({"gpus_per_worker": 0}, [{"CPU": 32, "GPU": 4}], (1, 32, 0)),
        ({"workers": 8, "gpus_per_worker": 1}, [{"CPU": 2}], (8, 1, 1)),
    ],
)
def test_workers_are_found_and_fit_the_nodes(settings, nodes, expected):
    assert plan_resources(Cluster(**settings), nodes, can_grow=True) == Resources(*expected)


@pytest.mark.parametrize("settings", [{"workers": 9}, {"gpus_per_worker": 1}])
def test_a_request_that_one_machine_can_never_meet_is_refused(settings):
    with pytest.raises(UserError, match="this machine has 8 CPUs and 0 GPUs"):
        plan_resources(Cluster(**settings), [{"CPU": 8}], can_grow=False)


def test_embedded_ray_listens_on_loopback_only(embedded_ray):
    sockets = [own for found in ask_children(psutil.Process.net_connections).values() for own in found]
    addresses = {own.laddr.ip.removeprefix("::ffff:") for own in sockets if own.status == psutil.CONN_LISTEN}
    assert addresses and addresses <= {"127.0.0.1", "::1"}


def test_the_feed_runs_while_a_worker_holds_every_cpu_and_keeps_its_order(embedded_ray, tmp_path):
    folder = Location.parse(str(tmp_path))
    stored = ({"number": np.array([number]), "bulk": np.zeros(2**16, np.uint8)} for number in range(101))
    feed = RayFeed(Examples(folder, write_examples(folder, "part", stored)), window_bytes=2**21)
    batches = in_batches(np.random.default_rng(0).permutation(101), 8)

    @embedded_ray.remote(num_cpus=embedded_ray.cluster_resources()["CPU"])
    class Worker:
        def read(self):
            return [[example["number"].item() for example in examples] for examples in feed(batches)]

    assert embedded_ray.get(Worker.remote().read.remote(), timeout=120) == [batch.tolist() for batch in batches]


def test_a_pool_as_large_as_the_cluster_survives_an_actors_death_with_each_shard_once(embedded_ray, tmp_path):
    def work(shard):
        import torch

        if shard == "5" and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return torch.get_num_threads()

    shards, pool = list(map(str, range(9))), find_resources(Cluster())
    results = [(shard, threads) for shard, threads, _ in map_shards(lambda: work, shards, pool)]
    assert (tmp_path / "died").exists()
    assert sorted(results) == [(shard, embedded_ray.cluster_resources()["CPU"]) for shard in shards]


def test_a_users_mistake_in_a_task_reaches_the_driver_as_it_is(embedded_ray):
    def make_work():
        raise UserError("Name another folder.")

    with pytest.raises(UserError, match=r"^Name another folder\.$"):
        list(map_shards(make_work, ["only"]))
