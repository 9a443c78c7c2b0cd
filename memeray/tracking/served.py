"""The registered model's entry point. MLflow keeps this file beside the model, in place of a pickle."""

import base64
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import mlflow
import pandas as pd

from memeray.data.rows import Meme
from memeray.errors import RowError
from memeray.inference.detector import Detector
from memeray.store.location import Location

MAX_ROWS = 256


def _meme(row: dict[str, Any]) -> Meme | RowError:
    image, text, ocr = (None if pd.isna(row.get(name)) is True else row[name] for name in ("image", "text", "ocr"))
    if isinstance(image, str):
        try:
            image = (
                base64.b64decode("".join(re.sub("^data:[^,]*,", "", image).split()), validate=True) if image else None
            )
        except ValueError:
            return RowError("the picture is not in base64")
    return Meme(image, *("" if words is None else words for words in (text, ocr)))


class ServedDetector(mlflow.pyfunc.PythonModel):  # type: ignore[name-defined]
    def load_context(self, context: Any) -> None:
        self.detector = Detector(Location.parse(context.artifacts["model"]))
        # The server calls from many threads, and torch would keep a pool of threads and of memory for each.
        self.worker = ThreadPoolExecutor(1)

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Columns `image` (bytes or base64), `text` and `ocr`, to `probability`, `label` and `error`."""
        if len(model_input) > MAX_ROWS and os.environ.get("_MLFLOW_IS_IN_SERVING_ENVIRONMENT"):
            raise mlflow.MlflowException.invalid_parameter_value(f"A request has at most {MAX_ROWS} rows.")
        memes = list(map(_meme, model_input.to_dict("records")))
        predictions = self.worker.submit(self.detector.predict, memes).result()
        # As objects, a missing value stays None. NaN would go out as it is, which is not JSON.
        return pd.DataFrame(
            list(map(asdict, predictions)), model_input.index, ["probability", "label", "error"], object
        )


mlflow.models.set_model(ServedDetector())
