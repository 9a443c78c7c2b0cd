"""The words on pictures, from ingest to a prediction."""

import pandas as pd
import pytest
from PIL import Image, ImageDraw

from memeray.config.loading import load_settings
from memeray.data import ocr
from memeray.data.rows import Meme
from memeray.errors import UserError
from memeray.inference.detector import Detector
from memeray.stages import commands
from memeray.stages.ingest import ingest
from memeray.stages.ocr import shards_with_ocr
from memeray.stages.pipeline import Pipeline
from memeray.stages.predict import predict
from memeray.stages.sources import ocr_rule
from memeray.store.artifacts import Store
from memeray.store.location import Location
from tests.helpers import encoded, hateful_memes, write_files


def sign(words, width=200):
    picture = Image.new("RGB", (width, 90), "white")
    ImageDraw.Draw(picture).multiline_text((10, 8), words, "black", font_size=30)
    return encoded(picture)


def test_only_pictures_that_lack_their_words_are_read():
    posts = [Meme(sign("red\ncircle"), "look"), Meme(sign("red"), ocr="given"), Meme(None, "look"), Meme(sign("blue"))]
    assert [ocr.Ocr("without_ocr_text")(meme).text for meme in posts] == ["look red circle", "given", "look", "blue"]
    assert [ocr.needs_ocr(meme, "without_any_text") for meme in posts] == [False, False, False, True]


@pytest.mark.parametrize("size", [(1, 1), (20_000, 2), (2, 20_000)])
def test_a_dot_or_a_strip_has_no_words(size):
    assert ocr.Ocr("without_ocr_text")(Meme(encoded(Image.new("RGB", size)))).ocr == ""


def test_a_model_trained_on_ocr_text_reads_pictures_itself(tmp_path, bert_folder, embedded_ray, monkeypatch):
    def pipeline(data, *settings):
        settings += (f"student.backbone={bert_folder}", "distill.weight=0", "student.top_blocks=0", "name=with-ocr")
        settings += ("student.learning_rate=0.1", "student.batch_size=4", "data.holdout=0.2", "precision=float32")
        return Pipeline(load_settings("text", str(data), settings), Store(Location(f"{tmp_path}/store")))

    files = {f"{n % 2}/{n}.png": sign(("blue square", "red circle")[n % 2], 200 + n) for n in range(30)}
    own = pipeline(write_files(tmp_path / "signs", files), "data.ocr=true")
    trained = commands.run(own)
    assert trained["metrics"]["held_out"]["auroc"] == 1
    shards = shards_with_ocr(own, own.settings.data.source, "without_ocr_text")
    assert set(shards.look_up(shards.index(), ["ocr"])["ocr"].to_pylist()) == {"blue square", "red circle"}
    assert shards.index().equals(ingest(own, own.settings.data.source).index)

    unasked = pipeline(
        write_files(
            tmp_path / "new",
            {"0/a.png": sign("blue square", 190), "1/b.png": sign("red circle", 190), "1/c.png": sign("")},
        )
    )
    predict(unasked, trained["model"], Location(f"{tmp_path}/out.csv"))
    predicted = pd.read_csv(tmp_path / "out.csv")
    assert predicted["label"].tolist()[:2] == ["not harmful", "harmful"] and "only text" in predicted["error"][2]
    assert commands.evaluate(unasked, trained["model"])["metrics"]["held_out"]["recall"] >= 0.5

    released = str(hateful_memes(tmp_path / "released", {"train": [1]}))
    assert ocr_rule(pipeline(released, "data.ocr=true"), released) == "without_any_text"

    monkeypatch.setattr(ocr, "PACKAGES", ("not-installed",))
    with pytest.raises(UserError, match=r"pip install 'memeray\[ocr\]'"):
        Detector(Location(trained["model"]))
