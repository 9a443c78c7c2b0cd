import os
import time

import numpy as np
import psutil
import pytest

from memeray.config.settings import Cluster
from memeray.data.examples import Examples, in_batches, write_examples
from memeray.errors import UserError
from memeray.runtime import room
from memeray.runtime.batch import Work, map_shards
from memeray.runtime.feed import RayFeed
from memeray.runtime.planning import Resources, count_parallel_trials, plan_decoding, plan_resources
from memeray.runtime.process import in_background
from memeray.runtime.room import await_room
from memeray.runtime.train import train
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
        ({"workers": 8, "gpus_per_worker": 1}, [{"CPU": 2}], (8, 2, 1)),
    ],
)
def test_workers_are_found_and_fit_the_nodes(settings, nodes, expected):
    assert plan_resources(Cluster(**settings), nodes) == Resources(*expected)


@pytest.mark.parametrize(
    ("settings", "nodes", "parallel"),
    [
        ({}, [{"CPU": 2, "memory": 64e9}], 2),
        ({}, [{"CPU": 8, "memory": 10e9}], 2),
        ({}, [{"CPU": 64, "memory": 64e9}], 4),
        ({"workers": 2}, [{"CPU": 2}], 1),
        ({"gpus_per_worker": 0.3}, [{"CPU": 32, "GPU": 2}], 6),
        ({"workers": 2}, [{"CPU": 32, "GPU": 8}], 4),
        ({"gpus_per_worker": 0.1}, [{"CPU": 32, "GPU": 8}], 17),
        ({"gpus_per_worker": 1, "parallel_trials": 3}, [{"CPU": 4}], 3),
    ],
)
def test_as_many_trials_run_at_a_time_as_fit(settings, nodes, parallel):
    assert count_parallel_trials(Cluster(**settings), 17, nodes) == parallel


@pytest.mark.parametrize(
    ("pool", "decoders", "expected"),
    [((2, 2, 1), None, (2, 12)), ((1, 16, 0), None, (16, 0)), ((1, 16, 0), 4, (12, 4)), ((16, 1, 0), 4, (1, 0))],
)
def test_decoders_never_need_a_cpu_that_the_pool_holds(pool, decoders, expected):
    planned, count = plan_decoding(Resources(*pool), decoders, [{"CPU": 16, "GPU": 2}])
    assert (planned.cpus, count) == expected


@pytest.mark.parametrize("asked", [Resources(999, 1, 0), Resources(1, 1, 1)])
def test_a_request_that_one_machine_can_never_meet_is_refused(embedded_ray, asked):
    with pytest.raises(UserError, match=rf"need {asked.workers} × .* This machine has \d+ CPU and 0 GPU"):
        await_room(lambda nodes: asked)


def test_a_wait_says_what_it_is_for(embedded_ray, capsys, monkeypatch):
    monkeypatch.setattr(room, "_FIRST_NOTICE_SECONDS", 0)
    everything = embedded_ray.util.placement_group([{"CPU": embedded_ray.cluster_resources()["CPU"]}])
    everything.wait(60)
    waiting = in_background(lambda: await_room(lambda nodes: Resources(1, 1, 0)))
    said, deadline = "", time.monotonic() + 60
    while not said and time.monotonic() < deadline:
        time.sleep(0.1)
        said = capsys.readouterr().err
    embedded_ray.util.remove_placement_group(everything)
    assert "Waiting for 1 × (1 CPU, 0 GPU)" in said and "0 CPU and 0 GPU free" in said
    assert waiting.result(60) == Resources(1, 1, 0)


def test_embedded_ray_listens_on_loopback_only(embedded_ray):
    sockets = [own for found in ask_children(psutil.Process.net_connections).values() for own in found]
    addresses = {own.laddr.ip.removeprefix("::ffff:") for own in sockets if own.status == psutil.CONN_LISTEN}
    assert addresses and addresses <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize("storage", ["disk", "s3"])
def test_the_feed_runs_while_a_worker_holds_every_cpu_and_keeps_its_order(embedded_ray, tmp_path, storage, request):
    folder = Location.parse(str(tmp_path) if storage == "disk" else f"{request.getfixturevalue('bucket')}/feed")
    stored = ({"number": np.array([number]), "bulk": np.zeros(2**16, np.uint8)} for number in range(101))
    feed = RayFeed(Examples(write_examples(folder, "part", stored).assign(file=f"{folder}/part")), window_bytes=2**21)
    batches = in_batches(np.random.default_rng(0).permutation(101), 8)

    # Ray started before MinIO's keys were set.
    keys = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}

    @embedded_ray.remote(num_cpus=embedded_ray.cluster_resources()["CPU"], runtime_env={"env_vars": keys})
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

    shards, results = list(map(str, range(9))), []
    map_shards(Work(lambda: work, has_model=True), shards, Cluster(), lambda *taken: results.append(taken[:2]))
    assert (tmp_path / "died").exists()
    assert sorted(results) == [(shard, embedded_ray.cluster_resources()["CPU"]) for shard in shards]


@pytest.mark.parametrize("suits_threads", [False, True])
def test_a_users_mistake_in_a_task_reaches_the_driver_as_it_is(embedded_ray, suits_threads):
    def make_work():
        raise UserError("Name another folder.")

    with pytest.raises(UserError, match=r"^Name another folder\.$"):
        map_shards(Work(make_work, suits_threads=suits_threads), ["only"], Cluster(), print)


@pytest.mark.parametrize("dies", [False, True])
def test_a_lone_worker_starts_again_after_an_error_or_its_death(embedded_ray, tmp_path, dies):
    def training(report):
        if not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            if dies:
                os._exit(1)
            raise ConnectionError
        return {"steps": 3}

    assert train(training, Cluster(), print)["steps"] == 3
