"""Real servers on loopback, as fixtures."""

import os
import secrets
import shutil
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager

import psutil
import pytest

from tests.helpers import free_port


def require(program):
    if not shutil.which(program) and not os.environ.get("CI"):
        pytest.skip(f"{program} is not on the PATH")


@contextmanager
def serving(command, health, settings, folder):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process, deadline = psutil.Popen(command, cwd=folder, env=os.environ | settings, **quiet), time.monotonic() + 90
    try:
        while not is_up(health):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.2)
        yield
    finally:
        for own in [*process.children(recursive=True), process]:
            own.kill()
        process.wait()


def is_up(address):
    try:
        return urllib.request.urlopen(address, timeout=5).status == 200
    except OSError:
        return False


@pytest.fixture(scope="session")
def mlflow_address(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", f"sqlite:///{folder}/server.db", "--artifacts-destination", folder / "files"]
    with serving(command, f"http://127.0.0.1:{port}/health", {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}, folder):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def server(mlflow_address):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", mlflow_address)
        yield mlflow_address


@pytest.fixture(scope="session")
def bucket(tmp_path_factory):
    """The address of an empty bucket in MinIO."""
    import boto3

    require("minio")
    folder, address, secret = tmp_path_factory.mktemp("minio"), f"127.0.0.1:{free_port()}", secrets.token_hex(12)
    settings = {
        "MINIO_ROOT_USER": "tests",
        "MINIO_ROOT_PASSWORD": secret,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    client = {"AWS_ENDPOINT_URL": f"http://{address}", "AWS_ACCESS_KEY_ID": "tests", "AWS_SECRET_ACCESS_KEY": secret}
    command = ["minio", "server", folder, "--address", address]
    with (
        serving(command, f"http://{address}/minio/health/cluster", settings, folder),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in client.items():
            patch.setenv(name, value)
        boto3.client("s3").create_bucket(Bucket="memes")
        yield "s3://memes"
