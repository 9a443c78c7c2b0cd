"""A table with no splits and few pictures, from ingest to a prediction."""

import pandas as pd
import pytest

from memeray.cli.summary import summarise
from memeray.config.loading import load_settings
from memeray.stages import commands
from memeray.stages.pipeline import Pipeline
from memeray.stages.predict import predict
from memeray.store.artifacts import Store
from memeray.store.location import Location
from tests.helpers import encoded, mixed_memes, noise

pytestmark = pytest.mark.usefixtures("embedded_ray")


def posts(numbers):
    return pd.DataFrame(
        {"Body": f"{meme.caption} {n}", "image": "a.png" * (n % 5 == 0), "Verdict": ("fine", "rude")[n % 2]}
        for n, meme in zip(numbers, mixed_memes(len(numbers)), strict=True)
    )


def test_a_table_trains_as_it_is_and_another_is_judged_whole(tmp_path, clip_folder):
    def pipeline(name, *settings):
        settings += (f"student.backbone={clip_folder}", f"teacher.backbone={clip_folder}")
        settings += ("student.epochs=1", "teacher.epochs=1", "teacher.folds=1", "teacher.text_encoder=null")
        settings += ("student.top_blocks=0", "precision=float32", "name=own-data")
        return Pipeline(load_settings("siglip", str(tmp_path / name), settings), Store(Location(f"{tmp_path}/store")))

    (tmp_path / "a.png").write_bytes(encoded(noise(40, 40)))
    own, labels = posts(range(100)), ("data.label_column=verdict", "data.positive=rude")
    columns = ("data.text_column=body", *labels)
    extra = [own[:1].assign(Verdict="rude"), own[:1].assign(Body="new", Verdict=""), own[:1].assign(image="gone.png")]
    pd.concat([own, *extra]).to_csv(tmp_path / "posts.csv", sep=";")
    ingested = commands.ingest(first := pipeline("posts.csv", *columns))
    assert ingested["labels"] == {"fine": {"fine": 51}, "rude": {"rude": 51}} and ingested["unlabelled"] == 1
    assert ingested["copies"] == {"in_several_splits": 0, "with_conflicting_labels": 2}
    assert "1 like posts.csv, line 104: gone.png is missing" in summarise(ingested)
    (run,) = first.tracker.client.search_runs([first.tracker.experiment_id])
    assert run.info.status == "FINISHED" and run.data.metrics["rejected"] == 1

    trained = commands.run(pipeline("posts.csv", *columns))
    assert {role: figures["rows"] for role, figures in trained["metrics"].items()}.items() < ingested["roles"].items()
    assert len(pd.read_json(f"{trained['soft_labels']}/val.jsonl", lines=True)) == ingested["roles"]["val"] > 0

    assert commands.evaluate(pipeline("posts.csv"), trained["model"])["metrics"] == trained["metrics"]

    posts(range(100, 130)).to_csv(tmp_path / "other.csv")
    judged = commands.evaluate(pipeline("other.csv", *labels), trained["model"])
    assert {role: figures["rows"] for role, figures in judged["metrics"].items()} == {"held_out": 30}
    predict(pipeline("other.csv"), trained["model"], Location(f"{tmp_path}/scores.csv"))
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert scores["id"].tolist() == list(range(1, 31)) and set(scores["label"]) <= {"fine", "rude"}

    pd.concat([own, posts(range(100, 130))]).assign(split="test").to_csv(tmp_path / "leaky.csv")
    leaky = commands.evaluate(pipeline("leaky.csv", *labels), trained["model"])
    figures = leaky["metrics"]["held_out"]
    assert figures["rows"] == 130 > figures["without_copies"]["rows"] == 130 - figures["copies_of_seen_rows"]
    assert "Without them, AUROC is" in Location(leaky["report"]).read_bytes().decode()
