"""A saved student: a folder that needs no other model, no store and no network."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from memeray.config.settings import Precision
from memeray.data.ocr import OcrRule
from memeray.errors import UserError, check_format
from memeray.inference.calibration import Calibration
from memeray.models.encoders import Encoder
from memeray.models.hub import fingerprint_files, require_whole
from memeray.store.location import Location

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1

IN_ARTIFACT = "model"
"""The folder's name within a student artifact, and within a registered model's artifacts."""

DESCRIPTION = "memeray.json"
BACKBONE = "backbone"
"""In its own library's layout, with its tokenizer."""
HEAD = "head.safetensors"
DELTA = "delta.safetensors"
GRAPH = "model.onnx"
"""In an export, which has neither the head nor the backbone's weights."""
SEEN = "seen.parquet"
"""`fingerprint` and `role` of the rows that the model was trained, selected or calibrated on."""
PRETRAINING, EARLIER_TASK = "dapt", "earlier_task"
"""The roles there of the DAPT corpus, and of all that `student.start_from` had seen."""
CARD = "card.json"
"""Where the model came from. `README.md` says the same for people."""
PROVENANCE = (SEEN, CARD, "README.md")


@dataclass(frozen=True)
class Description:
    encoder: Encoder
    head: dict[str, Any]
    classes: tuple[str, ...]
    calibration: Calibration
    ocr: OcrRule | None = None
    """Which pictures were read in training, and so are in prediction."""
    overlaid: OcrRule | None = None
    """The same, where its training data came with the words on the pictures."""
    precision: Precision = "auto"
    """The setting that it was trained under."""
    exported: Literal["float32", "int8"] | None = None

    def write(self, folder: Location) -> None:
        (folder / DESCRIPTION).write_json({"format": FORMAT, **asdict(self)})

    @classmethod
    def read(cls, folder: Location) -> "Description":
        if not (folder / DESCRIPTION).is_file():
            raise UserError(f"{folder} is not a memeray model: it has no {DESCRIPTION}. Pass what `student` printed.")
        try:
            stored = (folder / DESCRIPTION).read_json()
        except ValueError:
            raise UserError(f"{folder / DESCRIPTION} is damaged. Copy the model again.") from None
        check_format(stored["format"], FORMAT, folder)
        parts = (
            Encoder(**stored["encoder"]),
            stored["head"],
            tuple(stored["classes"]),
            Calibration(**stored["calibration"]),
        )
        return cls(
            *parts, **{name: stored[name] for name in ("ocr", "overlaid", "precision", "exported") if name in stored}
        )


@dataclass(frozen=True)
class SavedModel:
    folder: Location

    @cached_property
    def description(self) -> Description:
        return Description.read(self.folder)

    @cached_property
    def fingerprint(self) -> str:
        """Of what decides its scores, wherever the folder is."""
        folder = self.folder.local()
        weights = sorted((folder / BACKBONE).iterdir())
        own = sorted(folder.glob(f"{GRAPH}*")) if self.description.exported else [folder / HEAD]
        return fingerprint_files([*weights, folder / DESCRIPTION, *own, folder / SEEN])

    def card(self) -> dict[str, Any]:
        return (self.folder / CARD).read_json()

    def seen(self) -> "pd.DataFrame":
        return (self.folder / SEEN).read_table().to_pandas()

    def fitted_on(self) -> "pd.Series":
        """The fingerprints of those that its weights learnt from."""
        return self.seen().query("role != 'val'")["fingerprint"]

    @classmethod
    def open(cls, folder: Location, needs_backbone: bool = True) -> "SavedModel":
        description = Description.read(folder)
        format = description.encoder.format
        own = [format.config, *format.tokenizer, *[format.weights[0]] * (not description.exported)]
        backbone = [f"{BACKBONE}/{name}" for name in own if needs_backbone]
        for name in (*backbone, GRAPH if description.exported else HEAD, SEEN, CARD):
            if not (folder / name).is_file():
                raise UserError(f"The model in {folder} has no {name}. Copy the whole folder.")
            if not folder.is_remote and name in backbone:
                require_whole((folder / name).local())
        return cls(folder)
