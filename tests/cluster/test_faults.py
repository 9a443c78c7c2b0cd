"""Faults on a head and two workers with MinIO and MLflow. Each must end in a clean run's result.

docs/cluster.md has the table of them.
"""

import os
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
import safetensors.torch
import torch
from mlflow import MlflowClient

from memeray.store.location import Location
from tests.helpers import hateful_memes, memeray, mmhs, printed, with_deadline

pytestmark = pytest.mark.faults

ROWS, EPOCHS, STEPS = 600, 8, 19
FIRST_EPOCH = ", loss "


@pytest.fixture(scope="module")
def stack(running_stack):
    with running_stack() as stack, pytest.MonkeyPatch.context() as patch:
        for name, value in stack.environment().items():
            patch.setenv(name, value)
        yield stack
        stack.stop()


@pytest.fixture(scope="module")
def given(stack, vilt_folder, clip_folder):
    given = Location.parse("s3://memeray/given")
    with given.staged_folder() as folder:
        mmhs(folder / "tweets", {"train": range(ROWS)})
        shutil.copytree(vilt_folder, folder / "vilt")
        shutil.copytree(clip_folder, folder / "clip")
    return given


class Dapt:
    """`memeray dapt` in a store and an experiment of its own."""

    def __init__(self, given, copied_from=None):
        self.name = uuid.uuid4().hex[:8]
        self.store = given.parent / self.name
        self.arguments = ["dapt", "--store", self.store, "--json", f"name={self.name}", f"dapt.data={given}/tweets"]
        self.arguments += [f"student.backbone={given}/vilt", "student.short_side=32", "precision=float32"]
        self.arguments += [f"dapt.epochs={EPOCHS}", "dapt.learning_rate=1e-3"]
        self.arguments += ["cluster.workers=2", "cluster.checkpoint_seconds=0"]
        for entry in copied_from.files(recursive=True) if copied_from else ():
            if not entry.name.startswith("dapt/"):
                (copied_from / entry.name).copy_to(self.store / entry.name)

    def start(self, *more):
        return start(*self.arguments, *more)

    def run(self, *more, **options):
        return memeray(*self.arguments, *more, **options)

    def runs(self):
        return MlflowClient().search_runs([MlflowClient().get_experiment_by_name(self.name).experiment_id])


def start(*arguments):
    command = [sys.executable, "-m", "memeray", *map(str, arguments)]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    return with_deadline(process)


def read_until(process, words):
    lines = []
    while not lines or words not in lines[-1]:
        lines.append(process.stderr.readline())
        assert lines[-1], "".join(lines)


def finish(process):
    streams = process.communicate(timeout=400)
    return subprocess.CompletedProcess(process.args, process.returncode, *streams)


def weights(output):
    stored = safetensors.torch.load((Location(output["backbone"]) / "model.safetensors").read_bytes())
    # A key's bias has no effect, so its gradient is rounding noise, which Adam magnifies.
    return {name: weight for name, weight in stored.items() if "key.bias" not in name}


@pytest.fixture(scope="module")
def clean(given):
    job = Dapt(given)
    return job.store, printed(job.run("cluster.workers=1"))


@pytest.fixture
def job(given, clean):
    return Dapt(given, copied_from=clean[0])


@pytest.fixture
def assert_clean(clean):
    def check(process):
        output = printed(process)
        assert output["rows"] == ROWS and output["final_loss"] == pytest.approx(clean[1]["final_loss"], abs=1e-4)
        torch.testing.assert_close(weights(output), weights(clean[1]), atol=5e-4, rtol=0)
        assert Location(output["backbone"]).parent.parent.folders() == [Location(output["backbone"]).parent]
        return process.stderr

    return check


def assert_refused(process, status, message):
    assert process.returncode == status and message in process.stderr, process.stderr
    assert "Traceback" not in process.stderr


def processes_named(stack, title):
    """By node."""
    found = {}
    for node in stack.nodes:
        for process in stack.process(node).children(recursive=True):
            with suppress(psutil.Error):
                if title in " ".join(process.cmdline()):
                    found[node] = process
    return found


def test_the_stack_listens_on_loopback_only(stack):
    hosts = {own.laddr.ip.removeprefix("::ffff:") for own in psutil.net_connections() if own.status == "LISTEN"}
    assert hosts - {"::1"} == {"127.0.0.1"}


def test_a_worker_killed(stack, job, assert_clean):
    read_until(process := job.start(), FIRST_EPOCH)
    processes_named(stack, "RayTrainWorker")["worker-2"].kill()
    assert "Carrying on with 2 ×" in assert_clean(finish(process))


def test_a_node_killed_in_training(stack, job, assert_clean):
    read_until(process := job.start(), FIRST_EPOCH)
    stack.stop("worker-2", abruptly=True)
    try:
        assert "Carrying on with 1 ×" in assert_clean(finish(process))
    finally:
        stack.start_parts("worker-2")


