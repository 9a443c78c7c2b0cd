"""A sweep that is killed and resumed, against a real `mlflow server`."""

import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
import safetensors.torch
import torch
from mlflow import MlflowClient
from PIL import Image

from memeray.config.loading import load_settings
from memeray.config.spaces import load_space
from memeray.errors import UserError
from memeray.stages import commands
from memeray.stages.pipeline import Pipeline
from memeray.stages.rows import held_out_rows
from memeray.stages.student_plan import StudentPlan
from memeray.stages.trials import Order, prepare_workshop
from memeray.store.artifacts import Store
from memeray.store.location import Location
from tests.helpers import hateful_memes, memeray, noise, printed, with_deadline

SPACE = "distill.tau: [0.5, 1]\ndistill.ramp_epochs: [0, 1]\nstudent.learning_rate: [0.01, 1.0e+30]"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, clip_folder, server):
    """Everything is named relative to it, which the printed command must not depend on."""
    folder = tmp_path_factory.mktemp("sweep")
    # Ten of the test memes are copies of training memes.
    hateful_memes(
        folder / "memes", {"train": range(100), "dev": range(100, 160), "test": [*range(10), *range(200, 240)]}
    )
    # The colour gives the label away, so every trial that learns scores 1, and the first of them wins.
    for file in folder.glob("memes/img/*"):
        number = int(file.stem)
        Image.blend(noise(40, 40, number), Image.new("RGB", (40, 40), ("red", "blue")[number % 2]), 0.8).save(file)
    shutil.copytree(clip_folder, folder / "clip")
    (folder / "space.yaml").write_text(SPACE)
    (folder / "recipe.yaml").write_text(
        "{extends: siglip, name: swept, precision: float32, sweep: {seeds: 2}, data: {source: memes},"
        " student: {backbone: clip, top_blocks: 1, epochs: 3, batch_size: 8, learning_rate: 1.0e-6},"
        " teacher: {backbone: clip, text_encoder: null, epochs: 2, folds: 1, weights: equal}}"
    )
    return folder


@pytest.fixture(scope="module")
def workshop(folder, embedded_ray):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        pipeline = Pipeline(load_settings("recipe.yaml"), Store(Location.parse("store")))
        return prepare_workshop(pipeline, load_space("space.yaml", pipeline.settings), held_out_rows(pipeline))


@pytest.fixture(scope="module")
def swept(folder, workshop):
    """What the resumed sweep printed, and the ledger that the killed one left."""
    arguments = ["sweep", "--recipe", "recipe.yaml", "--space", "space.yaml", "--store", "store", "--json"]
    with psutil.Popen(
        [sys.executable, "-m", "memeray", *arguments], cwd=folder, stderr=subprocess.PIPE, text=True
    ) as first:
        next(line for line in with_deadline(first).stderr if "trial 2 failed" in line)
        for process in [first, *first.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
    ledger = Location(str(next(folder.glob("store/search/*/ledger.json")))).read_json()
    return printed(memeray(*arguments, cwd=folder)), ledger


def test_a_killed_sweep_resumes_with_no_repeated_trial_and_no_run_left_running(swept):
    output, before = swept
    trials = {trial["name"]: trial for trial in output["trials"]}
    assert list(trials) == ["control", *(f"trial {number}" for number in range(1, 9))]
    ended = [trial for trial in before["trials"] if trial["ended_at"]]
    assert ended and all(trials[trial["name"]]["ended_at"] == trial["ended_at"] for trial in ended)

    client = MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("swept").experiment_id])
    (parent,) = (run for run in runs if run.info.run_name == "sweep")
    children = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    assert {run.info.status for run in runs} == {"FINISHED", "FAILED"} and parent.info.status == "FINISHED"
    assert sorted(run.info.run_name for run in children if "seed" not in run.info.run_name) == list(trials)
    for run in (run for run in children if run.info.run_name in trials):
        trial, curve = trials[run.info.run_name], client.get_metric_history(run.info.run_id, "val_auroc")
        assert sorted(point.step for point in curve) == list(range(1, trial["epochs"] + 1))
        assert run.data.metrics.get("best_val_auroc") == trial["val_auroc"]
    assert {"report.html", "trials.csv"} <= {file.path for file in client.list_artifacts(parent.info.run_id)}


