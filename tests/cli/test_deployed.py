"""The demo's student through every interface, each held to the probabilities of its evaluation."""

import base64
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import requests
from packaging.requirements import Requirement

import memeray as package
from memeray.config.loading import load_settings
from memeray.data.recognise import open_source
from memeray.data.source import load_meme
from memeray.errors import Refusal
from memeray.inference.explain import explain
from memeray.stages import commands, export
from memeray.stages.pipeline import Pipeline
from memeray.store.artifacts import Store
from memeray.store.location import Location
from tests.helpers import CHECKOUT, free_port, memeray, printed
from tests.servers import serving


@pytest.fixture(scope="module")
def held_out(memes):
    source = open_source(str(memes))
    return [load_meme(source.files, record) for record in source.records() if record.split == "test"]


def assert_evaluated_scores(file, held_out_scores):
    table = pd.read_csv(file, index_col="id")
    assert table.index.tolist() == held_out_scores.index.tolist()
    assert "is missing" in table.at["test_1", "error"] and table.loc["test_1", ["probability", "label"]].isna().all()
    np.testing.assert_allclose(table["probability"].drop("test_1"), held_out_scores.drop("test_1"), atol=1e-4)


def test_the_command_scores_in_its_own_process(output, store, test_split, held_out_scores, tmp_path):
    arguments = ["--model", output["registered"], "--data", test_split, "--out", tmp_path / "out.csv", "--store", store]
    no_ray = os.environ | {"RAY_ADDRESS": "127.0.0.1:9"}
    assert printed(memeray("predict", *arguments, "--json", env=no_ray))["errors"] == 1
    assert_evaluated_scores(tmp_path / "out.csv", held_out_scores)


def test_the_job_spreads_many_rows_and_keeps_their_order(output, test_split, held_out_scores, tmp_path):
    arguments = ["--model", output["model"], "--data", test_split, "--out", tmp_path / "out.csv", "--store", tmp_path]
    arguments += ["--json", "cluster.workers=2", "cluster.rows_in_process=299"]
    job = subprocess.run([sys.executable, CHECKOUT / "jobs/predict.py", *arguments], capture_output=True, text=True)
    assert printed(job)["errors"] == 1 and len(list(tmp_path.glob("predict/*/*/0*.parquet"))) == 2
    assert_evaluated_scores(tmp_path / "out.csv", held_out_scores)


def test_predictions_never_replace_the_datasets_annotations(output, test_split):
    annotations = test_split / "annotations/test.jsonl"
    before = annotations.read_bytes()
    assert memeray("predict", "--model", output["model"], "--data", test_split, "--out", annotations).returncode == 2
    assert annotations.read_bytes() == before


def test_python_loads_a_folder_or_an_alias(output, store, held_out, held_out_scores):
    for model in (Path(output["model"]), "models:/memeray-demo@challenger"):
        predictions = package.load(model, store=store).predict([package.Meme("meme.png"), *held_out])
        assert predictions[0] == package.Prediction(error="the picture must be given as its file's bytes")
        np.testing.assert_allclose([own.probability for own in predictions[1:]], held_out_scores, atol=1e-4)
    assert "MLFLOW_TRACKING_URI" not in os.environ


def with_only(requirements, folder):
    """A folder that holds what pip would install for them, and memeray without its dependencies."""
    wanted, done = list(map(Requirement, requirements)), set()
    while wanted:
        own = wanted.pop()
        if own.name not in done and (not own.marker or own.marker.evaluate({"extra": ""})):
            done.add(own.name)
            installed = metadata.distribution(own.name)
            wanted += map(Requirement, installed.requires or [])
            for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
                if not (folder / top).exists():
                    (folder / top).symlink_to(installed.locate_file(top))
    (folder / "memeray").symlink_to(CHECKOUT / "memeray")
    return folder


def test_an_export_scores_alike_with_only_its_requirements(
    output, store, test_split, held_out, held_out_scores, tmp_path, tmp_path_factory
):
    exported = printed(memeray("export", "--model", output["registered"], "--store", store, "--json"))
    assert exported["check"]["rows"] == 300 and exported["check"]["largest_change"] < 1e-4
    site = with_only(Path(exported["model"], "requirements.txt").read_text().split(), tmp_path_factory.mktemp("site"))
    assert not any((site / name).exists() for name in ("torch", "ray", "mlflow", "transformers", "pandas"))

    def predict(*arguments):
        command = [sys.executable, "-S", "-m", "memeray", "predict", "--model", exported["model"], "--json", *arguments]
        bare = {"PYTHONPATH": str(site), "HOME": str(tmp_path / "home")}
        return printed(subprocess.run(command, env=bare, cwd=tmp_path, capture_output=True, text=True))

    predict("--data", test_split, "--out", "out.csv")
    assert_evaluated_scores(tmp_path / "out.csv", held_out_scores)
    one = predict("--image", test_split / "images/test_0.png", "--text", held_out[0].caption)
    assert one["probability"] == pytest.approx(held_out_scores["test_0"], abs=1e-4)
    # ONNX Runtime's telemetry would leave a device id there.
    assert not (tmp_path / "home").exists()


