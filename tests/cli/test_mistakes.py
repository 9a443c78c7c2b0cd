import os
import subprocess
import sys

import pytest

from memeray.cli.arguments import COMMANDS
from tests.helpers import CHECKOUT, hateful_memes, memeray


def assert_one_clear_message(process, message):
    assert process.returncode == 2, process.stderr
    assert process.stdout == "" and len(process.stderr.splitlines()) == 1
    assert message in process.stderr


def test_a_misspelt_key_fails_before_any_heavy_import():
    process = memeray(
        "student", "seed=1", "--json", "distil.tau=0.7", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 2 and "nearest is distill.tau" in process.stderr
    assert "pydantic" in imported and not imported & {"torch", "ray", "mlflow", "pandas", "numpy", "pyarrow"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--recipe", "siglip"], "Pass --data"),
        (["run", "--data", "gone"], "does not exist"),
        (["run", "--data", "data"], "Cannot download dandelin/vilt-b32-mlm"),
        (["ingest", "--data", "data", "--store", "data/train.jsonl"], "as the store"),
        (["sweep", "--space", "gone"], "nor one of paper, tau, wide"),
        (["ablate", "--recipe", "siglip", "--data", "data", "ablate.arms=[dapt]"], "The arm dapt needs dapt.epochs"),
        (["store", "--store", "gone"], "no store at"),
        (["dapt", "--data", "data", "--recipe", "siglip"], "no DAPT"),
        (["predict", "--data", "data", "--model", "data", "--out", "out.csv"], "not a memeray model"),
    ],
)
def test_a_mistake_gives_one_message_and_status_2(tmp_path, arguments, message):
    hateful_memes(tmp_path / "data", {"train": [1, 2], "dev": [3, 4]})
    assert_one_clear_message(memeray(*arguments, cwd=tmp_path), message)


def test_an_unreachable_tracking_server_is_named_without_its_password(tmp_path):
    server = {"MLFLOW_TRACKING_URI": "http://me:secret@127.0.0.1:9", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0"}
    process = memeray("run", "--store", tmp_path, env=os.environ | server | {"MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0"})
    assert_one_clear_message(process, "Cannot use MLflow at http://me:***@127.0.0.1:9")


def test_a_dashboard_address_is_not_taken_for_a_cluster(tmp_path):
    data, address = hateful_memes(tmp_path, {"train": [1]}), {"RAY_ADDRESS": "http://127.0.0.1:9"}
    process = memeray("ingest", "--data", data, env=os.environ | address)
    assert process.returncode == 2 and "ray job submit" in process.stderr and "Traceback" not in process.stderr


def test_a_store_inside_a_jobs_temporary_folder_is_refused(tmp_path):
    folder = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0"
    folder.mkdir(parents=True)
    process = memeray("run", "--store", "out", cwd=folder, env=os.environ | {"RAY_JOB_CONFIG_JSON_ENV_VAR": "{}"})
    assert_one_clear_message(process, "absolute path")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_its_job(command):
    job = CHECKOUT / f"jobs/{command.replace('-', '_')}.py"
    assert f"usage: memeray {command} " in subprocess.check_output([sys.executable, job, "--help"], text=True)