def test_diverging_trials_are_reported_and_the_rest_reach_a_verdict_on_unseen_rows(swept, folder):
    output, _ = swept
    for trial in output["trials"][1:]:
        diverges = trial["settings"]["student.learning_rate"] > 1
        assert (
            trial["state"] == ("failed" if diverges else "finished") and ("diverged" in str(trial["error"])) == diverges
        )
    assert [trial["same_as"] for trial in output["trials"][5:]] == [None, None, "trial 5", "trial 6"]
    assert "on 40 held-out memes over 2 fresh seeds" in output["answer"]
    assert output["answer"] in Path(output["report"]).read_text()
    assert not list(folder.glob("store/*/*/checkpoint"))


def test_the_printed_command_trains_the_winning_trial_again(swept, folder, tmp_path):
    output, _ = swept
    program, *arguments = shlex.split(output["command"])
    store = shutil.copytree(folder / "store", tmp_path / "store", ignore=shutil.ignore_patterns("student", "s[ew]e*"))
    again = printed(memeray(*arguments, "--store", store, "--json", cwd=tmp_path))
    (winner,) = (trial for trial in output["trials"] if trial["name"] == output["winner"])
    assert program == "memeray" and winner["gate_coverage"] == 1 and again["model"].startswith(str(store))
    assert again["metrics"]["val"]["auroc"] == pytest.approx(winner["val_auroc"], abs=1e-3)
    heads = [safetensors.torch.load_file(f"{own['model']}/head.safetensors") for own in (again, output)]
    torch.testing.assert_close(*heads, atol=1e-3, rtol=0)
    curves = pd.read_csv(Path(output["report"]).with_name("curves.csv")).query("name == @output['winner']")
    history = Location(again["model"]).parent.parent / "manifest.json"
    assert [epoch["loss"] for epoch in history.read_json()["result"]["history"]] == pytest.approx(
        curves["loss"], abs=1e-3
    )


def test_a_worker_loads_its_backbone_once_and_a_shared_first_epoch_changes_no_result(workshop, tmp_path, monkeypatch):
    def train(values, name, first_epoch=None):
        order = Order(values, Location(f"{tmp_path}/{name}"), first_epoch, scores_held_out=True)
        return [workshop(order, epochs) for epochs in (1, 2, 3)][-1]

    loads, load_backbone = [], StudentPlan.load_backbone
    monkeypatch.setattr(StudentPlan, "load_backbone", lambda plan: loads.append(plan) or load_backbone(plan))
    values, shared = {"student.learning_rate": 0.01, "distill.tau": 0.5}, Location(f"{tmp_path}/first")
    alone = train(values, "alone")
    control = train(values | {"distill.weight": 0}, "control", shared)
    written = shared.stat()
    sharing = train(values, "sharing", shared)
    assert len(loads) == 1 and shared.stat() == written
    assert (sharing["history"], sharing["held_out"]) == (alone["history"], alone["held_out"])
    assert alone["held_out"] != control["held_out"] or alone["history"] != control["history"]

    courses = [
        workshop.course(values | own)
        for own in ({}, {"distill.weight": 0}, {"distill.tau": 1}, {"distill.ramp_epochs": 0})
    ]
    assert courses[0].first_epoch == courses[1].first_epoch and courses[3].first_epoch is None
    assert courses[1] == courses[2] and len({course.key for course in courses}) == 3


def test_a_sweep_with_nothing_held_out_is_refused_before_any_training(folder, clip_folder, embedded_ray, tmp_path):
    data = hateful_memes(tmp_path, {"train": range(20), "dev": range(20, 30)})
    settings = load_settings("siglip", str(data), [f"student.backbone={clip_folder}"])
    with pytest.raises(UserError, match=r"raise data\.holdout"):
        commands.sweep(Pipeline(settings, Store(Location.parse(str(folder / "store")))), load_space("tau", settings), 6)
