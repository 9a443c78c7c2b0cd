"""The demo, as a user meets it: submitted to a Ray head, then used from the command line and from MLflow."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from mlflow import MlflowClient
from transformers import ViltModel

from memeray.config.loading import load_settings
from memeray.data.preprocessing import ViltPreprocessor
from memeray.data.recognise import open_source
from memeray.data.source import load_meme
from memeray.evaluation.metrics import auroc
from memeray.inference.calibration import margins
from memeray.models.compute import Compute
from memeray.models.heads import HeadShape
from memeray.models.student import Student
from memeray.models.vilt import Vilt
from memeray.training.classifier import Task, fit_classifier, score
from memeray.training.loop import Worksite
from tests.helpers import encoded, labelled_rows, memeray, memory_feed, noise, printed


def test_the_job_logs_quiet_lines_and_a_summary_and_the_head_stops_whole(job, output):
    log, processes = job
    own = log[log.index("demo-") : log.index("mlflow ui")].splitlines()
    assert len(own) < 60 and not [line for line in own if "INFO" in line or "WARN" in line or "\x1b" in line]
    assert output["model"] in log and "AUROC" in log
    _, alive = psutil.wait_procs(processes, timeout=20)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_the_student_learns_what_needs_both_picture_and_caption(output):
    assert output["metrics"]["val"]["auroc"] >= 0.9 and output["metrics"]["held_out"]["auroc"] >= 0.9
    assert output["trainable_parameters"] < 0.01 * output["total_parameters"]


@pytest.mark.parametrize("blank", [{"caption": ""}, {"image": encoded(noise(32, 32))}], ids=["picture", "caption"])
def test_either_modality_alone_stays_near_chance(memes, store, blank):
    source, settings = open_source(str(memes)), load_settings("demo")
    backbone = next(store.glob("dapt/*/*/backbone"))
    records, preprocess = list(source.records()), ViltPreprocessor(backbone, settings.student.short_side)
    examples = [preprocess(replace(load_meme(source.files, record), **blank)) for record in records]
    task = Task(labelled_rows([record.label for record in records[:2300]], 300), memory_feed(examples), 2)
    torch.manual_seed(0)
    model, site = Student(Vilt(backbone), HeadShape("linear", 2), "bitfit"), Worksite(Compute.find("float32"))
    position = fit_classifier(model, task, settings.student, 0, site)
    held_out = margins(score(model, task, np.arange(2300, len(records)), site))
    assert max(epoch["val_auroc"] for epoch in position.history) < 0.65
    assert auroc(np.array([record.label for record in records[2300:]]), held_out) < 0.65


def test_a_second_run_makes_nothing_and_needs_no_ray(output, store):
    files = {file for file in store.rglob("*") if "mlflow." not in file.name}
    again = memeray("run", "--store", store, "--json", env=os.environ | {"RAY_ADDRESS": "127.0.0.1:9"})
    assert printed(again) == output
    assert {file for file in store.rglob("*") if "mlflow." not in file.name} == files


def test_every_stage_has_one_finished_run_with_settings_curves_and_lineage(output, store):
    client = MlflowClient(f"sqlite:///{store}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("memeray-demo").experiment_id])
    by_stage = {run.data.tags["memeray.stage"]: run for run in runs}
    assert len(runs) == len(by_stage) and {run.info.status for run in runs} == {"FINISHED"}
    for stage in ("ingest", "inputs", "dapt", "embeddings", "teacher", "soft-labels", "student", "evaluate"):
        assert by_stage[stage].data.metrics["peak_memory_mb"] > 10
        assert by_stage[stage].data.metrics["rows_per_second"] > 0
    student = by_stage["student"]
    assert student.data.params["distill.tau"] == "0.7" and student.data.params["student.backbone"] == "demo"
    for upstream in ("dapt", "soft-labels"):
        assert student.data.tags[f"memeray.upstream_run.{upstream}"] == by_stage[upstream].info.run_id
    assert len(client.get_metric_history(student.info.run_id, "val_auroc")) == student.data.metrics["epochs"]
    version = client.get_model_version_by_alias("memeray-demo", "challenger")
    assert version.run_id == student.info.run_id
    fingerprint = by_stage["evaluate"].data.tags["memeray.input.data"]
    for fact in (fingerprint, "2,000 training rows", "`distill.tau=0.7`", "| alignment | 0.500 |", "## Limits"):
        assert fact in version.description


def test_ctrl_c_in_training_is_not_success_and_leaves_a_checkpoint(output, store, tmp_path):
    copy = shutil.copytree(store, tmp_path / "store", ignore=shutil.ignore_patterns("mlflow*"))
    command = [sys.executable, "-m", "memeray", "dapt", "--store", copy, "dapt.epochs=500"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if ", loss " in line)
        process.send_signal(signal.SIGINT)
        assert "interrupted" in process.stderr.read() and process.wait() == 130
    assert len(list(copy.glob("dapt/*/checkpoint"))) == 1


def test_the_saved_student_holds_no_pickle_and_loads_in_transformers(output, store):
    assert not [file for file in store.rglob("*") if file.suffix in (".pkl", ".pt", ".bin", ".pickle")]
    _, report = ViltModel.from_pretrained(Path(output["model"]) / "backbone", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert 0 < json.loads(Path(output["model"], "memeray.json").read_text())["calibration"]["threshold"] < 1
