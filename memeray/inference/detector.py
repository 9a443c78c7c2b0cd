"""Scoring memes with a saved or an exported student."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import Protocol

import numpy as np

from memeray.config.settings import Precision
from memeray.data.ocr import Ocr, OcrRule, needs_ocr
from memeray.data.preprocessing import Example
from memeray.data.rows import Meme
from memeray.errors import RowError, UserError
from memeray.inference import saved
from memeray.inference.delta import find_backbone
from memeray.progress import say
from memeray.store.location import Location

_DECODERS = 4


@dataclass(frozen=True)
class Prediction:
    """A meme that cannot be read has an `error` and nothing else, so it never passes as harmless."""

    probability: float | None = None
    """Of the harmful class or, of more than two, of `label`."""
    label: str | None = None
    error: str | None = None


class Scorer(Protocol):
    def __call__(self, examples: list[Example]) -> np.ndarray:
        """Logits [rows, classes]."""


class Detector:
    """Threads may share one."""

    def __init__(
        self,
        folder: Location,
        precision: Precision | None = None,
        batch_size: int = 32,
        ocr: OcrRule | bool = False,
        backbone: str | None = None,
    ) -> None:
        """`precision` is by default the one that it was trained in. `ocr` turns it on, or gives the data's own rule."""
        self.description, self.batch_size = saved.Description.read(folder), batch_size
        self.ocr, self.has_told_of_ocr = None, False
        if ocr or self.description.ocr:
            own_rule = self.description.ocr or self.description.overlaid or "without_ocr_text"
            self.ocr = Ocr(own_rule if isinstance(ocr, bool) else ocr)
        own = find_backbone(folder, self.description.encoder, backbone) if backbone else folder.local() / saved.BACKBONE
        self.preprocess = self.description.encoder.preprocessor(own)
        self.score: Scorer
        if self.description.exported:
            from memeray.inference.onnx_scorer import OnnxScorer

            self.score = OnnxScorer(folder.local() / saved.GRAPH)
        else:
            from memeray.inference.torch_model import TorchScorer

            precision = precision or self.description.precision
            self.score = TorchScorer(folder, self.description, own, precision, applies_delta=bool(backbone))

    def predict(self, memes: Iterable[Meme | RowError]) -> list[Prediction]:
        """One prediction for each meme, in order. A meme that the caller could not load is given as its error."""
        calibration, predictions = self.description.calibration, []
        with ThreadPoolExecutor(1 if self.ocr else _DECODERS) as decoders:
            for batch in self._batches(memes):
                # Pillow and the tokenizers work outside the interpreter's lock.
                prepared = list((decoders.map if len(batch) > 1 else map)(self._prepare, batch))
                logits = self.logits([own for own in prepared if not isinstance(own, RowError)])
                scores = zip(calibration.probabilities(logits).tolist(), calibration.decisions(logits), strict=True)
                scored = (Prediction(probability, self.description.classes[label]) for probability, label in scores)
                predictions += [
                    Prediction(error=str(own)) if isinstance(own, RowError) else next(scored) for own in prepared
                ]
        return predictions

    def logits(self, examples: list[Example]) -> np.ndarray:
        """[rows, classes], before calibration."""
        none = np.zeros((0, len(self.description.classes)), dtype=np.float32)
        logits = np.concatenate([none, *map(self.score, self._batches(examples))])
        if not np.isfinite(logits).all():
            # It would fall below any threshold.
            raise UserError("The model's scores are not numbers. Its files may be damaged: copy them again.")
        return logits

    def complete(self, meme: Meme) -> Meme:
        """As the model will see it: checked, and with its OCR text."""
        if not isinstance(meme, Meme):
            raise RowError(f"it is a {type(meme).__name__}, and not a memeray.Meme")
        meme, overlaid = meme.checked(), self.description.overlaid
        if self.ocr:
            meme = self.ocr(meme)
        elif overlaid and needs_ocr(meme, overlaid) and not self.has_told_of_ocr:
            self.has_told_of_ocr = True
            say(
                "The model learnt from the words on its pictures, but does not read them itself, and a post lacks "
                "them. Give them as text, or turn OCR on with data.ocr=true (in Python, ocr=True)."
            )
        if self.description.encoder.architecture != "text":
            return meme
        if not meme.text:
            raise RowError("the model reads only text, and this post has none")
        return replace(meme, image=None)

    def _prepare(self, meme: Meme | RowError) -> Example | RowError:
        try:
            return meme if isinstance(meme, RowError) else self.preprocess(self.complete(meme))
        except RowError as error:
            return error

    def _batches(self, rows: Iterable) -> Iterator[list]:
        rest = iter(rows)
        return iter(lambda: list(islice(rest, self.batch_size)), [])
