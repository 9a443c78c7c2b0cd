"""Promotion against a real `mlflow server`, with models whose quality is known by construction."""

import json
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from memeray.config.loading import load_settings
from memeray.data.rows import Meme
from memeray.errors import UserError
from memeray.evaluation.calibrate import fit_calibration
from memeray.inference import saved
from memeray.inference.detector import Detector
from memeray.inference.torch_model import save_student
from memeray.models.encoders import Encoder
from memeray.models.heads import HeadShape
from memeray.models.student import Student
from memeray.stages import commands
from memeray.stages.pipeline import Pipeline
from memeray.store.artifacts import Store
from memeray.store.location import Location
from memeray.tracking.registry import register
from tests.helpers import encoded, json_lines, memeray, noise, printed, write_files

LABELS = np.arange(400) % 2
MEMES = [
    Meme(encoded(noise(32, 32, seed).point(lambda level, label=label: level // 2 + 100 * label)), "a red square")
    for seed, label in enumerate(LABELS.tolist())
]
SPLITS = {"train": range(200), "test": range(200, 400)}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    files = {f"{number}.png": meme.image for number, meme in enumerate(MEMES)}
    for split, numbers in SPLITS.items():
        entries = ({"id": n, "img": f"{n}.png", "text": "a red square", "label": n % 2, "app": n % 3} for n in numbers)
        files[f"{split}.jsonl"] = json_lines(entries)
    return write_files(tmp_path_factory.mktemp("data"), files)


@pytest.fixture(scope="module")
def pipeline(server, data, tmp_path_factory, embedded_ray):
    store = Store(Location.parse(str(tmp_path_factory.mktemp("store"))))
    return lambda name: Pipeline(load_settings("paper", None, [f"name={name}"]), store)


@pytest.fixture(scope="module")
def models(vilt_folder, data, tmp_path_factory):
    """Bright pictures are positive. `good` reads the brightness; `weak` and its `twin` read it through noise."""

    def build(noise_level, seen):
        encoder, shape = Encoder("vilt", 32), HeadShape("linear", 2)
        student = Student(encoder.load(vilt_folder), shape, "none")
        with torch.no_grad():
            features = student.backbone(list(map(encoder.preprocessor(vilt_folder), MEMES[:200]))).numpy()
            centred = features - np.array([features[LABELS[:200] == label].mean(0) for label in (0, 1)])[LABELS[:200]]
            signal = LogisticRegression().fit(features, LABELS[:200]).coef_[0]
            gap = features[1::2].mean(0) - features[::2].mean(0)
            stray = np.linalg.svd(centred).Vh[0]
            stray = stray - gap * (stray @ gap) / (gap @ gap)
            direction = signal / (signal @ gap) + noise_level * stray / (centred @ stray).std()
            student.head.layers[0].weight.copy_(torch.tensor(np.stack([0 * direction, direction])))
            student.head.layers[0].bias.zero_()
            calibration = fit_calibration(LABELS[:200], student.head(torch.tensor(features)).numpy())
        folder = Location.parse(str(tmp_path_factory.mktemp("models") / saved.IN_ARTIFACT))
        save_student(student, saved.Description(encoder, asdict(shape), ("dark", "bright"), calibration), folder)
        rows = pd.DataFrame({"fingerprint": [MEMES[number].fingerprint for number in seen], "role": "val"})
        rows.to_parquet((folder / saved.SEEN).local())
        card = {
            "data": {"source": str(data)},
            "settings": {"name": "brightness", "precision": "float32", "data": {"holdout": 0.1}},
        }
        (folder / saved.CARD).write_json(card)
        (folder / "README.md").write_bytes(b"A card.")
        return saved.SavedModel.open(folder)

    return {
        "weak": build(1, range(220)),
        "twin": build(1, range(350)),
        "good": build(0, [*range(200), *range(390, 400)]),
    }


def add(pipeline, model):
    return register(pipeline.tracker, model, run_id="elsewhere").uri


def champion(pipeline):
    return pipeline.tracker.client.get_registered_model(pipeline.settings.name).aliases.get("champion")


def decisions(pipeline, number):
    tags = pipeline.tracker.client.get_model_version(pipeline.settings.name, number).tags
    return [json.loads(tags[key]) for key in sorted(tags) if key.endswith("Z")]


def test_better_is_promoted_worse_is_refused_and_rollback_restores(pipeline, models, server, data):
    memes = pipeline("memes")
    add(memes, models["weak"])
    with pytest.raises(UserError, match="no champion"):
        commands.rollback(memes)
    assert commands.promote(memes, None)["promoted"] and champion(memes) == "1"

    add(memes, models["good"])
    assert commands.promote(memes, str(models["good"].folder))["promoted"] and champion(memes) == "2"
    tags = memes.tracker.client.get_model_version("memes", "2").tags
    (evidence,) = decisions(memes, "2")
    gates = {gate["name"]: gate["figures"] for gate in evidence["gates"]}
    assert (tags["memeray.promotion.decision"], evidence["compared_with"]) == ("promoted", "models:/memes/1")
    # Of 200 test memes, one model has seen 20 and the other 10 more.
    assert (gates["rows"]["rows"], gates["slices"]["compared"]) == (170, 3) and gates["gain"]["low"] > 0

    arguments = ["--model", "models:/memes/1", "--store", memes.store.root, "--json"]
    worse = memeray("promote", *arguments)
    assert worse.returncode == 3 and "against the champion" in json.loads(worse.stdout)["reason"]
    assert champion(memes) == "2" and not commands.promote(memes, None)["promoted"]

    script = f"""
import mlflow, pandas, pathlib
images = [pathlib.Path(f"{data}/{{number}}.png").read_bytes() for number in range(8)]
model = mlflow.pyfunc.load_model("models:/memes@champion")
print(model.predict(pandas.DataFrame(dict(image=images, text="a red square")))["probability"].tolist())
"""
    served = printed(subprocess.run([sys.executable, "-c", script], cwd=data, capture_output=True, text=True))
    direct = [prediction.probability for prediction in Detector(models["good"].folder).predict(MEMES[:8])]
    assert served == pytest.approx(direct, abs=1e-4)

    assert commands.rollback(memes) == {"champion": "models:/memes/1", "former_champion": "models:/memes/2"}
    with pytest.raises(UserError, match="no champion before version 1"):
        commands.rollback(memes)
    assert memes.tracker.client.get_registered_model("memes").aliases == {"champion": "1"}
    assert [record["decision"] for record in decisions(memes, "1")] == ["promoted", "refused", "restored"]
    assert [record["decision"] for record in decisions(memes, "2")] == ["promoted", "rolled back"]


def test_an_equal_model_is_refused_as_is_one_that_has_seen_the_rows(pipeline, models):
    twins = pipeline("twins")
    assert commands.promote(twins, add(twins, models["weak"]))["promoted"]
    seen_most = commands.promote(twins, add(twins, models["twin"]))
    assert not seen_most["promoted"] and "50 unseen held-out memes" in seen_most["reason"]
    assert "200 held-out rows, a model has seen 150" in seen_most["reason"]

    lenient = Pipeline(load_settings("paper", None, ["name=twins", "promote.min_rows=50"]), twins.store)
    gates = {gate["name"]: gate for gate in commands.promote(lenient, None)["gates"]}
    assert gates["rows"]["passed"] and not gates["gain"]["passed"] and gates["gain"]["figures"]["gain"] == 0
    assert champion(twins) == "1"
    assert twins.tracker.client.get_model_version("twins", "2").tags["memeray.promotion.decision"] == "refused"


def test_the_report_reaches_mlflow_sliced_by_the_datas_own_column(pipeline, models):
    memes = pipeline("brightness")
    page = Location.parse(commands.evaluate(memes, str(models["good"].folder))["report"])
    assert [(own["value"], own["rows"]) for own in (page.parent / "report.json").read_json()["slices"]] == [
        ("0", 67),
        ("1", 66),
        ("2", 67),
    ]
    assert b"image/jpeg" not in page.read_bytes()
    assert b"10 of them are copies of rows that the model was trained or selected on" in page.read_bytes()
    client = memes.tracker.client
    (run,) = client.search_runs([memes.tracker.experiment_id], "tags.`memeray.stage` = 'report'")
    assert {"report.html", "report.json", "roc.csv"} <= {file.path for file in client.list_artifacts(run.info.run_id)}


@pytest.mark.parametrize("uri", ["models:/nobody@champion", "models:/nobody/1", "models:/a' or 1=1/1"])
def test_an_unknown_model_is_a_clear_error(pipeline, uri):
    with pytest.raises(UserError, match=r"not in the registry|Cannot read"):
        commands.promote(pipeline("nobody"), uri)
