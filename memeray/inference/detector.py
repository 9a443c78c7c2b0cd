"""Scoring memes with a saved student."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.torch

from memeray.config.settings import Precision
from memeray.data.preprocessing import Example
from memeray.data.rows import Meme
from memeray.errors import RowError
from memeray.inference import saved
from memeray.models.backbone import save_tensors
from memeray.models.bitfit import trainable
from memeray.models.compute import Compute
from memeray.models.heads import HeadShape
from memeray.models.student import Student
from memeray.store.location import Location


@dataclass(frozen=True)
class Prediction:
    """A meme that cannot be read has an `error` and nothing else, so it never passes as harmless."""

    probability: float | None = None
    label: str | None = None
    error: str | None = None


def save_student(student: Student, description: saved.Description, folder: Location) -> None:
    with folder.staged_folder() as path:
        student.backbone.save(path / saved.BACKBONE, trainable(student.backbone))
        save_tensors(path / saved.HEAD, student.head.state_dict())
    description.write(folder)


class Detector:
    def __init__(self, folder: Location, precision: Precision = "auto", batch_size: int = 32) -> None:
        self.description = saved.Description.read(folder)
        self.compute, self.batch_size = Compute.find(precision), batch_size
        encoder, backbone = self.description.encoder, folder.local() / saved.BACKBONE
        self.preprocess = encoder.preprocessor(backbone)
        self.student = Student(encoder.load(backbone), HeadShape(**self.description.head), tuning="none")
        self.student.head.load_state_dict(safetensors.torch.load((folder / saved.HEAD).read_bytes()))
        self.compute.place(self.student)

    def logits(self, examples: list[Example]) -> np.ndarray:
        """[rows, classes], before calibration."""
        logits = [np.zeros((0, len(self.description.classes)), dtype=np.float32)]
        with self.compute.scoring():
            for start in range(0, len(examples), self.batch_size):
                batch = self.student.backbone.precompute(examples[start : start + self.batch_size])
                logits.append(self.student(batch).cpu().numpy())
        return np.concatenate(logits)

    def predict(self, memes: Sequence[Meme | RowError]) -> list[Prediction]:
        """One prediction for each meme, in order. A meme that the caller could not load is given as its error."""
        return [
            prediction
            for start in range(0, len(memes), self.batch_size)
            for prediction in self._predict_batch(memes[start : start + self.batch_size])
        ]

    def _predict_batch(self, memes: Sequence[Meme | RowError]) -> list[Prediction]:
        examples, predictions = {}, {}
        for place, meme in enumerate(memes):
            try:
                if isinstance(meme, RowError):
                    raise meme
                examples[place] = self.preprocess(meme)
            except RowError as error:
                predictions[place] = Prediction(error=str(error))
        calibration = self.description.calibration
        probabilities = calibration.probabilities(self.logits(list(examples.values())))
        for place, probability, label in zip(
            examples, probabilities, calibration.decisions(probabilities), strict=True
        ):
            predictions[place] = Prediction(float(probability), self.description.classes[label])
        return [predictions[place] for place in range(len(memes))]
