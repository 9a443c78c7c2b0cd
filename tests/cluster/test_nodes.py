"""Every job on a head and two workers that share no network stack and no scratch folder, only MinIO and MLflow."""

import json
import shutil
import subprocess
import sys

import pytest

from cluster.stack import SCRATCH, Stack
from tests.helpers import hateful_memes, mmhs

pytestmark = pytest.mark.nodes

_UPLOAD = """
import shutil, sys
from memeray.store.location import Location
with Location.parse("s3://memeray/given").staged_folder() as folder:
    shutil.copytree(sys.argv[1], folder, dirs_exist_ok=True)
"""
_SURVEY = """
import json, os, mlflow
from memeray.store.location import Location
bucket = Location.parse("s3://memeray")
secrets = [os.environ[name].encode() for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN")]
names = [entry.name for entry in bucket.files(recursive=True) if not entry.name.startswith("given/")]
contents = bucket.map(lambda name: (bucket / name).read_bytes(), names)
leaks = [name for name, content in zip(names, contents) if any(secret in content for secret in secrets)]
runs = mlflow.search_runs(experiment_names=["nodes"], output_format="list")
infos = [run.info for run in runs]
runs = [dict(name=own.run_name, status=own.status, start=own.start_time, end=own.end_time) for own in infos]
print(json.dumps(dict(names=names, leaks=leaks, runs=runs)))
"""


@pytest.fixture(scope="module")
def stack(running_stack):
    with running_stack("--isolated") as stack:
        yield stack


def on_head(stack: Stack, *command, **settings):
    environment = stack.environment() | settings
    return subprocess.run(stack.on("head", *command), env=environment, capture_output=True, text=True, timeout=900)


@pytest.fixture(scope="module")
def submit(stack, vilt_folder, clip_folder, tmp_path_factory):
    given = tmp_path_factory.mktemp("given")
    hateful_memes(given / "memes", {"train": range(300), "dev": range(300, 360), "test": range(400, 520)})
    shutil.make_archive(given / "tweets", "zip", mmhs(tmp_path_factory.mktemp("tweets"), {"train": range(1000, 1300)}))
    shutil.copytree(vilt_folder, given / "vilt")
    shutil.copytree(clip_folder, given / "clip")
    assert not on_head(stack, sys.executable, "-c", _UPLOAD, given).stderr
    settings = ["name=nodes", "precision=float32", "--data", "s3://memeray/given/memes", "--json"]
    settings += ["dapt.data=s3://memeray/given/tweets.zip", "dapt.epochs=1", "sweep.seeds=2"]
    settings += ["student.backbone=s3://memeray/given/vilt", "student.short_side=32", "student.epochs=2"]
    settings += ["teacher.backbone=s3://memeray/given/clip", "teacher.text_encoder=null", "teacher.epochs=2"]
    settings += ["distill.tau=0.5", "distill.ramp_epochs=0"]

    def submit(job, *arguments):
        process = on_head(stack, "ray", "job", "submit", "--", "python", f"jobs/{job}.py", *settings, *arguments)
        submit.log += process.stdout + process.stderr
        assert process.returncode == 0, process.stdout + process.stderr
        return json.loads(next(line for line in process.stdout.splitlines() if line.startswith("{")))

    submit.log = ""
    return submit


def test_every_job_runs_across_the_nodes(stack, submit, tmp_path):
    assert submit("ingest")["splits"]["train"] == {"rows": 300, "positives": 150}
    # With one worker each, DAPT and the teacher both fit.
    student = submit("student")
    assert submit("dapt")["rows"] == 300 and submit("teacher")["members"] and submit("soft_labels")["coverage"]
    on_two = submit("student", "cluster.workers=2", "student.seed=5")
    (tmp_path / "space.yaml").write_text("distill.weight: [0.5, 1]")
    sweep = submit("sweep", "--space", tmp_path / "space.yaml", "cluster.workers=2", "student.seed=5")
    assert len(sweep["trials"]) == 3 and "120 held-out memes" in sweep["answer"]
    # The labels are noise, so the gates are opened.
    lenient = ["promote.min_auroc=0", "promote.max_calibration_error=1", "cluster.workers=1", "cluster.decoders=1"]
    assert submit("promote", "--model", sweep["model"], *lenient)["champion"] == sweep["registered"]
    scoring = ["--model", "models:/nodes@champion", "--out", "s3://memeray/scores.csv", "cluster.rows_in_process=100"]
    assert submit("predict", *scoring) == {"out": "s3://memeray/scores.csv", "rows": 480, "errors": 0}
    assert {artifact["state"] for artifact in submit("store")["artifacts"]} == {"published", "ledger"}

    survey = json.loads(on_head(stack, sys.executable, "-c", _SURVEY).stdout)
    written = {f"s3://memeray/{name}" for name in survey["names"]}
    assert {sweep["report"], *(f"{own['model']}/head.safetensors" for own in (student, on_two, sweep))} <= written
    assert any(name.startswith("mlflow/") and name.endswith("MLmodel") for name in survey["names"])
    runs = {run["name"]: run for run in survey["runs"]}
    assert {run["status"] for run in survey["runs"]} == {"FINISHED"}
    assert runs["embeddings"]["start"] < runs["dapt"]["end"] and runs["dapt"]["start"] < runs["embeddings"]["end"]
    assert all(list(stack.folder.glob(f"scratch/{node}/memeray/*/vilt")) for node in stack.nodes)

    logs = [
        stack.folder / "mlflow.db",
        *stack.folder.glob("*.log"),
        *stack.folder.glob("scratch/*/ray/session_2*/logs/*.*"),
    ]
    secrets = [stack.state[name].encode() for name in ("access_key", "secret_key", "token")]
    assert not survey["leaks"] and not any(secret in submit.log.encode() for secret in secrets)
    assert not [file for file in logs if file.is_file() and any(secret in file.read_bytes() for secret in secrets)]


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["--store", f"{SCRATCH}/store"], {}, f"The store {SCRATCH}/store is on this node's own disk"),
        (["--data", f"{SCRATCH}/memes"], {}, f"{SCRATCH}/memes is on this node's own disk"),
        ([], {"MLFLOW_TRACKING_URI": ""}, "Set MLFLOW_TRACKING_URI"),
        (["cluster.gpus_per_worker=1"], {}, "3 nodes have 2 CPU and 0 GPU, and it cannot grow"),
    ],
)
def test_what_cannot_work_on_these_nodes_is_refused(stack, submit, arguments, settings, message):
    hateful_memes(stack.folder / "scratch/head/memes", {"train": range(4), "dev": [4, 5]})
    command = ["memeray", "dapt", "--data", "s3://memeray/given/memes", "student.backbone=s3://memeray/given/vilt"]
    process = on_head(stack, *command, "student.short_side=32", "precision=float32", *arguments, **settings)
    assert process.returncode == 2 and message in process.stderr, process.stderr
    assert "Traceback" not in process.stderr


def test_a_job_needs_the_token(stack):
    process = on_head(stack, "ray", "job", "list", RAY_AUTH_TOKEN="0" * 40)
    assert process.returncode and "uthenticat" in process.stdout + process.stderr