def test_the_driver_killed_and_run_again_on_fewer_workers(job, assert_clean):
    read_until(process := job.start(), f"{2 * STEPS} of")
    process.kill()
    assert any(entry.name.endswith("state.safetensors") for entry in job.store.files(recursive=True))
    assert_clean(job.run("cluster.workers=1"))
    assert [run.info.status for run in job.runs()] == ["FINISHED"]


def test_a_kill_in_the_middle_of_a_checkpoint_write(stack, job, assert_clean):
    read_until(process := job.start(), FIRST_EPOCH)
    workers, cache = processes_named(stack, "RayTrainWorker").values(), Path.home() / ".cache/memeray"
    earlier = set(cache.glob("tmp*/*"))
    while process.poll() is None:
        for worker in workers:
            worker.suspend()
        # The file exists from the write's start until S3 has confirmed it.
        is_writing = set(cache.glob("tmp*/*")) - earlier
        for worker in workers:
            worker.kill() if is_writing else worker.resume()
        if is_writing:
            break
        time.sleep(0.01)
    assert "A worker was lost" in assert_clean(finish(process))


def test_s3_down_for_30_seconds(stack, job, assert_clean):
    read_until(process := job.start(), FIRST_EPOCH)
    stack.stop("minio", abruptly=True)
    time.sleep(30)
    assert process.poll() is None
    stack.start_parts("minio")
    assert "A worker was lost" not in assert_clean(finish(process))


def test_mlflow_down_until_after_the_job(stack, job, assert_clean):
    read_until(process := job.start(), "dapt: started")
    stack.stop("mlflow", abruptly=True)
    try:
        assert "The next command sends them" in assert_clean(finish(process))
    finally:
        stack.start_parts("mlflow")
    assert_clean(job.run())
    (run,) = job.runs()
    steps = [point.step for point in MlflowClient().get_metric_history(run.info.run_id, "batch_loss")]
    assert run.info.status == "FINISHED" and sorted(steps) == list(range(1, EPOCHS * STEPS + 1))
    assert run.data.params["dapt.epochs"] == str(EPOCHS) and not (job.store / "mlflow-outbox").is_folder()


def test_a_full_disk(job, assert_clean, tmp_path):
    """The store is a small volume that all the nodes see. It fills while the workers train."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", tmp_path], check=True)
    try:
        shutil.copytree(job.store.local(), tmp_path / "store")
        read_until(process := job.start("--store", tmp_path / "store"), FIRST_EPOCH)
        with (tmp_path / "filler").open("wb", buffering=0) as filler:
            while process.poll() is None:
                try:
                    filler.write(bytes(2**16))
                except OSError:
                    time.sleep(0.01)
        assert_refused(finish(process), 1, "is full. Make room on it.")
        (tmp_path / "filler").unlink()
        assert_clean(job.run("--store", tmp_path / "store"))
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_truncated_shards(job, assert_clean):
    for entry in job.store.files(recursive=True):
        if "000001." in entry.name:
            (job.store / entry.name).write_bytes((job.store / entry.name).read_bytes()[: entry.size // 2])
    assert assert_clean(job.run("cluster.workers=1")).count("cut short, so the stage runs again") == 2


def test_a_missing_bucket_then_wrong_credentials_then_two_jobs_at_once(job, assert_clean):
    assert_refused(job.run("--store", "s3://absent/store"), 2, "There is no bucket absent")
    assert_refused(job.run(env=os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"}), 2, "SignatureDoesNotMatch")
    ended = list(map(finish, [job.start("cluster.workers=1") for _ in range(2)]))
    print(*(process.stderr for process in ended))
    for process in ended:
        assert_clean(process)
    assert printed(ended[0]) == printed(ended[1]) and {run.info.status for run in job.runs()} == {"FINISHED"}


def test_a_node_and_then_the_driver_killed_in_batch_inference(stack, given):
    with (given / "memes").staged_folder() as folder:
        hateful_memes(folder, {"train": range(3000), "dev": range(3000, 3072)})
    store = given.parent / "batch"
    arguments = ["teacher", "--data", given / "memes", f"teacher.backbone={given}/clip", "teacher.text_encoder=null"]
    arguments += ["teacher.epochs=1", "precision=float32", "cluster.workers=2", "--json"]
    clean = printed(memeray(*arguments))

    def await_shards(count):
        while sum("/finished/" in entry.name for entry in (store / "embeddings").files(recursive=True)) < count:
            assert process.poll() is None
            time.sleep(0.02)

    process = start(*arguments, "--store", store, "cluster.micro_batch=1")
    await_shards(2)
    stack.stop("worker-2", abruptly=True)
    read_until(process, "Carrying on with 1 ×")
    process.kill()
    stack.start_parts("worker-2")
    again = memeray(*arguments, "--store", store)
    assert "shards are kept from an earlier attempt" in again.stderr
    assert printed(again)["members"]["combined"] == pytest.approx(clean["members"]["combined"], abs=1e-3)
    (name,) = (
        entry.name
        for entry in store.files(recursive=True)
        if entry.name.startswith("embeddings/") and "index" in entry.name
    )
    index = pd.DataFrame((store / name).read_table().to_pydict())
    assert index["id"].tolist() == list(map(str, range(3072)))
