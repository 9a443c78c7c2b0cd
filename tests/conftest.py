"""Keeps every test on this machine and out of the user's home, and builds the small models that they share."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from memeray.data.demo import WORDS

pytest_plugins = ["tests.servers"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and would pass that on to the commands that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    home = Path(tempfile.mkdtemp(prefix="memeray-home-"))
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    # Without this file Ray asks the cloud metadata addresses where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    for name in list(os.environ):
        if name.startswith(("RAY_", "MLFLOW_", "MEMERAY_", "AWS_")) or name in (
            "HF_HOME",
            "HF_HUB_CACHE",
            "XDG_CACHE_HOME",
        ):
            del os.environ[name]
    os.environ.update(
        HOME=str(home),
        RAY_TMPDIR=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        AWS_EC2_METADATA_DISABLED="true",
        MLFLOW_DISABLE_TELEMETRY="true",
        DO_NOT_TRACK="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_OFFLINE="1",
        GLOO_SOCKET_IFNAME="lo" if Path("/sys/class/net/lo").exists() else "lo0",
        PYTHONPATH=str(config.rootpath),
    )
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def vilt_folder(tmp_path_factory):
    """Laid out as the released checkpoint is: `pytorch_model.bin`, an untied decoder, and `mlm_score.bias`."""
    import safetensors.torch
    import torch

    from memeray.models.demo import write_small_vilt

    folder = tmp_path_factory.mktemp("vilt")
    write_small_vilt(folder, WORDS, width=32, blocks=2)
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    weights["mlm_score.decoder.weight"] = weights["vilt.embeddings.text_embeddings.word_embeddings.weight"]
    weights["mlm_score.bias"] = weights.pop("mlm_score.decoder.bias")
    # Biases and position embeddings start at zero, where a forward pass that forgot them would still agree.
    # Sorted, since safetensors returns its tensors in another order each time, which would undo the seed.
    weights = {name: weights[name] + 0.1 * torch.randn_like(weights[name]) for name in sorted(weights)}
    torch.save(weights, folder / "pytorch_model.bin")
    return folder


@pytest.fixture(scope="session")
def clip_folder(tmp_path_factory):
    from memeray.models.demo import write_small_clip

    folder = tmp_path_factory.mktemp("clip")
    write_small_clip(folder, WORDS, width=32)
    return folder


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    from memeray.models.demo import write_small_bert

    folder = tmp_path_factory.mktemp("bert")
    write_small_bert(folder, WORDS, width=32)
    return folder


@pytest.fixture(scope="session")
def embedded_ray():
    from memeray.runtime.cluster import connect

    connect()
    import ray

    yield ray
    ray.shutdown()


@pytest.fixture(scope="module")
def open_page(tmp_path_factory):
    from playwright.sync_api import sync_playwright

    browser_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser_path and not os.environ.get("CI"):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        options = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        context = playwright.chromium.launch(executable_path=browser_path, args=options).new_context(offline=True)

        def open_page(files):
            path, page, noticed = tmp_path_factory.mktemp("page") / "report.html", context.new_page(), []
            path.write_text(files["report.html"], encoding="utf-8")
            page.on("request", lambda request: noticed.append(request.url))
            page.on("console", lambda message: noticed.append(message.text))
            page.goto(path.as_uri())
            assert noticed == [path.as_uri()]
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.locator("#injected").count() == 0
            return page

        yield open_page
