"""A student to its saved folder, and back."""

import threading
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
from torch import Tensor

from memeray.config.settings import Precision
from memeray.data.preprocessing import Example
from memeray.errors import UserError
from memeray.inference import delta, saved
from memeray.models.backbone import save_tensors
from memeray.models.bitfit import trainable
from memeray.models.compute import Compute
from memeray.models.heads import Head, HeadShape
from memeray.models.student import Student
from memeray.store.location import Location


def save_student(student: Student, description: saved.Description, folder: Location) -> None:
    tuned = trainable(student.backbone)
    with folder.staged_folder() as path:
        student.backbone.save(path / saved.BACKBONE, tuned)
        save_tensors(path / saved.HEAD, student.head.state_dict())
        if all(tensor.ndim == 1 for tensor in tuned.values()):
            save_tensors(path / saved.DELTA, tuned, **delta.metadata(student.backbone.folder, description.encoder))
    description.write(folder)


def load_head(head: Head, folder: Location) -> None:
    head.load_state_dict(_tensors(folder / saved.HEAD))


def _tensors(file: Location) -> Mapping[str, Tensor]:
    try:
        return safetensors.torch.load(file.read_bytes())
    except safetensors.SafetensorError:
        raise UserError(f"{file} is cut short or damaged. Copy the model again.") from None


class TorchScorer:
    def __init__(
        self,
        folder: Location,
        description: saved.Description,
        backbone: Path,
        precision: Precision,
        applies_delta: bool,
    ) -> None:
        self.student = Student(description.encoder.load(backbone), HeadShape(**description.head), tuning="none")
        load_head(self.student.head, folder)
        self.compute = Compute.find(precision)
        self.compute.place(self.student)
        for name, tensor in _tensors(folder / saved.DELTA).items() if applies_delta else ():
            self.student.backbone.get_parameter(name).copy_(tensor)
        # A text encoder rearranges itself during a pass.
        self.lock = threading.Lock()

    def __call__(self, examples: list[Example]) -> np.ndarray:
        with self.lock, self.compute.scoring():
            return self.student(self.student.backbone.precompute(examples)).cpu().numpy()
