"""Whole runs on a GPU, against the same runs on the CPU."""

import pytest
import safetensors.torch
import torch

from memeray.config import settings
from memeray.models.compute import Compute
from memeray.store.location import Location
from memeray.training.loop import Loop
from memeray.training.teacher import fit_teacher
from tests.training.runs import as_worker, dapt_run, outcome, student_run
from tests.training.test_teacher import ALL_MEMBERS, folds_of, random_task

pytestmark = pytest.mark.gpu
both_runs = pytest.mark.parametrize("run", [student_run, dapt_run])


def assert_follows(actual, expected):
    """Adam takes a full step even on a gradient that is mostly bf16's rounding, so a few parameters stray."""
    actual, expected = (torch.cat([own[name].flatten() for name in expected]) for own in (actual, expected))
    assert (actual - expected).abs().median() < 1e-4
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0.01)


@both_runs
def test_a_run_in_float32_equals_the_cpus(run, vilt_folder):
    on_gpu = outcome(run, vilt_folder, compute=Compute.find("float32"), micro_batch=3)
    torch.testing.assert_close(on_gpu, outcome(run, vilt_folder), atol=1e-4, rtol=1e-4)


@both_runs
def test_a_resumed_run_in_bf16_follows_the_cpus(run, vilt_folder, tmp_path):
    site = {"compute": Compute.find("bf16"), "checkpoint": Location(f"{tmp_path}/checkpoint"), "micro_batch": 3}

    def die(update):
        if update.done == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(vilt_folder, report=die, **site)
    assert_follows(outcome(run, vilt_folder, **site), outcome(run, vilt_folder))


def test_two_workers_on_one_gpu_follow_the_cpu(vilt_folder, tmp_path):
    torch.multiprocessing.spawn(as_worker, (vilt_folder, tmp_path, Compute.find("bf16")), nprocs=2)
    for run in (student_run, dapt_run):
        first, second = (safetensors.torch.load_file(tmp_path / f"{run.__name__}_{rank}") for rank in range(2))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        assert_follows(first, outcome(run, vilt_folder))


@both_runs
def test_no_step_waits_for_the_gpu(run, vilt_folder, monkeypatch):
    watched = []

    def without_waiting(method):
        def watch(*arguments):
            watched.append(method.__name__)
            torch.cuda.set_sync_debug_mode("error")
            try:
                return method(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return watch

    for name in ("_accumulate", "_update"):
        monkeypatch.setattr(Loop, name, without_waiting(getattr(Loop, name)))
    run(vilt_folder, compute=Compute.find("bf16"))
    assert len(watched) == 24


def test_the_teacher_equals_the_cpus():
    (task, examples), own = random_task(), settings.Teacher(members=ALL_MEMBERS, folds=2, epochs=1)
    teachers = (fit_teacher(task, own, 0, torch.device(name))[0] for name in ("cuda", "cpu"))
    logits = (teacher.member_logits(examples, folds_of(task, 2)) for teacher in teachers)
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)
