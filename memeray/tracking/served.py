"""The registered model's entry point. MLflow keeps this file beside the model, in place of a pickle."""

from dataclasses import asdict
from typing import Any

import mlflow
import pandas as pd

from memeray.data.rows import Meme
from memeray.inference.detector import Detector
from memeray.store.location import Location


class ServedDetector(mlflow.pyfunc.PythonModel):  # type: ignore[name-defined]
    def load_context(self, context: Any) -> None:
        self.detector = Detector(Location.parse(context.artifacts["model"]))

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Columns `image` (the file's bytes) and `text`, to `probability`, `label` and `error`."""
        rows = zip(model_input["image"].fillna(b""), model_input["text"].fillna(""), strict=True)
        predictions = self.detector.predict([Meme(bytes(image), text) for image, text in rows])
        return pd.DataFrame(map(asdict, predictions), columns=["probability", "label", "error"])


mlflow.models.set_model(ServedDetector())