def test_an_int8_export_is_kept_only_within_the_limit(output, store, held_out, held_out_scores, monkeypatch):
    pipeline = Pipeline(load_settings("demo"), Store(Location(str(store))))
    monkeypatch.setattr(export, "MOST_AUROC_LOST", -1)
    with pytest.raises(Refusal, match="AUROC falls"):
        commands.export(pipeline, output["model"], int8=True)
    assert not [file for file in store.glob("export/*/*/model/memeray.json") if "int8" in file.read_text()]
    monkeypatch.undo()
    predictions = package.load(commands.export(pipeline, output["model"], int8=True)["model"]).predict(held_out)
    assert 0 < np.abs([own.probability for own in predictions] - held_out_scores).mean() < 0.01


def test_the_served_model_answers_each_row_on_its_own_code(output, store, held_out, held_out_scores, tmp_path):
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", "models:/memeray-demo@challenger"]
    settings = {"MLFLOW_TRACKING_URI": f"sqlite:///{store}/mlflow.db", "PYTHONPATH": "", "HF_HOME": str(tmp_path)}
    settings["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def ask(rows):
        return requests.post(f"http://127.0.0.1:{port}/invocations", json={"dataframe_records": rows}, timeout=60)

    good = [{"image": base64.b64encode(meme.image).decode(), "text": meme.caption} for meme in held_out]
    bad = {
        "not in base64": {"image": "a.png!", "text": "hello"},
        "not a picture": {"image": "aGVsbG8=", "text": "hello"},
        "not a picture in": {"image": "data:image/png;base64,", "text": "hello"},
        "neither text nor": {"image": None, "text": ""},
        "not a string": good[0] | {"text": ["hello"]},
        "longer than the limit": good[0] | {"text": "a" * 1_000_001},
    }
    partial = [{"text": "half an emoji \ud83d"}, {"image": "data:image/png;base64," + good[0]["image"]}]
    with serving(
        [*command, "--port", str(port), "--env-manager", "local"], f"http://127.0.0.1:{port}/ping", settings, tmp_path
    ):
        mixed = ask([*bad.values(), *partial, good[0]])
        with ThreadPoolExecutor(8) as clients:
            answers = [answer.json() for answer in clients.map(ask, (good[at : at + 10] for at in range(0, 300, 10)))]
        too_many, misnamed = ask(good), ask([{"image": good[0]["image"], "caption": "hello"}])

    rows = json.loads(mixed.text, parse_constant=pytest.fail)["predictions"]
    for reason, row in zip(bad, rows, strict=False):
        assert reason in row["error"] and row["probability"] is None and row["label"] is None
    assert [row["error"] for row in rows[len(bad) :]] == [None] * 3
    served = [row["probability"] for answer in answers for row in answer["predictions"]]
    np.testing.assert_allclose(
        [rows[-1]["probability"], *served], [held_out_scores.iloc[0], *held_out_scores], atol=1e-4
    )
    assert too_many.status_code == misnamed.status_code == 400 and "at most 256 rows" in too_many.text


def test_the_registered_model_imports_only_its_own_code_and_requirements(output, store, tmp_path):
    (logged,) = store.glob("mlflow/**/artifacts/MLmodel")
    script = f"""
import sys, mlflow, pandas
model = mlflow.pyfunc.load_model("{logged.parent}")
assert "/code/memeray/" in sys.modules["memeray"].__file__
print(model.predict(pandas.DataFrame(dict(image=[None, b"text"], text="a red square"))).to_json(orient="records"))
"""
    site = with_only(logged.with_name("requirements.txt").read_text().split(), tmp_path)
    (site / "memeray").unlink()
    bare = os.environ | {"PYTHONPATH": str(site)}
    good, bad = printed(
        subprocess.run([sys.executable, "-S", "-c", script], env=bare, cwd=site, capture_output=True, text=True)
    )
    assert 0 < good["probability"] < 1 and "not a picture" in bad["error"]


def test_explain_writes_a_page_with_the_evaluated_score(output, test_split, held_out, held_out_scores, tmp_path):
    post = ["--image", test_split / "images/test_0.png", "--text", held_out[0].caption]
    found = printed(memeray("explain", "--model", output["model"], *post, "--out", tmp_path / "why.html", "--json"))
    assert found["probability"] == pytest.approx(held_out_scores["test_0"], abs=1e-4)
    assert f"called <b>{found['label']}</b>" in (tmp_path / "why.html").read_text()


def test_removing_what_explain_ranks_highest_moves_the_score_more_than_random_parts(output, held_out):
    detector, generator = package.load(output["model"]), np.random.default_rng(0)
    ranked, random, named_colour = [], [], []
    for meme in held_out[:20]:
        found = explain(detector, meme)
        order, count = np.argsort(-np.abs(found.effects)), found.parts.count
        removals = [order[:3], *(generator.choice(count, 3, replace=False) for _ in range(10))]
        after = detector.predict([found.parts.without(own.tolist()) for own in removals])
        changes = np.abs([own.probability - found.prediction.probability for own in after])
        ranked.append(changes[0])
        random.append(changes[1:].mean())
        words = found.parts.phrases
        named_colour.append(
            bool(re.fullmatch("red|green|blue|yellow", words[np.argmax(np.abs(found.effects[: len(words)]))]))
        )
    assert np.mean(ranked) > 2 * np.mean(random)
    # The demo's label depends on no other word. By chance, one caption in six would name it.
    assert np.mean(named_colour) > 0.5
