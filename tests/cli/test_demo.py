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
import pandas as pd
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
from tests.helpers import CHECKOUT, encoded, free_port, labelled_rows, memeray, memory_feed, noise, printed


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def job(store, tmp_path_factory):
    folder, dashboard = tmp_path_factory.mktemp("head"), free_port()
    settings = {"HEAD_FOLDER": str(folder), "HEAD_PORT": str(free_port()), "HEAD_DASHBOARD_PORT": str(dashboard)}
    environment = os.environ | settings | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment |= {"VIRTUAL_ENV": sys.prefix, "MEMERAY_STORE": str(store)}
    subprocess.run([CHECKOUT / "cluster/head.sh", "start"], env=environment, check=True, timeout=200)
    processes = psutil.Process(int((folder / "pid").read_text())).children(recursive=True)
    try:
        command = ["ray", "job", "submit", "--", "python", "jobs/student.py"]
        submitter = environment | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}"}
        finished = subprocess.run(command, env=submitter, cwd=folder, capture_output=True, text=True, timeout=600)
    finally:
        subprocess.run([CHECKOUT / "cluster/head.sh", "stop"], env=environment, check=True, timeout=100)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout, processes


@pytest.fixture(scope="module")
def output(job, store):
    return printed(memeray("run", "--store", store, "--json"))


@pytest.fixture(scope="module")
def memes(job, store):
    return next(store.glob("demo-memes/*/*/images")).parent


@pytest.fixture(scope="module")
def test_split(memes, tmp_path_factory):
    """The held-out memes alone, of which the second has lost its picture."""
    folder = tmp_path_factory.mktemp("predict")
    shutil.copytree(memes, folder, ignore=shutil.ignore_patterns("train*", "val*"), dirs_exist_ok=True)
    (folder / "images/test_1.png").unlink()
    return folder


@pytest.fixture(scope="module")
def held_out_scores(output):
    scores = pd.read_parquet(Path(output["evaluation"]).with_name("scores.parquet"))
    return scores[scores["role"] == "held_out"].set_index("id")["probability"]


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


def test_predict_gives_every_row_its_evaluated_score_or_an_error(output, store, test_split, held_out_scores, tmp_path):
    arguments = ["--model", output["registered"], "--data", test_split, "--out", tmp_path / "out.csv", "--store", store]
    assert printed(memeray("predict", *arguments, "--json", "precision=float32"))["errors"] == 1
    table = pd.read_csv(tmp_path / "out.csv", index_col="id")
    assert table.index.tolist() == held_out_scores.index.tolist()
    assert "is missing" in table.at["test_1", "error"] and table.loc["test_1", ["probability", "label"]].isna().all()
    np.testing.assert_allclose(table["probability"].drop("test_1"), held_out_scores.drop("test_1"), atol=1e-4)


def test_predictions_never_replace_the_datasets_annotations(output, test_split):
    annotations = test_split / "annotations/test.jsonl"
    before = annotations.read_bytes()
    assert memeray("predict", "--model", output["model"], "--data", test_split, "--out", annotations).returncode == 2
    assert annotations.read_bytes() == before


def test_ctrl_c_in_training_is_not_success_and_leaves_a_checkpoint(output, store, tmp_path):
    copy = shutil.copytree(store, tmp_path / "store", ignore=shutil.ignore_patterns("mlflow*"))
    command = [sys.executable, "-m", "memeray", "dapt", "--store", copy, "dapt.epochs=500"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if ", loss " in line)
        process.send_signal(signal.SIGINT)
        assert "interrupted" in process.stderr.read() and process.wait() == 130
    assert len(list(copy.glob("dapt/*/checkpoint"))) == 1


def test_the_registered_model_runs_on_its_own_code(output, store, memes, held_out_scores, tmp_path):
    script = f"""
import json, sys, mlflow, pandas, pathlib
mlflow.set_tracking_uri("sqlite:///{store}/mlflow.db")
model = mlflow.pyfunc.load_model("models:/memeray-demo@challenger")
caption = json.loads(open("{memes}/annotations/test.jsonl").readline())["text"]
images = [pathlib.Path("{memes}/images/test_0.png").read_bytes(), b"not a picture"]
rows = model.predict(pandas.DataFrame(dict(image=images, text=caption)))
loaded = dict(code=sys.modules["memeray"].__file__, ray="ray" in sys.modules, open_clip="open_clip" in sys.modules)
print(json.dumps(loaded | dict(rows=json.loads(rows.to_json(orient="records")))))
"""
    answer = printed(subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True))
    assert not answer["code"].startswith(str(CHECKOUT)) and not answer["ray"] and not answer["open_clip"]
    good, bad = answer["rows"]
    assert good["probability"] == pytest.approx(held_out_scores["test_0"], abs=1e-4)
    assert bad["probability"] is None and "not a picture" in bad["error"]


def test_the_saved_student_holds_no_pickle_and_loads_in_transformers(output, store):
    assert not [file for file in store.rglob("*") if file.suffix in (".pkl", ".pt", ".bin", ".pickle")]
    _, report = ViltModel.from_pretrained(Path(output["model"]) / "backbone", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert 0 < json.loads(Path(output["model"], "memeray.json").read_text())["calibration"]["threshold"] < 1
