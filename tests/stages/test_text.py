"""The text recipe on three classes, through every stage."""

import numpy as np
import pandas as pd
import pytest

from memeray.config.loading import load_settings
from memeray.errors import UserError
from memeray.stages import commands
from memeray.stages.evaluate import evaluate, scores_of
from memeray.stages.pipeline import Pipeline
from memeray.stages.predict import predict
from memeray.stages.saved_models import open_model
from memeray.store.artifacts import Store
from memeray.store.location import Location
from tests.helpers import posts

pytestmark = pytest.mark.usefixtures("embedded_ray")


def test_three_classes_are_adapted_taught_swept_promoted_and_predicted(tmp_path, bert_folder):
    def pipeline(name, *settings):
        settings += (f"student.backbone={bert_folder}", f"teacher.text_encoder={bert_folder}", "student.top_blocks=2")
        settings += ("dapt.epochs=1", "teacher.folds=2", "student.epochs=3", "student.max_tokens=8", "sweep.seeds=2")
        settings += ("student.learning_rate=0.03", "distill.ramp_epochs=1", "promote.min_rows=20", "name=three-classes")
        return Pipeline(load_settings("text", str(tmp_path / name), settings), Store(Location(f"{tmp_path}/store")))

    table = posts(400, 0)
    table.to_csv(tmp_path / "posts.csv")
    summary = commands.ingest(own := pipeline("posts.csv"))
    assert summary["splits"]["train"]["classes"] == table["label"].value_counts().to_dict()
    assert summary["text_cut"] == {"share": 0.25, "at_tokens": 8, "rows_sampled": 400}

    swept = commands.sweep(pipeline("posts.csv", "cluster.workers=2"), {"distill.tau": [0.34]}, 1)
    assert swept["gains"]["distillation"]["auroc"] > 0.9 and swept["trials"][1]["gate_coverage"] > 0.5
    judged = commands.evaluate(own, swept["model"])
    assert judged["metrics"]["held_out"]["accuracy"] > 0.8
    assert "<th>called green</th>" in Location(judged["report"]).read_bytes().decode()
    assert commands.promote(pipeline("posts.csv", "promote.max_calibration_error=0.3"), swept["model"])["promoted"]

    predict(own, "models:/three-classes@champion", Location(f"{tmp_path}/out.csv"))
    predicted = pd.read_csv(tmp_path / "out.csv", dtype={"id": str}).set_index("id")
    scores = scores_of(evaluate(own, open_model(own, swept["model"])[0]))
    np.testing.assert_allclose(predicted.loc[scores["id"], "probability"], scores["probability"], atol=0.02)
    assert np.mean(predicted["label"].to_numpy() == table["label"]) > 0.8

    # Numbered by what occurs in it, red would be class 1 here.
    posts(30, 1, ("green", "red")).to_csv(tmp_path / "fewer.csv")
    assert commands.evaluate(pipeline("fewer.csv"), swept["model"])["metrics"]["held_out"]["accuracy"] > 0.8
    with pytest.raises(UserError, match="The model's classes are blue, green, red"):
        commands.evaluate(pipeline("fewer.csv", "data.positive=red"), swept["model"])
