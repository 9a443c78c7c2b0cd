"""The Python interface: load a model, and score memes with it."""

import os

from memeray.config.settings import Precision, Settings
from memeray.data.rows import Meme
from memeray.errors import UserError
from memeray.inference.detector import Detector, Prediction
from memeray.stages.pipeline import Pipeline
from memeray.stages.saved_models import open_model
from memeray.store import default_store
from memeray.store.artifacts import Store
from memeray.store.location import Location

__all__ = ["Detector", "Meme", "Prediction", "UserError", "load"]

Place = str | os.PathLike[str]


def load(
    model: Place,
    *,
    store: Place | None = None,
    backbone: Place | None = None,
    precision: Precision | None = None,
    ocr: bool = False,
) -> Detector:
    """`model` is a saved or exported folder, `models:/NAME/VERSION` or `models:/NAME@ALIAS`.

    With `backbone`, a hub name or a folder, the model's delta is applied to that, and its own copy is not needed.
    `ocr` reads the words on pictures for a model that was trained on given text.
    """
    pipeline = Pipeline(Settings(), Store(Location.parse(os.fspath(store or default_store()))))
    saved, _ = open_model(pipeline, os.fspath(model), needs_backbone=backbone is None)
    return Detector(saved.folder, precision, ocr=ocr, backbone=None if backbone is None else os.fspath(backbone))
