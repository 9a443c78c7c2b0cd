"""The demo, submitted once to a Ray head."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest

from tests.helpers import CHECKOUT, free_port, memeray, printed


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="session")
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


@pytest.fixture(scope="session")
def output(job, store):
    return printed(memeray("run", "--store", store, "--json"))


@pytest.fixture(scope="session")
def memes(job, store):
    return next(store.glob("demo-memes/*/*/images")).parent


@pytest.fixture(scope="session")
def test_split(memes, tmp_path_factory):
    """The held-out memes alone, of which the second has lost its picture."""
    folder = tmp_path_factory.mktemp("predict")
    shutil.copytree(memes, folder, ignore=shutil.ignore_patterns("train*", "val*"), dirs_exist_ok=True)
    (folder / "images/test_1.png").unlink()
    return folder


@pytest.fixture(scope="session")
def held_out_scores(output):
    scores = pd.read_parquet(Path(output["evaluation"]).with_name("scores.parquet"))
    return scores[scores["role"] == "held_out"].set_index("id")["probability"]
